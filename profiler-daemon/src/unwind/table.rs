//! Looks addresses up in a file's `.eh_frame`.

use anyhow::{Context, Result};
use gimli::{
    BaseAddresses, CieOrFde, EhFrame, EhFrameHdr, EhFrameOffset, EndianSlice, LittleEndian,
    UnwindContext, UnwindSection,
};

use super::x86_64::Rule;
use crate::process::ElfFile;

#[derive(Default)]
pub struct Table {
    eh_frame: Vec<u8>,
    bases: BaseAddresses,
    /// Each function's address with the offset of its entry, in order.
    index: Vec<(u64, u32)>,
}

impl Table {
    pub fn read(elf: &ElfFile) -> Result<Self> {
        let section = elf.eh_frame.context("it has no .eh_frame")?;
        let bases = BaseAddresses::default().set_eh_frame(section.vaddr);
        let mut table = Self { eh_frame: elf.bytes(section)?, bases, index: Vec::new() };
        // Static programs are often linked without the ready-made index.
        table.index = table.linked_index(elf, section.vaddr).or_else(|_| table.scanned_index())?;
        Ok(table)
    }

    fn section(&self) -> EhFrame<EndianSlice<'_, LittleEndian>> {
        EhFrame::new(&self.eh_frame, LittleEndian)
    }

    fn linked_index(&self, elf: &ElfFile, eh_frame_vaddr: u64) -> Result<Vec<(u64, u32)>> {
        let section = elf.eh_frame_hdr.context("it has no .eh_frame_hdr")?;
        let bytes = elf.bytes(section)?;
        let bases = self.bases.clone().set_eh_frame_hdr(section.vaddr);
        let header = EhFrameHdr::new(&bytes, LittleEndian).parse(&bases, 8)?;
        let table = header.table().context("its .eh_frame_hdr is empty")?;
        let mut entries = table.iter(&bases);
        let mut index = Vec::with_capacity(bytes.len() / 8);
        while let Some((function, entry)) = entries.next()? {
            index.push((function.direct()?, entry.direct()?.wrapping_sub(eh_frame_vaddr) as u32));
        }
        Ok(index)
    }

    fn scanned_index(&self) -> Result<Vec<(u64, u32)>> {
        let section = self.section();
        let mut entries = section.entries(&self.bases);
        let mut index = Vec::new();
        while let Some(entry) = entries.next()? {
            if let CieOrFde::Fde(partial) = entry {
                let entry = partial.parse(EhFrame::cie_from_offset)?;
                index.push((entry.initial_address(), entry.offset() as u32));
            }
        }
        index.sort_unstable();
        Ok(index)
    }

    pub(super) fn rule(&self, vaddr: u64, scratch: &mut UnwindContext<usize>) -> Option<Rule> {
        let after = self.index.partition_point(|&(function, _)| function <= vaddr);
        let offset = EhFrameOffset(self.index[after.checked_sub(1)?].1 as usize);
        let section = self.section();
        let entry = section.fde_from_offset(&self.bases, offset, EhFrame::cie_from_offset).ok()?;
        if entry.is_signal_trampoline() && entry.contains(vaddr) {
            return Some(Rule::Signal);
        }
        let row = entry.unwind_info_for_address(&section, &self.bases, scratch, vaddr).ok()?;
        Rule::from_row(row, |expression| {
            let mut operations = expression.get(&section).ok()?.operations(entry.cie().encoding());
            std::iter::from_fn(|| operations.next().transpose()).take(3).map(Result::ok).collect()
        })
    }
}
