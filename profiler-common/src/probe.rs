//! What a probe means. It travels as the link's 64-bit cookie, so one program serves them all.

use bytemuck::{Pod, Zeroable};

/// The values of [`Signature::role`].
pub mod role {
    /// Returns a block.
    pub const ALLOCATE: u8 = 1;
    /// Stores a block through its pointer argument and returns 0.
    pub const ALLOCATE_INTO: u8 = 2;
    /// Replaces the block in its pointer argument and returns the new one.
    pub const RESIZE: u8 = 3;
    /// Frees its pointer argument.
    pub const FREE: u8 = 4;
}

/// The bits of [`Cookie::flags`].
pub mod flag {
    /// The kernel single-steps the probed instruction, at a second trap.
    pub const STEPPED: u16 = 1;
    /// The function calls no other probed one, so an unsampled call need not be followed.
    pub const LEAF: u16 = 2;
}

/// Stands for an argument that a function does not have.
pub const NO_ARGUMENT: u8 = u8::MAX;

/// What an allocator function does, and the positions of its arguments, counted from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Signature {
    pub role: u8,
    pub size: u8,
    /// A second factor of the size, as in `calloc`.
    pub count: u8,
    pub pointer: u8,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Cookie {
    /// The process's index in the table of slots. Unlike a pid, it holds in every namespace.
    pub slot: u16,
    /// Bits of [`flag`].
    pub flags: u16,
    pub signature: Signature,
}
