//! Stops tracing a thread that something else must trace, since it can have only one tracer.

use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::Tree;
use crate::commands::record::tracer::{self, Stop};
use profiler_capture::engine::Target;
use profiler_capture::process;
use profiler_profile::snapshot::{Ending, Safeguard};

impl Tree<'_> {
    /// LeakSanitizer stops the threads with ptrace, and fails the program where it cannot.
    pub(super) fn leave_to_leak_checker(&mut self, pid: u32) {
        self.stop_loading(pid);
        let (Some(target), Ok(exit)) = (self.targets.get(&pid), process::open_pidfd(pid)) else {
            return;
        };
        target.note_safeguard(Safeguard::LeakChecker);
        target.note_tracer_gone();
        self.untraced.insert(pid, exit);
        self.threads.remove(&pid);
        tracer::detach(pid, Stop::Syscall);
    }

    /// `thread` is about to make a call that fails unless `tracee` has no tracer.
    pub(super) fn hand_over(&mut self, thread: u32, tracee: u32) {
        self.stop_loading(thread);
        let stop = match tracee == thread {
            true => Some(Stop::Syscall),
            false if process::shares_pid_namespace(thread) => tracer::interrupt(tracee),
            false => None,
        };
        let stop = match stop {
            None => return,
            Some(Stop::Signal(signal)) if self.takes_signal(tracee, signal) => Stop::Other,
            Some(stop) => stop,
        };
        // A debugger's breakpoints and ours would take each other for the program's code.
        let pid = process::leader_of(tracee).unwrap_or(tracee);
        self.targets.get(&pid).inspect(|target| target.note_safeguard(Safeguard::Debugger));
        let wait = self.targets.get(&pid).map(Target::wait_for_unlinking);
        self.finish(pid, Ending::Detached);
        wait.into_iter().for_each(|wait| wait());
        self.forget(tracee, Ending::Detached);
        tracer::detach(tracee, stop);
    }

    pub(super) fn finish_untraced(&mut self) {
        for pid in Vec::from_iter(self.untraced.keys().copied().filter(|&pid| pid != self.root)) {
            if self.has_exited(pid) || self.targets.get(&pid).is_none_or(Target::has_execed) {
                self.finish(pid, Ending::Exited);
            }
        }
    }

    pub(super) fn has_exited(&self, pid: u32) -> bool {
        match self.untraced.get(&pid) {
            Some(exit) => {
                poll(&mut [PollFd::new(exit.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO)
                    == Ok(1)
            }
            None => process::stat(pid).is_ok_and(|stat| stat.state == 'Z'),
        }
    }
}
