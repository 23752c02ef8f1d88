//! The always-on front end: it finds processes, governs them, stores their profiles, and serves.

mod archivist;
pub mod config;
pub mod control;
mod discovery;
mod http;
mod metrics;
mod schedule;
mod selection;
pub mod status;
mod store;

use std::collections::{BTreeMap, VecDeque};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sd_notify::NotifyState;

use crate::signals::{self, SignalKind};
use archivist::{Archivist, Task};
use config::{Config, Sources};
use control::{Command, Server};
use discovery::Discovery;
use http::Published;
use metrics::Board;
use profiler_capture::engine::{self, Engine, Notice};
use profiler_capture::governor::{Ended, Governor, Policy};
use profiler_profile::snapshot::Snapshot;
use profiler_profile::symbolize::Profile;
use schedule::Schedule;
use status::Status;
use store::Store;

const PUBLISH_EVERY: Duration = Duration::from_secs(1);
const OVERHEAD_SPAN: Duration = Duration::from_secs(60);

/// No periodic snapshot is taken while this many wait to be written.
const MAX_WAITING_SNAPSHOTS: usize = 16;

enum Event {
    Notice(Notice),
    Command(Command),
    Signal(SignalKind),
}

struct Daemon {
    sources: Sources,
    config: Config,
    governor: Governor,
    discovery: Discovery,
    schedule: Schedule,
    outlets: Outlets,
    published: Arc<Mutex<Published>>,
    recent_spending: VecDeque<(Instant, f64)>,
    write_failures: u64,
}

/// Where profiles go.
struct Outlets {
    archivist: Archivist,
    board: Arc<Mutex<Board>>,
    /// By pid: the `attach` that shares its probes.
    guests: BTreeMap<u32, (u64, Sender<Snapshot>)>,
}

pub fn run(sources: Sources, mut options: engine::Options) -> Result<()> {
    let config = sources.read()?;
    options.registry.user_specs.extend(config.fixed.allocators.iter().cloned());
    options.debug_dirs.clone_from(&config.fixed.debug_dirs);
    let (sender, events) = mpsc::channel();
    let forward = |sender: Sender<Event>| move |event| _ = sender.send(event);
    let (signal, notice, command) =
        (forward(sender.clone()), forward(sender.clone()), forward(sender));
    let kinds = [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()];
    signals::forward(&kinds, move |kind| signal(Event::Signal(kind)))?;
    let engine = Engine::start(options, move |it| notice(Event::Notice(it)))?;

    let config::Fixed { listen, state_dir, runtime_dir, .. } = &config.fixed;
    let store = Store::open(state_dir, store::claim_folder(state_dir)?)?;
    let is_shared = runtime_dir.canonicalize().ok() == state_dir.canonicalize().ok();
    let _runtime_lock = (!is_shared).then(|| store::claim_folder(runtime_dir)).transpose()?;
    let board = Arc::new(Mutex::new(Board::default()));
    let published = Arc::new(Mutex::new(Published { at: Instant::now(), pprof_files: None }));
    let address = http::serve(*listen, Arc::clone(&board), Arc::clone(&published))?;
    let server = Server::start(runtime_dir, move |it| command(Event::Command(it)))?;
    let archivist = Archivist::start(store, &config, &board)?;

    let mut daemon = Daemon {
        governor: Governor::new(engine, config.limits)?,
        sources,
        config,
        discovery: Discovery::new(),
        schedule: Schedule::default(),
        outlets: Outlets { archivist, board, guests: BTreeMap::new() },
        published,
        recent_spending: VecDeque::new(),
        write_failures: 0,
    };
    daemon.publish();
    log::info!("ready, serving http://{address}");
    notify(&[NotifyState::Ready]);
    let outcome = daemon.serve(&events);
    notify(&[NotifyState::Stopping]);
    drop(events);
    daemon.stop();
    // An `attach` is still being sent its last profile.
    let deadline = Instant::now() + Duration::from_secs(2);
    while server.has_clients() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(10));
    }
    outcome
}

fn notify(state: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(state) {
        log::warn!("cannot notify systemd: {error}");
    }
}

