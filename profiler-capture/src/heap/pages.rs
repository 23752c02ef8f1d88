//! Adds up the readings of the placed blocks by context.
//!
//! The shim's table shows which of them are live, so they are followed through gaps too.

use profiler_common::shim::pages::{INTERVAL, Totals};
use profiler_profile::snapshot::{ContextStats, Distribution, PageEvidence, PageScans};
use rustc_hash::FxHashMap;

use super::Moment;
use super::block::Block;
use super::live::LiveBlocks;
use crate::event::{PageReading, PageScan, PlacedBlock, Touch};

/// A block is busy if it was touched at nine in ten readings and at least at this many, or at the
/// larger number in a row.
const MIN_BUSY_TOUCHES: u64 = 3;
const BUSY_STREAK: u64 = 60;

/// The processor can set the bit of an idle page that lies beside busy memory, by reading ahead. So one
/// busy block is excused if it has less than this share of its context. Its touches still count.
const MAX_EXCUSED_SHARE: f64 = 0.04;

/// No scan sees a block that lives less. It is taken to be filled once, in words of 8 bytes.
const BRIEF_US: u64 = 1_000_000;
const FILLING_ACCESSES_PER_BYTE: f64 = 0.125;

#[derive(Default)]
pub(super) struct Pages {
    pub scans: PageScans,
    watched: FxHashMap<PlacedBlock, Watch>,
    /// The blocks that were censored since the last scan, by address and size.
    censored: FxHashMap<(u64, u64), Watch>,
    ended: FxHashMap<usize, ContextPages>,
}

#[derive(Clone, Copy)]
struct Watch {
    context: usize,
    /// How many blocks it stands for.
    weight: f64,
    /// Its age at the start of the recording, which is negative if it was born later.
    first_age_ms: f64,
    censored_ns: Option<u64>,
    seen_ns: u64,
    touches: u64,
    /// The touches in a row. It stays once it has reached [`BUSY_STREAK`].
    streak: u64,
    is_new: bool,
    /// Its seconds are not weighted yet.
    evidence: PageEvidence,
}

#[derive(Clone, Copy, Default)]
pub(super) struct ContextPages {
    evidence: PageEvidence,
    /// The time for which its blocks were watched, in all.
    block_seconds: f64,
    busy_blocks: u64,
    /// The shim's, without the blocks whose free the heap has seen.
    unseen: Totals,
    /// For how long the blocks lived after they were censored, and the highest age.
    uncounted_life_ms: f64,
    oldest_ms: f64,
}

impl Watch {
    fn new(block: &Block, ns: u64) -> Self {
        let age_ms = block.lifetime_us(Moment { ns, cpu: 0 }) as f64 / 1e3;
        Self {
            context: block.context.index(),
            weight: block.weight.into(),
            first_age_ms: age_ms - ns as f64 / 1e6,
            censored_ns: None,
            seen_ns: ns,
            touches: 0,
            streak: 0,
            is_new: true,
            evidence: PageEvidence::default(),
        }
    }

    fn read(&mut self, touch: Touch, seconds: f64) {
        self.evidence.readings += 1;
        self.evidence.seconds += seconds;
        match touch {
            Touch::Untouched if self.streak < BUSY_STREAK => self.streak = 0,
            Touch::Untouched => {}
            Touch::Touched => {
                (self.touches, self.streak) = (self.touches + 1, self.streak + 1);
                self.evidence.touched_seconds += seconds;
            }
            Touch::Blind(spot) => {
                self.evidence.blind_seconds += seconds;
                self.evidence.set_blind_spot(spot);
            }
        }
    }

    fn add_to(&self, block: &PlacedBlock, sums: &mut FxHashMap<usize, ContextPages>) {
        let (sum, own) = (sums.entry(self.context).or_default(), self.evidence);
        let weight = self.weight * f64::from(block.samples);
        let uncounted_ns = self.censored_ns.map_or(0, |it| self.seen_ns.saturating_sub(it));
        sum.uncounted_life_ms += weight * uncounted_ns as f64 / 1e6;
        sum.oldest_ms = sum.oldest_ms.max(self.first_age_ms + self.seen_ns as f64 / 1e6);
        sum.block_seconds += own.seconds;
        let is_busy = self.streak >= BUSY_STREAK
            || (self.touches >= MIN_BUSY_TOUCHES && 10 * self.touches >= 9 * own.readings);
        sum.busy_blocks += u64::from(is_busy);
        if own.readings > 0 {
            let samples = (block.size as f64 / INTERVAL as f64).max(1.0);
            sum.evidence.add(&PageEvidence {
                blocks: 1,
                samples,
                new_blocks: self.is_new.into(),
                new_samples: if self.is_new { samples } else { 0.0 },
                seconds: weight * own.seconds,
                touched_seconds: weight * own.touched_seconds,
                blind_seconds: weight * own.blind_seconds,
                busy_seconds: if is_busy { weight * own.seconds } else { 0.0 },
                ..own
            });
        }
    }
}

