//! The 95% margins of error of a profile's totals.

use super::totals;
use crate::snapshot::{Capture, ContextStats, GapMargins, Snapshot, Uncertainty, margin};

/// Smaller blocks are rare, since no allocator hands out less.
const SMALLEST_BLOCK: f64 = 8.0;

/// Up to this many samples do not show how small a context's blocks can be.
const FEW_SAMPLES: f64 = 20.0;

#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Margins {
    pub alloc_count: u64,
    pub alloc_bytes: u64,
    /// `None` after a gap, since any censored block may still be live.
    pub live_bytes: Option<u64>,
}

impl Margins {
    /// Those of one context. `None` unless its totals are estimated from samples or windows.
    pub fn of(stats: &ContextStats, capture: &Capture) -> Option<Self> {
        let uncertainty = stats.uncertainty();
        let is_sampled = uncertainty.bytes_variance > 0.0;
        let interval = if is_sampled { capture.coverage.sample_bytes as f64 } else { 0.0 };
        let gaps = uncertainty.gap_margins();
        Self::new(&uncertainty, [count_step(stats, interval), interval], gaps, capture)
    }

    /// Those of a process's totals. They allow for contexts of which no block was sampled.
    pub fn of_totals(snapshot: &Snapshot) -> Option<Self> {
        let (capture, mut sum) = (&snapshot.capture, Uncertainty::default());
        snapshot.contexts.iter().for_each(|it| sum.add(&it.stats.uncertainty()));
        let (interval, gaps) = (capture.coverage.sample_bytes as f64, capture.coverage.gap_margins);
        // The process's own margins go by its mean block size, which a context's may far exceed.
        let of_contexts = snapshot.contexts.iter().map(|it| it.stats.uncertainty().gap_margins());
        let gaps = of_contexts.fold(gaps.unwrap_or_default(), |most, it| GapMargins {
            count: most.count.max(it.count),
            bytes: most.bytes.max(it.bytes),
        });
        Self::new(&sum, [interval / SMALLEST_BLOCK, interval], gaps, capture)
    }

    /// `steps` are what one more sample may add to the count and to the bytes.
    fn new(
        sum: &Uncertainty,
        steps: [f64; 2],
        gaps: GapMargins,
        capture: &Capture,
    ) -> Option<Self> {
        let sampling = |variance, step| margin(variance, step).ceil() as u64;
        let is_sampled = capture.coverage.mode() == "sampled";
        let has_margins =
            capture.coverage.gap_margins.is_some() && !capture.coverage.is_understated;
        (is_sampled || has_margins).then(|| Self {
            alloc_count: totals::sum([sampling(sum.count_variance, steps[0]), gaps.count]),
            alloc_bytes: totals::sum([sampling(sum.bytes_variance, steps[1]), gaps.bytes]),
            live_bytes: is_sampled.then(|| sampling(sum.live_bytes_variance, steps[1])),
        })
    }
}

/// What one more sample may add to a context's count. Sampling by bytes misses mostly small blocks,
/// which can be most of the count, so this allows for blocks below the smallest that was sampled.
fn count_step(stats: &ContextStats, interval: f64) -> f64 {
    if interval == 0.0 {
        return 0.0;
    }
    let (count, variance) =
        (stats.mib.alloc_count.max(1) as f64, stats.uncertainty().count_variance);
    let [min, max] = [stats.mib.min_size, stats.mib.max_size].map(|size| size.max(1) as f64);
    let samples = count * count / (variance + count);
    // The sizes may reach as far below the smallest sample as they reach above it.
    let smallest =
        if samples > FEW_SAMPLES { min * min / max } else { 0.0 }.max(SMALLEST_BLOCK.min(min));
    let missed_for_each_seen = (smallest / interval).min(1.0).exp_m1().recip();
    missed_for_each_seen.max(variance / count)
}
