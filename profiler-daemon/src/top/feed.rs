//! Fetches what is shown, on a thread of its own, so that the keys never wait.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::probing::Reader;
use crate::daemon::control::Client;
use crate::daemon::status::Process;
use profiler_profile::report::reading::Heap;
use profiler_profile::snapshot::Snapshot;
use profiler_profile::symbolize::Symbolizer;
use profiler_profile::terminal::wording::escaped;

/// The rest after a reading is at least this many times as long as the reading.
const REST_FACTOR: u32 = 4;

pub struct Update {
    pub processes: Vec<Process>,
    /// The watched process, with its heap or the reason that there is none.
    pub watched: Option<(u32, Result<Heap>)>,
}

pub enum Source {
    /// All of its processes, where none is named.
    Daemon {
        runtime_dir: PathBuf,
        pids: Vec<u32>,
    },
    Own {
        reader: Reader,
        symbolizer: Box<Symbolizer>,
        ended: BTreeMap<u32, Snapshot>,
    },
}

impl Source {
    /// Fails unless a daemon answers there, and has all of `pids`.
    pub fn daemon(runtime_dir: &Path, pids: &[u32]) -> Result<Self> {
        if !pids.is_empty() && !Client::connect(runtime_dir)?.shares_pids() {
            bail!("the daemon is in another PID namespace");
        }
        let processes = profiled_by_daemon(runtime_dir, pids)?;
        if processes.len() < pids.len() {
            bail!("the daemon does not have them all");
        }
        Ok(Self::Daemon { runtime_dir: runtime_dir.to_owned(), pids: pids.to_owned() })
    }

    pub fn own(reader: Reader, symbolizer: Symbolizer) -> Self {
        Self::Own { reader, symbolizer: symbolizer.into(), ended: BTreeMap::new() }
    }

    pub(super) fn describe(&self) -> String {
        match self {
            Self::Daemon { runtime_dir, .. } => {
                format!("the daemon at {}", escaped(&runtime_dir.to_string_lossy()))
            }
            Self::Own { .. } => "probing until you quit".to_owned(),
        }
    }

    /// Returns the way to choose the process whose heap is read.
    pub(super) fn start(
        mut self,
        mut watched: Option<u32>,
        interval: Duration,
        deliver: impl Fn(Result<Update>) + Send + 'static,
    ) -> Result<Sender<Option<u32>>> {
        let (watch, choices) = mpsc::channel();
        thread::Builder::new().name("feed".into()).spawn(move || {
            loop {
                let start = Instant::now();
                deliver(self.read(watched));
                match choices.recv_timeout(interval.max(start.elapsed() * REST_FACTOR)) {
                    Ok(choice) => watched = choices.try_iter().last().unwrap_or(choice),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        })?;
        Ok(watch)
    }

    fn read(&mut self, watched: Option<u32>) -> Result<Update> {
        match self {
            Self::Daemon { runtime_dir, pids } => {
                let heap = |pid| Ok(Heap::of(&Client::connect(runtime_dir)?.peek(pid)?));
                let processes = profiled_by_daemon(runtime_dir, pids)?;
                Ok(Update { processes, watched: watched.map(|pid| (pid, heap(pid))) })
            }
            Self::Own { reader, symbolizer, ended } => {
                let reading = reader.read(watched)?;
                ended.extend(
                    reading.ended.into_iter().map(|it| (it.pid, it.profile.named(symbolizer))),
                );
                let running = reading.profile.map(|profile| profile.named(symbolizer));
                let heap = |pid| match running.as_ref().or(ended.get(&pid)) {
                    Some(snapshot) => Ok(Heap::of(snapshot)),
                    None => bail!("process {pid} has not been probed yet"),
                };
                Ok(Update {
                    processes: reading.processes,
                    watched: watched.map(|pid| (pid, heap(pid))),
                })
            }
        }
    }
}

fn profiled_by_daemon(runtime_dir: &Path, pids: &[u32]) -> Result<Vec<Process>> {
    let mut status = Client::connect(runtime_dir)?.status()?;
    let is_wanted = |pid| pids.is_empty() || pids.contains(&pid);
    status.processes.retain(|process| process.windows.is_some() && is_wanted(process.pid));
    Ok(status.processes)
}
