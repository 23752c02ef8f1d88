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
    /// Resizes the block in its pointer argument where it is, and returns the size that it has then.
    pub const RESIZE_IN_PLACE: u8 = 5;
    /// A `ret` of a function that gets no return probe. With a pointer argument, it is a jump to a
    /// function that returns that.
    pub const EXIT: u8 = 6;
    /// `mmap`. The pointer argument is its flags.
    pub const MAP: u8 = 7;
    /// `mremap`. The count argument is the old size.
    pub const REMAP: u8 = 8;
    /// `munmap`.
    pub const UNMAP: u8 = 9;
    /// `dlopen` or `dlclose`, at which `record` stops the thread.
    pub const LOAD: u8 = 10;
    /// The USDT probe `otel_memory:alloc`. The size and the count are the number of its operands.
    pub const SAMPLED_ALLOCATION: u8 = 11;
    /// The USDT probe `otel_memory:free`, likewise.
    pub const SAMPLED_FREE: u8 = 12;
    /// A USDT probe that is attached only to raise its semaphore.
    pub const SEMAPHORE: u8 = 13;
    /// `ptrace`, at which `record` stops the thread. The pointer argument is the request.
    pub const TRACE: u8 = 14;
    /// Frees its pointer argument even if it fails, and returns a new block: `reallocf`.
    pub const REPLACE: u8 = 20;
    /// Resizes the block whose address is stored at its pointer argument, and returns 0.
    pub const RESIZE_THROUGH: u8 = 21;
    /// Frees all blocks of the heap in its pointer argument.
    pub const FREE_ALL: u8 = 22;
    /// `mallctl`, whose pointer argument is a name. With a size argument, it is that many numbers.
    pub const CONTROL: u8 = 23;
    /// The shim's probe `memprofd:resize`, before a sampled block is passed to `realloc`.
    pub const SAMPLED_RESIZE: u8 = 32;
    /// The shim's probe `memprofd:resized`, with that block, the call's result and the new size.
    pub const SAMPLED_RESIZED: u8 = 33;
    /// The shim's probe `memprofd:unreported`: any sampled block may have been freed.
    pub const UNREPORTED_FREES: u8 = 34;
    /// As `SAMPLED_ALLOCATION`, in a file that has no probe for frees.
    pub const SAMPLED_WITHOUT_FREE: u8 = 35;
}

/// The bits of [`Cookie::flags`].
pub mod flag {
    /// The kernel single-steps the probed instruction, at a second trap.
    pub const STEPPED: u16 = 1;
    /// The function calls no other allocator function, so an unsampled call need not be followed.
    pub const LEAF: u16 = 2;
    /// Its result is taken by probes on its `ret` instructions, not by a return probe.
    pub const BY_EXITS: u16 = 4;
    /// It has a jump that could not be followed, so it may have further exits.
    pub const OPEN_ENDED: u16 = 8;
    /// An exception may leave it.
    pub const MAY_THROW: u16 = 16;
    /// Its blocks may lie inside a block of another allocator.
    pub const POOLED: u16 = 32;
    /// It is a USDT probe.
    pub const USDT: u16 = 64;
    /// It returns a copy of a string, whose length gives the size. If it has a pointer argument for a
    /// buffer, as `realpath` has, it allocates only when that is null.
    pub const COPIES_STRING: u16 = 128;
    /// The bits from here up count the words that the function has pushed before the probe.
    pub const PUSHED_SHIFT: u32 = 8;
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

/// How many different sets of operands the USDT probes of all files can have.
pub const MAX_OPERAND_SETS: u32 = 4096;

/// Where a USDT probe keeps an argument: `displacement + base + index * scale`, or the memory there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Operand {
    pub displacement: i64,
    /// The number of a word in the kernel's `struct pt_regs`, or [`NO_ARGUMENT`].
    pub base: u8,
    pub index: u8,
    pub scale: u8,
    pub is_memory: u8,
    pub bytes: u32,
}

/// The pointer, the size and the weight.
pub type Operands = [Operand; 3];
