//! Copies of the target's memory.

use aya_ebpf::helpers::generated::bpf_probe_read_user;
use profiler_common::python::{Memory, View};

use crate::intrinsics::opaque;
use crate::x86_64::PAGE_BYTES;

/// A frame is read together with this much below it, since a read costs far more than its bytes.
const WINDOW_BYTES: u64 = 2048;

/// An entry frame is alone on the native stack, at most this far above the stack pointer.
const NATIVE_STACK_BYTES: u64 = 1 << 20;

/// The verifier must see that a word at any offset of one byte is inside a buffer.
const OBJECT_WORDS: usize = 256 / 8 + 1;

#[repr(C)]
pub struct Copies {
    pub reads: u64,
    sp: u64,
    window_start: u64,
    window_end: u64,
    object: [u64; OBJECT_WORDS],
    window: [u64; WINDOW_BYTES as usize / 8 + OBJECT_WORDS],
}

impl Copies {
    #[inline(always)]
    pub fn begin(&mut self, sp: u64) {
        (self.reads, self.sp, self.window_end) = (0, sp, 0);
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
        let end = address.wrapping_add(bytes.into());
        if address < self.window_start || end > self.window_end {
            if address.wrapping_sub(self.sp) < NATIVE_STACK_BYTES {
                return self.view(address, bytes);
            }
            // The page before it may not be mapped.
            let below = opaque((address % PAGE_BYTES).min(WINDOW_BYTES - 8)) % WINDOW_BYTES;
            (self.reads, self.window_end) = (self.reads + 1, 0);
            // SAFETY: the window is large enough.
            unsafe { copy(self.window.as_mut_ptr(), address - below, below + u64::from(bytes)) }?;
            (self.window_start, self.window_end) = (address - below, end);
        }
        let offset = opaque(address.wrapping_sub(self.window_start)) & (WINDOW_BYTES - 8);
        // SAFETY: the offset is aligned, and those bytes have been copied.
        Some(unsafe { View::new(self.window.as_ptr().byte_add(offset as usize)) })
    }
}
