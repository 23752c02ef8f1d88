//! Follows the blocks that outlive their window, while the process's memory grows.
//!
//! A leaked block is never freed or written again. So a block is dropped at the first sign of
//! either: a later window meets its address, or a reading finds it changed. The sites whose blocks
//! remain are leak candidates.

#[cfg(test)]
mod tests;
mod trend;
mod verdict;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use profiler_profile::snapshot::LeakCandidate;
use rustc_hash::FxHashMap;

use crate::event::Body;
use crate::heap::{Gap, Heap, LiveBlock, Stacks};
use crate::process::{BlockState, Footprint};
use trend::Trend;
use verdict::{Deaths, MIN_AGE_NS, Verdict};

const SECOND: u64 = 1_000_000_000;

/// About this many of a window's blocks are followed, shared fairly among their contexts.
const MAX_NEW_BLOCKS: usize = 1024;

/// At most this many earlier blocks are read after one window.
const MAX_READ_AGAIN: usize = 1024;

/// Past these, a context's survivors are thinned out. The second counts those that are this old.
const MAX_BLOCKS: usize = 16_384;
const MAX_OLD_BLOCKS_OF_CONTEXT: usize = 256;
const OLD_NS: u64 = 3 * MIN_AGE_NS;

/// Past this many, contexts without a survivor are forgotten.
const MAX_CONTEXTS: usize = 2048;

/// Only the blocks of this last part of a long window are followed, since their ages count from its end.
const MAX_TAIL_NS: u64 = 10 * SECOND;

/// One line may leak through many stacks, each with too few survivors. So contexts are judged
/// alone, and then together with those that share this many of their innermost frames.
const SHARED_FRAMES: [usize; 3] = [usize::MAX, 4, 2];

/// A site that keeps less than this share of what another keeps is left out. Chance leaves a few
/// survivors at any busy site: a leak takes a freed block's place, and happens to fill it alike.
const MIN_SHARE_OF_FASTEST: f64 = 0.02;

struct Survivor {
    size: u64,
    context: usize,
    /// When its window closed.
    since_ns: u64,
    /// From its first reading.
    digest: Option<u64>,
    /// Its age when it was last found intact, and when it was last read.
    intact_age_ns: u64,
    read_age_ns: u64,
    /// It is followed because `draw`, which is uniform from 0 to 1, is less than `share`.
    draw: f32,
    share: f32,
    /// How many blocks it would stand for with a share of 1.
    weight: f32,
}

impl Survivor {
    fn age_ns(&self, ns: u64) -> u64 {
        ns.saturating_sub(self.since_ns)
    }

    fn bytes(&self) -> f64 {
        self.size as f64 * f64::from(self.weight / self.share)
    }

    /// Each reading marks a page as used, so they get rarer with age.
    fn due_ns(&self) -> u64 {
        let age_ns = self.read_age_ns.saturating_add(self.read_age_ns / 2).max(MIN_AGE_NS);
        self.digest.map_or(0, |_| self.since_ns.saturating_add(age_ns))
    }
}

#[derive(Default)]
pub(super) struct Survival {
    trend: Trend,
    /// By address.
    blocks: BTreeMap<u64, Survivor>,
    /// By context: its deaths, and the share of its blocks that is followed if that is not all.
    deaths: FxHashMap<usize, Box<Deaths>>,
    shares: FxHashMap<usize, f32>,
    /// The usual time of a gap for each time of a window.
    odds: f32,
}

impl Survival {
    pub fn note_footprint(&mut self, ns: u64, footprint: Footprint) {
        self.forget_unless_growing(ns);
        self.trend.note(ns, footprint);
    }

    pub fn is_growing(&self, ns: u64) -> bool {
        self.trend.is_growing(ns)
    }

    fn forget_unless_growing(&mut self, ns: u64) {
        if !self.is_growing(ns) {
            self.forget_blocks();
        }
    }

    fn forget_blocks(&mut self) {
        *self = Self { trend: std::mem::take(&mut self.trend), ..Self::default() };
    }

