//! Chooses the samples that are placed, and caps their number, their bytes, the huge pages that they
//! split and the time that they take.

use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU16, AtomicU64};

use super::contexts::Context;
use crate::samples::Sample;
use crate::shared::pages::{MAX_BLOCKS, MAX_BYTES};
use crate::sys;
use crate::thread::thread;

/// A context gets all of its samples placed up to a number in this range, which falls as the room
/// runs out. Beyond that it gets ever fewer.
const FULL_SHARES: Range<u64> = 16..128;

const MAX_THINNING: u64 = 24;

/// After a burst of [`MAX_BLOCKS`], blocks are placed this far apart. Each takes about 15 µs.
const SPACING_NS: u64 = 10_000_000;

const HUGE_PAGE_SHIFT: u32 = 21;
const MAX_SPLIT_HUGE_PAGES: u64 = 256;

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
    pub context: &'static Context,
    /// The sample had a chance of one in 2 to this power.
    pub thinning: u64,
}

pub fn start() {
    let mut buffer = [0; 64];
    let mode = sys::read_file(c"/sys/kernel/mm/transparent_hugepage/enabled", &mut buffer);
    HAS_HUGE_PAGES.store(mode.is_none_or(|it| it.starts_with(b"[always]")), Relaxed);
}

/// Decides whether a sample is to be placed.
pub fn grant(sample: Sample, now_ns: u64) -> Option<Grant> {
    let splits = SPLIT_HUGE_PAGES.load(Relaxed) * (MAX_BLOCKS / MAX_SPLIT_HUGE_PAGES);
    let room = MAX_BLOCKS.checked_sub(BLOCKS.load(Relaxed).max(splits))?;
    let context = Context::of(sample)?;
    let thinning = thinning(context.placed(), context.young_deaths(), room);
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
    grant.context.note_placed();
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
pub fn give_back(context: &Context, pages: &Range<usize>, age_ns: Option<u64>) {
    BLOCKS.fetch_sub(1, Relaxed);
    BYTES.fetch_sub(pages.len() as u64, Relaxed);
    for count in splits_of(pages) {
        SPLIT_HUGE_PAGES.fetch_sub((count.fetch_sub(1, Relaxed) == 1).into(), Relaxed);
    }
    context.note_unplaced(age_ns);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pages::contexts::MAX_YOUNG_DEATHS;
    use crate::poisson;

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
