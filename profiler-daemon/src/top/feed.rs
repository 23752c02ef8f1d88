//! Fetches what is shown, on a thread of its own, so that the keys never wait.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use profiler_profile::report::reading::Heap;
use profiler_profile::snapshot::{Snapshot, WrapperNames};
use profiler_profile::symbolize::Symbolizer;
use profiler_profile::terminal::wording::escaped;

use super::own_session::Requests;
use crate::daemon::control::Client;
use crate::daemon::status::Process;

/// The pause after reading a heap is at least this many times as long as the reading.
const REST_FACTOR: u32 = 4;

/// How soon a heap is asked for again that is not there yet.
const RETRY_AFTER: Duration = Duration::from_millis(250);

/// After this long without an answer from the daemon, `top` probes the named processes itself.
const FIRST_ANSWER_TIME: Duration = Duration::from_millis(1500);

/// After this long, the screen says that the daemon does not answer.
const ANSWER_TIME: Duration = Duration::from_secs(3);

pub struct Update {
    pub processes: Vec<Process>,
    /// The watched process, with its heap or the reason that there is none.
    pub watched: Option<(u32, Result<Heap>)>,
}

pub enum Feed {
    /// Shows all of the daemon's processes if `pids` is empty.
    Daemon {
        runtime_dir: PathBuf,
        pids: Vec<u32>,
    },
    Own {
        requests: Requests,
        symbolizer: Box<Symbolizer>,
        ended: BTreeMap<u32, Snapshot>,
    },
}

impl Feed {
    /// Fails unless a daemon runs there, and soon answers that it has all of `pids`.
    pub fn daemon(runtime_dir: &Path, pids: &[u32]) -> Result<Self> {
        let client = Client::connect(runtime_dir)?;
        if !pids.is_empty() {
            ensure!(client.shares_pids(), "the daemon is in another PID namespace");
            let processes = profiled_by_daemon(runtime_dir, pids, FIRST_ANSWER_TIME)?;
            ensure!(processes.len() == pids.len(), "the daemon does not have them all");
        }
        Ok(Self::Daemon { runtime_dir: runtime_dir.to_owned(), pids: pids.to_owned() })
    }

    pub fn own(requests: Requests, symbolizer: Symbolizer) -> Self {
        Self::Own { requests, symbolizer: symbolizer.into(), ended: BTreeMap::new() }
    }

    pub(super) fn describe(&self) -> String {
        match self {
            Self::Daemon { runtime_dir, .. } => {
                format!("the daemon at {}", escaped(&runtime_dir.to_string_lossy()))
            }
            Self::Own { .. } => "probing until you quit".to_owned(),
        }
    }

    /// Gives a channel that chooses the process whose heap is read.
    pub(super) fn start(
        mut self,
        mut watched: Option<u32>,
        interval: Duration,
        wrappers: WrapperNames,
        deliver: impl Fn(Result<Update>) + Send + 'static,
    ) -> Result<Sender<Option<u32>>> {
        let (watch, choices) = mpsc::channel();
        thread::Builder::new().name("feed".into()).spawn(move || {
            // The list of processes comes at once and at every interval, however long a heap takes.
            deliver(self.read(None, &wrappers));
            let mut heap_due = Instant::now();
            loop {
                let start = Instant::now();
                let update = self.read(watched.filter(|_| heap_due <= start), &wrappers);
                let pause = match update.as_ref().map(|it| &it.watched) {
                    Ok(Some((_, Err(_)))) | Err(_) => interval.min(RETRY_AFTER),
                    Ok(_) => interval,
                };
                if let Ok(Update { watched: Some((_, Ok(_))), .. }) = update {
                    heap_due = Instant::now() + start.elapsed() * REST_FACTOR;
                }
                deliver(update);
                match choices.recv_timeout(pause) {
                    Ok(choice) => {
                        (watched, heap_due) = (choices.try_iter().last().unwrap_or(choice), start)
                    }
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        })?;
        Ok(watch)
    }

    fn read(&mut self, watched: Option<u32>, wrappers: &WrapperNames) -> Result<Update> {
        let heap_of = |snapshot: &mut Snapshot| {
            snapshot.capture.wrappers.extend(wrappers);
            Heap::of(snapshot)
        };
        match self {
            Self::Daemon { runtime_dir, pids } => {
                let heap = |pid| Ok(heap_of(&mut Client::connect(runtime_dir)?.peek(pid)?));
                let processes = profiled_by_daemon(runtime_dir, pids, ANSWER_TIME)?;
                Ok(Update { processes, watched: watched.map(|pid| (pid, heap(pid))) })
            }
            Self::Own { requests, symbolizer, ended } => {
                let answer = requests.ask(watched)?;
                for profile in answer.ended {
                    ended.insert(profile.snapshot.process.pid, profile.symbolized(symbolizer));
                }
                let mut running =
                    answer.snapshot.and_then(|it| it.take()).map(|it| it.symbolized(symbolizer));
                let mut heap = |pid| match running.as_mut().or(ended.get_mut(&pid)) {
                    Some(snapshot) => Ok(heap_of(snapshot)),
                    None => bail!("process {pid} has not been probed yet"),
                };
                let watched = watched.map(|pid| (pid, heap(pid)));
                Ok(Update { processes: answer.processes, watched })
            }
        }
    }
}

fn profiled_by_daemon(runtime_dir: &Path, pids: &[u32], time: Duration) -> Result<Vec<Process>> {
    let mut status = Client::connect(runtime_dir)?.status(time)?;
    let is_wanted = |pid| pids.is_empty() || pids.contains(&pid);
    status.processes.retain(|process| process.windows.is_some() && is_wanted(process.pid));
    Ok(status.processes)
}
