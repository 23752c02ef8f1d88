//! A timer that kills its own process, even one that is stopped or frozen by then.

use std::ffi::c_int;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::time::TimeSpec;

/// It makes the system calls itself, because the C library's wrappers may allocate.
pub struct KillTimer(c_int);

impl KillTimer {
    pub fn new() -> nix::Result<Self> {
        let mut id: c_int = 0;
        // SAFETY: zeros are a valid `sigevent`, and both pointers outlive the call.
        Errno::result(unsafe {
            let mut event: libc::sigevent = std::mem::zeroed();
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGKILL);
            libc::syscall(libc::SYS_timer_create, libc::CLOCK_MONOTONIC, &event, &raw mut id)
        })?;
        Ok(Self(id))
    }

    /// `deadline` is a reading of the monotonic clock.
    pub fn set(&self, deadline: Duration) -> nix::Result<()> {
        let [it_interval, it_value] =
            [Duration::ZERO, deadline].map(|it| *TimeSpec::from_duration(it).as_ref());
        let time = libc::itimerspec { it_interval, it_value };
        // SAFETY: the pointer outlives the call, and the old time is not asked for.
        let set = unsafe {
            libc::syscall(libc::SYS_timer_settime, self.0, libc::TIMER_ABSTIME, &time, 0usize)
        };
        Errno::result(set).map(drop)
    }
}
