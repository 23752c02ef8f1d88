//! `memprofd attach`

use std::net::Shutdown;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::options::{AccessOptions, DaemonAddress, EngineOptions, OutputOptions};
use super::writer::Writer;
use crate::daemon::control::{Client, Reply, Request};
use crate::signals::{self, SignalKind};
use crate::units;
use profiler_capture::engine::{self, Engine, Method, Notice};
use profiler_capture::governor::{Governor, Policy};
use profiler_capture::process;
use profiler_profile::snapshot::{Ending, Snapshot};

/// After an exec, the loader gets this long to map an allocator.
const LOADING_TIME: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(required = true, value_name = "PID", value_parser = clap::value_parser!(u32).range(1..))]
    pids: Vec<u32>,
    #[command(flatten)]
    output: OutputOptions,
    /// Leave after this long, such as 30s or 5m
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    duration: Option<Duration>,
    /// Record every call, whatever it costs
    #[arg(long)]
    exact: bool,
    /// The share of its wall time that a process may lose; a busy one is probed in windows
    #[arg(long, value_name = "PERCENT", default_value = "10%", value_parser = units::share, conflicts_with = "exact")]
    budget: f64,
    /// Sample one allocation in about this many bytes [default: only in busy processes]
    #[arg(long, value_name = "SIZE", value_parser = units::sample_size, conflicts_with = "exact")]
    sample: Option<u64>,
    #[command(flatten)]
    daemon: DaemonAddress,
    #[command(flatten)]
    access: AccessOptions,
    #[command(flatten)]
    engine: EngineOptions,
}

enum Event {
    Notice(Notice),
    /// From the daemon. `None` after its last.
    Profile(Result<Option<Box<Snapshot>>>),
    Leave,
}

pub fn run(mut arguments: Arguments) -> Result<()> {
    let (sender, events) = mpsc::channel();
    let leave = sender.clone();
    let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
    signals::forward(&kinds, move |_| _ = leave.send(Event::Leave))?;
    arguments.pids.sort_unstable();
    arguments.pids.dedup();
    for &pid in &arguments.pids {
        ensure!(pid != std::process::id(), "memprofd cannot profile itself; name another process");
        process::open_pidfd(pid)?;
    }
    await_starts(&arguments, &events)?;
    let sample_bytes = arguments.sample.unwrap_or(0);
    let method =
        Method { sample_bytes, ignores_markers: arguments.exact, ..arguments.access.method() };
    let policy = Policy { budget: (!arguments.exact).then_some(arguments.budget), method };

    let (client, shared) = join_daemon(&arguments, policy)?;
    let own: Vec<u32> =
        arguments.pids.iter().copied().filter(|pid| !shared.contains(pid)).collect();
    let mut governor = (!own.is_empty())
        .then(|| start_governor(&arguments, &own, policy, sender.clone()))
        .transpose()?;
    let writer = Writer::start(&arguments.output)?;
    governor.iter_mut().for_each(Governor::step);
    let pids: Vec<String> = arguments.pids.iter().map(u32::to_string).collect();
    let how = if client.is_some() { ", through the daemon" } else { "" };
    eprintln!(
        "memprofd: attached to {}{how}; Ctrl-C leaves and writes the profile",
        pids.join(", ")
    );

    let to_daemon = client.as_ref().map(Client::stream).transpose()?;
    let mut session = Session {
        governor,
        policy,
        writer,
        awaits_daemon: client.is_some(),
        loading: Vec::new(),
        outcome: Ok(()),
    };
    if let Some(mut client) = client {
        thread::spawn(move || {
            while let Ok(Some(snapshot)) = client.next_profile().inspect_err(|error| {
                _ = sender.send(Event::Profile(Err(anyhow::anyhow!("{error:#}"))))
            }) {
                let _ = sender.send(Event::Profile(Ok(Some(Box::new(snapshot)))));
            }
            let _ = sender.send(Event::Profile(Ok(None)));
        });
    }
    session.follow(&events, arguments.duration.and_then(|time| Instant::now().checked_add(time)));
    let (engine, ended) = session.governor.take().map(Governor::finish).unzip();
    if let Some(stream) = to_daemon {
        let _already_closed = stream.shutdown(Shutdown::Write);
        session.follow(&events, None);
    }
    let last = ended.into_iter().flatten().map(|ended| ended.profile).collect();
    session.writer.finish(engine, last).and(session.outcome)
}