impl Daemon {
    fn serve(&mut self, events: &mpsc::Receiver<Event>) -> Result<()> {
        let (mut next_step, mut next_publication) = (Instant::now(), Instant::now());
        loop {
            match events.recv_timeout(next_step.saturating_duration_since(Instant::now())) {
                Ok(Event::Notice(notice)) => self.governor.notice(notice),
                Ok(Event::Command(command)) => self.obey(command),
                Ok(Event::Signal(kind)) if kind == SignalKind::hangup() => self.reload(),
                Ok(Event::Signal(_)) => return Ok(()),
                Err(_) => {}
            }
            let now = Instant::now();
            if now >= next_step {
                self.step();
                next_step =
                    Instant::now() + Governor::pause_between_steps(self.governor.members().len());
            }
            if now >= next_publication {
                ensure!(
                    self.outlets.archivist.is_alive() && self.governor.engine.is_alive(),
                    "a thread has failed"
                );
                self.publish();
                notify(&[NotifyState::Watchdog]);
                next_publication = now + PUBLISH_EVERY;
            }
        }
    }

    fn step(&mut self) {
        // First, so that no pid has two images on the board.
        self.collect_ended();
        self.discovery.scan_if_due(&mut self.governor, &self.config);
        self.governor.step();
        self.collect_ended();

        let now = Instant::now();
        let room = MAX_WAITING_SNAPSHOTS.saturating_sub(self.outlets.archivist.waiting());
        let due = self
            .governor
            .members()
            .iter()
            .filter(|(_, it)| self.schedule.is_due(it, self.config.interval, now));
        for pid in Vec::from_iter(due.map(|(&pid, _)| pid).take(room)) {
            if let Ok(profile) = self.snapshot(pid) {
                self.outlets.archivist.send(Task::Store(profile));
            }
        }
    }

    fn collect_ended(&mut self) {
        for ended in self.governor.take_ended() {
            self.discovery.note_end(ended.pid, &ended.profile.snapshot.capture);
            let was_written = self.schedule.forget(ended.pid);
            self.outlets.take(ended, was_written);
        }
    }

