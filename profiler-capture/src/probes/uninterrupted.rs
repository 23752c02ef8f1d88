//! Makes the system calls that set and remove probes in a child process, which survives if memprofd
//! is killed.
//!
//! The kernel cannot write to a target's code on behalf of a thread that has `SIGKILL` pending: see
//! `__get_user_pages`. So a call that is killed halfway leaves its breakpoints in the target for
//! good, and logs "failed to unregister, leaking uprobe". Links that are closed by an exit are not
//! affected.

use std::cell::Cell;
use std::ffi::{c_int, c_long, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::{SigSet, SigmaskHow};

const STACK_WORDS: usize = 1024;

thread_local! {
    static CPU_TIME: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

struct Call {
    number: c_long,
    arguments: [usize; 5],
    /// `None` if the child was killed.
    outcome: Option<Result<c_long, Errno>>,
}

/// The CPU time that child processes have spent on this thread's calls.
pub fn cpu_time() -> Duration {
    CPU_TIME.get()
}

/// # Safety
/// The arguments must be valid for the call.
pub unsafe fn syscall(number: c_long, arguments: [usize; 5]) -> io::Result<c_long> {
    let mut call = Call { number, arguments, outcome: None };
    let mut stack = [MaybeUninit::<u128>::uninit(); STACK_WORDS];
    // The child shares our memory and descriptors, and this thread sleeps until it has exited.
    let flags = libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_VFORK;
    let signals = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    // SAFETY: the child has a stack of its own, takes no lock, and alone uses `call` meanwhile.
    unsafe {
        let top = stack.as_mut_ptr_range().end.cast();
        match libc::clone(in_child, top, flags, (&raw mut call).cast()) {
            // If no process can be created, take the small risk rather than leave the probes on.
            -1 => call.make(),
            child => reap(child),
        }
    }
    signals.thread_set_mask()?;
    Ok(call.outcome.unwrap_or(Err(Errno::EINTR))?)
}

extern "C" fn in_child(call: *mut c_void) -> c_int {
    // SAFETY: the pointer is the parent's `Call`, whose arguments are valid.
    unsafe {
        // Leave the process group, since a shell or `timeout` kills all of it.
        libc::setpgid(0, 0);
        (*call.cast::<Call>()).make();
    }
    0
}

impl Call {
    unsafe fn make(&mut self) {
        let [a, b, c, d, e] = self.arguments;
        // SAFETY: the caller of `syscall` guarantees the arguments.
        self.outcome = Some(Errno::result(unsafe { libc::syscall(self.number, a, b, c, d, e) }));
    }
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
    use super::*;

    #[test]
    fn a_call_is_made_by_another_process_and_gives_its_error() {
        // SAFETY: these calls take no pointers.
        let [pid, closed] = [libc::SYS_getpid, libc::SYS_close]
            .map(|number| unsafe { syscall(number, [i32::MAX as usize; 5]) });
        assert_ne!(pid.unwrap(), c_long::from(std::process::id()));
        assert_eq!(closed.unwrap_err().raw_os_error(), Some(libc::EBADF));
    }
}
