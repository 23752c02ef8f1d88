//! Sums over contexts.

use std::collections::BTreeMap;

use crate::snapshot::{Capture, ContextStats, Snapshot, Truncation};

#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Totals {
    pub alloc_count: u64,
    pub alloc_bytes: u64,
    pub live_count: u64,
    pub live_bytes: u64,
    pub peak_bytes: u64,
    pub censored_count: u64,
    pub censored_bytes: u64,
}

impl Totals {
    pub fn of(snapshot: &Snapshot) -> Self {
        snapshot.contexts.iter().fold(Self::default(), |sum, context| sum.plus(&context.stats))
    }

    pub fn plus(self, stats: &ContextStats) -> Self {
        let uncertainty = stats.uncertainty();
        Self {
            alloc_count: self.alloc_count.saturating_add(stats.mib.alloc_count),
            alloc_bytes: self.alloc_bytes.saturating_add(stats.mib.total_size),
            live_count: self.live_count.saturating_add(stats.live_count),
            live_bytes: self.live_bytes.saturating_add(stats.live_bytes),
            peak_bytes: self.peak_bytes.saturating_add(stats.peak_bytes),
            censored_count: self.censored_count.saturating_add(uncertainty.censored_count),
            censored_bytes: self.censored_bytes.saturating_add(uncertainty.censored_bytes),
        }
    }
}

/// How many allocations have a truncated stack, by cause.
pub fn truncated_stacks(snapshot: &Snapshot) -> BTreeMap<Truncation, u64> {
    let mut counts = BTreeMap::<_, u64>::new();
    for context in &snapshot.contexts {
        if let Some(truncation) = context.truncation {
            let count = counts.entry(truncation).or_default();
            *count = count.saturating_add(context.stats.mib.alloc_count);
        }
    }
    counts
}

/// The anonymous memory that the program mapped itself and has not unmapped.
pub fn mapped_bytes(snapshot: &Snapshot) -> u64 {
    sum(snapshot.mappings.iter().map(|it| it.stats.live_bytes))
}

pub fn sum(counts: impl IntoIterator<Item = u64>) -> u64 {
    counts.into_iter().fold(0, u64::saturating_add)
}

pub fn mean_lifetime_us(stats: &ContextStats) -> f64 {
    stats.total_lifetime_us as f64 / stats.mib.alloc_count.max(1) as f64
}

/// The 95% margins of error that sampling gives to a context's totals.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Margins {
    pub alloc_count: u64,
    pub alloc_bytes: u64,
    pub live_bytes: u64,
}

impl Margins {
    /// `None` unless byte sampling is the only uncertainty. The error from gaps between windows is
    /// unknown.
    pub fn of(stats: &ContextStats, capture: &Capture) -> Option<Self> {
        let (uncertainty, step) = (stats.uncertainty(), capture.coverage.sample_bytes as f64);
        // The variance is itself an estimate, and is too low exactly when the total is. So this
        // takes the wider side of the score interval, for samples that each add `step`.
        let margin = |variance: f64, step: f64| {
            let half = Z * Z * step / 2.0;
            (half + (half * half + Z * Z * variance).sqrt()).ceil() as u64
        };
        const Z: f64 = 2.0;
        let step = if uncertainty.bytes_variance > 0.0 { step } else { 0.0 };
        // Sampling misses mostly small blocks, so the mean weight would understate the count's
        // error.
        let intervals = (stats.mib.min_size.max(1) as f64 / step).min(1.0);
        let missed_for_each_seen = if step > 0.0 { intervals.exp_m1().recip() } else { 0.0 };
        let mean_weight = uncertainty.count_variance / stats.mib.alloc_count.max(1) as f64;
        let count_step = missed_for_each_seen.max(mean_weight);
        (capture.coverage.mode() == "sampled").then(|| Self {
            alloc_count: margin(uncertainty.count_variance, count_step),
            alloc_bytes: margin(uncertainty.bytes_variance, step),
            live_bytes: margin(uncertainty.live_bytes_variance, step),
        })
    }
}
