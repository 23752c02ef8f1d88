//! Reads the [table](profiler_common::shim::pages) in which the shim lists its placed blocks.
//!
//! The process runs on meanwhile, and may have written anything there.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use profiler_common::shim::pages::{ENTRIES, ENTRY_WORDS, MAX_BLOCKS, MAX_BYTES, Totals, entry};

use super::PAGE_BYTES;
use crate::event::PlacedBlock;

type Words = [u64; ENTRY_WORDS];

#[derive(Default)]
pub struct Table {
    pub header: Words,
    /// In the order of their addresses.
    pub entries: Vec<Entry>,
}

pub struct Entry {
    pub block: PlacedBlock,
    pub pages: Range<u64>,
    /// The address of its context's totals.
    pub context: u64,
    /// See [`entry::ADVICE`].
    pub advice: u64,
}

impl Table {
    pub fn read(memory: &File, address: u64) -> io::Result<Self> {
        let mut entries = vec![Words::default(); ENTRIES];
        memory.read_exact_at(bytemuck::cast_slice_mut(&mut entries), address)?;
        Ok(Self::parse(&entries))
    }

    fn parse(all: &[Words]) -> Self {
        let mut bytes_left = MAX_BYTES;
        let block = |words: &Words| {
            let (address, bytes) = (!words[entry::ADDRESS], words[entry::PAGE_BYTES]);
            let start = address - address % PAGE_BYTES;
            let end =
                start.checked_add(bytes).filter(|&end| end > start && end % PAGE_BYTES == 0)?;
            bytes_left = bytes_left.checked_sub(bytes)?;
            let (size, born_ns) = (words[entry::SIZE], words[entry::BORN_NS]);
            let block =
                PlacedBlock { address, size, born_ns, samples: words[entry::SAMPLES] as u32 };
            Some(Entry {
                block,
                pages: start..end,
                context: words[entry::CONTEXT],
                advice: words[entry::ADVICE],
            })
        };
        let mut entries =
            Vec::from_iter(all[1..].iter().filter_map(block).take(MAX_BLOCKS as usize));
        entries.sort_unstable_by_key(|it| it.block.address);
        entries.dedup_by_key(|it| it.block.address);
        Self { header: all[0], entries }
    }

    pub fn has(&self, block: &PlacedBlock) -> bool {
        let found = self.entries.binary_search_by_key(&block.address, |it| it.block.address);
        found.is_ok_and(|index| self.entries[index].block == *block)
    }
}

pub fn totals_at(memory: &File, address: u64) -> io::Result<Totals> {
    let mut totals = Totals::default();
    memory.read_exact_at(bytemuck::cast_slice_mut(&mut totals), address).map(|()| totals)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_table_names_more_than_the_caps() {
        let mut random = fastrand::Rng::with_seed(2);
        for shift in [0, 30, 44, 50] {
            let mut word = |_| random.u64(..) >> shift & !(PAGE_BYTES - 1);
            let entries = Vec::from_iter((0..ENTRIES).map(|_| std::array::from_fn(&mut word)));
            let blocks = Table::parse(&entries).entries;
            assert!(
                blocks.iter().map(|it| it.pages.end - it.pages.start).sum::<u64>() <= MAX_BYTES
            );
            assert!(blocks.len() as u64 <= MAX_BLOCKS);
        }
    }
}
