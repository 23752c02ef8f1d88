//! Reads the [table](profiler_common::shim::pages) in which the shim lists its placed blocks.
//!
//! The process runs on meanwhile, and may have written anything there.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use profiler_common::shim::pages::{ENTRIES, ENTRY_WORDS, MAX_BLOCKS, MAX_BYTES, entry};

use super::PAGE_BYTES;
use crate::event::PlacedBlock;

type Words = [u64; ENTRY_WORDS];

#[derive(Default)]
pub struct Table {
    pub header: Words,
    /// In the order of their addresses, each with its pages and the address of its context's totals.
    pub blocks: Vec<(PlacedBlock, Range<u64>, u64)>,
}

impl Table {
    pub fn read(memory: &File, address: u64) -> io::Result<Self> {
        let mut entries = vec![Words::default(); ENTRIES];
        memory.read_exact_at(bytemuck::cast_slice_mut(&mut entries), address)?;
        Ok(Self::parse(&entries))
    }

    fn parse(entries: &[Words]) -> Self {
        let mut bytes_left = MAX_BYTES;
        let block = |words: &Words| {
            let (address, bytes) = (!words[entry::ADDRESS], words[entry::PAGE_BYTES]);
            let start = address - address % PAGE_BYTES;
            let end =
                start.checked_add(bytes).filter(|&end| end > start && end % PAGE_BYTES == 0)?;
            bytes_left = bytes_left.checked_sub(bytes)?;
            let (size, born_ns) = (words[entry::SIZE], words[entry::BORN_NS]);
            let thinning = words[entry::THINNING].min(32) as u8;
            Some((
                PlacedBlock { address, size, born_ns, thinning },
                start..end,
                words[entry::CONTEXT],
            ))
        };
        let mut blocks =
            Vec::from_iter(entries[1..].iter().filter_map(block).take(MAX_BLOCKS as usize));
        blocks.sort_unstable_by_key(|it| it.0.address);
        blocks.dedup_by_key(|it| it.0.address);
        Self { header: entries[0], blocks }
    }

    pub fn has(&self, block: &PlacedBlock) -> bool {
        let found = self.blocks.binary_search_by_key(&block.address, |it| it.0.address);
        found.is_ok_and(|index| self.blocks[index].0 == *block)
    }
}

/// Reads the [totals](entry::CONTEXT) of a context.
pub fn freed_blocks(memory: &File, address: u64) -> io::Result<[u64; 2]> {
    let mut totals = [0; 2];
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
            let blocks = Table::parse(&entries).blocks;
            assert!(blocks.iter().map(|it| it.1.end - it.1.start).sum::<u64>() <= MAX_BYTES);
            assert!(blocks.len() as u64 <= MAX_BLOCKS);
        }
    }
}
