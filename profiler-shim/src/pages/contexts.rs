//! What the shim remembers of each call stack that it has sampled.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicU64};

use crate::poisson;
use crate::samples::{self, Sample};

/// A block that is freed sooner has died young.
const YOUNG_NS: u64 = 10_000_000_000;

/// Each such death doubles the gaps between a context's placed blocks. They stay finite, as a context may change.
const MAX_YOUNG_DEATHS: u64 = 13;

const WAYS: usize = 8;

/// It begins with the [`Totals`](crate::shared::pages::Totals) that a reader takes. Threads that
/// race for the other fields can only shift which samples are placed.
#[derive(Default)]
#[repr(C)]
pub struct Context {
    freed_blocks: AtomicU64,
    freed_life_ms: AtomicU64,
    unplaced_blocks: AtomicU64,
    /// 0 for an unused entry.
    hash: AtomicU32,
    /// The samples since the last one that was chosen.
    passed: AtomicU32,
    /// The samples that its placed blocks stand for.
    represented: AtomicU32,
    /// How many placed blocks have died young in a row, and the samples that they stood for.
    young_deaths: AtomicU32,
    young_samples: AtomicU32,
}

// SAFETY: all zeros is a valid value.
static CONTEXTS: [Context; 1 << 14] = unsafe { core::mem::zeroed() };

impl Context {
    /// In a full table, a context without placed blocks makes way.
    pub fn of(sample: Sample) -> Option<&'static Self> {
        let (_, frames) = samples::stack(sample)?;
        let whole = frames.fold(0, |hash, frame| poisson::random(&mut (hash ^ frame as u64)));
        let ways = (0..WAYS).map(|way| &CONTEXTS[((whole >> 32) as usize + way) % CONTEXTS.len()]);
        let hash = (whole as u32).max(1);
        let is_own = |it: &&Self| it.hash.load(Relaxed) == hash;
        let takes = |it: &&Self| it.hash.compare_exchange(0, hash, Relaxed, Relaxed).is_ok();
        let replace = || {
            let unused = ways.clone().find(|it| it.represented.load(Relaxed) == 0)?;
            // Its count of freed blocks stays, since the new context may have lost its own so.
            unused.freed_life_ms.store(0, Relaxed);
            unused.hash.store(hash, Relaxed);
            Some(unused)
        };
        ways.clone().find(|it| is_own(it) || takes(it)).or_else(replace)
    }

    /// Tells whether this sample is to be placed, and then how many it stands for. All are, up to
    /// `full_share`. After that, those that nothing stands for yet are at most one in that many.
    pub fn choose(&self, full_share: u64) -> Option<u64> {
        let represented = u64::from(self.represented.load(Relaxed));
        let deaths = u64::from(self.young_deaths.load(Relaxed)).min(MAX_YOUNG_DEATHS);
        let dies_young = u64::from(self.young_samples.load(Relaxed)) > represented;
        let for_age = if dies_young { 1 << deaths.saturating_sub(1) } else { 1 };
        let gap = (represented / full_share.max(1)).max(for_age);
        let samples = u64::from(self.passed.fetch_add(1, Relaxed)) + 1;
        (samples >= gap).then(|| self.passed.store(0, Relaxed)).map(|()| samples)
    }

    pub fn note_placed(&self, samples: u64) {
        self.represented.fetch_add(samples as u32, Relaxed);
    }

    /// A placed block is not watched any longer.
    pub fn note_ended(&self, samples: u64, age_ns: u64) {
        self.represented.fetch_sub(samples as u32, Relaxed);
        for (count, more) in [(&self.young_deaths, 1), (&self.young_samples, samples as u32)] {
            count.store(
                if age_ns < YOUNG_NS { count.load(Relaxed).saturating_add(more) } else { 0 },
                Relaxed,
            );
        }
    }

    /// No placed block stands for these, so nothing is known of their accesses.
    pub fn note_unplaced(&self, blocks: u64) {
        self.unplaced_blocks.fetch_add(blocks, Relaxed);
    }

    pub fn note_freed(&self, blocks: u64, life_ms: u64) {
        self.freed_blocks.fetch_add(blocks, Relaxed);
        self.freed_life_ms.fetch_add(blocks.saturating_mul(life_ms), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_placed_blocks_stand_for_nearly_all_samples() {
        let context = Context::default();
        let chosen = (0..1_000_000)
            .filter_map(|_| context.choose(20).inspect(|&it| context.note_placed(it)));
        let (placed, represented) = chosen.fold((0, 0), |sum, it| (sum.0 + 1, sum.1 + it));
        assert!(placed < 300 && represented > 950_000, "{placed} for {represented}");
    }

    #[test]
    fn a_context_that_dies_young_in_batches_is_hardly_placed() {
        let (context, mut placed) = (Context::default(), 0);
        for _ in 0..1000 {
            let chosen =
                (0..64).filter_map(|_| context.choose(96).inspect(|&it| context.note_placed(it)));
            let batch = Vec::from_iter(chosen);
            batch.iter().for_each(|&samples| context.note_ended(samples, 1000));
            placed += batch.len();
        }
        assert!(placed < 100, "{placed}");
    }

    #[test]
    fn a_context_that_dies_young_is_hardly_placed() {
        let context = Context::default();
        let live_briefly = |&samples: &u64| {
            context.note_placed(samples);
            context.note_ended(samples, 1000);
        };
        assert!((0..100_000).filter_map(|_| context.choose(20).inspect(live_briefly)).count() < 40);
    }
}
