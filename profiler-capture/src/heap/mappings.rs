//! The anonymous memory that a program maps itself. Unlike a block, a mapping can be released in
//! parts.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::mem::take;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::block::{Block, Fate};
use super::earlier::EarlierWindows;
use super::{Confidence, ContextId, Gap, Moment};
use crate::arch::PAGE_BYTES;
use profiler_profile::snapshot::ContextStats;

/// Past this many pieces or live mappings, a new mapping is censored at once.
const MAX_PIECES: usize = 1_000_000;

/// The most `mremap` calls in progress, and the most pieces that one of them moves. Past either
/// limit, which only made-up events are likely to reach, all live mappings are censored.
const MAX_MOVING: usize = 1024;

/// A contiguous part of a mapping that is still mapped.
#[derive(Clone, Copy)]
struct Piece {
    start: u64,
    end: u64,
    mapping: u64,
}

#[derive(Default)]
pub struct Mappings {
    /// Keyed by start address. The pieces of a forgotten mapping stay until they are unmapped.
    pieces: BTreeMap<u64, Piece>,
    /// Each mapping with the bytes that are left of it, keyed by its serial number.
    live: FxHashMap<u64, (Block, u64)>,
    count: u64,
    /// The time of the latest event that had one.
    latest_ns: u64,
    /// The pieces that each thread's `mremap` is moving.
    moving: FxHashMap<u32, Vec<Piece>>,
    /// The statistics of each context's ended mappings, in this window and in the earlier ones.
    ended: BTreeMap<usize, ContextStats>,
    earlier: BTreeMap<usize, EarlierWindows>,
}

impl Mappings {
    /// Adds a mapping in place of whatever it overlaps. Without a context, the new mapping is not
    /// tracked.
    pub fn map(&mut self, start: u64, size: u64, context: Option<ContextId>, at: Moment) {
        self.unmap(start, size, at);
        let (Some(context), Some(end)) = (context, end_of(start, size)) else { return };
        let block = Block::new(end - start, 1.0, context, at);
        if self.pieces.len().max(self.live.len()) >= MAX_PIECES {
            return self.retire(&block, at, Fate::Censored);
        }
        self.count += 1;
        self.pieces.insert(start, Piece { start, end, mapping: self.count });
        self.live.insert(self.count, (block, end - start));
    }

    pub fn unmap(&mut self, start: u64, size: u64, at: Moment) {
        self.latest_ns = at.ns;
        self.remove_range(start, size).into_iter().for_each(|piece| self.end(piece, at));
    }

    /// Takes the range out at the start of an `mremap`, because another thread may be given the
    /// same addresses before the call returns.
    pub fn begin_move(&mut self, thread: u32, start: u64, size: u64) {
        let pieces = self.remove_range(start, size);
        if pieces.len().max(self.moving.len()) > MAX_MOVING {
            return self.censor(self.latest_ns);
        }
        self.moving.insert(thread, pieces);
    }

    /// Completes an `mremap`. `start` is 0 if the call failed. The new mapping is tracked only if
    /// the old one was, since no other memory is known to be anonymous.
    pub fn finish_move(
        &mut self,
        thread: u32,
        start: u64,
        size: u64,
        context: Option<ContextId>,
        at: Moment,
    ) {
        let pieces = self.moving.remove(&thread).unwrap_or_default();
        if start == 0 {
            return self.pieces.extend(pieces.into_iter().map(|piece| (piece.start, piece)));
        }
        let context =
            context.filter(|_| pieces.iter().any(|it| self.live.contains_key(&it.mapping)));
        pieces.into_iter().for_each(|piece| self.end(piece, at));
        self.map(start, size, context, at);
    }

    /// Forgets the mapping around a heap block at `address`. That mapping belongs to an allocator,
    /// and its bytes would be counted twice. Gives the addresses of the piece around the block.
    #[inline(always)]
    pub fn forget_around(&mut self, address: u64) -> Option<Range<u64>> {
        (!self.pieces.is_empty()).then(|| self.forget_piece_around(address))?
    }

    #[inline(never)]
    fn forget_piece_around(&mut self, address: u64) -> Option<Range<u64>> {
        let (_, &Piece { start, end, mapping }) =
            self.pieces.range(..=address).next_back().filter(|it| address < it.1.end)?;
        self.live.remove(&mapping);
        self.pieces.remove(&start);
        Some(start..end)
    }

    fn remove_range(&mut self, start: u64, size: u64) -> Vec<Piece> {
        let Some(end) = end_of(start, size) else { return Vec::new() };
        // Unmapping the middle of a piece makes two, so their number can grow without a new mapping.
        if self.pieces.len() >= 2 * MAX_PIECES {
            self.censor(self.latest_ns);
        }
        let overlapping = self.pieces.range(..end).rev().map(|(_, &piece)| piece);
        let mut removed: Vec<Piece> = overlapping.take_while(|piece| piece.end > start).collect();
        for piece in &mut removed {
            self.pieces.remove(&piece.start);
            let rests = [Piece { end: start, ..*piece }, Piece { start: end, ..*piece }];
            let rests = rests.into_iter().filter(|it| it.start < it.end);
            self.pieces.extend(rests.map(|it| (it.start, it)));
            (piece.start, piece.end) = (piece.start.max(start), piece.end.min(end));
        }
        removed
    }

    fn end(&mut self, piece: Piece, at: Moment) {
        let Entry::Occupied(mut mapping) = self.live.entry(piece.mapping) else { return };
        mapping.get_mut().1 -= piece.end - piece.start;
        if mapping.get().1 == 0 {
            let (block, _) = mapping.remove();
            self.retire(&block, at, Fate::Freed);
        }
    }

