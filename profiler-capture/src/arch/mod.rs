//! Everything that depends on the processor architecture.
//!
//! Each architecture has a submodule with the same items. This module imports no other module of
//! the crate, so any of them can use it.

#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "x86_64")]
pub use x86_64::*;

/// A copy of part of a thread's stack.
#[derive(Clone, Copy)]
pub struct StackCopy<'a> {
    /// The address of the first byte.
    pub base: u64,
    pub bytes: &'a [u8],
}

impl StackCopy<'_> {
    #[inline]
    fn bytes_at(&self, address: u64) -> Option<&[u8; 8]> {
        self.bytes.get(address.wrapping_sub(self.base) as usize..)?.first_chunk()
    }

    pub fn contains(&self, address: u64) -> bool {
        self.bytes_at(address).is_some()
    }

    /// Whether the page at `address` may have been unreadable, which leaves zeros in the copy.
    pub fn is_blank_around(&self, address: u64) -> bool {
        let page = address & !(PAGE_BYTES - 1);
        (0..PAGE_BYTES).step_by(8).all(|offset| self.word(page + offset).unwrap_or(0) == 0)
    }

    #[inline]
    pub(crate) fn prefetch(&self, address: u64) {
        if let Some(byte) = self.bytes.get(address.wrapping_sub(self.base) as usize) {
            prefetch(byte);
        }
    }

    #[inline]
    pub(crate) fn word(&self, address: u64) -> Option<u64> {
        self.bytes_at(address).copied().map(u64::from_le_bytes)
    }
}
