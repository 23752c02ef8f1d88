//! The versions of the indexed format, and the writer's choices.

use super::Schema;

/// The first word of an indexed profile, little-endian.
pub const MAGIC: u64 = 0x8169_666f_7270_6cff;

/// Set in the container's version word when it has a MemProf section.
pub(super) const HAS_MEMPROF: u64 = 1 << 62;

/// A version of the `.profdata` file around the MemProf section.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::FromRepr)]
#[repr(u64)]
pub enum Container {
    /// LLVM 19 and later.
    #[default]
    V12 = 12,
    /// LLVM 22 and later.
    V13 = 13,
    /// LLVM 23 and later. It adds only to the records of instrumentation counters.
    V14 = 14,
}

impl Container {
    pub const ALL: [Self; 3] = [Self::V12, Self::V13, Self::V14];
}

/// A version of the MemProf section.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::FromRepr)]
#[repr(u64)]
pub enum Version {
    /// Frames and stacks in hash tables. LLVM 19 and later.
    V2 = 2,
    /// Frames in an array, stacks in a radix tree. LLVM 19 and later.
    #[default]
    V3 = 3,
    /// Adds a summary, and callees to call sites. LLVM 21 and later.
    V4 = 4,
}

impl Version {
    pub const ALL: [Self; 3] = [Self::V2, Self::V3, Self::V4];

    /// The size of a reference to a stack: a CallStackId, or an index into the radix tree.
    pub(super) const fn reference_bytes(self) -> u64 {
        match self {
            Self::V2 => 8,
            Self::V3 | Self::V4 => 4,
        }
    }

    /// The size of a call site without callees.
    pub(super) const fn call_site_bytes(self) -> u64 {
        match self {
            Self::V2 | Self::V3 => self.reference_bytes(),
            Self::V4 => self.reference_bytes() + 8,
        }
    }
}

/// How to write a profile. The default suits LLVM 19 to 23.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Format {
    pub container: Container,
    pub version: Version,
    pub schema: Schema,
    /// A context is listed under the functions of at least this many frames from its leaf.
    ///
    /// Clang inlines small functions before it matches, and then looks for their allocations under
    /// the caller, whether or not the profiled build inlined them. Each extra frame stores another
    /// copy of the MemInfoBlock. With 0, only the profiled build's inlining counts, as in
    /// `llvm-profdata`.
    pub early_inline_depth: usize,
}

impl Default for Format {
    fn default() -> Self {
        Self {
            container: Container::default(),
            version: Version::default(),
            schema: Schema::default(),
            // This is deep enough to get from `operator new` through `std::vector` to its caller.
            early_inline_depth: 8,
        }
    }
}
