//! Where in its blocks a context is accessed.

use std::collections::BTreeMap;

use super::ContextStats;

pub(crate) const GRANULE_BYTES: u64 = 8;

/// The largest block that has a counter for each granule.
const MAX_FINE_BLOCK: u64 = 64 << 10;

/// A larger block has a counter for each of this many equal parts.
const COARSE_PARTS: u64 = 64;

/// Estimated accesses, by granule or part. Counters that are zero are not stored.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Histograms {
    pub fine: BTreeMap<u32, u64>,
    pub coarse: BTreeMap<u32, u64>,
}

impl Histograms {
    /// Counts accesses at `offset` in a block of `size` bytes.
    pub fn add(&mut self, offset: u64, size: u64, accesses: u64) {
        if size <= MAX_FINE_BLOCK {
            add(&mut self.fine, (offset / GRANULE_BYTES) as u32, accesses);
        } else {
            add(&mut self.coarse, (offset / size.div_ceil(COARSE_PARTS)) as u32, accesses);
        }
    }

    /// Adds `other`'s counters, each multiplied by `times`.
    pub fn add_times(&mut self, other: &Self, times: u64) {
        for (sums, counters) in [(&mut self.fine, &other.fine), (&mut self.coarse, &other.coarse)] {
            counters
                .iter()
                .for_each(|(&index, &count)| add(sums, index, count.saturating_mul(times)));
        }
    }
}

fn add(counters: &mut BTreeMap<u32, u64>, index: u32, count: u64) {
    let counter = counters.entry(index).or_default();
    *counter = counter.saturating_add(count);
}

fn dense(counters: &BTreeMap<u32, u64>, len: u64) -> Vec<u64> {
    (0..len as u32).map(|index| counters.get(&index).copied().unwrap_or(0)).collect()
}

impl ContextStats {
    /// A counter for each granule. `None` where no block small enough was watched.
    pub fn histogram(&self) -> Option<Vec<u64>> {
        let len = self.mib.max_size.min(MAX_FINE_BLOCK).div_ceil(GRANULE_BYTES);
        let is_watched = self.evidence.is_measured() && self.mib.min_size <= MAX_FINE_BLOCK;
        (is_watched || self.is_imported() && !self.histograms.fine.is_empty())
            .then(|| dense(&self.histograms.fine, len))
    }

    pub(crate) fn histogram_if_hit(&self) -> Option<Vec<u64>> {
        (!self.histograms.fine.is_empty()).then(|| self.histogram())?
    }

    /// A counter for each part of the larger blocks. `None` where none was watched.
    pub fn coarse_histogram(&self) -> Option<Vec<u64>> {
        (self.evidence.is_measured() && self.mib.max_size > MAX_FINE_BLOCK)
            .then(|| dense(&self.histograms.coarse, COARSE_PARTS))
    }
}
