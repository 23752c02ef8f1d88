//! Stops tracing a thread that something else must trace, since it can have only one tracer.

use profiler_capture::process;
use profiler_capture::session::Session;
use profiler_profile::snapshot::{Ending, Safeguard};

use super::Tree;
use crate::commands::record::tracer::{self, Stop};

impl Tree<'_> {
    /// LeakSanitizer stops the threads with ptrace, and fails the program if it cannot.
    pub(super) fn leave_to_leak_checker(&mut self, session: &mut Session, pid: u32) {
        self.stop_loading(session, pid);
        if let Some(target) = session.target(pid)
            && target.note_tracer_gone().is_ok()
        {
            target.note_safeguard(Safeguard::LeakChecker);
            self.threads.remove(&pid);
            tracer::detach(pid, Stop::Syscall);
        }
    }

    /// `thread` is about to make a call that fails unless `tracee` has no tracer.
    pub(super) fn hand_over(&mut self, session: &mut Session, thread: u32, tracee: u32) {
        self.stop_loading(session, thread);
        let stop = match tracee == thread {
            true => Some(Stop::Syscall),
            false if process::shares_pid_namespace(thread) => tracer::interrupt(tracee),
            false => None,
        };
        let stop = match stop {
            None => return,
            Some(Stop::Signal(signal)) if self.takes_signal(session, tracee, signal) => Stop::Other,
            Some(stop) => stop,
        };
        // A debugger's breakpoints and ours would take each other for the program's code.
        let pid = process::leader_of(tracee).unwrap_or(tracee);
        if let Some(target) = session.target(pid) {
            target.note_safeguard(Safeguard::Debugger);
            let wait_for_links = target.wait_for_links();
            self.finish(session, pid, Ending::Detached);
            wait_for_links();
        }
        self.forget(session, tracee, Ending::Detached);
        tracer::detach(tracee, stop);
    }
}
