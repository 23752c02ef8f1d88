//! The sink that symbolizes and stores profiles, merges each build's, and deletes old ones.

use std::path::PathBuf;
use std::sync::mpsc::{RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use profiler_capture::SnapshotHandle;
use profiler_profile::history::Time;
use profiler_profile::os;
use profiler_profile::snapshot::{Ending, View};
use profiler_profile::symbolize::{Profile, Symbolizer};

use super::config::Config;
use super::metrics::{Registry, SiteMetrics};
use super::otlp;
use super::store::{Backlog, Store};
use crate::sink::{Jobs, Sink};

/// How soon a build's merged profile follows the end of one of its processes.
const MERGE_AFTER: Duration = Duration::from_secs(5);
/// After a failure, the wait is at least this long, and this many times as long as the attempt.
const RETRY_AFTER: Duration = Duration::from_secs(2);
const RETRY_WAIT_PER_ATTEMPT: u32 = 20;
const WARN_EVERY: Duration = Duration::from_secs(60);

const NICENESS: i32 = 5;

/// A running process's snapshot is taken only when the writer is ready for it, so only one of them
/// is ever in memory.
pub enum Job {
    Periodic(Arc<SnapshotHandle>),
    /// Answered with the folders, once these and their builds are written.
    Requested(Vec<Arc<SnapshotHandle>>, Sender<Result<Vec<PathBuf>>>),
    Last(Box<Profile>),
    Reconfigure(Box<Config>),
}

struct StoreWriter {
    store: Store,
    backlog: Backlog,
    symbolizer: Symbolizer,
    otlp: otlp::Encoder,
    config: Config,
    metrics: Arc<Mutex<Registry>>,
    merge_due: Option<Instant>,
    retry_due: Instant,
    has_stale_files: bool,
    expiry_due: Instant,
    warning_due: Instant,
}

pub fn start(
    store: Store,
    otlp: otlp::Encoder,
    config: &Config,
    metrics: &Arc<Mutex<Registry>>,
) -> Result<Sink<Job>> {
    let (config, metrics) = (config.clone(), Arc::clone(metrics));
    Ok(Sink::start("store", move |jobs| {
        let writer = StoreWriter {
            store,
            backlog: Backlog::open(&config.fixed.runtime_dir, jobs.queued_bytes.clone()),
            symbolizer: Symbolizer::new(config.fixed.debug_dirs.clone()),
            otlp,
            config,
            metrics,
            merge_due: Some(Instant::now()),
            retry_due: Instant::now(),
            has_stale_files: true,
            expiry_due: Instant::now(),
            warning_due: Instant::now(),
        };
        writer.run(jobs);
    })?)
}

impl StoreWriter {
    fn run(mut self, mut jobs: Jobs<Job>) {
        os::set_thread_niceness(NICENESS);
        self.store.watch_for_unseen_exits();
        self.backlog.names().for_each(|name| self.store.expect_last_profile(name));
        loop {
            match jobs.next_within(Duration::from_millis(500)) {
                Ok(Job::Periodic(handle)) => drop(handle.take().map(|it| self.write(it))),
                Ok(Job::Requested(handles, reply)) => {
                    // One that has ended meanwhile has its last profile further back in the queue.
                    let profiles = handles.iter().filter_map(|handle| handle.take());
                    let mut written = Vec::from_iter(profiles.map(|profile| self.write(profile)));
                    if written.is_empty() && !handles.is_empty() {
                        written.push(Err(anyhow!(
                            "the process has just ended; its last profile is being stored"
                        )));
                    }
                    let _ = reply.send(self.merge_builds().and(written.into_iter().collect()));
                }
                Ok(Job::Last(profile)) => drop(self.write(*profile)),
                Ok(Job::Reconfigure(config)) => {
                    if config.merge_users != self.config.merge_users {
                        self.store.reconsider_builds();
                        self.merge_by(Instant::now());
                    }
                    (self.config, self.expiry_due) = (*config, Instant::now());
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return self.finish(),
            }
            let now = Instant::now();
            if self.retry_due <= now && self.catch_up().is_err() {
                self.retry_due = next_attempt(now);
            }
            if self.merge_due.take_if(|due| *due <= now).is_some() {
                let _counted = self.merge_builds();
            }
            if self.expiry_due <= now {
                let bytes = self.store.expire(self.config.retention, Time::now());
                self.metrics.lock().unwrap().host.store_bytes = bytes;
                self.expiry_due = now + self.config.interval.min(Duration::from_secs(60));
                os::release_free_memory();
            }
        }
    }

    fn write(&mut self, mut profile: Profile) -> Result<PathBuf> {
        self.store.follow_clock(&mut profile.snapshot, os::unix_ns());
        let mut snapshot = profile.symbolized(&mut self.symbolizer);
        snapshot.capture.wrappers.clone_from(&self.config.wrappers);
        self.store.follow_dropped_root(&mut snapshot);
        if snapshot.capture.ending == Ending::Running {
            let sites = SiteMetrics::of(&View::new(&snapshot));
            self.metrics.lock().unwrap().note_sites(&snapshot.process, sites);
        }
        let written = self.store.write(&snapshot).map(|written| written.folder);
        // A running process has a newer profile by the time that there is room.
        if written.is_err() && snapshot.capture.ending != Ending::Running {
            self.backlog.push(&snapshot);
        }
        // Many processes of one build are merged once an interval, not once for each.
        let wait = match snapshot.capture.ending {
            Ending::Running => self.config.interval / 2,
            _ => self.config.interval.min(MERGE_AFTER),
        };
        self.merge_by(Instant::now() + wait);
        self.otlp.export(snapshot);
        self.count_failure(written)
    }

    /// Writes what could not be written before, up to the first failure.
    fn catch_up(&mut self) -> Result<()> {
        for _ in 0..self.backlog.names().count() {
            let written = self.backlog.retry_first(|it| self.store.write(it).map(drop));
            self.count_failure(written)?;
            self.merge_by(Instant::now());
        }
        if self.has_stale_files {
            let restored = self.store.restore_derived_files();
            self.count_failure(restored)?;
            self.has_stale_files = false;
        }
        Ok(())
    }

    fn finish(mut self) {
        // The runtime directory does not outlive the reboot that may follow.
        if self.catch_up().is_err() {
            for _ in 0..self.backlog.names().count() {
                let _kept = self.backlog.retry_first(|it| self.store.write_making_room(it));
            }
        }
        let _counted = self.merge_builds();
        self.backlog.close();
    }

    fn merge_by(&mut self, due: Instant) {
        self.merge_due = Some(self.merge_due.map_or(due, |earlier| earlier.min(due)));
    }

    fn merge_builds(&mut self) -> Result<()> {
        let start = Instant::now();
        let merged =
            self.store.merge_builds(self.config.policy.config.cold_rule, &self.config.merge_users);
        self.count_failure(merged).inspect_err(|_| self.merge_by(next_attempt(start)))
    }

    fn count_failure<T>(&mut self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|error| {
            self.metrics.lock().unwrap().host.write_failures += 1;
            if self.warning_due <= Instant::now() {
                self.warning_due = Instant::now() + WARN_EVERY;
                log::error!("{error:#}; earlier files are kept, and profiling goes on");
            }
        })
    }
}

fn next_attempt(failed_start: Instant) -> Instant {
    Instant::now() + RETRY_AFTER.max(failed_start.elapsed() * RETRY_WAIT_PER_ATTEMPT)
}
