//! Recognizes where a program has replaced its own code with a copy, as some do to get huge pages.

use std::sync::Arc;

use super::{MappedFile, Mapping};
use crate::arch::PAGE_BYTES;

/// A process's executable, and where it was loaded.
#[derive(Clone)]
pub struct Executable {
    pub file: Arc<MappedFile>,
    /// The load bias: what to add to an address in the file to get the address in the process.
    bias: u64,
}

impl Executable {
    /// `code_start` is the lowest address of its code in the process.
    pub fn new(file: Arc<MappedFile>, code_start: u64) -> Self {
        let lowest = file.elf.segments.iter().map(|segment| segment.vaddr).min();
        Self { bias: code_start.wrapping_sub(lowest.unwrap_or(0)), file }
    }

    /// If `mapping` has replaced some of the executable's code, returns that part of it, with the
    /// file offset of the original code.
    pub fn code_replaced_by(&self, mapping: &Mapping) -> Option<Mapping> {
        if self.file.id.may_be_inode(mapping.inode) {
            return None;
        }
        self.file.elf.segments.iter().find_map(|segment| {
            let first = segment.vaddr.wrapping_add(self.bias);
            let last = first.checked_add(segment.size)?.checked_next_multiple_of(PAGE_BYTES)?;
            let (start, end) =
                (mapping.start.max(first & !(PAGE_BYTES - 1)), mapping.end.min(last));
            let file_offset = segment.file_offset.wrapping_add(start).wrapping_sub(first);
            (start < end).then(|| Mapping { start, end, file_offset, ..mapping.clone() })
        })
    }
}
