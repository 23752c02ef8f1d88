//! What the shim and its readers must agree on. The shim compiles these files too, so they use
//! nothing but `core`.

pub mod pages;
pub mod ring;
pub mod samples;

/// A deeper stack is truncated.
pub const MAX_FRAMES: usize = 4096;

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
