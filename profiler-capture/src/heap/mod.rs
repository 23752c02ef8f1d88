//! The heap of one process as a pure function of its events: no clock, file or kernel inside.

mod block;
mod history;
mod mappings;
#[cfg(test)]
mod margin_tests;
mod shadow;
mod stacks;
#[cfg(test)]
mod tests;
mod totals;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::mem::take;

use rustc_hash::FxHashMap;

pub use history::History;
pub use mappings::Mappings;
pub use shadow::{AddressSource, SampledAddress};
pub use stacks::{ContextId, Stacks};
pub use totals::{AllocationTotals, BucketCounts};

use block::{Block, Fate};
use profiler_profile::snapshot::ContextStats;

/// Further live blocks are censored at once.
const MAX_BLOCKS: usize = if cfg!(test) { 50_000 } else { 16_000_000 };

/// When and where something happened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Moment {
    /// Since the attach.
    pub ns: u64,
    pub cpu: u16,
}

/// A context's ended blocks, and its share of the live ones.
#[derive(Clone, Default)]
struct Tally {
    /// Of the present window.
    stats: ContextStats,
    /// Of the windows before, scaled up.
    earlier: Option<Box<ContextStats>>,
    /// The [`Heap::peaks`] that `stats.peak_bytes` belongs to.
    peak: u64,
}

impl Tally {
    /// A context that has not changed since the latest peak held then what it holds now. So a
    /// peak costs nothing until the context's next change.
    fn update_peak(&mut self, latest: u64) {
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
    /// The contexts that have allocated in the present window.
    in_window: Vec<ContextId>,
    window_totals: AllocationTotals,
    earlier_totals: AllocationTotals,
    live_bytes: u64,
    peak_bytes: u64,
    /// How many times the peak has risen.
    peaks: u64,
    pub counts: AnomalyCounters,
    pub history: History,
    /// 0 where accesses are not sampled.
    tick_hz: u32,
    ticks: u64,
}

/// Calls that made or ended no known block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AnomalyCounters {
    pub unknown_frees: u64,
    pub failed_allocations: u64,
    /// Blocks whose address was handed out again, though no free was seen.
    pub unseen_frees: u64,
    pub too_many_blocks: u64,
}

impl Heap {
    pub fn new(tick_hz: u32) -> Self {
        Self { tick_hz, ..Self::default() }
    }

    /// Whether [`Self::advance`] has work to do, which may visit every context.
    #[inline]
    pub fn is_due(&self, ns: u64) -> bool {
        ns >= self.history.due_ns
    }

    /// Lets time pass, before anything that happens at `ns`.
    #[inline]
    pub fn advance(&mut self, ns: u64) {
        if self.is_due(ns) {
            let by_context = self.tallies.iter().map(|tally| tally.stats.live_bytes);
            self.history.advance(ns, self.live_bytes, by_context);
        }
    }

    /// Adds a block that stands for `weight` of its kind.
    pub fn allocate(
        &mut self,
        address: u64,
        size: u64,
        weight: f32,
        context: ContextId,
        at: Moment,
    ) {
        self.add(address, Block::new(size, weight, context, at), at);
    }

    /// The same for a pool's block. The memory that the pool took from another allocator stops
    /// counting as live, or its bytes would count twice.
    pub fn allocate_pooled(
        &mut self,
        address: u64,
        size: u64,
        weight: f32,
        context: ContextId,
        at: Moment,
    ) {
        if let Some((&start, around)) = self.blocks.range(..=address).next_back()
            && !around.is_pooled
            && address - start < around.size
            && let Some(around) = self.blocks.remove(&start)
        {
            self.retire(around, at, Fate::Censored);
        }
        self.add(address, Block { is_pooled: true, ..Block::new(size, weight, context, at) }, at);
    }

    #[inline]
    fn add(&mut self, address: u64, block: Block, at: Moment) {
        let (size, weight, context) = (block.size, block.count(), block.context);
        let bytes = block.bytes();
        if let Some(stale) = self.blocks.insert(address, block) {
            self.counts.unseen_frees += 1;
            self.retire(stale, at, Fate::Censored);
        }
        if self.tallies.len() <= context.index() {
            self.tallies.resize_with(context.index() + 1, Tally::default);
        }
        let tally = &mut self.tallies[context.index()];
        if tally.stats.live_count == 0 && tally.stats.mib.alloc_count == 0 {
            self.in_window.push(context);
        }
        tally.update_peak(self.peaks);
        tally.stats.live_count += u64::from(weight);
        tally.stats.live_bytes = tally.stats.live_bytes.wrapping_add(bytes);
        self.window_totals.sizes.record(size, weight);
        self.live_bytes = self.live_bytes.wrapping_add(bytes);
        self.history.note_total(self.live_bytes);
        if self.live_bytes > self.peak_bytes {
            self.peak_bytes = self.live_bytes;
            self.peaks += 1;
        }
        if self.blocks.len() + self.resizing.len() > MAX_BLOCKS
            && let Some(block) = self.blocks.remove(&address)
        {
            self.counts.too_many_blocks += 1;
            self.retire(block, at, Fate::Censored);
        }
    }

