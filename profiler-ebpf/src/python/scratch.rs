//! The memory in which one walk is made. A thread holds it only for that time, and usually gets the
//! same one again.

use core::sync::atomic::AtomicU64;

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use profiler_common::event::{Header, PythonCode};
use profiler_common::python::{Description, Frame, Layout, MAX_FRAMES, PIECE_BYTES, Walk};

use super::memory::Copies;
use crate::intrinsics::{opaque, swap};
use crate::ring;

const SCRATCHES: u32 = 64;
const TRIES: u32 = 6;

/// One for each 64 bytes of a chunk of Python's stack. A frame is larger than that.
pub const RECENT_FRAMES: usize = 256;

/// In 3.11 a frame may bring a native address with it.
const MAX_WORDS: usize = 2 * MAX_FRAMES + 1;

#[map]
static PYTHON_SCRATCH: Array<Scratch> = Array::with_max_entries(SCRATCHES, 0);

/// The code that a frame at some address has run.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Recent {
    pub code: u64,
    pub id: u64,
    pub bytecode: u64,
    /// That of the last walk that has seen it.
    pub serial: u64,
}

/// The record of a stack.
#[repr(C)]
pub struct Stack {
    pub header: Header,
    pub count: u64,
    words: [u64; MAX_WORDS],
}

#[repr(C)]
pub struct Piece {
    pub head: PythonCode,
    pub bytes: [u8; PIECE_BYTES],
}

/// An instruction's offset has 15 bits, so the largest field is the last.
#[repr(C)]
pub struct Scratch {
    is_held: AtomicU64,
    /// The header's numbers for the process and the thread, and for the window and the losses.
    owner: [u64; 2],
    /// Counts the walks, and skips a number where [`Self::recent`] cannot be trusted.
    pub serial: u64,
    /// Where the C library keeps the address of the thread's Python state, or 0.
    pub state_place: u64,
    pub layout: Layout,
    pub walk: Walk,
    pub frame: Frame,
    pub identified: Recent,
    pub description: Description,
    pub is_described: u64,
    pub memory: Copies,
    pub piece: Piece,
    pub recent: [Recent; RECENT_FRAMES],
    pub stack: Stack,
}

impl Scratch {
    #[inline(always)]
    pub fn hold(thread: u32) -> Option<&'static mut Self> {
        for attempt in 0..TRIES {
            let scratch = PYTHON_SCRATCH.get_ptr_mut(thread.wrapping_add(attempt) % SCRATCHES)?;
            // SAFETY: only the thread that has set the flag uses the rest.
            unsafe {
                if swap(&(*scratch).is_held, 1) == 0 {
                    return Some(&mut *scratch);
                }
            }
        }
        None
    }

    #[inline(always)]
    pub fn release(&mut self) {
        crate::intrinsics::forget_memory();
        // SAFETY: a valid, aligned word. x86 does not reorder stores.
        unsafe { self.is_held.as_ptr().write_volatile(0) };
    }

    /// Call this once the stack has its header.
    #[inline(always)]
    pub fn begin(&mut self, sp: u64, sees_every_call: bool) {
        let Header { process, thread, epoch, lost_frees, .. } = self.stack.header;
        let pair = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
        let owner = [pair(process, thread), pair(epoch.into(), lost_frees)];
        self.serial += 2 - u64::from(sees_every_call);
        if (self.owner[0] ^ owner[0]) | (self.owner[1] ^ owner[1]) != 0 {
            (self.owner, self.serial, self.state_place) = (owner, self.serial + 1, 0);
        }
        self.stack.count = 0;
        self.memory.begin(sp);
    }
}

impl Stack {
    #[inline(always)]
    pub fn push(&mut self, word: u64) {
        if let Some(place) = self.words.get_mut(opaque(self.count) as usize) {
            *place = word;
            self.count += 1;
        }
    }

    #[inline(always)]
    pub fn send(&self) {
        let count = opaque(self.count);
        if count <= MAX_WORDS as u64 {
            // SAFETY: that many words follow the header and the count.
            unsafe { ring::send_copy(self, size_of::<Header>() as u64 + 8 + 8 * count) };
        }
    }
}
