//! The heap of one process, as a pure function of its events. It reads no clock and no file.

mod block;
mod earlier;
mod extrapolation;
mod history;
mod lasting;
mod live;
mod mappings;
#[cfg(test)]
mod margin_tests;
mod pages;
mod shadow;
mod stacks;
mod suspects;
#[cfg(test)]
mod tests;
mod totals;

use std::cmp::Reverse;

use std::mem::take;
use std::ops::Range;

use rustc_hash::FxHashMap;

pub use earlier::Confidence;
pub use extrapolation::{Estimate, Gap, GapTotals};
pub use history::History;
pub use mappings::Mappings;
pub use shadow::{AddressSource, SampledAddress};
pub use stacks::{ContextId, Stacks};
pub use totals::{AllocationTotals, BucketCounts};

use crate::event::PageScan;
use block::{Block, Fate};
use earlier::EarlierWindows;
use live::LiveBlocks;
use pages::Pages;
use profiler_profile::snapshot::{ColdRule, ContextStats, Distribution, Growth, PageScans};
use suspects::EarlierSuspects;

/// Once this many blocks are live, a new block is censored at once.
const MAX_BLOCKS: usize = if cfg!(test) { 50_000 } else { 16_000_000 };

/// Only made-up events have more calls of `realloc` open at once.
const MAX_SEARCHED_RESIZES: usize = 1024;

/// When and where something happened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Moment {
    /// The time since the attach.
    pub ns: u64,
    pub cpu: u16,
}

pub struct LiveBlock {
    pub address: u64,
    pub size: u64,
    /// How many real blocks it represents.
    pub weight: f32,
    /// As [`ContextId::index`] gives it.
    pub context: usize,
    pub born_ns: u64,
}

impl LiveBlock {
    fn of(&(address, Block { size, weight, context, born_ns, .. }): &(u64, Block)) -> Self {
        Self { address, size, weight, context: context.index(), born_ns }
    }
}

/// A context's ended blocks, and its share of the live ones.
#[derive(Clone, Default)]
struct ContextState {
    /// The statistics of the current window.
    stats: ContextStats,
    earlier: Option<Box<EarlierWindows>>,
    /// The [`Heap::peaks`] that `stats.peak_bytes` belongs to.
    peak: u64,
    /// Whether its blocks can be freed unseen, so that none may count as live.
    misses_frees: bool,
}

impl ContextState {
    /// If a context has not changed since the latest peak, its live bytes are still those of that
    /// peak. So they need to be recorded only just before its next change.
    fn update_peak(&mut self, latest: u64) {
        if self.peak != latest {
            self.peak = latest;
            self.stats.peak_bytes = self.stats.live_bytes;
        }
    }
}

#[derive(Default)]
pub struct Heap {
    blocks: LiveBlocks,
    /// The block that each thread has passed to `realloc`. It is kept apart, because another thread
    /// may be given the same address before that call returns.
    resizing: FxHashMap<u32, (u64, Block)>,
    contexts: Vec<ContextState>,
    /// The contexts that have allocated in the current window.
    in_window: Vec<ContextId>,
    window_totals: AllocationTotals,
    earlier_totals: AllocationTotals,
    live_bytes: u64,
    peak_bytes: u64,
    /// How many times the peak has risen.
    peaks: u64,
    pub counts: AnomalyCounters,
    pub history: History,
    suspects: EarlierSuspects,
    /// The tick rate, or 0 if accesses are not sampled.
    tick_hz: u32,
    ticks: u64,
    /// `None` until the first scan.
    pages: Option<Box<Pages>>,
}

/// What a context's evidence depends on, besides its own blocks.
#[derive(Clone, Copy, Default)]
pub struct Circumstances {
    pub cold_rule: ColdRule,
    /// The CPU time that no tick has seen.
    pub unseen_s: f64,
    /// How many blocks of any context may have gone unwatched.
    pub unwatched_blocks: u64,
}

impl Circumstances {
    fn apply_to(self, stats: &mut ContextStats) {
        stats.evidence.unseen_s = self.unseen_s;
        stats.evidence.unwatched_blocks += self.unwatched_blocks;
    }
}

