//! The thread that symbolizes and stores profiles, so that no disk holds up the governor.

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::config::Config;
use super::metrics::Board;
use super::store::Store;
use profiler_profile::os;
use profiler_profile::snapshot::{Ending, Snapshot, View};
use profiler_profile::symbolize::Profile;
use profiler_profile::symbolize::Symbolizer;

/// How soon a build's merged profile follows a change.
const MERGE_AFTER: Duration = Duration::from_secs(5);
const WARN_EVERY: Duration = Duration::from_secs(60);

/// Past this many, a process's last profile is dropped and counted.
const MAX_WAITING: usize = 1024;

const NICENESS: i32 = 5;

pub enum Task {
    Store(Profile),
    /// Answered with the folders, once these and their builds are written.
    StoreAndReply(Vec<Profile>, Sender<Result<Vec<PathBuf>>>),
    /// For an `attach`, which stores it itself.
    Name(Profile, Sender<Snapshot>),
    Reconfigure(Box<Config>),
}

pub struct Archivist {
    tasks: Sender<Task>,
    waiting: Arc<AtomicUsize>,
    board: Arc<Mutex<Board>>,
    thread: JoinHandle<()>,
}

impl Archivist {
    pub fn start(store: Store, config: &Config, board: &Arc<Mutex<Board>>) -> Result<Self> {
        let ((tasks, queue), waiting) = (mpsc::channel(), Arc::new(AtomicUsize::new(0)));
        let desk = Desk {
            store,
            symbolizer: Symbolizer::new(config.fixed.debug_dirs.clone()),
            config: config.clone(),
            board: Arc::clone(board),
            merge_due: Some(Instant::now()),
            expiry_due: Instant::now(),
            warning_due: Instant::now(),
        };
        let thread = thread::Builder::new().name("store".into()).spawn({
            let waiting = Arc::clone(&waiting);
            move || desk.work(&queue, &waiting)
        })?;
        Ok(Self { tasks, waiting, board: Arc::clone(board), thread })
    }

    pub fn waiting(&self) -> usize {
        self.waiting.load(Relaxed)
    }

    pub fn is_alive(&self) -> bool {
        !self.thread.is_finished()
    }

    pub fn send(&self, task: Task) {
        if matches!(task, Task::Store(_)) && self.waiting() >= MAX_WAITING {
            self.board.lock().unwrap().host.write_failures += 1;
            return;
        }
        self.waiting.fetch_add(1, Relaxed);
        // The daemon ends when it finds this thread dead.
        let _ = self.tasks.send(task);
    }

    /// Returns when everything is written.
    pub fn finish(self) {
        drop(self.tasks);
        let _ = self.thread.join();
    }
}

struct Desk {
    store: Store,
    symbolizer: Symbolizer,
    config: Config,
    board: Arc<Mutex<Board>>,
    merge_due: Option<Instant>,
    expiry_due: Instant,
    warning_due: Instant,
}

impl Desk {
    fn work(mut self, queue: &mpsc::Receiver<Task>, waiting: &AtomicUsize) {
        os::set_thread_niceness(NICENESS);
        loop {
            match queue.recv_timeout(Duration::from_millis(500)) {
                Ok(task) => {
                    self.carry_out(task);
                    waiting.fetch_sub(1, Relaxed);
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return drop(self.merge_builds()),
            }
            let now = Instant::now();
            if self.merge_due.take_if(|due| *due <= now).is_some() {
                let _counted = self.merge_builds();
            }
            if self.expiry_due <= now {
                let bytes = self.store.expire(self.config.retention);
                self.board.lock().unwrap().host.store_bytes = bytes;
                self.expiry_due = now + self.config.interval.min(Duration::from_secs(60));
                os::release_free_memory();
            }
        }
    }

    fn carry_out(&mut self, task: Task) {
        match task {
            Task::Store(profile) => drop(self.write(profile)),
            Task::StoreAndReply(profiles, reply) => {
                let written: Vec<_> =
                    profiles.into_iter().map(|profile| self.write(profile)).collect();
                let merged = self.merge_builds();
                let _ = reply.send(merged.and(written.into_iter().collect()));
            }
            Task::Name(profile, guest) => drop(guest.send(profile.named(&mut self.symbolizer))),
            Task::Reconfigure(config) => (self.config, self.expiry_due) = (*config, Instant::now()),
        }
    }

    fn write(&mut self, profile: Profile) -> Result<PathBuf> {
        let snapshot = profile.named(&mut self.symbolizer);
        if snapshot.capture.ending == Ending::Running {
            let findings = super::metrics::Findings::of(&View::new(&snapshot));
            self.board.lock().unwrap().note_findings(&snapshot.process, findings);
        }
        // Many processes of one build are merged once an interval, not once for each.
        let wait = match snapshot.capture.ending {
            Ending::Running => self.config.interval / 2,
            _ => self.config.interval.min(MERGE_AFTER),
        };
        let due = Instant::now() + wait;
        self.merge_due = Some(self.merge_due.map_or(due, |earlier| earlier.min(due)));
        let written = self.store.write(&snapshot).map(|written| written.folder);
        self.count_failure(written)
    }

    fn merge_builds(&mut self) -> Result<()> {
        let merged = self.store.merge_builds(self.config.policy.method.cold_rule);
        self.count_failure(merged)
    }

    fn count_failure<T>(&mut self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|error| {
            self.board.lock().unwrap().host.write_failures += 1;
            if self.warning_due <= Instant::now() {
                self.warning_due = Instant::now() + WARN_EVERY;
                log::error!("{error:#}; earlier files are kept, and profiling goes on");
            }
        })
    }
}
