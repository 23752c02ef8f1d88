//! Sets of addresses that are made once and then combined.

use std::ops::Range;

/// In order. None is empty, and no two touch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ranges(Vec<Range<u64>>);

impl FromIterator<Range<u64>> for Ranges {
    fn from_iter<T: IntoIterator<Item = Range<u64>>>(ranges: T) -> Self {
        let mut all = Vec::new();
        ranges.into_iter().for_each(|range| push_joined(&mut all, range));
        all.sort_unstable_by_key(|it| it.start);
        join_within(&mut all, 0);
        Self(all)
    }
}

/// Keeps a list short while ranges come that are mostly in order.
#[inline]
pub fn push_joined(all: &mut Vec<Range<u64>>, range: Range<u64>) {
    match all.last_mut() {
        _ if range.is_empty() => {}
        Some(last) if (last.start..=last.end).contains(&range.start) => {
            last.end = last.end.max(range.end)
        }
        _ => all.push(range),
    }
}

fn join_within(sorted: &mut Vec<Range<u64>>, gap: u64) {
    sorted.dedup_by(|next, kept| {
        let joins = next.start <= kept.end.saturating_add(gap);
        kept.end = if joins { kept.end.max(next.end) } else { kept.end };
        joins
    });
}

impl Ranges {
    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().cloned()
    }

    pub fn bytes(&self) -> u64 {
        self.iter().map(|it| it.end - it.start).sum()
    }

    /// Its parts that lie in `range`.
    pub fn within(&self, Range { start, end }: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let from = &self.0[self.0.partition_point(|it| it.end <= start)..];
        let parts = from.iter().map(move |it| it.start.max(start)..it.end.min(end));
        parts.take_while(|it| !it.is_empty())
    }

    /// Gives a function that counts its bytes in a range, as quickly for a wide range as for a
    /// narrow one. A process may report any number of blocks that each span all of its memory.
    pub fn counter(&self) -> impl Fn(&Range<u64>) -> u64 {
        let add = |sum: &mut u64, it: Range<u64>| {
            *sum += it.end - it.start;
            Some(*sum)
        };
        let sums = Vec::from_iter([0].into_iter().chain(self.iter().scan(0, add)));
        let below = move |address: u64| {
            let index = self.0.partition_point(|it| it.end <= address);
            sums[index] + self.0.get(index).map_or(0, |it| address.saturating_sub(it.start))
        };
        move |range| below(range.end).saturating_sub(below(range.start))
    }

    pub fn overlaps(&self, range: Range<u64>) -> bool {
        self.within(range).next().is_some()
    }

    pub fn and(&self, other: &Self) -> Self {
        other.iter().flat_map(|it| self.within(it)).collect()
    }

    pub fn or(&self, other: &Self) -> Self {
        self.iter().chain(other.iter()).collect()
    }

    pub fn without(&self, other: &Self) -> Self {
        let starts = [0].into_iter().chain(other.iter().map(|it| it.end));
        let ends = other.iter().map(|it| it.start).chain([u64::MAX]);
        starts.zip(ends).flat_map(|(start, end)| self.within(start..end)).collect()
    }

    /// Removes what is in `other`, and tells how much that was.
    pub fn take(&mut self, other: &Self) -> u64 {
        let before = self.bytes();
        *self = self.without(other);
        before - self.bytes()
    }

    /// Fills the narrowest gaps until it has at most `count` ranges.
    pub fn coarsened(mut self, count: usize) -> Self {
        let mut gaps = (12..u64::BITS).map(|shift| 1 << shift);
        while let Some(gap) = gaps.next().filter(|_| self.0.len() > count) {
            join_within(&mut self.0, gap);
        }
        self.0.shrink_to_fit();
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_combines_as_the_bits_of_a_word_do() {
        let mut random = fastrand::Rng::with_seed(4);
        let bits = |it: &Ranges| it.iter().flatten().fold(0u128, |all, bit| all | 1 << bit);
        for _ in 0..2000 {
            let [(a, a_bits), (b, b_bits)] = [(); 2].map(|()| {
                let range = |_| (random.u64(..100), random.u64(..20));
                let list = Vec::from_iter((0..6).map(range).map(|(at, size)| at..at + size));
                let word = list.iter().cloned().flatten().fold(0u128, |all, bit| all | 1 << bit);
                (Ranges::from_iter(list), word)
            });
            assert_eq!(a.bytes(), u64::from(a_bits.count_ones()));
            assert_eq!(a.counter()(&(20..64)), u64::from((a_bits as u64 >> 20).count_ones()));
            assert_eq!(bits(&a.and(&b)), a_bits & b_bits);
            assert_eq!(bits(&a.or(&b)), a_bits | b_bits);
            assert_eq!(bits(&a.without(&b)), a_bits & !b_bits);
            let coarse = a.coarsened(1);
            assert!(coarse.0.len() <= 1 && bits(&coarse) & a_bits == a_bits);
        }
    }
}
