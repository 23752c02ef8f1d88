//! Writes to pages that the process itself cannot write. From Linux 6.12, a kernel may allow that only
//! to a thread's tracer.

use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};
use nix::sys::ptrace;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, fork, pause};
use profiler_profile::os;

use super::memory::Memory;
use crate::process;

const MAX_RELEASE_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(super) enum Force {
    Plain,
    AsTracer,
}

impl Force {
    /// Tries each way on memprofd's own constants. Gives `None` if the kernel allows neither.
    pub fn of_kernel() -> Option<Self> {
        static READ_ONLY: u8 = 0;
        let works = |way: Self, pid| {
            let write = |memory: &Memory| memory.write(&raw const READ_ONLY as u64, &[0]);
            Memory::open(pid)
                .is_ok_and(|it| way.run(pid, &it, &raw const READ_ONLY as u64, write).is_ok())
        };
        if works(Self::Plain, std::process::id()) {
            return Some(Self::Plain);
        }
        let parent = Pid::this();
        // SAFETY: the child only waits for its end.
        let ForkResult::Parent { child } = (unsafe { fork() }).ok()? else {
            let _always_works = nix::sys::prctl::set_pdeathsig(Signal::SIGKILL);
            while Pid::parent() == parent {
                pause();
            }
            // SAFETY: it only ends the child.
            unsafe { libc::_exit(0) }
        };
        let found = works(Self::AsTracer, child.as_raw().cast_unsigned());
        let _it_is_ours = kill(child, Signal::SIGKILL).and_then(|()| waitpid(child, None));
        found.then_some(Self::AsTracer)
    }

    /// Calls `write`, which should be quick. `mapped` is any address that can be read.
    pub fn run(
        self,
        pid: u32,
        memory: &Memory,
        mapped: u64,
        write: impl FnOnce(&Memory) -> Result<()> + Send,
    ) -> Result<()> {
        let Self::AsTracer = self else { return write(memory) };
        let tracee = calmest_thread(pid);
        let forced =
            Memory::of_thread(tracee).context("one of its threads has just exited; try again")?;
        // This fails after an exec, and `forced` may then be the next program's.
        memory.read(mapped, 1)?;
        // A seize stops nothing. A detach would, so the tracer is a thread that exits instead.
        let as_tracer = || {
            os::set_thread_niceness(os::URGENT);
            ptrace::seize(Pid::from_raw(tracee.cast_signed()), ptrace::Options::empty())
                .context("cannot trace it, which this kernel requires for a write to its code")?;
            write(&forced)
        };
        let outcome =
            thread::scope(|scope| scope.spawn(as_tracer).join().expect("it does not panic"));
        // The kernel reports the exit a moment before it releases the tracee.
        let deadline = Instant::now() + MAX_RELEASE_TIME;
        while process::tracer(pid).is_some() && Instant::now() < deadline {
            thread::sleep(Duration::from_micros(100));
        }
        outcome
    }
}

/// A traced thread is woken even by a signal that it ignores. Most of those go to the main thread, or
/// to one that has forked.
fn calmest_thread(pid: u32) -> u32 {
    let is_calm = |&thread: &u32| {
        thread != pid
            && fs::read(format!("/proc/{pid}/task/{thread}/children")).is_ok_and(|it| it.is_empty())
    };
    process::threads(pid).into_iter().find(is_calm).unwrap_or_else(|| process::live_thread(pid))
}
