//! `memprofd record`

mod breakpoints;
mod descendants;
mod in_process;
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

use anyhow::{Result, bail, ensure};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use profiler_capture::CaptureConfig;
use profiler_capture::in_process::{self as recorder, Recorder};
use profiler_capture::probes::Privileges;
use profiler_capture::session::{ReaderStats, Session};
use profiler_capture::wake::Waker;

use super::options::{AccessOptions, CaptureOptions, OutputOptions, ShimOptions};
use super::writer::Writer;
use crate::{shim, units};
use tree::Tree;

/// Each process has a ring of its own, which counts against its limit on address space.
const IN_PROCESS_RING_BYTES: u32 = 1 << 20;

#[derive(clap::Args)]
#[command(mut_arg("watch_pages", |flag| flag.requires("sample")))]
pub struct Arguments {
    #[command(flatten)]
    output: OutputOptions,
    /// Record inside the process, without traps, which is many times faster; this is the default without root
    #[arg(long)]
    in_process: bool,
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

    let (waker, privileges) = (Waker::new()?, Privileges::held()?);
    let may_probe = privileges.can_load_bpf();
    let options = arguments.capture.get(&arguments.output.debug_dir);
    let sample_bytes = arguments.sample.unwrap_or(0);
    let config = CaptureConfig {
        sample_bytes,
        ignores_usdt: arguments.exact || (arguments.in_process && sample_bytes == 0),
        ..arguments.access.config()
    };
    let has_own_allocator = !options.registry.user_specs.is_empty();
    ensure!(
        may_probe || !has_own_allocator,
        "--allocator needs probes, which need root; run memprofd with sudo"
    );
    ensure!(
        !arguments.shim.watch_pages || privileges.may_clear_pages,
        "--watch-pages needs CAP_SYS_NICE to clear accessed bits; run memprofd with sudo"
    );
    let is_in_process = (arguments.in_process || !may_probe) && !has_own_allocator;
    let mut session =
        (!is_in_process).then(|| Session::start(options.clone(), None, &waker)).transpose()?;
    let mut recorder = None;
    if sample_bytes > 0 || is_in_process {
        let library = arguments.shim.store_for_command()?;
        let preloads = std::env::var_os("LD_PRELOAD").unwrap_or_default();
        command
            .env("LD_PRELOAD", shim::in_front_of(&library, &preloads))
            .env_remove(recorder::VARIABLE);
        if is_in_process {
            let mut options = options.clone();
            options.ring_bytes = arguments.capture.ring_size.unwrap_or(IN_PROCESS_RING_BYTES);
            let recorder =
                recorder.insert(Recorder::start(options, config, library, may_probe, &waker)?);
            command.env(recorder::VARIABLE, recorder.address());
        }
    }
    let obstacle = recorder.as_ref().and_then(|it| it.obstacle(arguments.command[0].as_ref()));
    if let Some((program, obstacle)) = obstacle.as_ref().filter(|_| !may_probe) {
        bail!(
            "cannot record {program:?} without root: {obstacle}; run memprofd with sudo, and it uses probes"
        );
    }
    // Past a limit on the size of files, a call then fails with a reason. The command gets no handler.
    signal_hook::flag::register(libc::SIGXFSZ, std::sync::Arc::default())?;
    let writer = Writer::start(&arguments.output)?;

    let is_traced = recorder.is_none() || obstacle.is_some();
    let root =
        launch::spawn_paused(command, |pid| if is_traced { tracer::seize(pid) } else { Ok(()) })?
            .id();
    signals::forward_to(root)?;
    // The kernel tells of each stop, and of the command's end, with this signal.
    let its_waker = waker.clone();
    // SAFETY: the handler only writes to a descriptor.
    unsafe { signal_hook::low_level::register(libc::SIGCHLD, move || its_waker.wake()) }?;
    let mut tree = Tree::new(&writer, config, recorder.as_ref(), root, is_traced, arguments.linger);
    if session.is_none() && in_process::wait(&mut tree, &waker)? {
        session = Some(Session::start(options, None, &waker)?);
    }
    session.iter_mut().try_for_each(|it| it.run(&mut tree))?;
    signals::restore()?;

    // The sources end first, so that the rings' memory and the symbolizer's do not add up.
    let status = tree.status;
    let (mut last, mut stats) = (Vec::new(), ReaderStats::default());
    for (ended, more) in
        recorder.map(Recorder::finish).transpose()?.into_iter().chain(session.map(Session::finish))
    {
        last.extend(ended.into_iter().filter_map(|it| tree::worth_writing(root, it)));
        (stats.events, stats.cpu_time) =
            (stats.events + more.events, stats.cpu_time + more.cpu_time);
    }
    writer.finish(stats, last)?;
    Ok(status.into())
}