    pub fn free(&mut self, address: u64, at: Moment) {
        match self.blocks.remove(&address) {
            Some(block) => self.retire(block, at, Fate::Freed),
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
            Some((_, block)) => self.retire(block, at, Fate::Freed),
            None => self.counts.unknown_frees += 1,
        }
    }

    /// `realloc` has left the block that it was given as it was.
    pub fn abort_resize(&mut self, thread: u32, at: Moment) {
        let Some((address, block)) = self.resizing.remove(&thread) else { return };
        if let Entry::Vacant(place) = self.blocks.entry(address) {
            place.insert(block);
        } else {
            self.counts.unseen_frees += 1;
            self.retire(block, at, Fate::Censored);
        }
    }

    /// Charges one tick's addresses to the blocks that are live.
    pub fn tick(&mut self, addresses: &[SampledAddress]) {
        self.ticks += 1;
        for sampled in addresses {
            let Some((start, block)) = self.blocks.range_mut(..=sampled.address).next_back() else {
                continue;
            };
            let offset = sampled.address - start;
            // A loop may hold only the end of its array.
            if offset < block.size
                || (offset == block.size && sampled.source == AddressSource::Register)
            {
                block.shadow.get_or_insert_default().add(self.ticks, sampled, offset, block.size);
            }
        }
    }

    /// From `ns` on, frees may be missed. No block that is live now can be called so again.
    pub fn censor(&mut self, ns: u64) {
        self.advance(ns);
        self.history.restart(ns);
        let resizing = take(&mut self.resizing).into_values().map(|(_, block)| block);
        for block in take(&mut self.blocks).into_values().chain(resizing) {
            self.retire(block, Moment { ns, cpu: 0 }, Fate::Censored);
        }
    }

    /// The probes went off at `ns`. What they saw since they came on stands for `factor` times as much.
    pub fn end_window(&mut self, ns: u64, factor: f64) {
        self.censor(ns);
        for context in take(&mut self.in_window) {
            let tally = &mut self.tallies[context.index()];
            let mut window = take(&mut tally.stats);
            tally.stats.peak_bytes = take(&mut window.peak_bytes);
            window.scale(factor);
            tally.earlier.get_or_insert_default().merge(&window);
        }
        let add_scaled =
            |sum: u64, more: u64| sum.saturating_add((more as f64 * factor).round() as u64);
        self.earlier_totals.combine(&take(&mut self.window_totals), add_scaled);
    }

    fn retire(&mut self, block: Block, at: Moment, fate: Fate) {
        let tally = &mut self.tallies[block.context.index()];
        tally.update_peak(self.peaks);
        tally.stats.live_count -= u64::from(block.count());
        tally.stats.live_bytes = tally.stats.live_bytes.wrapping_sub(block.bytes());
        self.live_bytes = self.live_bytes.wrapping_sub(block.bytes());
        block.add_life_to(&mut tally.stats, at, fate, self.tick_hz);
        if fate == Fate::Freed {
            self.window_totals.lifetimes.record(block.lifetime_us(at), block.count());
            self.history.record_lifetime(block.size, block.lifetime_us(at), block.count());
        }
    }

    pub fn blocks(&self) -> usize {
        self.blocks.len()
    }

    pub fn contexts_in_window(&self) -> usize {
        self.in_window.len()
    }

    pub fn live_bytes(&self) -> u64 {
        self.live_bytes
    }

    pub fn window_totals(&self) -> &AllocationTotals {
        &self.window_totals
    }

    pub fn totals(&self) -> AllocationTotals {
        let mut totals = self.earlier_totals;
        totals.combine(&self.window_totals, u64::saturating_add);
        totals
    }

    /// Each context's statistics by its id, with the live blocks as if freed at `now_ns`.
    pub fn stats(&self, now_ns: u64) -> impl ExactSizeIterator<Item = ContextStats> {
        let resizing = self.resizing.values().map(|(_, block)| block);
        let mut live: Vec<&Block> = self.blocks.values().chain(resizing).collect();
        live.sort_unstable_by_key(|block| Reverse((block.context.index(), block.born_ns)));
        self.tallies.iter().enumerate().map(move |(context, tally)| {
            let mut tally = tally.clone();
            tally.update_peak(self.peaks);
            while let Some(block) = live.pop_if(|block| block.context.index() == context) {
                let now = Moment { ns: now_ns, cpu: 0 };
                block.add_life_to(&mut tally.stats, now, Fate::Live, self.tick_hz);
            }
            tally.stats.history = self.history.readings_of(context);
            let Some(mut all) = tally.earlier else { return tally.stats };
            all.merge(&tally.stats);
            *all
        })
    }
}
