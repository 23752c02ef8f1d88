//! Sums over contexts.

use std::collections::BTreeMap;

use crate::snapshot::{ContextStats, Cut, Snapshot};

#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Totals {
    pub alloc_count: u64,
    pub alloc_bytes: u64,
    pub live_count: u64,
    pub live_bytes: u64,
    pub peak_bytes: u64,
}

impl Totals {
    pub fn of(snapshot: &Snapshot) -> Self {
        let mut totals = Self::default();
        snapshot.contexts.iter().for_each(|context| totals.add(&context.stats));
        totals
    }

    pub fn add(&mut self, stats: &ContextStats) {
        self.alloc_count = self.alloc_count.saturating_add(stats.mib.alloc_count);
        self.alloc_bytes = self.alloc_bytes.saturating_add(stats.mib.total_size);
        self.live_count = self.live_count.saturating_add(stats.live_count);
        self.live_bytes = self.live_bytes.saturating_add(stats.live_bytes);
        self.peak_bytes = self.peak_bytes.saturating_add(stats.peak_bytes);
    }
}

/// How many allocations have a cut stack, by cause.
pub fn cut_stacks(snapshot: &Snapshot) -> BTreeMap<Cut, u64> {
    let mut counts = BTreeMap::<_, u64>::new();
    for context in &snapshot.contexts {
        if let Some(cut) = context.cut {
            let count = counts.entry(cut).or_default();
            *count = count.saturating_add(context.stats.mib.alloc_count);
        }
    }
    counts
}

pub fn sum(counts: impl IntoIterator<Item = u64>) -> u64 {
    counts.into_iter().fold(0, u64::saturating_add)
}

pub fn mean_lifetime_us(stats: &ContextStats) -> f64 {
    stats.total_lifetime_us as f64 / stats.mib.alloc_count.max(1) as f64
}
