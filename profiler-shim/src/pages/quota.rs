//! Caps the number of placed blocks, their bytes, the huge pages that they split and the time that
//! they take.

use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU16, AtomicU64};

use crate::shared::pages::{MAX_BLOCKS, MAX_BYTES};
use crate::sys;

/// A context gets all of its samples placed up to a number in this range, which falls as the room
/// runs out.
const FULL_SHARES: Range<u64> = 4..96;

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

/// `may_ask` tells whether the allocator may ask for huge pages where they are not the default.
pub fn start(may_ask: bool) {
    let mut buffer = [0; 64];
    let mode = sys::read_file(c"/sys/kernel/mm/transparent_hugepage/enabled", &mut buffer);
    let are_off =
        |it: &[u8]| it.ends_with(b"[never]\n") || !(may_ask || it.starts_with(b"[always]"));
    HAS_HUGE_PAGES.store(!mode.is_some_and(are_off), Relaxed);
}

fn room() -> u64 {
    let splits = SPLIT_HUGE_PAGES.load(Relaxed) * (MAX_BLOCKS / MAX_SPLIT_HUGE_PAGES);
    MAX_BLOCKS.saturating_sub(BLOCKS.load(Relaxed).max(splits))
}

pub fn full_share() -> u64 {
    (FULL_SHARES.end * room().pow(3) / MAX_BLOCKS.pow(3)).max(FULL_SHARES.start)
}

/// Pays for an attempt to place a block, if there may be room for it.
pub fn may_try(now_ns: u64) -> bool {
    let pay = |paid_ns: u64| {
        let paid_ns = paid_ns.max(now_ns) + SPACING_NS;
        (paid_ns - now_ns <= MAX_BLOCKS * SPACING_NS).then_some(paid_ns)
    };
    room() > 0 && PAID_NS.try_update(Relaxed, Relaxed, pay).is_ok()
}

fn splits_of(pages: &Range<usize>) -> impl Iterator<Item = &'static AtomicU16> {
    let ends = [pages.start, pages.end - 1].into_iter().filter(|_| HAS_HUGE_PAGES.load(Relaxed));
    ends.map(|address| &SPLITS[(address >> HUGE_PAGE_SHIFT) % SPLITS.len()])
}

/// Tells whether there is room for these pages. If so, [`give_back`] must follow.
pub fn take(pages: &Range<usize>) -> bool {
    let bytes = pages.len() as u64;
    for count in splits_of(pages) {
        SPLIT_HUGE_PAGES.fetch_add((count.fetch_add(1, Relaxed) == 0).into(), Relaxed);
    }
    let has_room = (BLOCKS.fetch_add(1, Relaxed) < MAX_BLOCKS)
        & (BYTES.fetch_add(bytes, Relaxed) + bytes <= MAX_BYTES)
        & (SPLIT_HUGE_PAGES.load(Relaxed) <= MAX_SPLIT_HUGE_PAGES);
    if !has_room {
        give_back(pages);
    }
    has_room
}

pub fn give_back(pages: &Range<usize>) {
    BLOCKS.fetch_sub(1, Relaxed);
    BYTES.fetch_sub(pages.len() as u64, Relaxed);
    for count in splits_of(pages) {
        SPLIT_HUGE_PAGES.fetch_sub((count.fetch_sub(1, Relaxed) == 1).into(), Relaxed);
    }
}
