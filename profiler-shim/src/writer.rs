//! Writes to a loaded file's read-only tables, and restores the protection of their pages.

use crate::loader::File;
use crate::segments::{self, PF_R, PF_W, PF_X, PT_GNU_RELRO, PT_LOAD, Segment};
use crate::sys::{self, EXECUTE, PAGE_BYTES, READ, WRITE};
use core::ops::Range;

pub struct Writer {
    file: &'static File,
    /// They are looked for at the first write, which most files never get.
    segments: Option<&'static [Segment]>,
    /// The pages that can be written now, and their own protection.
    open: Option<(Range<usize>, usize)>,
}

impl Writer {
    pub fn new(file: &'static File) -> Self {
        Self { file, segments: None, open: None }
    }

    /// Tells whether it could. A sealed page cannot be written, and neither can one that holds code
    /// in a process that forbids writable code.
    ///
    /// # Safety
    /// `place` must be in the file, and the process must work with the new value.
    pub unsafe fn write<T>(&mut self, place: *mut T, value: T) -> bool {
        let (first, last) = (place as usize, place as usize + size_of::<T>() - 1);
        let is_open = |it: &Self| {
            it.open.as_ref().is_some_and(|(pages, _)| pages.start <= first && last < pages.end)
        };
        if !is_open(self) {
            self.close();
            // SAFETY: the pages only gain a permission. Code must stay executable, since a security
            // module may refuse to make a changed page so again.
            let unprotect = |(pages, own): &(_, usize)| unsafe {
                own & WRITE != 0 || sys::protect(pages, own | WRITE)
            };
            self.open = self.pages_around(first).filter(unprotect);
        }
        if is_open(self) {
            // SAFETY: the caller's promise.
            unsafe { place.write_unaligned(value) };
        }
        is_open(self)
    }

    fn close(&mut self) {
        if let Some((pages, own)) = self.open.take_if(|it| it.1 & WRITE == 0) {
            // SAFETY: that is the protection that the loader gave them.
            unsafe { sys::protect(&pages, own) };
        }
    }

    /// A range of pages that all have one protection, and that protection.
    fn pages_around(&mut self, address: usize) -> Option<(Range<usize>, usize)> {
        let (file, down) = (self.file, |address: usize| address & !(PAGE_BYTES - 1));
        let segments = self.segments.get_or_insert_with(|| segments::of(file).unwrap_or_default());
        let of_kind = |kind| {
            segments
                .iter()
                .filter(move |it| it.kind == kind)
                .map(|it| (it.addresses(file.bias), it.flags))
        };
        let mut relro = of_kind(PT_GNU_RELRO).map(|(bytes, _)| down(bytes.start)..down(bytes.end));
        if let Some(pages) = relro.find(|pages| pages.contains(&address)) {
            return Some((pages, READ));
        }
        let page = down(address)..down(address) + PAGE_BYTES;
        // Of two segments that share a page, the later one is mapped over the other.
        let (bytes, flags) = of_kind(PT_LOAD)
            .rfind(|(bytes, _)| bytes.start < page.end && page.start < bytes.end)?;
        let bit = |flag: u32, protection| if flags & flag == 0 { 0 } else { protection };
        let protection = bit(PF_R, READ) | bit(PF_W, WRITE) | bit(PF_X, EXECUTE);
        let unshared = bytes.start.next_multiple_of(PAGE_BYTES)..down(bytes.end);
        let is_plain = protection == READ && unshared.contains(&address);
        // A misaligned word of data may reach into the next page.
        let pages =
            if protection & WRITE != 0 { page.start..page.end.max(bytes.end) } else { page };
        Some((if is_plain { unshared } else { pages }, protection))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.close();
    }
}
