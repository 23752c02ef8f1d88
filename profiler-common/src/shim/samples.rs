//! The table in which the shim keeps its live samples, for a reader that comes later.
//!
//! It is an array of chunks in the process's private memory. Chunk 0 is the header. A sample is a
//! first chunk and a chain of further ones, which hold its frames from the innermost. A Python frame
//! comes after [the address of its code](crate::python::CODE_ADDRESS).

/// The name changes whenever an older table would be misread.
pub const SYMBOL: &str = "memprofd_samples_v1";

pub const CHUNKS: usize = 1 << 16;
/// Only these are at the symbol. The others are mapped when they are needed.
pub const FIRST_CHUNKS: usize = 1 << 10;
pub const CHUNK_WORDS: usize = 8;

/// The positions of the header's words.
pub mod header {
    /// How many chunks after the header have ever been used.
    pub const USED: usize = 0;
    /// How many samples did not fit.
    pub const LOST: usize = 1;
    /// The serial number of the latest sample.
    pub const SERIAL: usize = 2;
    /// The samples up to this serial number may have been freed without the shim's knowledge.
    pub const DOUBTFUL: usize = 3;
    /// The address of the chunks after the first ones, or 0.
    pub const MORE: usize = 4;
}

/// The positions of the words of a first chunk, after its [`Link`].
pub mod first {
    /// It is inverted, so that a leak checker does not take it for a live pointer.
    pub const ADDRESS: usize = 1;
    pub const SIZE: usize = 2;
    /// The bytes that the sample stands for.
    pub const WEIGHT: usize = 3;
    /// `CLOCK_MONOTONIC_COARSE`.
    pub const BORN_NS: usize = 4;
    /// One of [`end`](super::super::end).
    pub const END: usize = 5;
}

/// Marks a frame in a library that can be unloaded. When that happens, only this bit stays.
pub const UNLOADABLE: u64 = 1 << 63;

/// The first word of a chunk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Link {
    /// That of the chunk's sample. It has 47 bits.
    pub serial: u64,
    /// Whether this is the first chunk of a live sample.
    pub is_live: bool,
    /// 0 at the end of a chain.
    pub next: u16,
}

impl Link {
    pub fn pack(self) -> u64 {
        self.serial << 17 | u64::from(self.is_live) << 16 | u64::from(self.next)
    }

    pub fn unpack(word: u64) -> Self {
        Self { serial: word >> 17, is_live: word >> 16 & 1 != 0, next: word as u16 }
    }
}
