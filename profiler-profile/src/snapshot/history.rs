//! How a heap changed over time.

use std::collections::BTreeMap;

use super::{Capture, ContextStats};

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

/// Growth cannot be judged from fewer readings.
const MIN_READINGS: usize = 8;

/// Growth has stopped if the time since the last rise is this many times the mean time between
/// rises.
const STALL_GAPS: f64 = 4.0;

/// Live bytes that have risen steadily, and still do.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Growth {
    pub bytes_per_second: f64,
    /// How long ago the growth began, as far back as the readings go.
    pub age_seconds: f64,
}

impl ContextStats {
    pub fn growth(&self, capture: &Capture) -> Option<Growth> {
        let readings: Vec<f64> =
            self.history.iter().chain([&self.live_bytes]).map(|&bytes| bytes as f64).collect();
        let (first, last) = (readings[0], readings[readings.len() - 1]);
        let mut highest = first;
        let rises: Vec<usize> = (1..readings.len())
            .filter(|&at| {
                let is_rise = readings[at] > highest;
                highest = highest.max(readings[at]);
                is_rise
            })
            .collect();
        let (&[began, _, .., latest], MIN_READINGS..) = (&rises[..], readings.len()) else {
            return None;
        };

        let floor = |third: usize| {
            let part = &readings[third * readings.len() / 3..(third + 1) * readings.len() / 3];
            part.iter().copied().fold(f64::INFINITY, f64::min)
        };
        let floor_rises = floor(0) <= floor(1) && floor(1) <= floor(2) && floor(0) < floor(2);
        let usual_gap = (latest + 1 - began) as f64 / rises.len() as f64;
        let goes_on =
            (readings.len() - 1 - latest) as f64 <= STALL_GAPS * usual_gap && last >= 0.8 * highest;
        let middle = readings[readings.len() / 2];
        let keeps_its_rate = 5.0 * (last - middle) >= middle - first;
        let variance = self.uncertainty().live_bytes_variance * (1.0 + first / last);
        let is_above_noise = last - first > 2.0 * variance.sqrt();

        // The last reading comes less than a full step after the one before it.
        let age_seconds =
            ((readings.len() - began) as f64 - 0.5) * capture.history_step_ns as f64 * 1e-9;
        (floor_rises && goes_on && keeps_its_rate && is_above_noise && age_seconds > 0.0)
            .then(|| Growth { bytes_per_second: (last - first) / age_seconds, age_seconds })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn growth(live_bytes: impl Fn(u64) -> u64) -> Option<Growth> {
        let history = (0..30).map(&live_bytes).collect();
        let stats = ContextStats { history, live_bytes: live_bytes(30), ..ContextStats::default() };
        stats.growth(&Capture { history_step_ns: 1_000_000_000, ..Capture::default() })
    }

    #[test]
    fn a_leak_is_found_with_its_rate_and_age_also_in_steps_or_under_churn() {
        let steady = growth(|second| 1000 * second).unwrap();
        assert_eq!(
            (steady.age_seconds.ceil(), (steady.bytes_per_second / 100.0).round()),
            (30.0, 10.0)
        );
        assert_eq!(
            growth(|second| 1000 * second.saturating_sub(15)).unwrap().age_seconds.ceil(),
            15.0
        );
        assert!(growth(|second| second / 7 * 500_000).is_some());
        assert!(growth(|second| 1000 * second + second % 3 * 2000).is_some());
    }

    #[test]
    fn what_levels_off_or_comes_and_goes_is_no_leak() {
        assert_eq!(growth(|second| 1000 * second.min(20)), None);
        assert_eq!(growth(|second| (1e6 * (1.0 - (-(second as f64) / 4.0).exp())) as u64), None);
        assert_eq!(growth(|second| second % 8 * 1000), None);
        assert_eq!(growth(|second| if second < 30 { 1000 * second } else { 0 }), None);
        assert_eq!(growth(|_| 5000), None);
    }
}
