//! What the shim and its readers must agree on. The shim compiles these files too, so they use
//! nothing but `core`.

pub mod insertion;
pub mod pages;
pub mod ring;
pub mod samples;
pub mod specs;

/// A deeper stack is truncated.
pub const MAX_FRAMES: usize = 4096;
/// A stack has [Python's frames](crate::python) among the native ones, each with up to two words.
pub const MAX_STACK_WORDS: usize = MAX_FRAMES + 2 * crate::python::MAX_FRAMES + 1;

/// A process with every allocator that memprofd knows needs about 400.
pub const MAX_WRAPPERS: usize = 512;
/// The distance between the entry points of the wrappers.
pub const ENTRY_BYTES: usize = 16;

/// Why the shim's walk of a stack has ended.
pub mod end {
    pub const ROOT: u8 = 0;
    /// The next frame would be in memory that cannot be read.
    pub const UNREADABLE: u8 = 1;
    pub const TOO_MANY_FRAMES: u8 = 2;
    pub const NO_UNWIND_INFO: u8 = 3;
    /// There was no room to keep the stack.
    pub const NO_ROOM: u8 = 4;
}
