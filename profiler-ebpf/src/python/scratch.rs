//! The memory in which one walk is made. A thread holds it only for that time, and usually gets the
//! same one again.

use core::sync::atomic::AtomicU64;

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use profiler_common::event::{Header, PYTHON_BUFFERS, PythonCode, PythonStack};
use profiler_common::python::{Description, Frame, Layout, MAX_FRAMES, PIECE_BYTES, Top, mix};

use super::memory::Copies;
use crate::intrinsics::{opaque, swap};
use crate::ring;

const TRIES: u32 = 6;

/// One for each 64 bytes of a chunk of Python's stack. A frame is larger than that.
pub const RECENT_FRAMES: usize = 256;

/// In 3.11 a frame may bring a native address with it.
const MAX_WORDS: usize = 2 * MAX_FRAMES + 2;

/// A copy between aligned addresses is quicker. Only an array that can be mapped begins at a page, and
/// LLVM cannot copy a field of a type that it knows to be so aligned.
#[repr(C)]
struct Aligned(Scratch, [u8; size_of::<Scratch>().wrapping_neg() % 64]);

#[map]
static PYTHON_SCRATCH: Array<Aligned> = Array::with_max_entries(PYTHON_BUFFERS, BPF_F_MMAPABLE);

/// The code that a frame at some address has run.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Recent {
    pub key: u64,
    pub id: u64,
    pub bytecode: u64,
    /// That of the last walk that has seen it.
    pub serial: u64,
    /// In how many more walks it is read again.
    pub checks_left: u64,
}

impl Recent {
    /// A frame moves to its thread's own copy of the bytecode once that has been made.
    #[inline(always)]
    pub fn key_of(frame: &Frame) -> u64 {
        frame.code ^ u64::from(frame.bytecode_copy) << 48
    }
}

/// The record of a stack.
#[repr(C)]
pub struct Stack {
    pub head: PythonStack,
    words: [u64; MAX_WORDS],
}

#[repr(C)]
pub struct Piece {
    pub head: PythonCode,
    pub bytes: [u8; PIECE_BYTES],
}

#[repr(C)]
pub struct Scratch {
    pub memory: Copies,
    is_held: AtomicU64,
    /// The header's numbers for the process and the thread, and for the window and the losses.
    owner: [u64; 2],
    number: u64,
    /// The id of the last stack that was sent for that owner.
    sent: u64,
    /// Counts the walks, and skips a number where [`Self::recent`] cannot be trusted.
    pub serial: u64,
    /// The address of the thread's Python state at its last walk, or 0.
    pub state: u64,
    pub layout: Layout,
    /// Its frame moves outwards during the walk.
    pub top: Top,
    pub frame: Frame,
    /// What was known of that frame's code, and what has been read now.
    pub last: Recent,
    pub identified: Recent,
    pub description: Description,
    pub is_described: u64,
    pub piece: Piece,
    pub recent: [Recent; RECENT_FRAMES],
    pub stack: Stack,
}

impl Scratch {
    #[inline(always)]
    pub fn hold(thread: u32) -> Option<&'static mut Self> {
        for attempt in 0..TRIES {
            let number = thread.wrapping_add(attempt) % PYTHON_BUFFERS;
            let scratch = PYTHON_SCRATCH.get_ptr_mut(number)?.cast::<Self>();
            // SAFETY: only the thread that has set the flag uses the rest.
            unsafe {
                if swap(&(*scratch).is_held, 1) == 0 {
                    (*scratch).number = number.into();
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

    #[inline(always)]
    pub fn release_by_id(id: u64) {
        if let Some(scratch) = PYTHON_SCRATCH.get_ptr_mut(id as u32 % PYTHON_BUFFERS) {
            // SAFETY: the thread still holds it.
            unsafe { (*scratch).0.release() };
        }
    }

    /// Call this once the stack has its header.
    #[inline(always)]
    pub fn begin(&mut self, sees_every_call: bool, lost_stacks: u64) {
        let Header { process, thread, epoch, lost_frees, .. } = self.stack.head.header;
        let pair = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
        let owner = [
            pair(process, thread),
            pair(epoch.into(), lost_frees.wrapping_add(lost_stacks as u32)),
        ];
        self.serial += 2 - u64::from(sees_every_call);
        if (self.owner[0] ^ owner[0]) | (self.owner[1] ^ owner[1]) != 0 {
            (self.owner, self.serial, self.state, self.sent) = (owner, self.serial + 1, 0, 0);
        }
        self.stack.head.words = 0;
        self.stack.head.id = 1;
    }

    /// Gives the stack's id.
    #[inline(always)]
    pub fn send_stack_if_new(&mut self) -> u64 {
        let (words, head) = (opaque(self.stack.head.words), &mut self.stack.head);
        let id = (mix(head.id, 0) | 1 << 63) & !u64::from(PYTHON_BUFFERS - 1) | self.number;
        head.id = id;
        // SAFETY: that many words follow the head.
        let send = || unsafe {
            ring::send_copy(&raw const self.stack, size_of::<PythonStack>() as u64 + 8 * words)
        };
        if id != self.sent && words <= MAX_WORDS as u64 && send() {
            self.sent = id;
        }
        id
    }
}

impl Stack {
    /// Until the stack is whole, its id is the hash so far.
    #[inline(always)]
    pub fn push(&mut self, word: u64) {
        let count = opaque(self.head.words);
        if let Some(place) = self.words.get_mut(count as usize) {
            (*place, self.head.words, self.head.id) = (word, count + 1, mix(self.head.id, word));
        }
    }
}
