//! Looks addresses up in a file's `.eh_frame`.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use gimli::{
    BaseAddresses, CieOrFde, EhFrame, EhFrameOffset, EndianSlice, FrameDescriptionEntry,
    LittleEndian, UnwindContext, UnwindSection, UnwindTableRow,
};
use rustc_hash::FxHashMap;

use super::ElfFile;

/// These bound how long one file can hold up the event thread, and what all files can take.
const LARGEST_TABLE: u64 = 64 << 20;
const LARGEST_ENTRY: usize = 64 << 10;
const ALL_TABLES: u64 = 512 << 20;

static BYTES_IN_USE: AtomicU64 = AtomicU64::new(0);

type Entry<'a> = FrameDescriptionEntry<EndianSlice<'a, LittleEndian>>;

#[derive(Default)]
pub struct UnwindTable {
    eh_frame: Vec<u8>,
    bases: BaseAddresses,
    /// Each function's address with the offset of its entry, in order.
    index: Vec<(u64, u32)>,
}

impl Drop for UnwindTable {
    fn drop(&mut self) {
        BYTES_IN_USE.fetch_sub(self.eh_frame.len() as u64, Relaxed);
    }
}

impl UnwindTable {
    pub fn read(elf: &ElfFile) -> Result<Self> {
        let section = elf.eh_frame.context("it has no .eh_frame")?;
        let room = ALL_TABLES.saturating_sub(BYTES_IN_USE.load(Relaxed));
        ensure!(section.size <= LARGEST_TABLE.min(room), "its .eh_frame is too large");
        let bases = BaseAddresses::default().set_eh_frame(section.vaddr);
        let mut table = Self { eh_frame: elf.bytes(section)?, bases, index: Vec::new() };
        BYTES_IN_USE.fetch_add(section.size, Relaxed);
        table.index = table.scan()?;
        Ok(table)
    }

    pub fn section(&self) -> EhFrame<EndianSlice<'_, LittleEndian>> {
        EhFrame::new(&self.eh_frame, LittleEndian)
    }

    /// The linker's own index, `.eh_frame_hdr`, will not do. Static programs often lack it, and
    /// lld lists an empty function in place of the real one that starts at the same address.
    fn scan(&self) -> Result<Vec<(u64, u32)>> {
        let section = self.section();
        let mut entries = section.entries(&self.bases);
        let mut common = FxHashMap::default();
        let mut index = Vec::new();
        while let Some(entry) = entries.next()? {
            match entry {
                CieOrFde::Cie(entry) => drop(common.insert(entry.offset(), entry)),
                CieOrFde::Fde(partial) => {
                    let entry = partial.parse(|_, _, at| match common.get(&at.0) {
                        Some(known) => Ok(known.clone()),
                        // Linkers put it first. Any other could be parsed again for each entry.
                        None => Err(gimli::Error::NotCieId(at.0 as u64)),
                    })?;
                    if entry.len() > 0
                        && entry.entry_len().max(entry.cie().entry_len()) <= LARGEST_ENTRY
                    {
                        index.push((entry.initial_address(), entry.offset() as u32));
                    }
                }
            }
        }
        index.sort_unstable();
        index.shrink_to_fit();
        Ok(index)
    }

    /// The last entry that starts at or before `vaddr`.
    pub fn entry(&self, vaddr: u64) -> Option<Entry<'_>> {
        let after = self.index.partition_point(|&(function, _)| function <= vaddr);
        let offset = EhFrameOffset(self.index[after.checked_sub(1)?].1 as usize);
        self.section().fde_from_offset(&self.bases, offset, EhFrame::cie_from_offset).ok()
    }

    /// The addresses of the function around `vaddr`. Stripped files have these too.
    pub fn function(&self, vaddr: u64) -> Option<Range<u64>> {
        let entry = self.entry(vaddr).filter(|entry| entry.contains(vaddr))?;
        Some(entry.initial_address()..entry.end_address())
    }

    /// Where the caller's registers are, at `vaddr`.
    pub fn row<'a>(&'a self, entry: &Entry<'a>, vaddr: u64) -> Option<UnwindTableRow<usize>> {
        let mut scratch = UnwindContext::new();
        entry
            .unwind_info_for_address(&self.section(), &self.bases, &mut scratch, vaddr)
            .ok()
            .cloned()
    }
}
