//! The reading side of one process's [ring](profiler_common::shim::ring).
//!
//! The process can write any of it at any time, so it is only ever read as atomic words.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use anyhow::Result;
use memmap2::MmapRaw;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use profiler_common::shim::ring::{CONTROL_BYTES, Control, VERSION};
use rustix::thread::futex;

use crate::arch;

pub struct SharedRing {
    memory: MmapRaw,
}

impl SharedRing {
    /// The memory is ours, and its size is sealed. So a process can neither direct our writes to a
    /// file, nor make our reads fault.
    pub fn new(bytes: u32, sample_bytes: u64, uses_counter: bool) -> Result<(Self, OwnedFd)> {
        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
        let file = File::from(memfd_create(c"memprofd-ring", flags)?);
        file.set_len(CONTROL_BYTES as u64 + u64::from(bytes))?;
        let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
        fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
        let ring = Self { memory: MmapRaw::map_raw(&file)? };
        // Not even our own children, the symbolizers, get it.
        ring.memory.advise(memmap2::Advice::DontFork)?;
        let settings = &ring.control().settings.0;
        settings.version.store(VERSION, Relaxed);
        settings.sample_bytes.store(sample_bytes, Relaxed);
        settings.uses_counter.store(uses_counter.into(), Relaxed);
        settings.has_rdpid.store(arch::has_rdpid().into(), Relaxed);
        Ok((ring, file.into()))
    }

    pub fn bytes(&self) -> usize {
        self.memory.len()
    }

    pub fn control(&self) -> &Control {
        // SAFETY: the first page is mapped for as long as `self`, and any bytes make its atomics.
        unsafe { &*self.memory.as_ptr().cast() }
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: as for the first page.
        unsafe {
            let first = self.memory.as_ptr().add(CONTROL_BYTES).cast();
            std::slice::from_raw_parts(first, (self.bytes() - CONTROL_BYTES) / 8)
        }
    }

    /// Lets the writers use all before `tail` again.
    pub fn release(&self, tail: u64) {
        let control = self.control();
        control.tail.0.store(tail, SeqCst);
        if control.has_waiters.swap(0, SeqCst) != 0 {
            wake(&control.wake_writers);
        }
    }

    pub fn close(&self) {
        self.control().settings.0.is_closed.store(1, SeqCst);
        wake(&self.control().wake_writers);
    }

    pub fn wakes(&self) -> u32 {
        self.control().wake_reader.load(SeqCst)
    }

    pub fn wake_reader(&self) {
        wake(&self.control().wake_reader);
    }

    /// Returns at once if the reader was woken since it read `wakes`.
    pub fn sleep(&self, wakes: u32, time: Duration) {
        let (word, timeout) = (&self.control().wake_reader, time.try_into().ok());
        let _woken_or_not = futex::wait(word, futex::Flags::empty(), wakes, timeout.as_ref());
    }
}

fn wake(word: &AtomicU32) {
    word.fetch_add(1, SeqCst);
    let _count = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
}
