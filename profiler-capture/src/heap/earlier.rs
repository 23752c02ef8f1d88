//! A context's statistics from the windows that have closed.

use profiler_profile::snapshot::ContextStats;

use super::extrapolation::{Estimate, Gap, GapTotals};

/// How far the filled gaps can be trusted.
#[derive(Clone, Copy, Debug, Default)]
pub enum Confidence {
    /// There is no gap.
    #[default]
    Whole,
    /// The totals are estimates, with margins.
    Estimated(GapTotals),
    /// The totals have no upper bound, so they keep only this share of what was filled in.
    LowerBound(f64),
}

#[derive(Clone, Default)]
pub(super) struct EarlierWindows {
    /// Scaled up for the gaps.
    stats: ContextStats,
    estimate: Estimate,
}

impl EarlierWindows {
    pub fn add(&mut self, mut window: ContextStats, gap: &Gap) {
        self.estimate.add(window.mib.alloc_count, window.mib.total_size, gap);
        window.scale(1.0 + gap.fill);
        self.stats.merge(&window);
    }

    /// Adds the statistics of the window that is open.
    pub fn with_open(self, open: &ContextStats, confidence: Confidence) -> ContextStats {
        let Self { mut stats, mut estimate } = self;
        if let Confidence::LowerBound(sure_share) = confidence {
            stats.scale(estimate.lowering(sure_share));
        }
        stats.merge(open);
        if let Confidence::Estimated(gaps) = confidence {
            estimate.add(open.mib.alloc_count, open.mib.total_size, &Gap::default());
            let uncertainty = stats.uncertainty.get_or_insert_default();
            [uncertainty.gap_count_margin, uncertainty.gap_bytes_margin] = estimate.margins(&gaps);
        }
        stats
    }
}
