//! `memprofd attach`

use std::net::Shutdown;
use std::ops::ControlFlow;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use profiler_capture::session::{Ended, Frontend, Session};
use profiler_capture::wake::Waker;
use profiler_capture::{CaptureConfig, Policy, probes, process};
use profiler_profile::snapshot::Snapshot;

use super::insert::Insertions;
use super::options::{AccessOptions, CaptureOptions, DaemonAddress, OutputOptions};
use super::writer::{Finished, Writer};
use crate::daemon::control::{Client, Reply, Request};
use crate::{signals, units};

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(required = true, value_name = "PID", value_parser = clap::value_parser!(u32).range(1..))]
    pids: Vec<u32>,
    #[command(flatten)]
    output: OutputOptions,
    /// Detach after this long, such as 30s or 5m
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    duration: Option<Duration>,
    /// Record every call, whatever it costs
    #[arg(long)]
    exact: bool,
    /// Put the sampler into the running process, which shows a busy one's leaks and lifetimes; --access-hz then defaults to 100
    #[arg(long, conflicts_with = "exact")]
    insert: bool,
    /// The share of its usable time that a process may lose, 1% with --insert; a busy one is probed in windows
    #[arg(long, value_name = "PERCENT", default_value = "10%", value_parser = units::share, conflicts_with = "exact")]
    #[arg(default_value_if("insert", "true", "1%"))]
    budget: f64,
    /// Sample one allocation in about this many bytes [default: only in busy processes, or 32KiB with --insert]
    #[arg(long, value_name = "SIZE", value_parser = units::sample_size, conflicts_with = "exact")]
    sample: Option<u64>,
    #[command(flatten)]
    daemon: DaemonAddress,
    #[command(flatten)]
    access: AccessOptions,
    #[command(flatten)]
    capture: CaptureOptions,
}

/// With `--insert`, ticks leave most of the budget to the samples.
const INSERTED_TICK_HZ: u32 = 100;

enum Message {
    /// These two come from the daemon.
    Profile(Box<Snapshot>),
    DaemonDone(Result<()>),
    Leave,
}

pub fn run(mut arguments: Arguments) -> Result<()> {
    let waker = Waker::new()?;
    let (sender, messages) = waker.channel();
    let leave = sender.clone();
    signals::forward(&[libc::SIGINT, libc::SIGTERM, libc::SIGHUP], move |_| {
        leave.send(Message::Leave)
    })?;
    arguments.pids.sort_unstable();
    arguments.pids.dedup();
    for &pid in &arguments.pids {
        ensure!(pid != std::process::id(), "memprofd cannot profile itself; name another process");
        process::open_pidfd(pid)?;
    }
    let mut writer = None;
    if arguments.insert {
        let mut registry = arguments.capture.get(&arguments.output.debug_dir).registry;
        registry.hazards = probes::hazards();
        let insertions = Insertions::plan(&arguments.pids, &registry)?;
        // No process is changed for a profile that could not be written.
        writer = Some(Writer::start(&arguments.output)?);
        insertions.carry_out(arguments.duration, || messages.try_recv().is_ok())?;
        arguments.sample.get_or_insert(profiler_common::shim::insertion::INTERVAL);
        arguments.access.access_hz.get_or_insert(INSERTED_TICK_HZ);
    } else {
        await_starts(&arguments, &messages)?;
    }
    let (sample_bytes, ignores_usdt) = (arguments.sample.unwrap_or(0), arguments.exact);
    let config = CaptureConfig { sample_bytes, ignores_usdt, ..arguments.access.config() };
    let policy = Policy { budget: (!arguments.exact).then_some(arguments.budget), config };

    let (client, shared) = join_daemon(&arguments, policy)?;
    let own = Vec::from_iter(arguments.pids.iter().copied().filter(|pid| !shared.contains(pid)));
    let options = arguments.capture.get(&arguments.output.debug_dir);
    let mut session =
        (!own.is_empty()).then(|| Session::of_chosen(options, &own, policy, &waker)).transpose()?;
    let writer = writer.map_or_else(|| Writer::start(&arguments.output), Ok)?;
    let pids = Vec::from_iter(arguments.pids.iter().map(u32::to_string)).join(", ");
    let how = if client.is_some() { ", through the daemon" } else { "" };
    eprintln!("memprofd: attached to {pids}{how}; Ctrl-C leaves and writes the profile");

    let to_daemon = client.as_ref().map(Client::stream).transpose()?;
    let deadline = arguments.duration.and_then(|time| Instant::now().checked_add(time));
    let mut attach = Attach {
        messages,
        writer,
        sample_bytes,
        deadline,
        awaits_daemon: client.is_some(),
        outcome: Ok(()),
    };
    if let Some(mut client) = client {
        profiler_capture::thread::spawn("daemon", move || {
            // The daemon sends one profile for each process.
            let forward = |_| {
                let snapshot = client.next_profile()?.context("the daemon has gone away")?;
                sender.send(Message::Profile(snapshot.into()));
                Ok(())
            };
            let outcome = shared.into_iter().try_for_each(forward);
            sender.send(Message::DaemonDone(outcome));
        })?;
    }
    match &mut session {
        Some(session) => session.run(&mut attach)?,
        None => attach.await_daemon(),
    }
    let (last, stats) = session.map(Session::finish).unwrap_or_default();
    if let Some(stream) = to_daemon {
        let _already_closed = stream.shutdown(Shutdown::Write);
        attach.deadline = None;
        attach.await_daemon();
        if attach.awaits_daemon {
            attach.outcome =
                Err(anyhow!("left before the daemon had sent its profile; it may be stopped"));
        }
    }
    let last = last.into_iter().filter_map(|it| attach.check(Finished::Raw(it.profile))).collect();
    attach.writer.finish(stats, last).and(attach.outcome)
}

