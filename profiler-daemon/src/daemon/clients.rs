//! Serves `top` and `attach`. Their profiles have a sink of their own, so they never wait for the disk.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use profiler_capture::session::Session;
use profiler_capture::{Policy, SnapshotHandle};
use profiler_profile::snapshot::{Snapshot, WrapperNames};
use profiler_profile::symbolize::{Profile, Symbolizer};

use crate::sink::{self, Jobs, Sink};

/// Takes the pids that an attach records through the daemon.
type Answer = Sender<Result<Vec<u32>>>;

enum Job {
    Running(SnapshotHandle),
    Last(Box<Profile>),
}

pub struct Clients {
    sink: Sink<(Job, Sender<Snapshot>)>,
    wrappers: Arc<Mutex<WrapperNames>>,
    /// By pid: the connection of the `attach` that records it, its policy, and where its profile goes.
    secondaries: BTreeMap<u32, (u64, Policy, Sender<Snapshot>)>,
    /// The attaches that are answered once their processes are probed.
    unanswered: Vec<(Vec<u32>, Answer)>,
}

impl Clients {
    pub fn start(debug_dirs: Vec<PathBuf>, wrappers: &WrapperNames) -> Result<Self> {
        let wrappers = Arc::new(Mutex::new(wrappers.clone()));
        let current = Arc::clone(&wrappers);
        let sink = Sink::start("clients", move |jobs: Jobs<(Job, Sender<Snapshot>)>| {
            let mut symbolizer = Symbolizer::new(debug_dirs);
            for (job, reply) in jobs {
                let profile = match job {
                    Job::Running(handle) => handle.take(),
                    Job::Last(profile) => Some(*profile),
                };
                let Some(profile) = profile else { continue };
                let mut snapshot = profile.symbolized(&mut symbolizer);
                snapshot.capture.wrappers.clone_from(&current.lock().unwrap());
                let _ = reply.send(snapshot);
            }
        })?;
        Ok(Self { sink, wrappers, secondaries: BTreeMap::new(), unanswered: Vec::new() })
    }

    pub fn reconfigure(&self, wrappers: &WrapperNames) {
        self.wrappers.lock().unwrap().clone_from(wrappers);
    }

    /// Each connection waits for its answer, so there are never more of these than connections.
    pub fn peek(&self, handle: SnapshotHandle, reply: Sender<Snapshot>) {
        self.sink.send((Job::Running(handle), reply), 0);
    }

    pub fn attach(
        &mut self,
        session: &mut Session,
        connection: u64,
        (pids, policy): (Vec<u32>, Policy),
        answer: Answer,
        profiles: &Sender<Snapshot>,
    ) {
        let started = pids.iter().try_for_each(|&pid| {
            let is_free = !self.secondaries.contains_key(&pid);
            ensure!(is_free, "another `memprofd attach` has process {pid}; wait for it to leave");
            ensure!(!self.sink.is_full(), "the daemon is behind with earlier attaches; try again");
            session.start_secondary(pid, policy)?;
            self.secondaries.insert(pid, (connection, policy, profiles.clone()));
            Ok(())
        });
        match started {
            Ok(()) => self.unanswered.push((pids, answer)),
            Err(error) => {
                self.detach(session, connection);
                let _ = answer.send(Err(error));
            }
        }
    }

    pub fn answer_attaches(&mut self, session: &mut Session) {
        let mut waits =
            |&pid: &u32| session.target(pid).is_some_and(|it| it.awaits_secondary_window());
        for (pids, answer) in self.unanswered.extract_if(.., |it| !it.0.iter().any(&mut waits)) {
            let _ = answer.send(Ok(pids));
        }
    }

    fn of(&self, connection: u64) -> impl Iterator<Item = (u32, Policy)> {
        let own = self.secondaries.iter().filter(move |(_, it)| it.0 == connection);
        own.map(|(&pid, &(_, policy, _))| (pid, policy))
    }

    pub fn pause(&self, session: &mut Session, connection: u64, is_paused: bool) {
        self.of(connection).for_each(|(pid, policy)| match is_paused {
            true => session.pause_secondary(pid),
            false => session.resume_secondary(pid, policy),
        });
    }

    pub fn detach(&self, session: &mut Session, connection: u64) {
        self.of(connection).for_each(|(pid, _)| session.end_secondary(pid));
    }

    /// Takes the profile of an attach.
    pub fn ended(&mut self, profile: Profile) {
        if let Some((.., reply)) = self.secondaries.remove(&profile.snapshot.process.pid) {
            let bytes = sink::bytes_of(&profile.snapshot);
            self.sink.send((Job::Last(profile.into()), reply), bytes);
        }
    }

    pub fn finish(self) {
        self.sink.finish();
    }
}
