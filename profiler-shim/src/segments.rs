//! Finds the program headers of a loaded file.

use core::ops::Range;
use core::slice;

use crate::loader::{self, File};
use crate::sys::{self, PAGE_BYTES};

pub const PT_LOAD: u32 = 1;
const PT_DYNAMIC: u32 = 2;
pub const PT_GNU_EH_FRAME: u32 = 0x6474_e550;
pub const PT_GNU_RELRO: u32 = 0x6474_e552;

pub const PF_X: u32 = 1;
pub const PF_W: u32 = 2;
pub const PF_R: u32 = 4;

/// How many pages before the symbol table are searched for the ELF header.
const MAX_HEADER_DISTANCE: usize = 1024;

/// `Elf64_Phdr`.
#[repr(C)]
pub struct Segment {
    pub kind: u32,
    pub flags: u32,
    file_offset: usize,
    vaddr: usize,
    physical_address: usize,
    file_size: usize,
    size: usize,
    alignment: usize,
}

impl Segment {
    pub fn addresses(&self, bias: usize) -> Range<usize> {
        let start = bias.wrapping_add(self.vaddr);
        start..start.wrapping_add(self.size)
    }
}

/// The loader's public list has no program headers. The ELF header is at the load bias, unless the
/// file was linked for a fixed address. It is then shortly before the symbol table.
pub fn of(file: &File) -> Option<&'static [Segment]> {
    let table_page = file.symbols()? as usize & !(PAGE_BYTES - 1);
    let before_table = (0..MAX_HEADER_DISTANCE).map(|it| table_page.wrapping_sub(it * PAGE_BYTES));
    let is_readable = |&page: &usize| sys::is_readable(page);
    let pages = [file.bias].into_iter().filter(is_readable);
    // SAFETY: the page can be read.
    let at_header = |header| unsafe { at(header, file, sys::is_readable) };
    pages.chain(before_table.take_while(is_readable)).find_map(at_header)
}

/// Those of the shim itself.
pub fn own() -> &'static [Segment] {
    let header = loader::own_code().start as *const u8;
    // SAFETY: the shim's first segment holds its headers. These are `e_phoff` and `e_phnum`.
    unsafe {
        let (offset, count) = (*header.add(32).cast::<usize>(), *header.add(56).cast::<u16>());
        slice::from_raw_parts(header.add(offset).cast(), count.into())
    }
}

/// Gives `None` unless the file's ELF header is at that address.
///
/// # Safety
/// Its page must be readable, and so must each word that `is_readable` accepts.
pub unsafe fn at(
    header: usize,
    file: &File,
    is_readable: impl Fn(usize) -> bool,
) -> Option<&'static [Segment]> {
    // SAFETY: the caller's promise. These are `e_ident`, `e_phoff` and `e_phnum`.
    let (magic, offset, count) = unsafe {
        let at = header as *const u8;
        (*at.cast::<[u8; 4]>(), *at.add(32).cast::<usize>(), *at.add(56).cast::<u16>())
    };
    let first = header.wrapping_add(offset);
    let mut words = (0..usize::from(count) * size_of::<Segment>()).step_by(8);
    let is_readable = |at: usize| {
        let word = first.wrapping_add(at);
        word.wrapping_sub(header) < PAGE_BYTES || is_readable(word)
    };
    let is_table = magic == *b"\x7fELF"
        && first.is_multiple_of(8)
        && words.next_back().is_some_and(is_readable)
        && words.step_by(PAGE_BYTES / 8).all(is_readable);
    // SAFETY: the table is aligned and can be read, and any bytes make a segment.
    let segments = is_table
        .then(|| unsafe { slice::from_raw_parts(first as *const Segment, count.into()) })?;
    let dynamic = segments.iter().find(|it| it.kind == PT_DYNAMIC)?;
    (dynamic.addresses(file.bias).start == file.dynamic as usize).then_some(segments)
}
