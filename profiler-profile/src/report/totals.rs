//! Sums over contexts.

use std::collections::BTreeMap;

use crate::snapshot::{ContextStats, Snapshot, Truncation};

#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Totals {
    pub alloc_count: u64,
    pub alloc_bytes: u64,
    pub live_count: u64,
    pub live_bytes: u64,
    pub peak_bytes: u64,
    pub censored_count: u64,
    pub censored_bytes: u64,
    pub earlier_count: u64,
    pub earlier_bytes: u64,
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
            earlier_count: self.earlier_count.saturating_add(uncertainty.earlier_count),
            earlier_bytes: self.earlier_bytes.saturating_add(uncertainty.earlier_bytes),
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
