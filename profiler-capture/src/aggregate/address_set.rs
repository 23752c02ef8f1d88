//! A set of addresses that knows its size.

use std::collections::BTreeMap;
use std::ops::Range;

/// With more separate ranges than this, the set counts as holding every address.
const MAX_RANGES: usize = 65_536;

#[derive(Default)]
pub(super) struct AddressSet {
    /// The end of each range by its start. No two of them touch.
    ranges: BTreeMap<u64, u64>,
    /// Two of them, into which the next range is likely to fall.
    recent: [Range<u64>; 2],
    bytes: u64,
}

impl AddressSet {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// None once it is past the limit.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.ranges.iter().map(|(&start, &end)| start..end).filter(|_| self.bytes != u64::MAX)
    }

    #[inline]
    pub fn add(&mut self, range: Range<u64>) {
        if !self.recent.iter().any(|it| it.start <= range.start && range.end <= it.end) {
            self.add_elsewhere(range);
        }
    }

    fn add_elsewhere(&mut self, Range { mut start, mut end }: Range<u64>) {
        if start >= end {
            return;
        }
        while let Some((&first, &last)) =
            self.ranges.range(..=end).next_back().filter(|it| *it.1 >= start)
        {
            if first <= start && end <= last {
                return self.recent = [first..last, self.recent[0].clone()];
            }
            self.take(first, last);
            (start, end) = (start.min(first), end.max(last));
        }
        self.put(start, end);
    }

    pub fn remove(&mut self, Range { start, end }: Range<u64>) {
        self.recent = Default::default();
        while let Some((&first, &last)) =
            self.ranges.range(..end).next_back().filter(|it| *it.1 > start && start < end)
        {
            if self.bytes == u64::MAX {
                return;
            }
            self.take(first, last);
            self.put(first, start);
            self.put(end, last);
        }
    }

    fn take(&mut self, start: u64, end: u64) {
        self.ranges.remove(&start);
        self.bytes -= end - start;
    }

    fn put(&mut self, start: u64, end: u64) {
        if self.ranges.len() >= MAX_RANGES || self.bytes == u64::MAX {
            let ranges = BTreeMap::from([(0, u64::MAX)]);
            *self = Self { ranges, recent: [0..u64::MAX, 0..0], bytes: u64::MAX };
        } else if start < end {
            self.ranges.insert(start, end);
            self.bytes += end - start;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_size_equals_that_of_a_table_of_addresses() {
        let (mut random, mut set, mut table) =
            (fastrand::Rng::with_seed(3), AddressSet::default(), [false; 240]);
        for _ in 0..5000 {
            let (start, is_added) = (random.usize(..200), random.bool());
            let end = start + random.usize(..40);
            table[start..end].fill(is_added);
            let change = if is_added { AddressSet::add } else { AddressSet::remove };
            change(&mut set, start as u64..end as u64);
            assert_eq!(set.bytes(), table.iter().filter(|&&it| it).count() as u64);
        }
    }

    #[test]
    fn past_the_limit_it_holds_everything() {
        let mut set = AddressSet::default();
        (0..=MAX_RANGES as u64).for_each(|index| set.add(2 * index..2 * index + 1));
        set.remove(0..9);
        set.add(1..u64::MAX);
        assert_eq!((set.bytes(), set.ranges.len()), (u64::MAX, 1));
    }
}
