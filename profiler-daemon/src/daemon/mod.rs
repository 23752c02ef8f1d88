//! The always-on front end. It finds processes, stores their profiles, and serves metrics and clients.

mod clients;
pub mod config;
pub mod control;
mod discovery;
mod http;
mod listing;
mod metrics;
mod otlp;
mod schedule;
mod selection;
pub mod status;
pub mod store;
mod store_writer;

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use profiler_capture::session::{self, Ended, Frontend, Session};
use profiler_capture::wake::Waker;
use profiler_capture::{Role, SnapshotHandle};
use sd_notify::NotifyState;

use crate::signals;
use crate::sink::{self, Sink};
use clients::Clients;
use config::{Config, Sources};
use control::{Command, Server};
use discovery::Discovery;
use http::Published;
use metrics::Registry;
use schedule::Schedule;
use status::Status;
use store::Store;
use store_writer::Job;

/// The metrics are brought up to date, and due profiles queued, once in this long for each process.
const PUBLISH_FOR_EACH: Duration = Duration::from_millis(4);
const PUBLISH_EVERY: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(5)];
const OVERHEAD_SPAN: Duration = Duration::from_secs(60);

/// The pprof endpoint serves a process for this long after its end, so that a scraper gets its last
/// allocations.
const SERVE_ENDED_FOR: Duration = Duration::from_secs(120);

/// A reload waits until no further SIGHUP has come for this long, but no longer than the limit.
const RELOAD_AFTER_QUIET: Duration = Duration::from_millis(100);
const MAX_RELOAD_DELAY: Duration = Duration::from_secs(10);

enum Message {
    Command(Command),
    Signal(i32, Instant),
}

struct Daemon {
    messages: Receiver<Message>,
    sources: Sources,
    config: Config,
    /// When the first and the last SIGHUP since the last reload came.
    hangups: Option<(Instant, Instant)>,
    discovery: Discovery,
    schedule: Schedule,
    store_writer: Sink<Job>,
    exporter: otlp::Exporter,
    clients: Clients,
    metrics: Arc<Mutex<Registry>>,
    published: Arc<Mutex<Published>>,
    next_publication: Instant,
    next_queuing: Instant,
    recent_spending: VecDeque<(Instant, f64)>,
    /// The snapshot files of processes that have ended, and when they did.
    ended_files: VecDeque<(Instant, PathBuf)>,
    write_failures: u64,
}

