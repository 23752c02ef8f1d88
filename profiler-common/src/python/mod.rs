//! Reads a thread's CPython frames. The kernel programs, the shim and memprofd all run this code,
//! each on its own kind of [`Memory`], so it uses nothing but `core` and cannot panic.
//!
//! A frame is one word, made of its code object's id and the index of its instruction. The names and
//! the line table of a code object are sent apart, when its id is first seen.

mod code;
mod layout;
mod walk;

pub use code::{Code, Description, KnownCode, PIECE_BYTES, bytecode, generation, identify, mix};
pub use layout::{LAYOUTS, Layout};
pub use walk::{Calls, Frame, Top, Walk};

/// A deeper stack loses its outermost frames. The interpreter's own entry frames count too.
pub const MAX_FRAMES: usize = 2000;

/// Marks the word of a frame. No address has this bit or the next two.
pub const FRAME: u64 = 1 << 62;
/// Marks the address of the next frame's code object, in the shim's table of samples.
pub const CODE_ADDRESS: u64 = 1 << 61;
/// Marks what the kernel programs send for 3.11 in place of native addresses, which would cost them
/// a read each: first the innermost of the [`Calls`], and then the caller of each frame that may end one.
pub const CALL: u64 = 1 << 60;
/// Stands for frames that could not be read.
pub const UNKNOWN_FRAMES: u64 = FRAME;

const INSTRUCTION_BITS: u32 = 20;
const ID_BITS: u32 = 40;
/// It also stands for every later one.
pub const LAST_INSTRUCTION: u64 = (1 << INSTRUCTION_BITS) - 1;

/// Gives `None` for a frame that has not begun. `bytecode` is the address of its first instruction.
#[inline(always)]
pub fn frame_word(id: u64, bytecode: u64, instruction: u64) -> Option<u64> {
    let index = instruction.checked_sub(bytecode)? / 2;
    Some(FRAME | id << INSTRUCTION_BITS | index.min(LAST_INSTRUCTION))
}

/// The id of a frame's code, and the index of its instruction.
#[inline(always)]
pub fn split_word(word: u64) -> (u64, u64) {
    ((word & !FRAME) >> INSTRUCTION_BITS, word & LAST_INSTRUCTION)
}

/// The process's memory.
pub trait Memory {
    /// Gives the bytes at an address that is aligned to 8, or `None` at 0. They last until the next call.
    fn view(&mut self, address: u64, bytes: u8) -> Option<View<'_>>;

    /// The same for a frame, whose callers are usually near it.
    #[inline(always)]
    fn view_frame(&mut self, address: u64, bytes: u8) -> Option<View<'_>> {
        self.view(address, bytes)
    }
}

/// Only the bytes that were asked for may be read.
#[derive(Clone, Copy)]
pub struct View<'a>(*const u64, core::marker::PhantomData<&'a u64>);

impl View<'_> {
    /// # Safety
    /// The pointer must be aligned, and the bytes that were asked for must be readable there.
    #[inline(always)]
    pub unsafe fn new(start: *const u64) -> Self {
        Self(start, core::marker::PhantomData)
    }

    /// The aligned word that holds the byte at `offset`, shifted so that this byte is its lowest.
    #[inline(always)]
    fn field(self, offset: u8) -> u64 {
        self.word(offset & !7) >> (offset % 8 * 8)
    }

    #[inline(always)]
    fn word(self, offset: u8) -> u64 {
        // SAFETY: the layouts' offsets are aligned, and inside what this module asks for.
        unsafe { self.0.byte_add(offset.into()).read_volatile() }
    }
}