    fn retire(&mut self, block: &Block, at: Moment, fate: Fate) {
        block.add_life_to(self.ended.entry(block.context.index()).or_default(), at, fate, 0);
    }

    /// Censors all live mappings, because unmappings may be missed from `ns` on.
    pub fn censor(&mut self, ns: u64) {
        (self.pieces, self.moving) = Default::default();
        for (block, _) in take(&mut self.live).into_values() {
            self.retire(&block, Moment { ns, cpu: 0 }, Fate::Censored);
        }
    }

    pub fn end_window(&mut self, ns: u64, gap: &Gap) {
        self.censor(ns);
        for (context, stats) in take(&mut self.ended) {
            self.earlier.entry(context).or_default().add(stats, gap);
        }
    }

    pub fn live_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let live = self.pieces.values().filter(|it| self.live.contains_key(&it.mapping));
        live.map(|it| it.start..it.end)
    }

    pub fn pieces(&self) -> usize {
        self.pieces.len()
    }

    /// The statistics of each context. Live mappings count as if they were unmapped at `now_ns`.
    pub fn stats(&self, now_ns: u64, confidence: Confidence) -> BTreeMap<usize, ContextStats> {
        let mut all = self.ended.clone();
        for (block, left) in self.live.values() {
            let stats = all.entry(block.context.index()).or_default();
            block.add_life_to(stats, Moment { ns: now_ns, cpu: 0 }, Fate::Live, 0);
            stats.live_count += 1;
            stats.live_bytes = stats.live_bytes.saturating_add(*left);
        }
        self.earlier.keys().for_each(|&id| _ = all.entry(id).or_default());
        for (id, stats) in &mut all {
            *stats = self.earlier.get(id).cloned().unwrap_or_default().with_open(stats, confidence);
        }
        all
    }
}

/// `None` for a range that the kernel refuses.
fn end_of(start: u64, size: u64) -> Option<u64> {
    let end = start.checked_add(size)?.checked_next_multiple_of(PAGE_BYTES)?;
    (size > 0 && start.is_multiple_of(PAGE_BYTES) && end <= 1 << 56).then_some(end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_part_of_a_mapping_that_holds_a_block_counts_even_when_it_is_moved() {
        let (mut mappings, context, at) =
            (Mappings::default(), Some(ContextId(0)), Moment::default());
        mappings.map(PAGE_BYTES, 3 * PAGE_BYTES, context, at);
        mappings.unmap(2 * PAGE_BYTES, PAGE_BYTES, at);
        mappings.forget_around(PAGE_BYTES + 16);
        mappings.begin_move(1, 3 * PAGE_BYTES, PAGE_BYTES);
        mappings.finish_move(1, 9 * PAGE_BYTES, PAGE_BYTES, context, at);
        assert!(mappings.stats(0, Confidence::Whole).is_empty() && mappings.pieces.is_empty());
    }

    #[test]
    fn past_the_limit_a_mapping_is_counted_and_censored() {
        let mut mappings = Mappings::default();
        for page in 1..=MAX_PIECES as u64 + 2 {
            mappings.map(page * PAGE_BYTES, 1, Some(ContextId(0)), Moment::default());
        }
        let stats = &mappings.stats(0, Confidence::Whole)[&0];
        let censored = stats.uncertainty.as_ref().unwrap().censored_count;
        assert_eq!((stats.live_count, censored), (MAX_PIECES as u64, 2));
    }

    #[test]
    fn moves_that_never_finish_overflow_nothing() {
        let (mut mappings, context) = (Mappings::default(), Some(ContextId(0)));
        for thread in 0..3 * MAX_MOVING as u32 {
            mappings.map(0, 1 << 56, context, Moment::default());
            mappings.begin_move(thread, 0, 1 << 56);
            assert!(mappings.moving.len() <= MAX_MOVING + 1);
        }
        assert_eq!(mappings.stats(0, Confidence::Whole)[&0].live_bytes, u64::MAX);
    }

    #[test]
    fn any_ranges_in_any_order_are_accepted() {
        let (mut random, mut mappings) = (fastrand::Rng::with_seed(6), Mappings::default());
        for _ in 0..50_000 {
            let mut number = || random.u64(..) >> random.u32(..64);
            let (start, size, at) = (number() & !0xfff, number(), Moment { ns: number(), cpu: 0 });
            let (thread, context) = (random.u32(..4), Some(ContextId(0)));
            match random.u8(..6) {
                0 => mappings.unmap(start, size, at),
                1 => mappings.begin_move(thread, start, size),
                2 => mappings.finish_move(thread, start * random.u64(..2), size, context, at),
                3 => _ = mappings.forget_around(start),
                _ => mappings.map(start, size, context, at),
            }
        }
        assert!(mappings.stats(0, Confidence::Whole)[&0].mib.alloc_count > 0);
    }

    #[test]
    fn live_bytes_equal_those_of_a_table_of_pages() {
        let mut random = fastrand::Rng::with_seed(5);
        let (mut mappings, mut pages) = (Mappings::default(), [None; 80]);
        for step in 0..3000 {
            let (first, count) = (random.usize(1..60), random.usize(1..20));
            let context = random.bool().then(|| ContextId(random.u32(..4)));
            let size = count as u64 * PAGE_BYTES - random.u64(..PAGE_BYTES);
            mappings.map(first as u64 * PAGE_BYTES, size, context, Moment { ns: step, cpu: 0 });
            pages[first..first + count].fill(context);
            for (context, stats) in mappings.stats(step, Confidence::Whole) {
                let held = pages.iter().flatten().filter(|it| it.index() == context).count();
                assert_eq!(stats.live_bytes, held as u64 * PAGE_BYTES, "step {step}");
            }
        }
    }
}
