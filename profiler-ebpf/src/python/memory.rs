//! Copies of the target's memory.
//!
//! A read costs as much as a kilobyte of copying, so a frame is read together with its callers, which
//! lie below it in a chunk of Python's stack. Entry frames are too far apart for that.

use aya_ebpf::helpers::generated::bpf_probe_read_user;
use profiler_common::python::{Memory, View};

use crate::intrinsics::opaque;
use crate::x86_64::PAGE_BYTES;

/// A frame at most this far above the stack pointer is taken for an entry frame.
const NATIVE_STACK_BYTES: u64 = 1 << 20;

/// The verifier must see that a word at any offset of one byte is inside a buffer.
const VIEW_WORDS: usize = 256 / 8 + 1;

#[repr(C)]
pub struct Copies {
    /// From the start of a page, since the one before may not be mapped.
    window: [u64; PAGE_BYTES as usize / 8 + VIEW_WORDS],
    object: [u64; VIEW_WORDS],
    window_start: u64,
    window_end: u64,
    sp: u64,
    pub reads: u64,
}

impl Copies {
    #[inline(always)]
    pub fn begin(&mut self, sp: u64) {
        (self.window_end, self.sp, self.reads) = (0, sp, 0);
    }
}

/// # Safety
/// There must be room for the bytes.
#[inline(always)]
unsafe fn copy(into: *mut u64, address: u64, bytes: u64) -> Option<()> {
    // SAFETY: the helper checks the address.
    (unsafe { bpf_probe_read_user(into.cast(), bytes as u32, address as _) } == 0).then_some(())
}

impl Memory for Copies {
    #[inline(always)]
    fn view(&mut self, address: u64, bytes: u8) -> Option<View<'_>> {
        // A failed read costs a page fault.
        (address != 0).then_some(())?;
        self.reads += 1;
        // SAFETY: the buffer is large enough for any `bytes`.
        unsafe {
            copy(self.object.as_mut_ptr(), address, bytes.into())?;
            Some(View::new(self.object.as_ptr()))
        }
    }

    #[inline(always)]
    fn view_frame(&mut self, address: u64, bytes: u8) -> Option<View<'_>> {
        let (below, end) = (address % PAGE_BYTES, address.wrapping_add(bytes.into()));
        if address - below != self.window_start || end > self.window_end {
            if address.wrapping_sub(self.sp) < NATIVE_STACK_BYTES {
                return self.view(address, bytes);
            }
            (self.reads, self.window_end) = (self.reads + 1, 0);
            // SAFETY: the window is large enough.
            unsafe { copy(self.window.as_mut_ptr(), address - below, below + u64::from(bytes)) }?;
            (self.window_start, self.window_end) = (address - below, end);
        }
        // SAFETY: the offset is aligned, and those bytes have been copied.
        Some(unsafe {
            View::new(
                self.window.as_ptr().add(opaque(below / 8) as usize % (PAGE_BYTES as usize / 8)),
            )
        })
    }
}
