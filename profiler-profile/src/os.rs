//! memprofd's own clocks, priority and memory.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

/// For threads that must keep up with many busy ones, and use less time than those do.
pub const URGENT: i32 = -15;

pub fn set_thread_niceness(niceness: i32) {
    // SAFETY: the call takes no pointers. On Linux it affects this thread alone.
    if unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, niceness) } != 0 {
        log::debug!("a thread keeps its priority, without CAP_SYS_NICE");
    }
}

pub fn peak_resident_bytes() -> anyhow::Result<u64> {
    Ok(procfs::process::Process::myself()?.status()?.vmhwm.unwrap_or(0) << 10)
}

/// glibc keeps what one thread has freed for that thread, so the stages' peaks would add up.
pub fn release_free_memory() {
    // SAFETY: the call takes no pointers.
    unsafe { libc::malloc_trim(0) };
}

pub fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from).unwrap_or_default()
}

/// The clock of every event.
pub fn monotonic_ns() -> u64 {
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has a monotonic clock");
    Duration::from(now).as_nanos() as u64
}

pub fn unix_ns() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}