/// Waits until the processes may be probed, so that all of `--duration` is of use.
fn await_starts(arguments: &Arguments, messages: &Receiver<Message>) -> Result<()> {
    let registry = arguments.capture.get(&arguments.output.debug_dir).registry;
    for &pid in &arguments.pids {
        let left = profiler_capture::start_time_left(&registry, pid);
        if !left.is_zero() {
            log::info!(
                "waiting {} s for process {pid} to start, since it may copy its allocator's code \
                 meanwhile; `memprofd record` need not wait",
                left.as_secs() + 1
            );
            ensure!(messages.recv_timeout(left).is_err(), "left before process {pid} was probed");
        }
    }
    Ok(())
}

/// A running daemon records the processes that it has already. Gives those.
fn join_daemon(arguments: &Arguments, policy: Policy) -> Result<(Option<Client>, Vec<u32>)> {
    let Ok(mut client) = Client::connect(&arguments.daemon.runtime_dir) else {
        return Ok((None, Vec::new()));
    };
    match client.ask(&Request::Attach { pids: arguments.pids.clone(), policy })? {
        Reply::Attached { pids } if pids.is_empty() => Ok((None, pids)),
        Reply::Attached { pids } => Ok((Some(client.start_heartbeats().map(|()| client)?), pids)),
        other => bail!("the daemon answered {other:?}"),
    }
}

struct Attach {
    messages: Receiver<Message>,
    writer: Writer,
    /// The interval that was asked for, or 0.
    sample_bytes: u64,
    deadline: Option<Instant>,
    awaits_daemon: bool,
    outcome: Result<()>,
}

impl Frontend for Attach {
    fn poll(&mut self, session: &mut Session) -> Result<ControlFlow<()>> {
        let mut is_leaving = false;
        while !is_leaving && let Ok(message) = self.messages.try_recv() {
            is_leaving = self.take(message);
        }
        let is_over = self.deadline.is_some_and(|deadline| deadline <= Instant::now());
        let is_done = is_leaving || is_over || (session.is_done() && !self.awaits_daemon);
        Ok(if is_done { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    }

    fn ended(&mut self, ended: Ended) {
        self.write(Finished::Raw(ended.profile));
    }

    fn deadline(&self) -> Option<Instant> {
        self.deadline
    }
}

impl Attach {
    /// Returns when the daemon has no process left, the time is up, or the user leaves.
    fn await_daemon(&mut self) {
        while self.awaits_daemon {
            let left = self.deadline.map_or(Duration::MAX, |it| it - Instant::now());
            if self.messages.recv_timeout(left).map_or(true, |message| self.take(message)) {
                return;
            }
        }
    }

    /// Tells whether the user is leaving.
    fn take(&mut self, message: Message) -> bool {
        match message {
            Message::Leave => return true,
            Message::Profile(snapshot) => self.write(Finished::Symbolized(*snapshot)),
            Message::DaemonDone(Ok(())) => self.awaits_daemon = false,
            Message::DaemonDone(Err(error)) => {
                (self.awaits_daemon, self.outcome) =
                    (false, Err(error.context("the daemon's profile is lost")));
            }
        }
        false
    }

    fn write(&mut self, finished: Finished) {
        self.check(finished).into_iter().for_each(|finished| self.writer.write(finished));
    }

    /// Probes that could never be set leave no profile, and the log has said why.
    fn check(&mut self, finished: Finished) -> Option<Finished> {
        let Snapshot { process, capture, .. } = finished.snapshot();
        if capture.coverage.windows == 0 {
            self.outcome = Err(anyhow!("process {} could not be profiled", process.pid));
            return None;
        }
        if self.sample_bytes > 0 && capture.coverage.sample_bytes > 4 * self.sample_bytes {
            log::info!(
                "process {} allocated too fast, or got too little CPU time, to be sampled as densely \
                 as asked within the budget; --budget raises that",
                process.pid
            );
        }
        Some(finished)
    }
}
