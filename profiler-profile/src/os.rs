//! memprofd's own clocks, priority and memory.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

/// The niceness of threads that use little CPU time but must keep up with many busy threads.
pub const URGENT: i32 = -15;

/// For a thread that must get ahead of those too.
pub const MOST_URGENT: i32 = -20;

pub fn set_thread_niceness(niceness: i32) {
    // SAFETY: the call takes no pointers. On Linux it affects this thread alone.
    if unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, niceness) } != 0 {
        log::debug!("a thread keeps its priority, without CAP_SYS_NICE");
    }
}

/// From Linux 6.12, a thread with a short slice preempts others as soon as it wakes.
pub fn shorten_time_slice() {
    // SAFETY: zeros are valid attributes, and both calls are given their size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(
            libc::SYS_sched_getattr,
            0,
            &raw mut attributes,
            size_of_val(&attributes),
            0,
        ) == 0
        {
            attributes.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

pub fn peak_resident_bytes() -> anyhow::Result<u64> {
    Ok(procfs::process::Process::myself()?.status()?.vmhwm.unwrap_or(0) << 10)
}

/// glibc keeps freed memory in each thread's arena. Without this, the threads' peaks would add up.
pub fn release_free_memory() {
    // SAFETY: the call takes no pointers.
    unsafe { libc::malloc_trim(0) };
}

pub fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from).unwrap_or_default()
}

/// The clock that timestamps every event.
pub fn monotonic() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has a monotonic clock").into()
}

pub fn monotonic_ns() -> u64 {
    monotonic().as_nanos() as u64
}

pub fn unix_ns() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}
