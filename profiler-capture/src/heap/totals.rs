//! Monotonic counters of all the allocations of a process.

use profiler_profile::snapshot::Distribution;

const BUCKETS: usize = Distribution::LAST_BUCKET as usize + 1;

/// Counts of values in the buckets of a [`Distribution`], with their sum.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BucketCounts {
    pub buckets: [u64; BUCKETS],
    pub sum: u64,
}

impl Default for BucketCounts {
    fn default() -> Self {
        Self { buckets: [0; BUCKETS], sum: 0 }
    }
}

impl BucketCounts {
    #[inline]
    pub(super) fn record(&mut self, value: u64, weight: u32) {
        let count = &mut self.buckets[usize::from(Distribution::bucket_of(value))];
        *count = count.saturating_add(weight.into());
        self.sum = self.sum.saturating_add(value.saturating_mul(weight.into()));
    }

    pub fn count(&self) -> u64 {
        self.buckets.iter().fold(0, |sum, &count| sum.saturating_add(count))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct AllocationTotals {
    /// The sizes of all blocks, in bytes.
    pub sizes: BucketCounts,
    /// The lifetimes of the blocks whose free was seen, in microseconds.
    pub lifetimes: BucketCounts,
}

impl AllocationTotals {
    /// Replaces each counter with `with(own, other)`.
    pub fn combine(&mut self, other: &Self, with: impl Fn(u64, u64) -> u64) {
        let pairs = [(&mut self.sizes, &other.sizes), (&mut self.lifetimes, &other.lifetimes)];
        for (own, other) in pairs {
            own.sum = with(own.sum, other.sum);
            own.buckets = std::array::from_fn(|at| with(own.buckets[at], other.buckets[at]));
        }
    }
}