/// Counts the calls that did not allocate or free a tracked block.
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

    /// Brings the history up to `ns`. Call it before applying an event of that time.
    #[inline]
    pub fn advance(&mut self, ns: u64) {
        if self.is_due(ns) {
            let by_context = self.contexts.iter().map(|state| state.stats.live_bytes);
            self.history.advance(ns, self.live_bytes, by_context);
        }
    }

    /// Adds a sampled block that represents `weight` real ones.
    pub fn allocate(
        &mut self,
        address: u64,
        size: u64,
        weight: f32,
        context: ContextId,
        at: Moment,
    ) {
        self.add(address, Block::new(size, weight, context, at), at);
        if self.contexts[context.index()].misses_frees {
            self.censor_block(address, at);
        }
    }

    fn censor_block(&mut self, address: u64, at: Moment) {
        self.blocks.remove(address).into_iter().for_each(|it| self.retire(it, at, Fate::Lost));
    }

    /// The block was freed unseen, and the others of its context are likely to go the same way.
    pub fn note_missed_free(&mut self, address: u64, at: Moment) {
        let Some(context) = self.blocks.get(address).map(|it| it.context) else { return };
        self.contexts[context.index()].misses_frees = true;
        let own = self.blocks.iter().filter(|it| it.1.context == context).map(|it| it.0);
        Vec::from_iter(own).into_iter().for_each(|address| self.censor_block(address, at));
    }

    /// As [`Self::allocate`] with a weight of 1, and quicker.
    #[inline(always)]
    pub fn allocate_one(&mut self, address: u64, size: u64, context: ContextId, at: Moment) {
        self.add(address, Block::new(size, 1.0, context, at), at);
    }

    /// Adds a block that is `age_ns` old at `ns`, unless it is known. Returns the count and the bytes
    /// that this adds.
    pub fn adopt(
        &mut self,
        address: u64,
        size: u64,
        weight: f32,
        context: ContextId,
        ns: u64,
        age_ns: u64,
    ) -> Option<(u64, u64)> {
        self.blocks.get(address).is_none().then(|| {
            let at = Moment { ns, cpu: 0 };
            let block = Block::new(size, weight, context, at).aged(age_ns, address);
            let added = (block.count().into(), block.bytes());
            self.add(address, block, at);
            added
        })
    }

    pub fn has_adopted(&self, address: u64, size: u64) -> bool {
        self.blocks.get(address).is_some_and(|it| it.is_adopted() && it.size == size)
    }

    /// Adds a block from a pool. If it lies inside a block that the pool took from another
    /// allocator, that block is censored so that its bytes do not count twice.
    pub fn allocate_pooled(
        &mut self,
        address: u64,
        size: u64,
        weight: f32,
        context: ContextId,
        at: Moment,
    ) {
        if let Some((start, around)) = self.blocks.at_or_before(address)
            && !around.is_pooled
            && address - start < around.size
            && let Some(around) = self.blocks.remove(start)
        {
            self.retire(around, at, Fate::Lost);
        }
        self.add(address, Block { is_pooled: true, ..Block::new(size, weight, context, at) }, at);
    }

    #[inline(always)]
    fn add(&mut self, address: u64, block: Block, at: Moment) {
        let (size, weight, context) = (block.size, block.count(), block.context);
        let bytes = block.bytes();
        if let Some(stale) = self.blocks.insert(address, block) {
            self.counts.unseen_frees += 1;
            self.retire(stale, at, Fate::Lost);
        }
        if self.contexts.len() <= context.index() {
            self.contexts.resize_with(context.index() + 1, ContextState::default);
        }
        let state = &mut self.contexts[context.index()];
        if state.stats.live_count == 0 && state.stats.mib.alloc_count == 0 {
            self.in_window.push(context);
        }
        state.update_peak(self.peaks);
        state.stats.live_count += u64::from(weight);
        state.stats.live_bytes = state.stats.live_bytes.wrapping_add(bytes);
        self.window_totals.sizes.record(size, weight);
        self.live_bytes = self.live_bytes.wrapping_add(bytes);
        self.history.note_total(self.live_bytes);
        if self.live_bytes > self.peak_bytes {
            self.peak_bytes = self.live_bytes;
            self.peaks += 1;
        }
        if self.blocks.len() + self.resizing.len() > MAX_BLOCKS
            && let Some(block) = self.blocks.remove(address)
        {
            self.counts.too_many_blocks += 1;
            self.retire(block, at, Fate::Lost);
        }
    }

    pub fn free(&mut self, address: u64, at: Moment) {
        self.counts.unknown_frees += u64::from(!self.free_if_known(address, at));
    }

    #[inline(never)]
    pub fn free_if_known(&mut self, address: u64, at: Moment) -> bool {
        let Some(block) = self.blocks.remove(address) else { return false };
        if block.weight == 1.0 && !block.is_adopted() && block.shadow.is_none() {
            // Most blocks are such, and the constants spare them much of the work.
            let born = Moment { ns: block.born_ns, cpu: block.cpu };
            self.retire_inline(Block::new(block.size, 1.0, block.context, born), at, Fate::Freed);
        } else {
            self.retire(block, at, Fate::Freed);
        }
        true
    }

    pub fn is_inside_block(&self, address: u64) -> bool {
        address
            .checked_sub(1)
            .and_then(|it| self.blocks.at_or_before(it))
            .is_some_and(|(start, it)| address - start < it.size)
    }

    /// `realloc` was called on `address`. [`Self::commit_resize`] or [`Self::abort_resize`] follows.
    pub fn begin_resize(&mut self, thread: u32, address: u64, at: Moment) {
        // An earlier call may never have returned.
        self.abort_resize(thread, at);
        if let Some(block) = self.blocks.remove(address) {
            self.resizing.insert(thread, (address, block));
        }
    }

    /// The thread that has passed a block to `realloc`, which is most likely `thread`.
    pub fn resizer_of(&self, address: u64, thread: u32) -> u32 {
        let own = self.resizing.get_key_value(&thread);
        let mut all = own.into_iter().chain(self.resizing.iter().take(MAX_SEARCHED_RESIZES));
        all.find(|it| it.1.0 == address).map_or(thread, |it| *it.0)
    }

    /// Frees the block that the thread passed to `realloc`.
    pub fn commit_resize(&mut self, thread: u32, at: Moment) {
        match self.resizing.remove(&thread) {
            Some((_, block)) => self.retire(block, at, Fate::Freed),
            None => self.counts.unknown_frees += 1,
        }
    }

    /// Puts back the block that the thread passed to `realloc`, which has left it unchanged.
    pub fn abort_resize(&mut self, thread: u32, at: Moment) {
        let Some((address, block)) = self.resizing.remove(&thread) else { return };
        if self.blocks.get(address).is_none() {
            self.blocks.insert(address, block);
        } else {
            self.counts.unseen_frees += 1;
            self.retire(block, at, Fate::Lost);
        }
    }

    /// Charges one tick's addresses to the blocks that are live.
    pub fn tick(&mut self, addresses: &[SampledAddress]) {
        self.ticks += 1;
        // The ends of the blocks that an instruction of this tick accesses.
        let mut ends = Vec::new();
        for sampled in addresses {
            let Some((start, block)) = self.blocks.at_or_before_mut(sampled.address) else {
                continue;
            };
            let (offset, end) = (sampled.address - start, start.saturating_add(block.size));
            let counts = match sampled.source {
                AddressSource::Operand | AddressSource::Kernel => offset < block.size,
                AddressSource::NextNode(node) => {
                    offset < block.size && (start..end).contains(&node)
                }
                // The only pointer that a loop keeps in a register may be one past the end of its
                // array. Where blocks have no headers, that is also the start of the next one.
                AddressSource::Register => offset <= block.size && !ends.contains(&sampled.address),
            };
            if counts {
                ends.extend((sampled.source == AddressSource::Operand).then_some(end));
                block.shadow.get_or_insert_default().add(self.ticks, sampled, offset, block.size);
            }
        }
    }

    pub fn take_scan(&mut self, ns: u64, scan: &PageScan) {
        let retired = |context: usize| &self.contexts[context].stats;
        self.pages.get_or_insert_default().take_scan(ns, scan, &self.blocks, retired);
    }

    pub fn page_scans(&self) -> Option<PageScans> {
        self.pages.as_ref().map(|it| it.scans)
    }

    /// Censors all live blocks, because any of them may have been freed unseen by `ns`.
    pub fn censor(&mut self, ns: u64) {
        self.retire_all(ns, Fate::Lost);
    }

    fn retire_all(&mut self, ns: u64, fate: Fate) {
        self.pages.iter_mut().for_each(|it| it.note_censoring(ns, &self.blocks));
        self.advance(ns);
        self.suspects.note_censoring(ns, self.growth_by_context());
        self.history.restart(ns);
        let resizing = take(&mut self.resizing).into_values().map(|(_, block)| block);
        for block in take(&mut self.blocks).into_values().chain(resizing) {
            self.retire(block, Moment { ns, cpu: 0 }, fate);
        }
    }

    /// Also gives each one's live bytes.
    fn growth_by_context(&self) -> Vec<(usize, u64, Option<Growth>)> {
        let mut variances = FxHashMap::<usize, f64>::default();
        for block in self.blocks.values().filter(|block| block.weight != 1.0) {
            *variances.entry(block.context.index()).or_default() += block.bytes_variance();
        }
        let growth = |(context, readings): (usize, &[u64])| {
            let (live, variance) =
                (self.contexts[context].stats.live_bytes, variances.get(&context));
            let variance = variance.copied().unwrap_or(0.0);
            (context, live, Growth::of(readings, live, variance, self.history.step_ns))
        };
        self.history.readings().map(growth).collect()
    }

    /// Begins a window after a gap.
    pub fn begin_window(&mut self, ns: u64) {
        self.advance(ns);
        self.history.restart(ns);
        self.suspects.end_gap(ns);
    }

    /// Ends the window because the probes were detached at `ns`, and extends its totals over `gap`.
    pub fn end_window(&mut self, ns: u64, gap: &Gap, circumstances: Circumstances) {
        self.retire_all(ns, Fate::Censored);
        self.suspects.begin_gap();
        for context in take(&mut self.in_window) {
            let state = &mut self.contexts[context.index()];
            let mut window = take(&mut state.stats);
            state.stats.peak_bytes = take(&mut window.peak_bytes);
            note_findings(&mut window, circumstances);
            state.earlier.get_or_insert_default().add(window, gap);
        }
        let factor = 1.0 + gap.fill;
        let add_scaled =
            |sum: u64, more: u64| sum.saturating_add((more as f64 * factor).round() as u64);
        self.earlier_totals.combine(&take(&mut self.window_totals), add_scaled);
    }

    #[inline(never)]
    fn retire(&mut self, block: Block, at: Moment, fate: Fate) {
        self.retire_inline(block, at, fate);
    }

    #[inline(always)]
    fn retire_inline(&mut self, block: Block, at: Moment, fate: Fate) {
        let state = &mut self.contexts[block.context.index()];
        state.update_peak(self.peaks);
        state.stats.live_count -= u64::from(block.count());
        state.stats.live_bytes = state.stats.live_bytes.wrapping_sub(block.bytes());
        self.live_bytes = self.live_bytes.wrapping_sub(block.bytes());
        block.add_life_to(&mut state.stats, at, fate, self.tick_hz);
        if fate == Fate::Freed {
            self.window_totals.lifetimes.record(block.lifetime_us(at), block.count());
            self.history.record_lifetime(block.size, block.lifetime_us(at), block.count());
        }
    }

    pub fn blocks(&self) -> usize {
        self.blocks.len()
    }

    /// In the order of their addresses.
    pub fn live_blocks(&self) -> impl Iterator<Item = LiveBlock> {
        self.blocks.iter().map(LiveBlock::of)
    }

    /// The blocks that are in a call of `realloc`.
    pub fn resizing_blocks(&self) -> impl Iterator<Item = LiveBlock> {
        self.resizing.values().map(LiveBlock::of)
    }

    pub fn has_block_in(&self, range: Range<u64>) -> bool {
        let last = self.blocks.at_or_before(range.end.saturating_sub(1));
        last.is_some_and(|(start, it)| start.saturating_add(it.size) > range.start)
    }

    /// No block that the context has freed in this window has lived longer.
    pub fn longest_lifetime_ns(&self, context: usize) -> u64 {
        let longest = self.contexts[context].stats.lifetimes.buckets().last();
        longest.map_or(0, |it| Distribution::bounds(it.0).1.saturating_add(1).saturating_mul(1000))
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
    pub fn stats(
        &self,
        now_ns: u64,
        confidence: Confidence,
        circumstances: Circumstances,
    ) -> impl ExactSizeIterator<Item = ContextStats> {
        let resizing = self.resizing.values().map(|(_, block)| block);
        let mut live: Vec<&Block> = self.blocks.values().chain(resizing).collect();
        live.sort_unstable_by_key(|block| Reverse((block.context.index(), block.born_ns)));
        let pages = self.pages.as_ref().map(|it| it.by_context()).unwrap_or_default();
        self.contexts.iter().enumerate().map(move |(context, state)| {
            let mut state = state.clone();
            state.update_peak(self.peaks);
            let readings = self.history.readings_of(context);
            let mut births = lasting::Births::if_swinging(
                &readings,
                self.history.span_ns(now_ns),
                self.history.step_ns,
            );
            while let Some(block) = live.pop_if(|block| block.context.index() == context) {
                births.iter_mut().for_each(|it| it.add(block));
                let now = Moment { ns: now_ns, cpu: 0 };
                block.add_life_to(&mut state.stats, now, Fate::Live, self.tick_hz);
            }
            let lasting = births.and_then(|it| it.growth());
            if lasting.is_none()
                && !self.suspects.is_refilling(context, state.stats.live_bytes, now_ns)
            {
                state.stats.history = readings;
            }
            let judged = self.suspects.of(context, now_ns).into_iter().chain(lasting);
            state.stats.earlier_growth = judged.reduce(Growth::followed_by).map(Box::new);
            let pages = pages.get(&context);
            if state.earlier.is_some() || pages.is_some_and(|it| it.has_outlived_censoring()) {
                note_findings(&mut state.stats, circumstances);
            }
            let mut stats = match (state.earlier, confidence) {
                (None, Confidence::Whole) => state.stats,
                (earlier, _) => earlier.unwrap_or_default().with_open(&state.stats, confidence),
            };
            circumstances.apply_to(&mut stats);
            pages.inspect(|it| it.add_to(&mut stats));
            stats
        })
    }
}

/// Judges one window by itself. The circumstances are added to the windows' sum, and only once.
fn note_findings(window: &mut ContextStats, circumstances: Circumstances) {
    let evidence = window.evidence;
    circumstances.apply_to(window);
    window.note_findings(circumstances.cold_rule);
    window.evidence = evidence;
}