    /// Drops the blocks whose addresses a call frees, or hands out again.
    #[inline(never)]
    pub fn hit(&mut self, body: Body) {
        match body {
            Body::Returned(_, it, _) if it.address != 0 => self.recapture(it.address, it.size),
            Body::Free(address) | Body::Resize(address) => self.recapture(address, 1),
            Body::FreeAll => self.forget_blocks(),
            _ => {}
        }
    }

    fn recapture(&mut self, start: u64, size: u64) {
        let end = start.saturating_add(size.max(1));
        while let Some((&address, block)) = self.blocks.range(..end).next_back()
            && address.saturating_add(block.size.max(1)) > start
        {
            self.drop_dead(address, Some(self.odds));
        }
    }

    fn drop_dead(&mut self, address: u64, odds: Option<f32>) {
        if let Some(block) = self.blocks.remove(&address).filter(|it| it.intact_age_ns > 0) {
            self.deaths.entry(block.context).or_default().add(&block, odds);
        }
    }

    /// Takes the blocks that are live at the end of a window. Its last call was at `last_call_ns`.
    pub fn follow(&mut self, heap: &Heap, window: Range<u64>, last_call_ns: u64, gap: &Gap) {
        self.forget_unless_growing(window.end);
        if !self.is_growing(window.end) {
            return;
        }
        let length_ns = window.end.saturating_sub(window.start).max(1);
        let (odds, tail_ns) = (gap.length_ns / length_ns as f64, length_ns.min(MAX_TAIL_NS));
        self.odds += 0.1 * (odds as f32 - self.odds);
        let stands_for_ns = gap.fill * length_ns as f64 + tail_ns as f64;

        // A block that is no older than its context's freed ones is most likely just in use. If it
        // is freed before its first reading, a leak elsewhere may take its place and pass for it.
        let busy_ns = |it: &LiveBlock| heap.longest_lifetime_ns(it.context).min(tail_ns / 2);
        let has_outlived = |it: &LiveBlock| {
            it.born_ns >= window.end - tail_ns.min(window.end)
                && it.born_ns.saturating_add(busy_ns(it)) <= last_call_ns
        };
        let share_of = |context| self.shares.get(&context).copied().unwrap_or(1.0);
        let mut counts = FxHashMap::<usize, f32>::default();
        for block in heap.live_blocks().filter(has_outlived) {
            *counts.entry(block.context).or_default() += share_of(block.context);
        }
        let quota = fair_quota(counts.values().copied().collect(), MAX_NEW_BLOCKS as f32);
        for block in heap.live_blocks().filter(has_outlived) {
            let LiveBlock { address, size, weight, context, born_ns } = block;
            let share = share_of(context) * (quota / counts[&context]).min(1.0);
            let draw = fastrand::Rng::with_seed(address ^ born_ns.rotate_left(32)).f32();
            if draw < share {
                let survivor = Survivor {
                    size,
                    context,
                    since_ns: window.end,
                    digest: None,
                    intact_age_ns: 0,
                    read_age_ns: 0,
                    draw,
                    share,
                    weight: weight * (stands_for_ns / (tail_ns - busy_ns(&block)) as f64) as f32,
                };
                self.blocks.insert(address, survivor);
            }
        }
        self.keep_within_limits();
    }

    fn keep_within_limits(&mut self) {
        loop {
            let mut counts = BTreeMap::<usize, (usize, usize)>::new();
            for block in self.blocks.values() {
                let (all, old) = counts.entry(block.context).or_default();
                (*all, *old) = (*all + 1, *old + usize::from(block.intact_age_ns >= OLD_NS));
            }
            if self.deaths.len() > MAX_CONTEXTS {
                self.deaths.retain(|context, _| counts.contains_key(context));
            }
            // A context that has few blocks left can afford more again.
            self.shares.retain(|context, share| {
                let is_sparse = counts.get(context).is_none_or(|it| it.0 < 16);
                *share *= if is_sparse { 1.25 } else { 1.0 };
                *share < 1.0
            });
            let quota =
                fair_quota(counts.values().map(|it| it.0 as f32).collect(), MAX_BLOCKS as f32);
            counts.retain(|_, (all, old)| *all as f32 > quota || *old > MAX_OLD_BLOCKS_OF_CONTEXT);
            if counts.is_empty() {
                return;
            }
            self.halve(|context| counts.contains_key(&context));
        }
    }

