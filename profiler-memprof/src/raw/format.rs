//! The versions of the raw format and the sizes of its parts.

/// The first word of a raw profile, little-endian.
pub const MAGIC: u64 = 0xff6d_7072_6f66_7281;

pub(super) const HEADER_BYTES: u64 = 48;
pub(super) const SEGMENT_BYTES: u64 = 64;
pub(super) const BUILD_ID_BYTES: usize = 32;

/// A version of the raw format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::FromRepr)]
#[repr(u64)]
pub enum Version {
    /// No histograms. LLVM 18 and later.
    V3 = 3,
    /// Histograms of 64-bit counters. LLVM 19 and later.
    #[default]
    V4 = 4,
    /// Histograms of 16-bit floating counters. LLVM 22 and later.
    V5 = 5,
}

impl Version {
    pub const ALL: [Self; 3] = [Self::V3, Self::V4, Self::V5];

    /// The size of a stack id, a MemInfoBlock and its histogram.
    pub(super) const fn record_bytes(self, counters: u64) -> u64 {
        8 + match self {
            Self::V3 => 132,
            Self::V4 => 144 + 8 * counters,
            Self::V5 => 144 + 2 * counters,
        }
    }
}