/// So that the probes are on once the attach is announced, and its duration is all of use.
fn await_starts(arguments: &Arguments, events: &Receiver<Event>) -> Result<()> {
    let registry = arguments.engine.get(&[]).registry;
    for &pid in &arguments.pids {
        let left = engine::start_time_left(&registry, pid);
        if !left.is_zero() {
            log::info!(
                "waiting {} s for process {pid} to start, since it may copy its allocator's code \
                 meanwhile; `memprofd record` need not wait",
                left.as_secs() + 1
            );
            ensure!(events.recv_timeout(left).is_err(), "left before process {pid} was probed");
        }
    }
    Ok(())
}

/// A daemon that has one of the processes shares its probes. Gives those that it has.
fn join_daemon(arguments: &Arguments, policy: Policy) -> Result<(Option<Client>, Vec<u32>)> {
    let Ok(mut client) = Client::connect(&arguments.daemon.runtime_dir) else {
        return Ok((None, Vec::new()));
    };
    match client.ask(&Request::Attach { pids: arguments.pids.clone(), policy })? {
        Reply::Attached { pids } => Ok(((!pids.is_empty()).then_some(client), pids)),
        other => bail!("the daemon answered {other:?}"),
    }
}

fn start_governor(
    arguments: &Arguments,
    pids: &[u32],
    policy: Policy,
    events: Sender<Event>,
) -> Result<Governor> {
    let engine = Engine::start(arguments.engine.get(&arguments.output.debug_dir), move |notice| {
        _ = events.send(Event::Notice(notice))
    })?;
    Governor::of_chosen(engine, pids, policy)
}

struct Session {
    governor: Option<Governor>,
    policy: Policy,
    writer: Writer,
    awaits_daemon: bool,
    /// The processes that have just called exec, with the count of their new image, and when.
    loading: Vec<(u32, u32, Instant)>,
    outcome: Result<()>,
}

impl Session {
    /// Returns when no process is left, the time is up, or the user leaves.
    fn follow(&mut self, events: &Receiver<Event>, deadline: Option<Instant>) {
        let mut next_step = Instant::now();
        while self.awaits_daemon
            || self
                .governor
                .as_ref()
                .is_some_and(|it| !it.members().is_empty() || !self.loading.is_empty())
        {
            let wake = deadline.map_or(next_step, |deadline| deadline.min(next_step));
            match events.recv_timeout(wake.saturating_duration_since(Instant::now())) {
                Ok(Event::Notice(notice)) => {
                    self.governor.iter_mut().for_each(|it| it.notice(notice))
                }
                Ok(Event::Profile(Ok(Some(snapshot)))) => self.writer.write_named(*snapshot),
                Ok(Event::Profile(Ok(None))) => self.awaits_daemon = false,
                Ok(Event::Profile(Err(error))) => {
                    self.outcome = Err(error.context("the daemon's profile is lost"))
                }
                Ok(Event::Leave) => return,
                Err(_) => {}
            }
            if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                return;
            }
            if next_step <= Instant::now() {
                self.step();
                next_step = Instant::now() + Governor::pause_between_steps(0);
            }
            self.collect_ended();
        }
    }

    fn step(&mut self) {
        let Some(governor) = &mut self.governor else { return };
        self.loading.retain(|&(pid, exec_count, since)| {
            match governor.admit(pid, exec_count, Instant::now(), self.policy, |_| None) {
                Ok(()) => false,
                Err(_) if since.elapsed() < LOADING_TIME => true,
                Err(error) => {
                    log::warn!("process {pid} is not followed past its exec: {error:#}");
                    false
                }
            }
        });
        governor.step();
    }

    fn collect_ended(&mut self) {
        for ended in self.governor.iter_mut().flat_map(Governor::take_ended) {
            let Snapshot { process, capture, .. } = &ended.profile.snapshot;
            if capture.ending == Ending::Execed {
                self.loading.push((ended.pid, process.exec_count + 1, Instant::now()));
            }
            // Probes that could never be set leave no profile, and the log has said why.
            match capture.coverage.windows {
                0 => {
                    self.outcome =
                        Err(anyhow::anyhow!("process {} could not be profiled", ended.pid))
                }
                _ => self.writer.write(ended.profile),
            }
        }
    }
}