impl Pages {
    /// `retired` gives the statistics of a context's blocks that have ended in this window.
    pub fn take_scan<'a>(
        &mut self,
        ns: u64,
        scan: &PageScan,
        blocks: &LiveBlocks,
        retired: impl Fn(usize) -> &'a ContextStats,
    ) {
        let (mut earlier, censored) =
            (std::mem::take(&mut self.watched), std::mem::take(&mut self.censored));
        self.scans.scans += 1;
        for &PageReading { block, touch, totals, was_watched } in &scan.readings {
            let find = || {
                let live = blocks.get(block.address).filter(|it| it.size == block.size);
                let found = live.map(|it| Watch::new(it, ns));
                let found = found.or_else(|| censored.get(&(block.address, block.size)).copied());
                found.inspect(|_| self.scans.blocks += 1)
            };
            if let Some(mut watch) = earlier.remove(&block).or_else(find) {
                watch.seen_ns = ns;
                // Only now are the two in step. A process may free all the rest as it exits.
                let ([freed, life_ms, unplaced], seen) = (totals, retired(watch.context));
                let seen_freed =
                    seen.mib.alloc_count.saturating_sub(seen.uncertainty().censored_count);
                self.ended.entry(watch.context).or_default().unseen = [
                    freed.saturating_sub(seen_freed),
                    life_ms.saturating_sub(seen.mib.total_lifetime),
                    unplaced,
                ];
                watch.is_new &= !was_watched;
                touch.into_iter().for_each(|it| watch.read(it, scan.seconds));
                self.watched.insert(block, watch);
            }
        }
        earlier.iter().for_each(|(block, watch)| watch.add_to(block, &mut self.ended));
    }

    /// Call this before the live blocks are censored. The next scan may show some to be placed.
    pub fn note_censoring(&mut self, ns: u64, blocks: &LiveBlocks) {
        self.watched.values_mut().for_each(|it| _ = it.censored_ns.get_or_insert(ns));
        let watch = |block| Watch { censored_ns: Some(ns), ..Watch::new(block, ns) };
        let sampled = blocks.iter().filter(|it| it.1.weight != 1.0 || it.1.size >= INTERVAL);
        self.censored
            .extend(sampled.map(|(address, block)| ((*address, block.size), watch(block))));
    }

    pub fn by_context(&self) -> FxHashMap<usize, ContextPages> {
        let mut sums = self.ended.clone();
        self.watched.iter().for_each(|(block, watch)| watch.add_to(block, &mut sums));
        sums
    }
}

impl ContextPages {
    pub fn has_outlived_censoring(&self) -> bool {
        self.uncounted_life_ms > 0.0
    }

    pub fn add_to(&self, stats: &mut ContextStats) {
        let [unseen_blocks, life_ms, unplaced] = self.unseen.map(|it| it as f64);
        // The two round differently, so a few blocks may be left with the lives of many.
        let unseen_mean_ms = (life_ms / unseen_blocks.max(1.0)).min(self.oldest_ms);
        let is_excused = self.busy_blocks == 1 && self.evidence.busy_share() < MAX_EXCUSED_SHARE;
        let evidence = PageEvidence {
            busy_seconds: if is_excused { 0.0 } else { self.evidence.busy_seconds },
            watched_s: self.block_seconds / self.evidence.blocks.max(1) as f64,
            unseen_blocks,
            unseen_life_ms: unseen_blocks * unseen_mean_ms,
            ..self.evidence
        };
        let unseen = ((unseen_mean_ms * 1e3) as u64, unseen_blocks as u64);
        let unplaced_share = unplaced / (stats.mib.alloc_count as f64 + unseen_blocks);
        stats.set_pages(evidence.concluded(brief_density(stats, unseen), unplaced_share));
        if self.has_outlived_censoring() {
            stats.note_longer_lives(self.uncounted_life_ms, self.oldest_ms);
        }
    }
}

/// LLVM takes the mean of the blocks' densities, in which a few brief blocks outweigh the rest.
/// `unseen` is a life in microseconds, and the number of further blocks that had it.
fn brief_density(stats: &ContextStats, unseen: (u64, u64)) -> f64 {
    let lives =
        stats.lifetimes.buckets().map(|(bucket, count)| (Distribution::bounds(bucket).1, count));
    let brief = lives.chain([unseen]).filter(|it| it.0 < BRIEF_US);
    // LLVM counts a life as at least a millisecond.
    let per_second: f64 =
        brief.map(|(life_us, count)| count as f64 * 1e6 / life_us.max(1000) as f64).sum();
    FILLING_ACCESSES_PER_BYTE * per_second / stats.mib.alloc_count.max(1) as f64
}
