//! Keeps the workloads on one CPU and memprofd on another.

use std::{io, mem};

use anyhow::{Result, bail, ensure};

/// Holds the calling thread, and so what it starts, on the workloads' CPU until it is dropped.
pub struct Cpus {
    allowed: libc::cpu_set_t,
    pub work: usize,
    other: usize,
}

impl Cpus {
    pub fn claim() -> Result<Self> {
        let mut allowed = empty_set();
        // SAFETY: the size is that of the set.
        let result = unsafe { libc::sched_getaffinity(0, size_of_val(&allowed), &mut allowed) };
        ensure!(result == 0, "sched_getaffinity: {}", io::Error::last_os_error());
        // SAFETY: each number is within the set.
        let is_allowed = |&cpu: &usize| unsafe { libc::CPU_ISSET(cpu, &allowed) };
        let numbers = Vec::from_iter((0..libc::CPU_SETSIZE as usize).filter(is_allowed));
        let [other, .., work] = numbers[..] else { bail!("this benchmark needs two CPUs") };
        move_to(work)?;
        Ok(Self { allowed, work, other })
    }

    /// What `start` starts stays on the other CPU.
    pub fn elsewhere<T>(&self, start: impl FnOnce() -> Result<T>) -> Result<T> {
        move_to(self.other)?;
        let started = start();
        move_to(self.work)?;
        started
    }

    pub fn release(&self) -> Result<()> {
        allow(&self.allowed)
    }
}

impl Drop for Cpus {
    fn drop(&mut self) {
        let _ = self.release();
    }
}

fn empty_set() -> libc::cpu_set_t {
    // SAFETY: a set is plain bits.
    unsafe { mem::zeroed() }
}

fn move_to(cpu: usize) -> Result<()> {
    let mut set = empty_set();
    // SAFETY: the number came from such a set.
    unsafe { libc::CPU_SET(cpu, &mut set) };
    allow(&set)
}

fn allow(set: &libc::cpu_set_t) -> Result<()> {
    // SAFETY: the size is that of the set.
    let result = unsafe { libc::sched_setaffinity(0, size_of_val(set), set) };
    ensure!(result == 0, "sched_setaffinity: {}", io::Error::last_os_error());
    Ok(())
}
