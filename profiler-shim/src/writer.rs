//! Writes to a loaded file's read-only tables, and restores the protection of their pages.

use core::ops::Range;
use core::slice;

use crate::loader::File;
use crate::sys::{self, EXECUTE, PAGE_BYTES, READ, WRITE};

const PT_LOAD: u32 = 1;
const PT_DYNAMIC: u32 = 2;
const PT_GNU_RELRO: u32 = 0x6474_e552;

/// How many pages before the symbol table are searched for the ELF header.
const MAX_HEADER_DISTANCE: usize = 1024;

/// `Elf64_Phdr`.
#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    file_offset: usize,
    vaddr: usize,
    physical_address: usize,
    file_size: usize,
    size: usize,
    alignment: usize,
}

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
        let segments = self.segments.get_or_insert_with(|| segments_of(file).unwrap_or_default());
        let of_kind = |kind| {
            segments.iter().filter(move |it| it.kind == kind).map(|it| {
                let start = file.bias.wrapping_add(it.vaddr);
                (start..start.wrapping_add(it.size), it.flags)
            })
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
        let protection = bit(4, READ) | bit(2, WRITE) | bit(1, EXECUTE);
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

/// The loader's public list has no program headers. The ELF header is at the load bias, unless the
/// file was linked for a fixed address. It is then shortly before the symbol table.
fn segments_of(file: &File) -> Option<&'static [Segment]> {
    let table_page = file.symbols()? as usize & !(PAGE_BYTES - 1);
    let before_table = (0..MAX_HEADER_DISTANCE).map(|it| table_page.wrapping_sub(it * PAGE_BYTES));
    let is_readable = |&page: &usize| sys::is_readable(page);
    let pages = [file.bias].into_iter().filter(is_readable);
    pages.chain(before_table.take_while(is_readable)).find_map(|header| {
        // SAFETY: the page can be read. These are `e_ident`, `e_phoff` and `e_phnum`.
        let (magic, offset, count) = unsafe {
            let at = header as *const u8;
            (*at.cast::<[u8; 4]>(), *at.add(32).cast::<usize>(), *at.add(56).cast::<u16>())
        };
        let first = header.wrapping_add(offset);
        let mut words = (0..usize::from(count) * size_of::<Segment>()).step_by(8);
        let is_table = magic == *b"\x7fELF"
            && first.is_multiple_of(8)
            && words.next_back().is_some_and(|last| sys::is_readable(first.wrapping_add(last)))
            && words.step_by(PAGE_BYTES / 8).all(|at| sys::is_readable(first.wrapping_add(at)));
        // SAFETY: the table is aligned and can be read, and any bytes make a segment.
        let segments = is_table
            .then(|| unsafe { slice::from_raw_parts(first as *const Segment, count.into()) })?;
        let dynamic = segments.iter().find(|it| it.kind == PT_DYNAMIC)?;
        (file.bias.wrapping_add(dynamic.vaddr) == file.dynamic as usize).then_some(segments)
    })
}
