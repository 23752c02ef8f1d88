//! The table in which the shim lists the blocks that have pages of their own.
//!
//! It is an array of entries in the process's private memory, and entry 0 is the header. Only the
//! build of the shim that places blocks exports it.

/// The name changes with the layout.
pub const SYMBOL: &str = "memprofd_pages_v1";

/// That build's sampling interval while nothing changes it.
pub const INTERVAL: u64 = 64 << 10;

/// With the value 1, it tells the shim that the seccomp filters of its process allow `madvise`.
pub const ALLOWS_MADVISE: &str = "MEMPROFD_ALLOWS_MADVISE";

pub const ENTRIES: usize = 1 + 2048;
pub const ENTRY_WORDS: usize = 8;

/// The most blocks that are placed at a time, and the most bytes that their pages have together.
pub const MAX_BLOCKS: u64 = 1280;
pub const MAX_BYTES: u64 = 256 << 20;

/// The positions of the header's words.
pub mod header {
    /// One of [`obstacle`](super::obstacle).
    pub const OBSTACLE: usize = 0;
    /// The address of a page that is written once. If it loses its accessed bit, so may any other.
    pub const CANARY: usize = 1;
    /// How often the process has forked.
    pub const FORKS: usize = 2;
    /// The widest interval at which it has sampled.
    pub const WIDEST_INTERVAL: usize = 3;
}

/// The positions of the words of a block's entry. The others are the shim's own.
pub mod entry {
    /// It is inverted, so that a leak checker does not take it for a live pointer. 0 for no block.
    pub const ADDRESS: usize = 0;
    /// The length of its pages, from the one that has the address. 0 while they are not watched.
    pub const PAGE_BYTES: usize = 1;
    pub const SIZE: usize = 2;
    /// `CLOCK_MONOTONIC_COARSE`.
    pub const BORN_NS: usize = 3;
    /// How many samples it stands for: itself, and those that were passed over before it.
    pub const SAMPLES: usize = 4;
    /// The address of its [`Totals`](super::Totals).
    pub const CONTEXT: usize = 5;
    /// It changes when the program gives advice that takes the accessed bits of these pages away.
    pub const ADVICE: usize = 6;
}

/// What all of a context's samples have shown since the process started, as estimates: the blocks
/// that were freed, the sum of their lives in milliseconds, and the blocks that could not be placed.
pub type Totals = [u64; 3];

/// Why the shim places no more blocks.
pub mod obstacle {
    /// It stands aside, or has not started yet.
    pub const NOT_STARTED: u64 = 0;
    pub const NONE: u64 = 1;
    pub const ALLOCATOR: u64 = 2;
    pub const FILTER: u64 = 3;
}
