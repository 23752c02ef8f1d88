//! The command line, with one module for each command.

mod attach;
mod daemon;
mod destination;
mod diff;
mod doctor;
mod insert;
mod manual;
mod matching;
mod merge;
mod options;
pub mod record;
mod report;
mod shim;
mod symbolize;
mod top;
mod verify;
mod writer;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

/// Shows which code allocates and what stays alive, in programs that nobody rebuilt or restarted.
#[derive(Parser)]
#[command(
    name = "memprofd",
    version,
    after_help = "Example:\n  sudo memprofd record -- ls -R /usr/include\n  sudo memprofd report memprofd-out"
)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a command, and profile it and its children from their first allocation
    Record(record::Arguments),
    /// Profile running processes, until Ctrl-C, --duration or their exit
    Attach(attach::Arguments),
    /// Profile this host's processes continuously, within an overhead budget
    Daemon(Box<daemon::Arguments>),
    /// Show what the daemon is profiling and how, or why it is not profiling a process
    Status(daemon::StatusArguments),
    /// Make the daemon write its profiles now, and print their directories
    Snapshot(daemon::SnapshotArguments),
    /// Set up a service to sample its own allocations, at a cost of nanoseconds per call
    Shim(shim::Arguments),
    /// Watch allocation sites and stacks live, in the daemon's processes or in any other
    Top(top::Arguments),
    /// Show stored profiles
    Report(report::Arguments),
    /// Show what grew between two profiles, which may be of different runs or builds, or since a time
    Diff(diff::Arguments),
    /// Check this host, and a process or a binary, and say how to fix each problem
    Doctor(doctor::Arguments),
    /// Symbolize stored profiles again, using debug files that have become available
    Symbolize(symbolize::Arguments),
    /// Add up profiles, or convert one to another format or version
    Merge(merge::Arguments),
    /// Check profiles, and report the first bad record of each
    Verify(verify::Arguments),
    /// Show which cold bytes of a profile get their hint in a build, and which contexts clang
    /// matches
    Match(matching::Arguments),
    /// Print the completions for a shell
    Completions(manual::CompletionArguments),
    #[command(hide = true)]
    Manual(manual::Arguments),
    #[command(name = profiler_profile::symbolize::WORKER_COMMAND, hide = true)]
    SymbolizeWorker(profiler_profile::symbolize::WorkerOptions),
    #[command(name = profiler_capture::probes::holder::COMMAND, hide = true)]
    HoldProbes,
}

impl Cli {
    pub fn run(self) -> Result<ExitCode> {
        match self.command {
            Command::Record(arguments) => return record::run(arguments),
            Command::Attach(arguments) => attach::run(arguments)?,
            Command::Daemon(arguments) => daemon::run(*arguments)?,
            Command::Status(arguments) => daemon::status(arguments)?,
            Command::Snapshot(arguments) => daemon::snapshot(arguments)?,
            Command::Top(arguments) => top::run(arguments)?,
            Command::Report(arguments) => report::run(arguments)?,
            Command::Shim(arguments) => shim::run(arguments)?,
            Command::Doctor(arguments) => return doctor::run(arguments),
            Command::Diff(arguments) => return diff::run(arguments),
            Command::Symbolize(arguments) => return symbolize::run(arguments),
            Command::Merge(arguments) => merge::run(arguments)?,
            Command::Verify(arguments) => return verify::run(arguments),
            Command::Match(arguments) => matching::run(arguments)?,
            Command::Completions(arguments) => manual::completions(arguments),
            Command::Manual(arguments) => manual::run(arguments)?,
            Command::SymbolizeWorker(options) => profiler_profile::symbolize::serve(&options)?,
            Command::HoldProbes => profiler_capture::probes::holder::serve()?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Locks standard output, whose closing then ends memprofd quietly.
fn standard_output() -> std::io::StdoutLock<'static> {
    restore_sigpipe();
    std::io::stdout().lock()
}

fn restore_sigpipe() {
    // SAFETY: restoring the default action installs no handler.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
}
