//! A sparse histogram with power-of-two buckets.

/// Counts of values by their bit length: bucket 0 holds 0, and bucket `b` holds `2^(b-1)..2^b`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Distribution {
    /// Sorted by bucket. Most contexts fill one or two.
    buckets: Vec<(u8, u64)>,
}

impl Distribution {
    pub const LAST_BUCKET: u8 = 64;

    pub fn bucket_of(value: u64) -> u8 {
        (u64::BITS - value.leading_zeros()) as u8
    }

    /// The smallest and the largest value of a bucket.
    pub fn bounds(bucket: u8) -> (u64, u64) {
        match bucket.min(Self::LAST_BUCKET) {
            0 => (0, 0),
            bits => (1 << (bits - 1), u64::MAX >> (Self::LAST_BUCKET - bits)),
        }
    }

    #[inline]
    pub fn record(&mut self, value: u64, count: u64) {
        let bucket = Self::bucket_of(value);
        match self.buckets.iter_mut().find(|it| it.0 == bucket) {
            Some((_, sum)) => *sum = sum.saturating_add(count),
            None => self.add_to_bucket(bucket, count),
        }
    }

    pub(crate) fn add_to_bucket(&mut self, bucket: u8, count: u64) {
        match self.buckets.binary_search_by_key(&bucket, |&(bucket, _)| bucket) {
            Ok(at) => self.buckets[at].1 = self.buckets[at].1.saturating_add(count),
            Err(at) => {
                self.buckets.reserve_exact(1);
                self.buckets.insert(at, (bucket, count));
            }
        }
    }

    pub fn merge(&mut self, other: &Self) {
        for (bucket, count) in other.buckets() {
            self.add_to_bucket(bucket, count);
        }
    }

    pub(crate) fn counts_mut(&mut self) -> impl Iterator<Item = &mut u64> {
        self.buckets.iter_mut().map(|(_, count)| count)
    }

    /// The buckets in use with their counts, smallest first.
    pub fn buckets(&self) -> impl Iterator<Item = (u8, u64)> {
        self.buckets.iter().copied()
    }
}