    fn snapshot(&mut self, pid: u32) -> Result<Profile> {
        let refusal = self.discovery.known.get(&pid).and_then(|known| known.refusal.as_deref());
        let why = || {
            format!(
                "process {pid} is not profiled: {}",
                refusal.unwrap_or("the daemon knows of none")
            )
        };
        let member = self.governor.member_mut(pid).with_context(why)?;
        ensure!(member.summary.windows > 0, "process {pid} has not had its turn yet");
        self.schedule.note_written(member);
        // Findings of a process that is not yet on the board would be dropped.
        self.outlets.board.lock().unwrap().note_member(member);
        Ok(member.target.snapshot())
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Status(reply) => {
                let budget = self.config.policy.budget.unwrap_or(1.0);
                let _ = reply.send(Status::new(&self.governor, &self.discovery, budget));
            }
            Command::Snapshot(mut pids, reply) => {
                if pids.is_empty() {
                    let probed =
                        self.governor.members().iter().filter(|(_, it)| it.summary.windows > 0);
                    pids.extend(probed.map(|(&pid, _)| pid));
                }
                match pids.into_iter().map(|pid| self.snapshot(pid)).collect() {
                    Ok(profiles) => {
                        self.outlets.archivist.send(Task::StoreAndReply(profiles, reply))
                    }
                    Err(error) => {
                        self.schedule.write_all_again();
                        let _ = reply.send(Err(error));
                    }
                }
            }
            Command::Attach { guest, pids, policy, taken, profiles } => {
                let outcome = self.attach(guest, pids, policy, &profiles);
                if outcome.is_err() {
                    self.detach(guest);
                }
                let _ = taken.send(outcome);
            }
            Command::Peek(pid, reply) => {
                if let Some(member) =
                    self.governor.member_mut(pid).filter(|it| it.summary.windows > 0)
                {
                    self.outlets.archivist.send(Task::Name(member.target.snapshot(), reply));
                }
            }
            Command::Detach { guest } => self.detach(guest),
        }
    }

    fn attach(
        &mut self,
        guest: u64,
        mut pids: Vec<u32>,
        policy: Policy,
        profiles: &Sender<Snapshot>,
    ) -> Result<Vec<u32>> {
        self.collect_ended();
        // It may be too new for a scan to have taken it in.
        pids.iter().for_each(|&pid| self.discovery.examine(pid, &mut self.governor, &self.config));
        pids.retain(|pid| self.governor.members().contains_key(pid));
        for &pid in &pids {
            self.governor.add_guest(pid, policy)?;
            self.outlets.guests.insert(pid, (guest, profiles.clone()));
        }
        Ok(pids)
    }

    fn detach(&mut self, guest: u64) {
        self.collect_ended();
        for (pid, (_, profiles)) in self.outlets.guests.extract_if(.., |_, (id, _)| *id == guest) {
            if let Some(profile) = self.governor.remove_guest(pid) {
                self.outlets.archivist.send(Task::Name(profile, profiles));
            }
        }
    }

    fn reload(&mut self) {
        if let Ok(now) = NotifyState::monotonic_usec_now() {
            notify(&[NotifyState::Reloading, now]);
        }
        match self.sources.read() {
            Ok(mut config) => {
                if config.fixed != self.config.fixed {
                    log::warn!("listen, allocator and the folders change only with a restart");
                    config.fixed = self.config.fixed.clone();
                }
                self.governor.reconfigure(config.limits, config.policy);
                self.discovery.reconsider_all(&mut self.governor, &config);
                self.outlets.archivist.send(Task::Reconfigure(Box::new(config.clone())));
                self.config = config;
                self.collect_ended();
                self.publish();
                log::info!("reloaded");
            }
            Err(error) => log::error!("{error:#}; the old settings stay in force"),
        }
        notify(&[NotifyState::Ready]);
    }

    fn publish(&mut self) {
        let (now, spent_ns, members) =
            (Instant::now(), self.governor.spent_ns(), self.governor.members());
        self.recent_spending.push_back((now, spent_ns));
        while self.recent_spending.pop_front_if(|(time, _)| now - *time > OVERHEAD_SPAN).is_some() {
        }
        let capacity_ns = OVERHEAD_SPAN.as_nanos() as f64 * self.governor.processors as f64;

        let mut board = self.outlets.board.lock().unwrap();
        board.update(members.values());
        let host = &mut board.host;
        host.links = self.governor.engine.link_kind().name();
        host.trap_s = self.governor.costs.trap_ns * 1e-9;
        host.budget = self.config.policy.budget.unwrap_or(1.0);
        host.host_budget = self.config.limits.budget;
        host.overhead = (spent_ns - self.recent_spending[0].1) / capacity_ns;
        host.skipped = self
            .discovery
            .known
            .values()
            .filter(|it| it.info.is_some() && it.refusal.is_some())
            .count();
        if std::mem::replace(&mut self.write_failures, host.write_failures) != host.write_failures {
            self.schedule.write_all_again();
        }
        drop(board);

        let files = members
            .values()
            .map(|it| store::snapshot_file(&self.config.fixed.state_dir, &it.target.info));
        *self.published.lock().unwrap() =
            Published { at: now, pprof_files: self.config.pprof.then(|| files.collect()) };
    }

    fn stop(mut self) {
        let (engine, last) = self.governor.finish();
        drop(engine);
        for ended in last {
            let was_written = self.schedule.forget(ended.pid);
            self.outlets.take(ended, was_written);
        }
        self.outlets.guests.clear();
        self.outlets.archivist.finish();
    }
}

impl Outlets {
    fn take(&mut self, ended: Ended, was_written: bool) {
        let Ended { pid, summary, profile, guests_profile } = ended;
        self.board.lock().unwrap().note_end(&profile.snapshot.process, &summary);
        if let (Some((_, guest)), Some(profile)) = (self.guests.remove(&pid), guests_profile) {
            self.archivist.send(Task::Name(profile, guest));
        }
        if was_written || !profile.snapshot.is_empty() {
            self.archivist.send(Task::Store(profile));
        }
    }
}
