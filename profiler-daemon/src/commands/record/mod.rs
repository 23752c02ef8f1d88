//! `memprofd record`

mod breakpoints;
pub mod launch;
mod loader;
mod signals;
mod tracer;
mod tree;
mod user;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::Result;
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use profiler_capture::CaptureConfig;
use profiler_capture::session::Session;
use profiler_capture::wake::Waker;

use super::options::{AccessOptions, CaptureOptions, OutputOptions, ShimOptions};
use super::writer::Writer;
use crate::{shim, units};
use tree::Tree;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    output: OutputOptions,
    /// Record every call, also where the program reports samples of its own by USDT
    #[arg(long)]
    exact: bool,
    /// Preload the shim, to sample one allocation in about this many bytes, such as 512KiB
    #[arg(long, value_name = "SIZE", value_parser = units::sample_size, conflicts_with = "exact")]
    sample: Option<u64>,
    /// After the command exits, go on profiling the processes that it left running for this long
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = units::duration)]
    linger: Duration,
    /// Run the command as this user, by name or id, such as "$USER" under sudo
    #[arg(long)]
    user: Option<String>,
    #[command(flatten)]
    shim: ShimOptions,
    /// The program to run, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    access: AccessOptions,
    #[command(flatten)]
    capture: CaptureOptions,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let mut command = Command::new(&arguments.command[0]);
    command.args(&arguments.command[1..]);
    // The command gets the limit that we were given, not the one that the session raises.
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    // SAFETY: the closure makes only system calls, and does not allocate.
    unsafe {
        command.pre_exec(move || {
            // Otherwise it takes CAP_SYS_PTRACE to trace our own child.
            prctl::set_dumpable(true)?;
            Ok(setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?)
        })
    };

    if let Some(name) = &arguments.user {
        user::become_user(&mut command, name)?;
    }

    let waker = Waker::new()?;
    let mut session =
        Session::start(arguments.capture.get(&arguments.output.debug_dir), None, &waker)?;
    let sample_bytes = arguments.sample.unwrap_or(0);
    let config =
        CaptureConfig { sample_bytes, ignores_usdt: arguments.exact, ..arguments.access.config() };
    if sample_bytes > 0 {
        let library = shim::store(&arguments.shim.shim_dir)?;
        let preloads = std::env::var_os("LD_PRELOAD").unwrap_or_default();
        command.env("LD_PRELOAD", shim::in_front_of(&library, &preloads));
    }
    let writer = Writer::start(&arguments.output)?;
    let root = launch::spawn_paused(command, tracer::seize)?.id();
    signals::forward_to(root)?;
    let mut tree = Tree::new(&writer, config, root, arguments.linger);
    // The kernel tells a tracer of each stop with this signal.
    // SAFETY: the handler only writes to a descriptor.
    unsafe { signal_hook::low_level::register(libc::SIGCHLD, move || waker.wake()) }?;
    session.run(&mut tree)?;
    signals::restore()?;
    // The session ends first, so that the ring's memory and the symbolizer's do not add up.
    let (last, stats) = session.finish();
    let last = last.into_iter().filter_map(|ended| tree.worth_writing(ended)).collect();
    let status = tree.status;
    writer.finish(stats, last)?;
    Ok(status.into())
}