pub fn run(sources: Sources, mut options: session::Options) -> Result<()> {
    let config = sources.read()?;
    options.registry.user_specs.extend(config.fixed.allocators.iter().cloned());
    options.debug_dirs.clone_from(&config.fixed.debug_dirs);
    options.registry.debug_symbols =
        profiler_profile::symbolize::DebugSymbols::new(options.debug_dirs.clone());
    options.labels.clone_from(&config.fixed.labels);
    // Saved events would hold copies of other programs' stacks.
    options.save_events = None;
    let waker = Waker::new()?;
    let (sender, messages) = waker.channel();
    let commands = sender.clone();
    signals::forward(&[libc::SIGTERM, libc::SIGINT, libc::SIGHUP], move |signal| {
        sender.send(Message::Signal(signal, Instant::now()))
    })?;
    let mut session = Session::start(options, Some(config.limits), &waker)?;

    let config::Fixed { listen, state_dir, runtime_dir, debug_dirs, .. } = &config.fixed;
    let store = Store::open(state_dir, store::lock_folder(state_dir)?)?;
    let is_shared = runtime_dir.canonicalize().ok() == state_dir.canonicalize().ok();
    let _runtime_lock = (!is_shared).then(|| store::lock_folder(runtime_dir)).transpose()?;
    let (exporter, encoder) = otlp::start(state_dir, &config)?;
    let metrics = Arc::new(Mutex::new(Registry::new(&config.fixed.group_by)));
    metrics::sharing::start(&metrics)?;
    let published = Arc::new(Mutex::new(Published { at: Instant::now(), pprof_files: None }));
    let address = http::serve(*listen, Arc::clone(&metrics), Arc::clone(&published))?;
    let server = Server::start(runtime_dir, move |it| commands.send(Message::Command(it)))?;

    let mut daemon = Daemon {
        store_writer: store_writer::start(store, encoder, &config, &metrics)?,
        exporter,
        clients: Clients::start(debug_dirs.clone(), &config.wrappers)?,
        messages,
        sources,
        config,
        hangups: None,
        discovery: Discovery::new(),
        schedule: Schedule::default(),
        metrics,
        published,
        next_publication: Instant::now(),
        next_queuing: Instant::now(),
        recent_spending: VecDeque::new(),
        ended_files: VecDeque::new(),
        write_failures: 0,
    };
    daemon.publish(&session);
    log::info!("ready, serving http://{address}");
    notify(&[NotifyState::Ready]);
    let outcome = session.run(&mut daemon);
    notify(&[NotifyState::Stopping]);
    session.finish().0.into_iter().for_each(|ended| daemon.ended(ended));
    drop(daemon.messages);
    daemon.clients.finish();
    daemon.store_writer.finish();
    daemon.exporter.finish();
    // An `attach` may still be receiving its last profile.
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

impl Frontend for Daemon {
    fn poll(&mut self, session: &mut Session) -> Result<ControlFlow<()>> {
        // Messages that come meanwhile wait, or a busy client could keep the loop from its steps.
        for message in Vec::from_iter(self.messages.try_iter()) {
            match message {
                Message::Command(command) => self.obey(command, session),
                Message::Signal(libc::SIGHUP, at) => self.hangups.get_or_insert((at, at)).1 = at,
                Message::Signal(..) => return Ok(ControlFlow::Break(())),
            }
        }
        self.clients.answer_attaches(session);
        let now = Instant::now();
        let is_due = |&mut (first, last): &mut (Instant, Instant)| {
            now - last >= RELOAD_AFTER_QUIET || now - first >= MAX_RELOAD_DELAY
        };
        if self.hangups.take_if(is_due).is_some() {
            self.reload(session);
        }
        // Each new process will leave a last profile, and those are never dropped.
        let has_scanned =
            self.discovery.scan_if_due(session, &self.config, !self.store_writer.is_full());
        if has_scanned && now >= self.next_queuing {
            self.queue_due_snapshots(session, now);
        }
        if now >= self.next_publication {
            self.publish(session);
            notify(&[NotifyState::Watchdog]);
        }
        Ok(ControlFlow::Continue(()))
    }

    fn ended(&mut self, Ended { role, summary, profile }: Ended) {
        if role == Role::Secondary {
            return self.clients.ended(profile);
        }
        let (snapshot, pid) = (&profile.snapshot, profile.snapshot.process.pid);
        self.discovery.note_end(pid, &snapshot.capture);
        self.metrics.lock().unwrap().note_end(&snapshot.process, &summary);
        if self.schedule.forget(pid) || !snapshot.is_empty() {
            let file = store::snapshot_file(&self.config.fixed.state_dir, &snapshot.process);
            self.ended_files.push_back((Instant::now(), file));
            let bytes = sink::bytes_of(snapshot);
            self.store_writer.send(Job::Last(profile.into()), bytes);
        }
    }
}

impl Daemon {
    fn time_to_visit_all(&self) -> Duration {
        PUBLISH_FOR_EACH * self.discovery.known.len() as u32
    }

    fn queue_due_snapshots(&mut self, session: &mut Session, now: Instant) {
        self.next_queuing = now + self.time_to_visit_all().min(self.config.interval / 10);
        let targets = session.processes().map(|process| process.target);
        let due = targets.filter(|it| self.schedule.is_due(it, self.config.interval, now));
        for pid in Vec::from_iter(due.map(|target| target.info.pid)) {
            if let Ok(handle) = self.snapshot(session, pid) {
                self.store_writer.send(Job::Periodic(handle), 0);
            }
        }
    }

    fn snapshot(&mut self, session: &mut Session, pid: u32) -> Result<Arc<SnapshotHandle>> {
        let refusal = self.discovery.known.get(&pid).and_then(|known| known.refusal.as_deref());
        let why = refusal.unwrap_or("the daemon knows of none");
        let target =
            session.target(pid).with_context(|| format!("process {pid} is not profiled: {why}"))?;
        let handle =
            target.snapshot().with_context(|| format!("process {pid} has not been probed yet"))?;
        let handle = Arc::new(handle);
        self.schedule.note_queued(target, &handle);
        // The sites of a process that the registry does not know yet would be dropped.
        self.metrics.lock().unwrap().count(&target.info, &target.summary);
        Ok(handle)
    }

    fn obey(&mut self, command: Command, session: &mut Session) {
        match command {
            Command::Status(reply) => {
                session.refresh_summaries();
                let budget = self.config.policy.budget.unwrap_or(1.0);
                let _ = reply.send(Status::new(
                    session,
                    &self.discovery,
                    budget,
                    self.exporter.report(),
                ));
            }
            Command::Snapshot(mut pids, reply) => {
                if pids.is_empty() {
                    let probed = session.processes().filter(|it| it.target.windows > 0);
                    pids.extend(probed.map(|it| it.target.info.pid));
                }
                match pids.into_iter().map(|pid| self.snapshot(session, pid)).collect() {
                    Ok(handles) => self.store_writer.send(Job::Requested(handles, reply), 0),
                    Err(error) => {
                        self.schedule.write_all_again();
                        let _ = reply.send(Err(error));
                    }
                }
            }
            Command::Peek(pid, reply) => {
                _ = session.watch(pid).map(|it| self.clients.peek(it, reply))
            }
            Command::Attach { connection, mut pids, policy, taken, profiles } => {
                // It may be too new for a scan to have admitted it.
                pids.iter().for_each(|&pid| self.discovery.examine(pid, session, &self.config));
                pids.retain(|&pid| session.target(pid).is_some());
                self.clients.attach(session, connection, (pids, policy), taken, &profiles);
            }
            Command::Pause { connection, is_paused } => {
                self.clients.pause(session, connection, is_paused)
            }
            Command::Detach { connection } => self.clients.detach(session, connection),
        }
    }

    fn reload(&mut self, session: &mut Session) {
        if let Ok(now) = NotifyState::monotonic_usec_now() {
            notify(&[NotifyState::Reloading, now]);
        }
        match self.sources.read().and_then(|it| self.exporter.configure(&it).map(|()| it)) {
            Ok(mut config) => {
                if config.fixed != self.config.fixed {
                    log::warn!(
                        "listen, allocator, label, group_by and the folders change only with a restart"
                    );
                    config.fixed = self.config.fixed.clone();
                }
                session.reconfigure(config.limits, config.policy);
                self.discovery.reconsider_all(session, &config);
                self.clients.reconfigure(&config.wrappers);
                let job = Job::Reconfigure(config.clone().into());
                self.store_writer.send(job, size_of::<Config>());
                self.config = config;
                self.publish(session);
                log::info!("reloaded");
            }
            Err(error) => log::error!("{error:#}; the old settings stay in force"),
        }
        notify(&[NotifyState::Ready]);
    }

    fn publish(&mut self, session: &Session) {
        let (now, spent_ns) = (Instant::now(), session.spent_ns_per_processor());
        let [least, most] = PUBLISH_EVERY;
        self.next_publication = now + self.time_to_visit_all().clamp(least, most);
        self.recent_spending.push_back((now, spent_ns));
        while self.recent_spending.pop_front_if(|it| now - it.0 > OVERHEAD_SPAN).is_some() {}

        let mut metrics = self.metrics.lock().unwrap();
        metrics.update(session.processes());
        let (host, known) = (&mut metrics.host, self.discovery.known.values());
        host.links = session.link_kind().name();
        host.otlp = self.exporter.report();
        host.trap_s = session.costs().trap_ns * 1e-9;
        host.budget = self.config.policy.budget.unwrap_or(1.0);
        host.host_budget = self.config.limits.budget;
        host.overhead = (spent_ns - self.recent_spending[0].1) / OVERHEAD_SPAN.as_nanos() as f64;
        host.skipped = known.filter(|it| it.info.is_some() && it.refusal.is_some()).count();
        if std::mem::replace(&mut self.write_failures, host.write_failures) != host.write_failures {
            self.schedule.write_all_again();
        }
        drop(metrics);

        let state_dir = &self.config.fixed.state_dir;
        let files = session.processes().map(|it| store::snapshot_file(state_dir, &it.target.info));
        while self.ended_files.pop_front_if(|it| now - it.0 > SERVE_ENDED_FOR).is_some() {}
        let files = files.chain(self.ended_files.iter().map(|(_, file)| file.clone()));
        *self.published.lock().unwrap() =
            Published { at: now, pprof_files: self.config.pprof.then(|| files.collect()) };
    }
}
