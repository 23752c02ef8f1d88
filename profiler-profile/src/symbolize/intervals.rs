//! Finds the address ranges that contain an address.

use std::ops::Range;

/// The ranges may overlap. A search is logarithmic where they do not.
pub struct Intervals<T>(Vec<Interval<T>>);

struct Interval<T> {
    range: Range<u64>,
    /// The highest end of this range and of those that start before it.
    reach: u64,
    value: T,
}

impl<T> Intervals<T> {
    pub fn new(mut ranges: Vec<(Range<u64>, T)>) -> Self {
        // Reversed, so that a search meets the first of equal ranges first.
        ranges.reverse();
        ranges.sort_by_key(|(range, _)| range.start);
        let mut reach = 0;
        let interval = |(range, value): (Range<u64>, T)| {
            reach = range.end.max(reach);
            Interval { range, reach, value }
        };
        Self(ranges.into_iter().map(interval).collect())
    }

    /// The one that starts last comes first.
    pub fn containing(&self, address: u64) -> impl Iterator<Item = (&Range<u64>, &T)> {
        let started = &self.0[..self.0.partition_point(|it| it.range.start <= address)];
        let reaching = started.iter().rev().take_while(move |it| it.reach > address);
        reaching.filter(move |it| it.range.end > address).map(|it| (&it.range, &it.value))
    }

    pub fn first(&self, address: u64) -> Option<(&Range<u64>, &T)> {
        self.containing(address).next()
    }
}
