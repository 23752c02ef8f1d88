//! The command line, with one module for each command.

mod attach;
mod options;
pub mod record;
mod report;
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
    /// Show stored profiles
    Report(report::Arguments),
    #[command(name = crate::symbolize::WORKER_COMMAND, hide = true)]
    SymbolizeWorker(crate::symbolize::WorkerOptions),
}

impl Cli {
    pub fn run(self) -> Result<ExitCode> {
        match self.command {
            Command::Record(arguments) => record::run(arguments),
            Command::Attach(arguments) => attach::run(arguments).map(|()| ExitCode::SUCCESS),
            Command::Report(arguments) => report::run(arguments).map(|()| ExitCode::SUCCESS),
            Command::SymbolizeWorker(options) => {
                crate::symbolize::serve(&options).map(|()| ExitCode::SUCCESS)
            }
        }
    }
}
