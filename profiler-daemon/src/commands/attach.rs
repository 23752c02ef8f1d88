//! `memprofd attach`

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::io::unix::AsyncFd;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::options::{AccessOptions, EngineOptions, OutputOptions};
use super::writer::Writer;
use crate::engine::{Engine, Method, Notice, Origin, Target};
use crate::process;
use crate::snapshot::Ending;

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(required = true, value_name = "PID", value_parser = clap::value_parser!(u32).range(1..))]
    pids: Vec<u32>,
    #[command(flatten)]
    output: OutputOptions,
    /// Leave after this long, such as 30s or 5m
    #[arg(long, value_name = "TIME", value_parser = crate::units::duration)]
    duration: Option<Duration>,
    /// Record every call, whatever it costs
    #[arg(long)]
    exact: bool,
    #[command(flatten)]
    access: AccessOptions,
    #[command(flatten)]
    engine: EngineOptions,
}

enum Change {
    Execed(u32),
    Exited(u32),
}

pub fn run(arguments: Arguments) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(attach(arguments))
}

async fn attach(mut arguments: Arguments) -> Result<()> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    let (sender, mut changes) = mpsc::unbounded_channel();
    arguments.pids.sort_unstable();
    arguments.pids.dedup();
    for &pid in &arguments.pids {
        ensure!(pid != std::process::id(), "memprofd cannot profile itself; name another process");
        let pidfd = process::open_pidfd(pid)?;
        // SAFETY: an `OwnedFd` stays open, and the same, for as long as it is held.
        let exit = unsafe { AsyncFd::register(pidfd) }.map_err(std::io::Error::from)?;
        let sender = sender.clone();
        tokio::spawn(async move {
            let _ready = exit.readable().await;
            let _ = sender.send(Change::Exited(pid));
        });
    }
    let engine = arguments.engine.start(move |notice| {
        if let Notice::Execed { pid } = notice {
            let _ = sender.send(Change::Execed(pid));
        }
    })?;

    let method = arguments.access.method();
    let mut targets = BTreeMap::new();
    for &pid in &arguments.pids {
        let target = engine.watch(pid, Origin::default(), method)?;
        ensure!(
            target.has_allocator(),
            "process {pid} maps no file that names a known allocator; \
             a static program needs its symbol table"
        );
        targets.insert(pid, target);
    }
    let writer = Writer::start(&arguments.output)?;
    targets.values().try_for_each(Target::resume)?;
    let pids: Vec<String> = targets.keys().map(u32::to_string).collect();
    eprintln!("memprofd: attached to {}; Ctrl-C leaves and writes the profile", pids.join(", "));

    let mut time_up =
        std::pin::pin!(tokio::time::sleep(arguments.duration.unwrap_or(Duration::MAX)));
    let mut last = Vec::new();
    while !targets.is_empty() {
        tokio::select! {
            Some(change) = changes.recv() => match change {
                Change::Exited(pid) => last.extend(targets.remove(&pid).map(|target| target.finish(Ending::Exited))),
                Change::Execed(pid) => if let Some(old) = targets.remove(&pid) {
                    let exec_count = old.info.exec_count + 1;
                    writer.write(old.finish(Ending::Execed));
                    targets.extend(follow_exec(&engine, pid, exec_count, method).map(|new| (pid, new)));
                },
            },
            () = &mut time_up => break,
            _ = interrupt.recv() => break,
            _ = terminate.recv() => break,
            _ = hangup.recv() => break,
        }
    }
    last.extend(targets.into_values().map(|target| target.finish(Ending::Detached)));
    writer.finish(engine, last)
}

fn follow_exec(engine: &Engine, pid: u32, exec_count: u32, method: Method) -> Option<Target> {
    let target = engine.watch(pid, Origin { from_start: false, exec_count }, method);
    (target.and_then(|target| target.resume().map(|()| target)))
        .inspect_err(|error| log::warn!("process {pid} is not followed past its exec: {error:#}"))
        .ok()
}
