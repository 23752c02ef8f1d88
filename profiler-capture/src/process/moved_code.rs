//! Recognizes an executable's code where the program has put a copy in its place, as programs do
//! to get huge pages.

use std::sync::Arc;

use super::{MappedFile, Mapping};
use crate::arch::PAGE_BYTES;

/// A process's executable, and where it was loaded.
#[derive(Clone)]
pub struct Executable {
    pub file: Arc<MappedFile>,
    /// What to add to one of the file's addresses.
    bias: u64,
}

impl Executable {
    /// `code_start` is the lowest address of its code in the process.
    pub fn new(file: Arc<MappedFile>, code_start: u64) -> Self {
        let lowest = file.elf.segments.iter().map(|segment| segment.vaddr).min();
        Self { bias: code_start.wrapping_sub(lowest.unwrap_or(0)), file }
    }

    /// If `mapping` has taken the place of some of its code: that part, as if it mapped the file.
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
