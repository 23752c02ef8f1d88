//! The [table](crate::shared::pages) of placed blocks. It needs no lock, because only a block's
//! owner changes its entry.

use core::ops::Range;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::contexts::Context;
use crate::shared::pages::{ENTRIES, ENTRY_WORDS, entry};
use crate::sys::PAGE_BYTES;

/// Only the shim reads this word of an entry.
const USABLE: usize = 7;

/// The advice word has the shim's own advice, and above that a count of the program's.
const ONE_ADVICE: u64 = 1 << 8;

/// A block is in one of this many entries.
const PROBES: usize = 32;

type Words = [AtomicU64; ENTRY_WORDS];

#[cfg_attr(pages, unsafe(export_name = "memprofd_pages_v1"))]
static TABLE: [Words; ENTRIES] = [const { [const { AtomicU64::new(0) }; ENTRY_WORDS] }; ENTRIES];

pub struct Placed {
    pub pages: Range<usize>,
    pub size: u64,
    /// The usable size of the block that the allocator had given first.
    pub usable: usize,
    pub born_ns: u64,
    pub context: &'static Context,
    pub samples: u64,
    pub advice: usize,
}

#[derive(Clone, Copy)]
pub struct Entry(&'static Words);

#[inline(always)]
pub fn header(position: usize) -> &'static AtomicU64 {
    &TABLE[0][position]
}

pub fn all() -> impl Iterator<Item = Entry> {
    TABLE.iter().skip(1).map(Entry)
}

fn candidates(address: usize) -> impl Iterator<Item = Entry> {
    let first = address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
    (first..first + PROBES).map(|index| Entry(&TABLE[1 + index % (ENTRIES - 1)]))
}

pub fn find(address: usize) -> Option<Entry> {
    candidates(address).find(|it| it.0[entry::ADDRESS].load(Relaxed) == !address as u64)
}

pub fn claim(address: usize) -> Option<Entry> {
    candidates(address).find(|it| {
        it.0[entry::ADDRESS].compare_exchange(0, !address as u64, Acquire, Relaxed).is_ok()
    })
}

impl Entry {
    pub fn publish(self, placed: Placed) {
        self.0[entry::SIZE].store(placed.size, Relaxed);
        self.0[entry::BORN_NS].store(placed.born_ns, Relaxed);
        self.0[entry::SAMPLES].store(placed.samples, Relaxed);
        self.0[USABLE].store(placed.usable as u64, Relaxed);
        self.0[entry::CONTEXT].store(&raw const *placed.context as u64, Relaxed);
        self.0[entry::ADVICE].store(placed.advice as u64, Relaxed);
        self.0[entry::PAGE_BYTES].store(placed.pages.len() as u64, Release);
    }

    pub fn read(self) -> Option<Placed> {
        let bytes = Some(self.0[entry::PAGE_BYTES].load(Acquire) as usize).filter(|&it| it != 0)?;
        let start = !self.0[entry::ADDRESS].load(Relaxed) as usize & !(PAGE_BYTES - 1);
        // SAFETY: it was stored before the length, and contexts are static.
        let context = unsafe { &*(self.0[entry::CONTEXT].load(Relaxed) as *const Context) };
        let samples = self.0[entry::SAMPLES].load(Relaxed);
        Some(Placed {
            pages: start..start.wrapping_add(bytes),
            size: self.0[entry::SIZE].load(Relaxed),
            usable: self.0[USABLE].load(Relaxed) as usize,
            born_ns: self.0[entry::BORN_NS].load(Relaxed),
            context,
            samples,
            advice: (self.0[entry::ADVICE].load(Relaxed) % ONE_ADVICE) as usize,
        })
    }

    pub fn unpublish(self) -> Option<Placed> {
        self.read().inspect(|_| self.0[entry::PAGE_BYTES].store(0, Release))
    }

    /// Any thread may call this.
    pub fn note_advice(self) {
        self.0[entry::ADVICE].fetch_add(ONE_ADVICE, Relaxed);
    }

    pub fn original_size(self) -> Option<usize> {
        Some(self.0[USABLE].load(Relaxed) as usize).filter(|&it| it != 0)
    }

    pub fn forget_size(self) {
        // A store would make every page of the table resident.
        self.original_size().inspect(|_| self.0[USABLE].store(0, Relaxed));
    }

    pub fn release(self) {
        self.forget_size();
        self.0[entry::ADDRESS].store(0, Release);
    }
}
