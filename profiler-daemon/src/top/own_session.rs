//! Probes the processes that no daemon has, inside a budget, for as long as `top` runs.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::mpsc::{self, Receiver};
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use profiler_capture::session::{self, Ended, Frontend, Session};
use profiler_capture::wake::{Sender, Waker};
use profiler_capture::{Policy, SnapshotHandle};
use profiler_profile::symbolize::Profile;

use crate::daemon::status::Process;

/// The process whose heap is wanted, and where to answer. `None` ends the session.
type Request = Option<(Option<u32>, mpsc::Sender<Answer>)>;

pub(super) struct Answer {
    pub processes: Vec<Process>,
    pub snapshot: Option<SnapshotHandle>,
    /// The last profiles of those that have ended since the last request.
    pub ended: Vec<Profile>,
}

/// Removes the probes when dropped.
pub struct OwnSession {
    pub requests: Requests,
    thread: Option<JoinHandle<Result<()>>>,
}

#[derive(Clone)]
pub struct Requests(Sender<Request>);

impl OwnSession {
    pub fn start(pids: &[u32], policy: Policy, options: session::Options) -> Result<Self> {
        let waker = Waker::new()?;
        let (sender, requests) = waker.channel();
        let mut session = Session::of_chosen(options, pids, policy, &waker)?;
        let mut frontend = Top { requests, former: BTreeMap::new(), ended: BTreeMap::new() };
        let thread =
            profiler_capture::thread::spawn("session", move || session.run(&mut frontend))?;
        Ok(Self { requests: Requests(sender), thread: Some(thread) })
    }
}

impl Drop for OwnSession {
    fn drop(&mut self) {
        self.requests.0.send(None);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Requests {
    pub(super) fn ask(&self, watched: Option<u32>) -> Result<Answer> {
        let (reply, answer) = mpsc::channel();
        self.0.send(Some((watched, reply)));
        answer.recv().context("probing has stopped")
    }
}

/// The maps are by pid.
struct Top {
    requests: Receiver<Request>,
    former: BTreeMap<u32, Process>,
    ended: BTreeMap<u32, Profile>,
}

impl Frontend for Top {
    fn poll(&mut self, session: &mut Session) -> Result<ControlFlow<()>> {
        for request in self.requests.try_iter() {
            let Some((watched, reply)) = request else { return Ok(ControlFlow::Break(())) };
            session.refresh_summaries();
            let mut processes = self.former.clone();
            processes.extend(session.processes().map(|it| (it.target.info.pid, Process::of(&it))));
            let _ = reply.send(Answer {
                processes: processes.into_values().collect(),
                snapshot: watched.and_then(|pid| session.watch(pid)),
                ended: std::mem::take(&mut self.ended).into_values().collect(),
            });
        }
        Ok(ControlFlow::Continue(()))
    }

    fn ended(&mut self, Ended { summary, profile, .. }: Ended) {
        let pid = profile.snapshot.process.pid;
        let last_status = Process {
            pid,
            comm: profile.snapshot.process.comm.clone(),
            state: profile.snapshot.capture.ending.name().to_owned(),
            coverage: Some(summary.coverage),
            alloc_count: Some(summary.totals.sizes.count()),
            alloc_bytes: Some(summary.totals.sizes.sum),
            ..Process::default()
        };
        self.former.insert(pid, last_status);
        self.ended.insert(pid, profile);
    }
}
