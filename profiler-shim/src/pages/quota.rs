//! Chooses the samples that are placed, and caps their number, their bytes, the huge pages that they
//! split and the time that they take.

use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU16, AtomicU64};

use crate::samples::{self, Sample};
use crate::shared::pages::{MAX_BLOCKS, MAX_BYTES};
use crate::thread::thread;
use crate::{poisson, sys};

/// A context gets all of its samples placed up to a number in this range, which falls as the room
/// runs out. Beyond that it gets ever fewer.
const FULL_SHARES: Range<u64> = 16..128;

/// A block that is freed sooner has died young.
const YOUNG_NS: u64 = 10_000_000_000;

/// Each such death halves a context's chance, up to this many times. It is not 0, as a context may change.
const MAX_YOUNG_DEATHS: u64 = 13;
const MAX_THINNING: u64 = 24;

/// After a burst of [`MAX_BLOCKS`], blocks are placed this far apart. Each takes about 15 µs.
const SPACING_NS: u64 = 10_000_000;

const HUGE_PAGE_SHIFT: u32 = 21;
const MAX_SPLIT_HUGE_PAGES: u64 = 256;

/// A context's word has the high half of its stack's hash, its young deaths and its placed blocks.
const HASH: u64 = !0 << 32;
const DEATH: u64 = 1 << 16;
static CONTEXTS: [AtomicU64; 4096] = [const { AtomicU64::new(0) }; 4096];

static BLOCKS: AtomicU64 = AtomicU64::new(0);
static BYTES: AtomicU64 = AtomicU64::new(0);
/// The time by which the placements so far are paid for.
static PAID_NS: AtomicU64 = AtomicU64::new(0);

static HAS_HUGE_PAGES: AtomicBool = AtomicBool::new(false);
/// Counts the blocks that begin or end in each huge page, by the low bits of its number.
static SPLITS: [AtomicU16; 1 << 14] = [const { AtomicU16::new(0) }; 1 << 14];
static SPLIT_HUGE_PAGES: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy)]
pub struct Grant {
    /// An index into [`CONTEXTS`].
    pub context: u64,
    /// The sample had a chance of one in 2 to this power.
    pub thinning: u64,
}

pub fn start() {
    let mut buffer = [0; 64];
    let mode = sys::read_file(c"/sys/kernel/mm/transparent_hugepage/enabled", &mut buffer);
    HAS_HUGE_PAGES.store(mode.is_none_or(|it| it.starts_with(b"[always]")), Relaxed);
}

fn context_word(index: u64) -> &'static AtomicU64 {
    &CONTEXTS[index as usize % CONTEXTS.len()]
}

/// A context without placed blocks may have to make way.
fn context_of(sample: Sample) -> Option<u64> {
    let (_, frames) = samples::stack(sample)?;
    let hash = frames.fold(0, |hash, frame| poisson::random(&mut (hash ^ frame as u64)));
    let mut indices = (0..4).map(|way| hash as u32 as u64 + way);
    let word = |&index: &u64| context_word(index).load(Relaxed);
    let is_replaced = |&index: &u64, spared: u64| {
        let replace = |old: u64| (old & spared == 0).then_some(hash & HASH);
        context_word(index).try_update(Relaxed, Relaxed, replace).is_ok()
    };
    (indices.clone().find(|it| word(it) & HASH == hash & HASH))
        .or_else(|| indices.clone().find(|it| is_replaced(it, !HASH)))
        .or_else(|| indices.find(|it| is_replaced(it, DEATH - 1)))
}

