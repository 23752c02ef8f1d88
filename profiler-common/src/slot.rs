//! The memory that the kernel programs and the engine share for each probed process.

use core::sync::atomic::AtomicU64;

/// How many processes can be probed at once.
pub const MAX_PROCESSES: u32 = 4096;

/// How many files of one process can hold allocators.
pub const MAX_ALLOCATOR_FILES: usize = 4;

#[derive(Debug, Default)]
#[repr(C)]
pub struct Slot {
    /// The number that this process's events carry. While it is 0, hits are ignored.
    pub process: AtomicU64,
    /// Changes whenever probing resumes, so that a call from before is not taken as still open.
    pub epoch: AtomicU64,
    /// Not 0 where a call should rather wait for the reader than be lost.
    pub waits_for_reader: AtomicU64,
    pub main_stack_top: AtomicU64,
    /// Start and end of the code that may call the allocator on behalf of an outer call.
    pub allocator_code: [[AtomicU64; 2]; MAX_ALLOCATOR_FILES],
    pub lost: Lost,
}

/// Only the producer can see these losses.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Lost {
    pub allocations: AtomicU64,
    pub frees: AtomicU64,
    pub stacks: AtomicU64,
    pub unpaired_calls: AtomicU64,
    pub ticks: AtomicU64,
}
