//! The table of per-process slots, mapped from the kernel.

use std::collections::VecDeque;
use std::ops::Deref;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use memmap2::{MmapOptions, MmapRaw};
use profiler_common::slot::{MAX_PROCESSES, Slot};

pub struct Slots {
    memory: MmapRaw,
    /// Oldest first, so that a slot rests as long as it can.
    free: Mutex<VecDeque<u32>>,
}

impl Slots {
    pub fn map(array: BorrowedFd<'_>) -> Result<Arc<Self>> {
        let len = MAX_PROCESSES as usize * size_of::<Slot>();
        let memory = MmapOptions::new().len(len).map_raw(array.as_raw_fd())?;
        Ok(Arc::new(Self { memory, free: Mutex::new((0..MAX_PROCESSES).collect()) }))
    }

    /// A cleared slot.
    pub fn lease(self: &Arc<Self>) -> Result<SlotLease> {
        let index = self.free.lock().unwrap().pop_front();
        let index =
            index.with_context(|| format!("{MAX_PROCESSES} processes are probed already"))?;
        // SAFETY: the index is in range, and no link or lease refers to a free slot. Zeros are
        // a valid one.
        unsafe { self.slot(index).write_bytes(0, 1) };
        Ok(SlotLease { slots: Arc::clone(self), index })
    }

    fn slot(&self, index: u32) -> *mut Slot {
        self.memory.as_mut_ptr().cast::<Slot>().wrapping_add(index as usize)
    }
}

/// A slot in use. It must outlive every link whose cookie names it.
pub struct SlotLease {
    slots: Arc<Slots>,
    pub index: u32,
}

impl Deref for SlotLease {
    type Target = Slot;

    fn deref(&self) -> &Slot {
        // SAFETY: the mapping lives as long as `slots`, and a slot holds only atomics.
        unsafe { &*self.slots.slot(self.index) }
    }
}

impl Drop for SlotLease {
    fn drop(&mut self) {
        self.process.store(0, Relaxed);
        self.slots.free.lock().unwrap().push_back(self.index);
    }
}
