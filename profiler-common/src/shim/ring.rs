//! The ring through which the shim sends one process's calls or samples.
//!
//! It is a page with a [`Control`], and then a power of two of words. A position counts words from
//! the start of the recording. All threads reserve their records at one head, so the order of the
//! records is that of the calls. A record is complete once its first word, the [`Tag`], is there.

use core::ffi::CStr;
use core::sync::atomic::{AtomicU32, AtomicU64};

/// The variable holds the number of the recorder's seccomp filters, a colon, and its socket's path.
pub const VARIABLE: &str = "MEMPROFD_RECORDER";

/// It changes whenever the ring of an older shim, which may still run, would be misread.
pub const VERSION: u64 = 1;

pub const CONTROL_BYTES: usize = 4096;

/// For a reader of its probes, the shim makes the ring itself: a memfd with this name and this much
/// room for records, once that many samples have fired a probe.
pub const SAMPLE_RING_NAME: &CStr = c"memprofd-samples";
pub const SAMPLE_RING_BYTES: usize = 256 << 10;
pub const SAMPLES_BEFORE_RING: u32 = 32;

/// Nobody waits for a reader that has made no progress for this long.
pub const PATIENCE_NS: u64 = 900_000_000;

/// A stack is sent as a change to the last one in its slot. This many slots keep a stack, and one
/// more is for a thread that has found none free.
pub const STACK_SLOTS: usize = 64;

/// For a result without a stack: a failure, or the end of a sampled block's `realloc`.
pub const NO_SLOT: u8 = u8::MAX;

/// Keeps a value out of the cache lines that others write.
#[repr(C, align(128))]
pub struct Apart<T>(pub T);

#[repr(C)]
pub struct Control {
    pub settings: Apart<Settings>,
    /// The end of the last record that has been reserved.
    pub head: Apart<AtomicU64>,
    /// The reader has handled all before this.
    pub tail: Apart<AtomicU64>,
    /// A futex on which the reader sleeps.
    pub wake_reader: AtomicU32,
    /// A futex on which the writers sleep, after they have set `has_waiters`.
    pub wake_writers: AtomicU32,
    pub has_waiters: AtomicU32,
    /// The shim sets it once it has mapped the ring.
    pub is_accepted: AtomicU32,
    pub lost_allocations: AtomicU64,
    pub lost_frees: AtomicU64,
    pub lost_stacks: AtomicU64,
}

/// Whoever has made the ring writes these.
#[repr(C)]
pub struct Settings {
    /// In a ring that the shim makes, it is 0 until the other settings are there.
    pub version: AtomicU64,
    /// The mean bytes between samples, or 0 for every call.
    pub sample_bytes: AtomicU64,
    /// Whether times are taken from the processor's counter, and not from `CLOCK_MONOTONIC`.
    pub uses_counter: AtomicU32,
    pub has_rdpid: AtomicU32,
    /// There is no reader yet, or it has left for good.
    pub is_closed: AtomicU32,
    /// Each new reader adds one, since it knows none of the Python code that has been described.
    pub readers: AtomicU32,
}

/// The kinds of records. Each has a time after its tag, and then the words that are listed here.
/// Those with a [`StackChange`] go on with the new frames' addresses, from the outermost.
pub mod kind {
    /// The address, the size, the block that it replaces, and a `StackChange`.
    pub const ALLOCATION: u8 = 1;
    /// As `ALLOCATION`, for anonymous memory.
    pub const MAP: u8 = 2;
    /// As `ALLOCATION`, at the return of `mremap`.
    pub const REMAPPED: u8 = 3;
    /// The address, and the call's return address.
    pub const FREE: u8 = 4;
    /// As `FREE`, from within a function that frees another address.
    pub const NESTED_FREE: u8 = 5;
    /// The address and the thread, at the entry of `realloc`.
    pub const RESIZE: u8 = 6;
    /// The address and the size.
    pub const UNMAP: u8 = 7;
    /// The address, the size and the thread, at the entry of `mremap`.
    pub const REMAP: u8 = 8;
    /// A call is about to free blocks that it does not name.
    pub const FREE_ALL: u8 = 9;
    /// Any live block may have been freed without a record.
    pub const UNREPORTED_FREES: u8 = 10;
    /// The process has code that the reader may not know.
    pub const CODE_MAPPED: u8 = 11;
    pub const CODE_UNMAPPED: u8 = 12;
    /// The address and the size of the stack of a thread that has made its first call.
    pub const THREAD_STACK: u8 = 13;
    /// An [`obstacle`](super::obstacle), the id of the calling thread or 0, and a word for each byte
    /// of the name of a program that is about to run, of a 0, and of `PATH`. Without any, it is a fork.
    pub const STARTING: u8 = 14;
    /// The address, the size, the weight in bytes, one of [`end`](super::super::end), and the
    /// frames' addresses from the innermost.
    pub const SAMPLE: u8 = 15;
    /// The id of a new child, which should connect.
    pub const FORKED: u8 = 16;
    /// The process is about to load libraries that will not see the shim.
    pub const NEW_NAMESPACE: u8 = 17;
    /// The five words of a [`Code`](crate::python::Code), and its piece, with
    /// [`BYTES_PER_WORD`](super::BYTES_PER_WORD) in each.
    pub const PYTHON_CODE: u8 = 18;
    /// The process is about to exit, and waits until its memory has been read.
    pub const EXITING: u8 = 19;
}

/// Such a record still fits in the smallest ring.
pub const MAX_PATH_BYTES: usize = 8000;

/// What keeps a new process from being recorded, whatever its program.
pub mod obstacle {
    pub const NONE: u64 = 0;
    pub const ENVIRONMENT: u64 = 1;
    pub const FILTER: u64 = 2;
}

/// Only a tag has the highest bit set, so a reader can find the record after an unfinished one.
pub const MAX_VALUE: u64 = u64::MAX >> 1;

pub const BYTES_PER_WORD: usize = 7;

/// Marks a time as one of `CLOCK_MONOTONIC`.
pub const IN_NANOSECONDS: u64 = 1 << 62;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag {
    pub kind: u8,
    pub cpu: u16,
    /// Of the whole record.
    pub words: u16,
}

impl Tag {
    /// `lap` is how often the ring has been filled before the record.
    #[inline(always)]
    pub fn pack(self, lap: u64) -> u64 {
        let Self { kind, cpu, words } = self;
        !MAX_VALUE | lap << 40 | u64::from(kind) << 32 | u64::from(cpu) << 16 | u64::from(words)
    }

    /// Gives `None` for any word but a tag of that lap.
    #[inline(always)]
    pub fn unpack(word: u64, lap: u64) -> Option<Self> {
        let tag = Self { kind: (word >> 32) as u8, cpu: (word >> 16) as u16, words: word as u16 };
        (word >> 40 == (!MAX_VALUE | lap << 40) >> 40).then_some(tag)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StackChange {
    /// Pairs the two records of a `realloc`. It has 31 bits.
    pub thread: u32,
    pub slot: u8,
    /// One of [`end`](super::end).
    pub end: u8,
    /// How many of the slot's outermost frames stay.
    pub kept: u16,
}

impl StackChange {
    #[inline(always)]
    pub fn pack(self) -> u64 {
        let Self { thread, slot, end, kept } = self;
        u64::from(thread) << 32 | u64::from(slot) << 24 | u64::from(end) << 16 | u64::from(kept)
    }

    #[inline(always)]
    pub fn unpack(word: u64) -> Self {
        let (slot, end) = ((word >> 24) as u8, (word >> 16) as u8);
        Self { thread: (word >> 32) as u32, slot, end, kept: word as u16 }
    }
}