    /// Halves the largest share in each of these contexts, for the blocks to come too.
    fn halve(&mut self, is_chosen: impl Fn(usize) -> bool) {
        let mut shares = FxHashMap::<usize, f32>::default();
        for block in self.blocks.values().filter(|it| is_chosen(it.context)) {
            let share = shares.entry(block.context).or_default();
            *share = share.max(block.share / 2.0);
        }
        self.blocks.retain(|_, block| {
            block.share = shares.get(&block.context).map_or(block.share, |it| it.min(block.share));
            block.draw < block.share
        });
        self.shares.extend(shares);
    }

    /// The address and the size of each block that is to be read now, new ones first.
    pub fn due_blocks(&self, ns: u64) -> Vec<(u64, u64)> {
        let mut due = Vec::from_iter(self.blocks.iter().filter(|it| it.1.due_ns() <= ns));
        due.sort_by_key(|it| it.1.due_ns());
        due.truncate(due.partition_point(|it| it.1.digest.is_none()) + MAX_READ_AGAIN);
        due.into_iter().map(|(&address, block)| (address, block.size)).collect()
    }

    pub fn take_readings(&mut self, ns: u64, readings: &[(u64, BlockState)]) {
        for &(address, state) in readings {
            let Some(block) = self.blocks.get_mut(&address) else { continue };
            block.read_age_ns = block.age_ns(ns);
            match (block.digest, state) {
                (None, BlockState::Holds(digest)) => block.digest = Some(digest),
                (Some(first), BlockState::Holds(digest)) if first == digest => {
                    block.intact_age_ns = block.read_age_ns;
                }
                (Some(_), BlockState::Unread) => {}
                _ => self.drop_dead(address, None),
            }
        }
    }

    /// By context.
    pub fn candidates(&self, ns: u64, stacks: &Stacks) -> FxHashMap<usize, LeakCandidate> {
        let mut found = FxHashMap::<usize, LeakCandidate>::default();
        let mut blocks = Vec::from_iter(self.blocks.values().filter(|_| self.is_growing(ns)));
        blocks.sort_by_key(|it| Reverse(it.since_ns));
        let mut site_rates = FxHashMap::default();
        for depth in SHARED_FRAMES {
            let key = |context: usize| {
                let stack = &stacks.all()[context].0;
                &stack[..depth.min(stack.len())]
            };
            let mut sites = BTreeMap::<_, (Vec<&Survivor>, Vec<&Deaths>)>::new();
            for block in blocks.iter().filter(|it| !found.contains_key(&it.context)) {
                sites.entry(key(block.context)).or_default().0.push(block);
            }
            for (&context, deaths) in self.deaths.iter().filter(|it| !found.contains_key(it.0)) {
                sites.entry(key(context)).and_modify(|it| it.1.push(deaths));
            }
            for (blocks, deaths) in sites.into_values() {
                let growth = |span_ns| self.trend.rate(ns, span_ns);
                let Some(verdict) = Verdict::of(&blocks, &deaths, ns, growth) else { continue };
                for block in blocks.into_iter().filter(|it| verdict.counts(it, ns)) {
                    site_rates.insert(block.context, verdict.bytes_per_second);
                    let candidate = found.entry(block.context).or_default();
                    candidate.survivors += 1;
                    candidate.bytes_per_second += block.bytes() / verdict.seconds;
                    candidate.age_seconds = block.age_ns(ns) as f64 * 1e-9;
                }
            }
        }
        let fastest = site_rates.values().copied().fold(0.0, f64::max);
        found.retain(|context, _| site_rates[context] >= MIN_SHARE_OF_FASTEST * fastest);
        found
    }
}

/// The most that any one may have, if all of `wanted` together get no more than `total`.
fn fair_quota(mut wanted: Vec<f32>, mut total: f32) -> f32 {
    wanted.sort_by(f32::total_cmp);
    for (index, &one) in wanted.iter().enumerate() {
        let quota = total / (wanted.len() - index) as f32;
        if one > quota {
            return quota;
        }
        total -= one;
    }
    f32::INFINITY
}
