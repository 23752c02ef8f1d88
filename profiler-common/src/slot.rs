//! The memory that the kernel programs and memprofd share for each source of a probed process.

use core::sync::atomic::AtomicU64;

/// How many processes can be probed at once.
pub const MAX_PROCESSES: u32 = 4096;

/// How many files of one process can hold allocators.
pub const MAX_ALLOCATOR_FILES: usize = 8;

/// `SIGURG`, which a process ignores unless it asks for it.
pub const STOP_SIGNAL: u32 = 23;

pub const FILTER_WORDS: usize = 256;
pub const THREAD_WORDS: usize = 16;

/// The word and the bit of [`Slot::sampled`] that stand for an address.
#[inline(always)]
pub fn filter_position(address: u64) -> (usize, u64) {
    let hash = address.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((hash >> 56) as usize % FILTER_WORDS, 1 << (hash >> 50 & 63))
}

#[derive(Debug)]
#[repr(C)]
pub struct Slot {
    /// The number that this process's events carry. While it is 0, hits are ignored.
    pub process: AtomicU64,
    /// Changes whenever probing resumes, so that a call from before is not taken as still open.
    pub epoch: AtomicU64,
    /// 0 where there is no budget: a call then waits for the reader rather than be lost, and
    /// [`Self::work`] is not counted.
    pub is_governed: AtomicU64,
    /// 1 while this process's events pile up after the ring, which is a reason to wait too.
    pub is_backlogged: AtomicU64,
    /// The mean bytes between samples. 0 takes every allocation.
    pub sample_bytes: AtomicU64,
    /// Not 0 where a tracer takes the signal that stops a thread.
    pub is_traced: AtomicU64,
    /// How many such signals the tracer has yet to take.
    pub stop_signals: AtomicU64,
    pub main_stack_top: AtomicU64,
    /// A [`PythonRuntime`], or 0.
    pub python: AtomicU64,
    /// Start and end of the code that may call the allocator on behalf of an outer call.
    pub allocator_code: [[AtomicU64; 2]; MAX_ALLOCATOR_FILES],
    pub lost: Lost,
    pub work: Work,
    /// A bit for each thread that has been trapped in this epoch, by the low bits of its id.
    pub threads: [AtomicU64; THREAD_WORDS],
    /// While sampling, a free is sent only if its bit is set here. Bits stay until probing resumes.
    pub sampled: [AtomicU64; FILTER_WORDS],
}

/// The address of `_PyRuntime` and an index into [`LAYOUTS`](crate::python::LAYOUTS), in one word.
#[derive(Clone, Copy)]
pub struct PythonRuntime(pub u64);

impl PythonRuntime {
    pub fn new(address: u64, layout: usize) -> Self {
        Self(address << 8 | layout as u64)
    }

    #[inline(always)]
    pub fn address(self) -> u64 {
        self.0 >> 8
    }

    #[inline(always)]
    pub fn layout(self) -> usize {
        self.0 as u8 as usize
    }
}

/// What the process's time went to.
#[derive(Debug)]
#[repr(C)]
pub struct Work {
    pub traps: AtomicU64,
    pub single_steps: AtomicU64,
    /// Entries that asked for no return probe. Another process's session link asks all the same.
    pub declined_returns: AtomicU64,
    pub copied_bytes: AtomicU64,
    /// What the shim has sent through its own ring. The reader counts these.
    pub ring_records: AtomicU64,
    /// The Python frames that were walked. Each read of the process's memory for them counts as four.
    pub python_steps: AtomicU64,
    pub ticks: AtomicU64,
}

/// Only the producer can see these losses.
#[derive(Debug)]
#[repr(C)]
pub struct Lost {
    pub allocations: AtomicU64,
    pub frees: AtomicU64,
    pub stacks: AtomicU64,
    pub unpaired_calls: AtomicU64,
    pub evicted_calls: AtomicU64,
    pub ticks: AtomicU64,
}