/// Decides whether a sample is to be placed.
pub fn grant(sample: Sample, now_ns: u64) -> Option<Grant> {
    let splits = SPLIT_HUGE_PAGES.load(Relaxed) * (MAX_BLOCKS / MAX_SPLIT_HUGE_PAGES);
    let room = MAX_BLOCKS.checked_sub(BLOCKS.load(Relaxed).max(splits))?;
    let context = context_of(sample)?;
    let word = context_word(context).load(Relaxed);
    let thinning = thinning(word % DEATH, (word & !HASH) / DEATH, room);
    let pay = |paid_ns: u64| {
        let paid_ns = paid_ns.max(now_ns) + SPACING_NS;
        (paid_ns - now_ns <= MAX_BLOCKS * SPACING_NS).then_some(paid_ns)
    };
    let is_drawn = u64::from(thread().next_random().trailing_zeros()) >= thinning;
    (is_drawn && PAID_NS.try_update(Relaxed, Relaxed, pay).is_ok())
        .then_some(Grant { context, thinning })
}

fn thinning(placed: u64, young_deaths: u64, room: u64) -> u64 {
    let full_share = (FULL_SHARES.end * room / MAX_BLOCKS).max(FULL_SHARES.start);
    let for_number = placed.checked_sub(full_share).map_or(0, |more| 1 + 4 * more / full_share);
    (for_number + young_deaths.saturating_sub(1 + placed)).min(MAX_THINNING)
}

fn splits_of(pages: &Range<usize>) -> impl Iterator<Item = &'static AtomicU16> {
    let ends = [pages.start, pages.end - 1].into_iter().filter(|_| HAS_HUGE_PAGES.load(Relaxed));
    ends.map(|address| &SPLITS[(address >> HUGE_PAGE_SHIFT) % SPLITS.len()])
}

/// Tells whether there is room for these pages. If so, [`give_back`] must follow.
pub fn take(grant: Grant, pages: &Range<usize>) -> bool {
    let bytes = pages.len() as u64;
    context_word(grant.context).fetch_add(1, Relaxed);
    for count in splits_of(pages) {
        SPLIT_HUGE_PAGES.fetch_add((count.fetch_add(1, Relaxed) == 0).into(), Relaxed);
    }
    let has_room = (BLOCKS.fetch_add(1, Relaxed) < MAX_BLOCKS)
        & (BYTES.fetch_add(bytes, Relaxed) + bytes <= MAX_BYTES)
        & (SPLIT_HUGE_PAGES.load(Relaxed) <= MAX_SPLIT_HUGE_PAGES);
    if !has_room {
        give_back(grant.context, pages, None);
    }
    has_room
}

/// `age_ns` is `None` for a block that was not placed after all.
pub fn give_back(context: u64, pages: &Range<usize>, age_ns: Option<u64>) {
    BLOCKS.fetch_sub(1, Relaxed);
    BYTES.fetch_sub(pages.len() as u64, Relaxed);
    for count in splits_of(pages) {
        SPLIT_HUGE_PAGES.fetch_sub((count.fetch_sub(1, Relaxed) == 1).into(), Relaxed);
    }
    let _always = context_word(context).try_update(Relaxed, Relaxed, |word| {
        let deaths = match (age_ns, (word & !HASH) / DEATH) {
            (None, deaths) => deaths,
            (Some(..YOUNG_NS), deaths) => (deaths + 1).min(MAX_YOUNG_DEATHS),
            (Some(_), _) => 0,
        };
        Some(word & HASH | (deaths * DEATH) | (word % DEATH).saturating_sub(1))
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_huge_context_leaves_room_for_later_ones() {
        let mut state = 1;
        let mut placed_of = |samples, room: u64| {
            (0..samples).fold(0, |placed, _| {
                let zeros = poisson::random(&mut state).trailing_zeros();
                placed + u64::from(u64::from(zeros) >= thinning(placed, 0, room - placed))
            })
        };
        let huge = placed_of(1_000_000, MAX_BLOCKS);
        assert!((128..MAX_BLOCKS / 2).contains(&huge), "{huge}");
        assert_eq!(placed_of(60, MAX_BLOCKS - huge), 60);
    }

    #[test]
    fn young_deaths_count_only_where_they_outnumber_the_living() {
        assert_eq!(thinning(0, MAX_YOUNG_DEATHS, MAX_BLOCKS), 12);
        assert_eq!(thinning(50, MAX_YOUNG_DEATHS, MAX_BLOCKS), 0);
    }
}
