//! Where the loaded files have their writable data, and whose allocator the process uses.

use std::ops::Range;

use profiler_profile::file::FileId;
use profiler_profile::snapshot::Segment;
use rustc_hash::FxHashMap;

use crate::arch::PAGE_BYTES;
use crate::event::AboutFile;
use crate::process::{MappedFile, Mapping};

#[derive(Default)]
pub struct Images {
    /// The `.data` and `.bss` of each file, and whether it is the shim. The kernel shows `.bss` as
    /// anonymous memory, and may join it to its neighbour.
    data: FxHashMap<FileId, (Range<u64>, bool)>,
    pub(super) allocator: String,
    /// Whether the shim came into the running process, and so lacks its earlier blocks.
    pub(super) has_inserted_sampler: bool,
}

impl Images {
    pub fn add(&mut self, code: &Mapping, about: &AboutFile, file: &MappedFile) {
        self.has_inserted_sampler |= about.is_inserted;
        // Any other allocator is there to take the place of the C library's. One that is known
        // only by its `malloc` may merely pass the calls on.
        let rank = |name: &str| match name {
            "" => 0,
            "glibc" | "musl" => 1,
            "malloc" => 2,
            _ => 3,
        };
        if let Some(name) = about.allocator.as_ref().filter(|_| !about.is_shim)
            && rank(name) > rank(&self.allocator)
        {
            self.allocator.clone_from(name);
        }
        let is_mapped =
            |it: &&Segment| it.file_offset / PAGE_BYTES == code.file_offset / PAGE_BYTES;
        let Some(segment) = file.elf.segments.iter().find(is_mapped) else { return };
        let bias = code.start.wrapping_sub(segment.vaddr / PAGE_BYTES * PAGE_BYTES);
        let writable = file.elf.writable.iter();
        let start = writable.clone().map(|it| it.vaddr.wrapping_add(bias)).min();
        let end = writable.map(|it| it.vaddr.wrapping_add(bias).saturating_add(it.size)).max();
        if let Some((start, end)) = start.zip(end) {
            self.data.insert(about.id, (super::rounded(start..end, PAGE_BYTES), about.is_shim));
        }
    }

    pub fn remove(&mut self, file: FileId) {
        self.data.remove(&file);
    }

    pub(super) fn data(&self, of_shim: bool) -> impl Iterator<Item = Range<u64>> {
        self.data.values().filter(move |it| it.1 == of_shim).map(|it| it.0.clone())
    }
}
