//! Holds the live blocks against the resident pages.

use std::ops::Range;

use super::ranges::{Ranges, push_joined};
use super::{SPAN_BYTES, rounded};
use crate::arch::PAGE_BYTES;
use crate::heap::LiveBlock;

/// glibc and musl may give a block of this size a mapping of its own.
const LARGE_BYTES: u64 = 128 << 10;

/// What the live blocks add up to. The bytes are resident ones, scaled up where blocks were sampled.
#[derive(Default)]
pub struct Tally {
    pub bytes: f64,
    pub variance: f64,
    /// Of those, the bytes in pages that were resident before the recording.
    pub in_earlier_pages: f64,
    /// Of those, the bytes of blocks that have a mapping of their own and were not sampled.
    pub unsampled_apart: f64,
    pub overhead: f64,
    /// The pages of the blocks that share a mapping, and of those that have their own.
    pub pooled: Ranges,
    pub apart: Ranges,
}

/// Whether the block follows a short header at the start of a mapping of its own.
#[inline]
pub fn is_apart(address: u64, size: u64) -> bool {
    size >= LARGE_BYTES && (1..64).contains(&(address % PAGE_BYTES))
}

impl Tally {
    pub fn of(
        blocks: impl Iterator<Item = LiveBlock>,
        resident: &Ranges,
        earlier: &Ranges,
        allocator: &str,
    ) -> Self {
        let (mut tally, mut pooled, mut apart) = (Self::default(), Vec::new(), Vec::new());
        let (has_headers, earlier) = (matches!(allocator, "glibc" | "musl"), resident.and(earlier));
        let (resident_in, earlier_in) = (resident.counter(), earlier.counter());
        for LiveBlock { address, size, weight, .. } in blocks {
            let (range, weight) = (address..address.saturating_add(size), f64::from(weight));
            let (bytes, others) = (resident_in(&range) as f64, (weight - 1.0).max(0.0));
            let old = earlier_in(&range) as f64;
            tally.bytes += weight * bytes;
            tally.variance += weight * others * bytes * bytes;
            tally.in_earlier_pages += weight * old;
            if bytes > old {
                tally.overhead += weight * overhead(size, has_headers) as f64;
            }
            if is_apart(address, size) {
                tally.unsampled_apart += others * bytes;
                push_joined(&mut apart, rounded(range, PAGE_BYTES));
            } else {
                push_joined(&mut pooled, rounded(range, PAGE_BYTES));
            }
        }
        Self { pooled: Ranges::from_iter(pooled), apart: Ranges::from_iter(apart), ..tally }
    }

    /// The addresses within `reach` of a block.
    pub fn near(&self, reach: u64) -> Ranges {
        self.pooled.iter().chain(self.apart.iter()).map(|it| widened(it, reach)).collect()
    }

    pub fn spans(&self) -> Ranges {
        self.pooled.iter().map(|it| rounded(it, SPAN_BYTES)).collect()
    }
}

pub fn widened(range: Range<u64>, reach: u64) -> Range<u64> {
    range.start.saturating_sub(reach)..range.end.saturating_add(reach)
}

/// About how many resident bytes a block takes beyond its size. The C libraries add a header, and
/// the other allocators have four classes of sizes for each doubling.
fn overhead(size: u64, has_headers: bool) -> u64 {
    let size = size.clamp(1, LARGE_BYTES);
    let taken = match size {
        _ if has_headers => (size + 8).next_multiple_of(16).max(32),
        ..=8 => 8,
        _ => size.next_multiple_of((size.next_power_of_two() / 8).max(16)),
    };
    (taken - size).min(PAGE_BYTES)
}
