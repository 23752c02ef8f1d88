//! Makes the system calls that set and remove probes in a child process, which survives if memprofd
//! is killed.
//!
//! The kernel cannot write to a target's code on behalf of a thread that has `SIGKILL` pending: see
//! `__get_user_pages`. So a call that is killed halfway leaves its breakpoints in the target for
//! good, and logs "failed to unregister, leaking uprobe". Links that are closed by an exit are not
//! affected.
//!
//! The child shares our memory, so what it runs must take no lock, and must not allocate.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::{SigSet, SigmaskHow};
use profiler_profile::os;

use super::kill_timer::KillTimer;

const STACK_WORDS: usize = 4096;

/// A child that is frozen while it has a link is killed after this long. It is far longer than any
/// call takes, since the kill could interrupt one.
const MAX_LIFE: Duration = Duration::from_secs(20);

thread_local! {
    static CPU_TIME: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// The CPU time that child processes have spent on this thread's calls.
pub fn cpu_time() -> Duration {
    CPU_TIME.get()
}

pub fn with_our_descriptors<T>(call: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    run(|_| call())
}

/// The child has only the descriptors in `kept`. Its exit closes the one that `call` gives.
pub fn with_own_descriptors<const N: usize>(
    kept: [BorrowedFd; N],
    call: impl FnOnce() -> io::Result<OwnedFd>,
) -> io::Result<()> {
    let mut kept = kept.map(|it| it.as_raw_fd() as u32);
    kept.sort_unstable();
    run(|is_child| {
        if !is_child {
            return call().map(drop);
        }
        KillTimer::new()?.set(os::monotonic() + MAX_LIFE)?;
        let mut last = u32::MAX;
        for first in kept.iter().rev().map(|it| it + 1).chain([0]) {
            if first <= last {
                // SAFETY: the descriptors are closed in a copy of the table.
                Errno::result(unsafe {
                    libc::syscall(libc::SYS_close_range, first, last, libc::CLOSE_RANGE_UNSHARE)
                })?;
            }
            last = first.saturating_sub(2);
        }
        call().map(std::mem::forget)
    })
}

/// `call` is told whether it runs in a child.
fn run<T>(call: impl FnOnce(bool) -> io::Result<T>) -> io::Result<T> {
    let (mut call, mut outcome) = (Some(call), None);
    let mut make: &mut dyn FnMut(bool) = &mut |is_child| {
        outcome = call.take().map(|call| call(is_child));
    };
    let mut stack = [MaybeUninit::<u128>::uninit(); STACK_WORDS];
    // This thread sleeps until the child has exited.
    let flags = libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_VFORK;
    let signals = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let top = stack.as_mut_ptr_range().end.cast();
    // SAFETY: the child has a stack of its own, takes no lock, and alone uses `make` meanwhile.
    match unsafe { libc::clone(in_child, top, flags, (&raw mut make).cast()) } {
        // If no process can be created, take the small risk rather than leave the probes on.
        -1 => make(false),
        child => reap(child),
    }
    signals.thread_set_mask()?;
    outcome.unwrap_or(Err(Errno::EINTR.into()))
}

extern "C" fn in_child(make: *mut c_void) -> c_int {
    // SAFETY: the pointer is to the parent's `make`.
    unsafe {
        // Leave the process group, since a shell or `timeout` kills all of it.
        libc::setpgid(0, 0);
        (*make.cast::<&mut dyn FnMut(bool)>())(true);
    }
    0
}

fn reap(child: libc::pid_t) {
    // SAFETY: zeros are a valid `rusage`, and the call is given room for one.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::wait4(child, std::ptr::null_mut(), libc::__WCLONE, &mut usage);
        usage
    };
    let time = |it: libc::timeval| Duration::new(it.tv_sec as u64, it.tv_usec as u32 * 1000);
    CPU_TIME.set(CPU_TIME.get() + time(usage.ru_utime) + time(usage.ru_stime));
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn a_call_is_made_by_another_process_and_gives_its_error() {
        assert_ne!(with_our_descriptors(|| Ok(std::process::id())).unwrap(), std::process::id());
        let failed = with_our_descriptors::<()>(|| Err(Errno::EBADF.into()));
        assert_eq!(failed.unwrap_err().raw_os_error(), Some(libc::EBADF));
    }

    #[test]
    fn a_child_with_its_own_descriptors_has_only_those_that_it_keeps() {
        let files = [(); 4].map(|()| File::open("/dev/null").unwrap());
        let is_open = || files.each_ref().map(|it| it.as_fd().try_clone_to_owned().is_ok());
        let mut in_child = [false; 4];
        let outcome = with_own_descriptors([files[2].as_fd(), files[1].as_fd()], || {
            in_child = is_open();
            files[1].as_fd().try_clone_to_owned()
        });
        outcome.unwrap();
        assert_eq!((in_child, is_open()), ([false, true, true, false], [true; 4]));
    }
}
