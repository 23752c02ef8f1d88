//! How a heap changed over time.

use std::collections::BTreeMap;

/// The most bytes that were live in each step of time, from the start.
#[derive(Clone, PartialEq, prost::Message, serde::Serialize)]
pub struct Timeline {
    #[prost(uint64, tag = "1")]
    pub step_ns: u64,
    #[prost(uint64, repeated, tag = "2")]
    pub live_bytes: Vec<u64>,
}

/// The freed blocks, counted by size and by lifetime in microseconds. The buckets are those of a
/// [`Distribution`](super::Distribution). The counts are not scaled for gaps between windows.
#[derive(Clone, PartialEq, prost::Message)]
pub struct SizeLifetimeHistogram {
    #[prost(btree_map = "uint32, uint64", tag = "1")]
    counts: BTreeMap<u32, u64>,
}

impl SizeLifetimeHistogram {
    pub fn add(&mut self, size_bucket: u8, lifetime_bucket: u8, count: u64) {
        let cell = self
            .counts
            .entry(u16::from_be_bytes([size_bucket, lifetime_bucket]).into())
            .or_default();
        *cell = cell.saturating_add(count);
    }

    /// Each size bucket and lifetime bucket with its count.
    pub fn cells(&self) -> impl Iterator<Item = (u8, u8, u64)> {
        self.counts.iter().map(|(&key, &count)| ((key >> 8) as u8, key as u8, count))
    }
}
