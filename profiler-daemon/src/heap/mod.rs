//! The heap of one process as a pure function of its events: no clock, file or kernel inside.

mod shadow;
mod stacks;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use profiler_common::mib::{BlockLife, MemInfoBlock};
use rustc_hash::FxHashMap;

pub use shadow::{Sign, Touch};
pub use stacks::{ContextId, Stacks};

use crate::snapshot::ContextStats;
use shadow::Shadow;

/// When and where something happened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Moment {
    /// Since the attach.
    pub ns: u64,
    pub cpu: u16,
}

struct Block {
    size: u64,
    born_ns: u64,
    context: ContextId,
    cpu: u16,
    shadow: Option<Box<Shadow>>,
}

/// A context's freed blocks, and its share of the live ones.
#[derive(Clone, Default)]
struct Tally {
    stats: ContextStats,
    /// The [`Heap::peaks`] that `stats.peak_bytes` belongs to.
    peak: u64,
}

impl Tally {
    /// A context that has not changed since the latest peak held then what it holds now. So a
    /// peak costs nothing until the context's next change.
    fn settle_peak(&mut self, latest: u64) {
        if self.peak != latest {
            self.peak = latest;
            self.stats.peak_bytes = self.stats.live_bytes;
        }
    }
}

#[derive(Default)]
pub struct Heap {
    /// By address.
    blocks: BTreeMap<u64, Block>,
    /// By thread: the block that its `realloc` was given. The address may be in use again by
    /// another thread before that call returns.
    resizing: FxHashMap<u32, (u64, Block)>,
    tallies: Vec<Tally>,
    live_bytes: u64,
    peak_bytes: u64,
    /// How many times the peak has risen.
    peaks: u64,
    pub counts: Oddities,
    /// 0 where accesses are not sampled.
    tick_hz: u32,
    ticks: u64,
}

/// Calls that made or ended no known block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Oddities {
    pub unknown_frees: u64,
    pub failed_allocations: u64,
    /// Blocks whose address was handed out again, though no free was seen.
    pub unseen_frees: u64,
}

impl Heap {
    pub fn new(tick_hz: u32) -> Self {
        Self { tick_hz, ..Self::default() }
    }

    /// Charges one tick's addresses to the blocks that are live.
    pub fn tick(&mut self, touches: &[Touch]) {
        self.ticks += 1;
        for touch in touches {
            let Some((start, block)) = self.blocks.range_mut(..=touch.address).next_back() else {
                continue;
            };
            let offset = touch.address - start;
            // A loop may hold only the end of its array.
            if offset < block.size || (offset == block.size && touch.sign == Sign::Held) {
                block.shadow.get_or_insert_default().add(self.ticks, touch, offset, block.size);
            }
        }
    }

    pub fn allocate(&mut self, address: u64, size: u64, context: ContextId, at: Moment) {
        let block = Block { size, born_ns: at.ns, context, cpu: at.cpu, shadow: None };
        if let Some(stale) = self.blocks.insert(address, block) {
            self.counts.unseen_frees += 1;
            self.retire(stale, at);
        }
        if self.tallies.len() <= context.index() {
            self.tallies.resize_with(context.index() + 1, Tally::default);
        }
        let tally = &mut self.tallies[context.index()];
        tally.settle_peak(self.peaks);
        tally.stats.live_count += 1;
        tally.stats.live_bytes = tally.stats.live_bytes.wrapping_add(size);
        self.live_bytes = self.live_bytes.wrapping_add(size);
        if self.live_bytes > self.peak_bytes {
            self.peak_bytes = self.live_bytes;
            self.peaks += 1;
        }
    }

    pub fn free(&mut self, address: u64, at: Moment) {
        match self.blocks.remove(&address) {
            Some(block) => self.retire(block, at),
            None => self.counts.unknown_frees += 1,
        }
    }

    /// `realloc` was called on `address`. [`Self::commit_resize`] or [`Self::abort_resize`] follows.
    pub fn begin_resize(&mut self, thread: u32, address: u64, at: Moment) {
        // An earlier call may never have returned.
        self.abort_resize(thread, at);
        if let Some(block) = self.blocks.remove(&address) {
            self.resizing.insert(thread, (address, block));
        }
    }

    /// `realloc` has ended the block that it was given.
    pub fn commit_resize(&mut self, thread: u32, at: Moment) {
        match self.resizing.remove(&thread) {
            Some((_, block)) => self.retire(block, at),
            None => self.counts.unknown_frees += 1,
        }
    }

    /// `realloc` has left the block that it was given as it was.
    pub fn abort_resize(&mut self, thread: u32, at: Moment) {
        let Some((address, block)) = self.resizing.remove(&thread) else { return };
        if self.blocks.contains_key(&address) {
            self.counts.unseen_frees += 1;
            self.retire(block, at);
        } else {
            self.blocks.insert(address, block);
        }
    }

    fn retire(&mut self, block: Block, at: Moment) {
        let tally = &mut self.tallies[block.context.index()];
        tally.settle_peak(self.peaks);
        tally.stats.live_count -= 1;
        tally.stats.live_bytes = tally.stats.live_bytes.wrapping_sub(block.size);
        self.live_bytes = self.live_bytes.wrapping_sub(block.size);
        add_life(&mut tally.stats, &block, at, self.tick_hz);
    }

    /// Each context's statistics by its id, with the live blocks as if freed at `now_ns`.
    pub fn stats(&self, now_ns: u64) -> impl ExactSizeIterator<Item = ContextStats> {
        let resizing = self.resizing.values().map(|(_, block)| block);
        let mut live: Vec<&Block> = self.blocks.values().chain(resizing).collect();
        live.sort_unstable_by_key(|block| Reverse((block.context.index(), block.born_ns)));
        self.tallies.iter().enumerate().map(move |(context, tally)| {
            let mut tally = tally.clone();
            tally.settle_peak(self.peaks);
            while let Some(block) = live.pop_if(|block| block.context.index() == context) {
                // No CPU has freed it, so it has not migrated.
                add_life(
                    &mut tally.stats,
                    block,
                    Moment { ns: now_ns, cpu: block.cpu },
                    self.tick_hz,
                );
            }
            tally.stats
        })
    }
}

fn add_life(stats: &mut ContextStats, block: &Block, end: Moment, tick_hz: u32) {
    const NS_PER_MS: u64 = 1_000_000;
    let lifetime_us = end.ns.saturating_sub(block.born_ns) / 1000;
    stats.mib.merge(&MemInfoBlock::of_block(BlockLife {
        size: block.size,
        accesses: block.shadow.as_ref().map_or(0, |shadow| shadow.accesses),
        alloc_ms: block.born_ns / NS_PER_MS,
        dealloc_ms: end.ns / NS_PER_MS,
        alloc_cpu: block.cpu.into(),
        dealloc_cpu: end.cpu.into(),
    }));
    stats.total_lifetime_us = stats.total_lifetime_us.saturating_add(lifetime_us);
    stats.sizes.record(block.size, 1);
    stats.lifetimes.record(lifetime_us, 1);
    let byte_seconds = stats.evidence.watch(block.size, lifetime_us, tick_hz);
    if let Some(shadow) = &block.shadow {
        shadow.add_to(stats, byte_seconds);
    }
}
