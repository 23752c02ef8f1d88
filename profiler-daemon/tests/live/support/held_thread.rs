//! Stops one thread of memprofd. To stop all of it would take the probes off.

use std::fs::{self, DirEntry};

use nix::sys::ptrace;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

use super::{Process, until};

/// The thread goes on when this is dropped.
pub struct HeldThread(Pid);

impl HeldThread {
    /// It is stopped while it waits in `epoll_wait`, and so holds no lock.
    pub fn new(memprofd: &Process, name: &str) -> Self {
        let is_named = |it: &DirEntry| {
            fs::read_to_string(it.path().join("comm")).is_ok_and(|it| it.trim() == name)
        };
        let mut threads = fs::read_dir(format!("/proc/{}/task", memprofd.pid())).unwrap().flatten();
        let thread = threads.find(is_named).unwrap().file_name();
        let thread = Pid::from_raw(thread.to_str().unwrap().parse().unwrap());
        until(|| {
            ptrace::seize(thread, ptrace::Options::empty()).unwrap();
            let held = Self(thread);
            ptrace::interrupt(thread).unwrap();
            waitpid(thread, Some(WaitPidFlag::__WALL)).unwrap();
            (ptrace::getregs(thread).unwrap().orig_rax == libc::SYS_epoll_wait as u64)
                .then_some(held)
        })
    }
}

impl Drop for HeldThread {
    fn drop(&mut self) {
        ptrace::detach(self.0, None).ok();
    }
}
