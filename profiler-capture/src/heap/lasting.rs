//! Finds a leak under a garbage collector's sawtooth, whose swings hide it in the live bytes.
//!
//! A leak leaves about as many live bytes from each part of the past. What the collector has yet to
//! free is all recent.

use std::ops::Range;

use profiler_profile::snapshot::Growth;

use super::block::Block;

const PARTS: usize = 8;

/// The older half must have at least this many live blocks.
const MIN_BLOCKS: usize = 16;

/// A reading below this share of an earlier one is a swing.
const SWING: f64 = 0.8;

/// Every part has at least this share of the older half's mean. One with more than the larger share
/// holds garbage.
const MIN_SHARE: f64 = 0.25;
const MAX_SHARE: f64 = 1.5;

/// The live blocks of one context, by the time of their birth.
pub(super) struct Births {
    span_ns: Range<u64>,
    bytes: [f64; PARTS],
    older_blocks: usize,
}

impl Births {
    /// Gives `None` unless the `readings` of that time swing.
    pub fn if_swinging(readings: &[u64], mut span_ns: Range<u64>, step_ns: u64) -> Option<Self> {
        // A stack can first appear late, as when a compiler in the process has replaced a caller.
        let first =
            readings.iter().position(|&it| it > 0).filter(|it| readings.len() - it >= PARTS)?;
        span_ns.start += first as u64 * step_ns;
        let mut highest = 0;
        let mut swings = readings.iter().map(|&bytes| {
            highest = bytes.max(highest);
            (bytes as f64) < SWING * highest as f64
        });
        swings.any(|it| it).then_some(Self { span_ns, bytes: [0.0; PARTS], older_blocks: 0 })
    }

    pub fn add(&mut self, block: &Block) {
        let Range { start, end } = self.span_ns;
        if self.span_ns.contains(&block.born_ns) && !block.is_adopted() {
            let part = ((block.born_ns - start) * PARTS as u64 / (end - start)) as usize;
            self.bytes[part] += block.bytes() as f64;
            self.older_blocks += usize::from(part < PARTS / 2);
        }
    }

    pub fn growth(&self) -> Option<Growth> {
        let mean = |parts: &[f64]| parts.iter().sum::<f64>() / parts.len() as f64;
        let (older, newer) = self.bytes.split_at(PARTS / 2);
        let usual = mean(older);
        let is_even = self.bytes.iter().all(|&it| it >= MIN_SHARE * usual);
        let clean = older.len() + newer.iter().take_while(|&&it| it <= MAX_SHARE * usual).count();
        let age_seconds = self.span_ns.end.saturating_sub(self.span_ns.start) as f64 * 1e-9;
        (is_even && usual > 0.0 && self.older_blocks >= MIN_BLOCKS).then(|| Growth {
            bytes_per_second: mean(&self.bytes[..clean]) * PARTS as f64 / age_seconds,
            age_seconds,
            unconfirmed_seconds: 0.0,
        })
    }
}
