//! Waits a little for the processes that outlive the command, and then lets them go.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use profiler_capture::process;
use profiler_capture::session::Session;
use profiler_profile::snapshot::Ending;

use super::{Tree, restore_moved_code};
use crate::commands::record::tracer;

const MAX_NAMED: usize = 8;

impl Tree<'_> {
    pub(super) fn end_if_due(&mut self, session: &mut Session) -> ControlFlow<()> {
        if self.is_root_running() {
            return ControlFlow::Continue(());
        }
        session.release_exited();
        // A thread that calls exec takes its process's id, and no end is reported for its own.
        let mut threads = self.threads.iter().chain(&self.expected);
        let is_any_left = threads.any(|&it| tracer::is_traced(it))
            || !session.pids().is_empty()
            || !self.untraced_left().is_empty();
        if is_any_left && self.may_linger() {
            return ControlFlow::Continue(());
        }
        self.let_go(session);
        ControlFlow::Break(())
    }

    /// The kernel lets them run on when memprofd exits.
    fn let_go(&mut self, session: &mut Session) {
        for thread in std::mem::take(&mut self.expected) {
            // It gets a profile too, which says that it was not followed.
            if tracer::is_traced(thread) && process::leader_of(thread) == Some(thread) {
                self.threads.insert(thread);
                self.start_child(session, thread);
            }
        }
        let traced = self.threads.iter().copied().filter(|&it| tracer::is_traced(it));
        let pids = BTreeSet::from_iter(traced.filter_map(process::leader_of).chain(session.pids()));
        warn_of_outliving(
            pids.iter().copied().chain(self.untraced_left()).collect::<BTreeSet<_>>(),
        );
        for pid in pids {
            if !process::stat(pid).is_ok_and(|stat| stat.state != 'Z') {
                self.finish(session, pid, Ending::Exited);
                continue;
            }
            if let Some(target) = session.target(pid) {
                // Nobody will be there for its first trap.
                restore_moved_code(target);
                target.note_outliving();
            }
            self.finish(session, pid, Ending::Detached);
        }
    }
}

pub fn warn_of_outliving(pids: impl IntoIterator<Item = u32>) {
    let running =
        pids.into_iter().filter_map(|pid| process::stat(pid).ok()).filter(|it| it.state != 'Z');
    let mut names = Vec::from_iter(running.map(|it| format!("{:?} (pid {})", it.comm, it.pid)));
    if names.len() > MAX_NAMED {
        let more = names.drain(MAX_NAMED..).count();
        names.push(format!("{more} more"));
    }
    if !names.is_empty() {
        log::warn!(
            "the recording is incomplete, as these outlive the command and were let go: {}; \
             --linger waits longer",
            names.join(", ")
        );
    }
}
