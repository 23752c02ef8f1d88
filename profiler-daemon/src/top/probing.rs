//! Probes the processes that no daemon has, inside a budget, for as long as `top` runs.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use anyhow::{Context, Result};

use crate::daemon::status::Process;
use profiler_capture::engine::{self, Engine, Notice};
use profiler_capture::governor::{Ended, Governor, Policy};
use profiler_profile::symbolize::Profile;

enum Message {
    Notice(Notice),
    Read(Option<u32>, Sender<Reading>),
    Stop,
}

pub(super) struct Reading {
    pub processes: Vec<Process>,
    pub profile: Option<Profile>,
    /// Since the last reading.
    pub ended: Vec<Ended>,
}

/// Removes the probes when dropped.
pub struct Probing {
    messages: Sender<Message>,
    thread: Option<JoinHandle<()>>,
}

pub struct Reader(Sender<Message>);

impl Probing {
    pub fn start(pids: &[u32], policy: Policy, options: engine::Options) -> Result<Self> {
        let (messages, inbox) = mpsc::channel();
        let notices = messages.clone();
        let notify = move |notice| _ = notices.send(Message::Notice(notice));
        let governor = Governor::of_chosen(Engine::start(options, notify)?, pids, policy)?;
        let thread =
            thread::Builder::new().name("govern".into()).spawn(move || govern(governor, &inbox))?;
        Ok(Self { messages, thread: Some(thread) })
    }

    pub fn reader(&self) -> Reader {
        Reader(self.messages.clone())
    }
}

impl Drop for Probing {
    fn drop(&mut self) {
        let _ = self.messages.send(Message::Stop);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Reader {
    pub(super) fn read(&self, watched: Option<u32>) -> Result<Reading> {
        let (reply, reading) = mpsc::channel();
        let _ = self.0.send(Message::Read(watched, reply));
        reading.recv().context("probing has stopped")
    }
}

fn govern(mut governor: Governor, inbox: &Receiver<Message>) {
    let (mut next_step, mut former) = (Instant::now(), Vec::new());
    loop {
        if next_step <= Instant::now() {
            governor.step();
            next_step = Instant::now() + Governor::pause_between_steps(0);
        }
        match inbox.recv_timeout(next_step.saturating_duration_since(Instant::now())) {
            Ok(Message::Notice(notice)) => governor.notice(notice),
            Ok(Message::Read(watched, reply)) => {
                let ended = governor.take_ended();
                former.extend(ended.iter().map(last_status));
                let running = governor.members().values().map(Process::of_member);
                let processes = running.chain(former.iter().cloned()).collect();
                let member = watched.and_then(|pid| governor.member_mut(pid));
                let profile =
                    member.filter(|it| it.summary.windows > 0).map(|it| it.target.snapshot());
                let _ = reply.send(Reading { processes, profile, ended });
            }
            Ok(Message::Stop) => return drop(governor.finish()),
            Err(_) => {}
        }
    }
}

fn last_status(Ended { pid, summary, profile, .. }: &Ended) -> Process {
    Process {
        pid: *pid,
        comm: profile.snapshot.process.comm.clone(),
        state: profile.snapshot.capture.ending.name().to_owned(),
        coverage: Some(summary.coverage),
        alloc_count: Some(summary.totals.sizes.count()),
        alloc_bytes: Some(summary.totals.sizes.sum),
        ..Process::default()
    }
}
