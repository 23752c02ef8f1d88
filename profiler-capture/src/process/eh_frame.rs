//! Looks addresses up in a file's `.eh_frame`.

use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, ensure};
use gimli::{
    BaseAddresses, CieOrFde, EhFrame, EhFrameOffset, EndianSlice, FrameDescriptionEntry,
    LittleEndian, UnwindContext, UnwindSection,
};
use rustc_hash::FxHashMap;

use super::quota::{Quota, Reservation};
use crate::arch::unwind::Rule;
use profiler_profile::elf::ElfFile;

/// These limits bound how long one file can delay the processing of events.
const MAX_TABLE_BYTES: u64 = 64 << 20;
const MAX_ENTRY_BYTES: usize = 64 << 10;
const MAX_CIES: usize = 65_536;

static IN_USE: Quota = Quota::new();

type UnwindEntry<'a> = FrameDescriptionEntry<EndianSlice<'a, LittleEndian>>;

#[derive(Default)]
pub struct UnwindTable {
    eh_frame: Vec<u8>,
    bases: BaseAddresses,
    /// Each function's address with the offset of its entry, sorted by address.
    index: Vec<(u64, u32)>,
    _memory: Option<Reservation>,
}

impl UnwindTable {
    pub fn read(elf: &ElfFile) -> Result<Self> {
        let section = elf.eh_frame.context("it has no .eh_frame")?;
        ensure!(section.size <= MAX_TABLE_BYTES, "its .eh_frame is too large");
        // Only the section is charged. The index is seldom more than half its size, and never
        // twice.
        let memory = IN_USE.take(elf.file.metadata()?.uid(), section.size);
        let _memory = Some(memory.context("its owner's unwind tables have used up their memory")?);
        let bases = BaseAddresses::default().set_eh_frame(section.vaddr);
        let mut table = Self { eh_frame: elf.bytes(section)?, bases, index: Vec::new(), _memory };
        table.index = table.scan()?;
        ensure!(!table.index.is_empty(), "its .eh_frame describes no function");
        Ok(table)
    }

    fn section(&self) -> EhFrame<EndianSlice<'_, LittleEndian>> {
        EhFrame::new(&self.eh_frame, LittleEndian)
    }

    /// Builds the index. The linker's index, `.eh_frame_hdr`, is not reliable: static programs
    /// often lack it, and lld lists an empty function in place of a real one at the same address.
    fn scan(&self) -> Result<Vec<(u64, u32)>> {
        let section = self.section();
        let mut entries = section.entries(&self.bases);
        let mut common = FxHashMap::default();
        let mut index = Vec::new();
        while let Some(entry) = entries.next()? {
            ensure!(common.len() <= MAX_CIES, "its .eh_frame has too many CIEs");
            match entry {
                CieOrFde::Cie(entry) => drop(common.insert(entry.offset(), entry)),
                CieOrFde::Fde(partial) => {
                    let entry = partial.parse(|_, _, at| match common.get(&at.0) {
                        Some(known) => Ok(known.clone()),
                        // Linkers put a CIE before its FDEs. Any other CIE would be parsed again
                        // for each FDE, so it is refused.
                        None => Err(gimli::Error::NotCieId(at.0 as u64)),
                    })?;
                    if entry.len() > 0
                        && entry.entry_len().max(entry.cie().entry_len()) <= MAX_ENTRY_BYTES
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
    pub(crate) fn entry(&self, vaddr: u64) -> Option<UnwindEntry<'_>> {
        let after = self.index.partition_point(|&(function, _)| function <= vaddr);
        let offset = EhFrameOffset(self.index[after.checked_sub(1)?].1 as usize);
        self.section().fde_from_offset(&self.bases, offset, EhFrame::cie_from_offset).ok()
    }

    /// The address range of the function around `vaddr`. This works for stripped files too.
    pub fn function(&self, vaddr: u64) -> Option<Range<u64>> {
        let entry = self.entry(vaddr).filter(|entry| entry.contains(vaddr))?;
        Some(entry.initial_address()..entry.end_address())
    }

    /// How to find the caller of the code at `vaddr`.
    pub(crate) fn rule(&self, entry: &UnwindEntry<'_>, vaddr: u64) -> Option<Rule> {
        if entry.is_signal_trampoline() && entry.contains(vaddr) {
            return Some(Rule::Signal);
        }
        let (section, mut context) = (self.section(), UnwindContext::new());
        let row = entry.unwind_info_for_address(&section, &self.bases, &mut context, vaddr).ok()?;
        Rule::from_row(row, |expression| {
            let mut operations = expression.get(&section).ok()?.operations(entry.cie().encoding());
            std::iter::from_fn(|| operations.next().transpose()).take(3).map(Result::ok).collect()
        })
    }
}
