//! Gives sampled blocks pages of their own, whose accessed bits then tell a reader whether the
//! blocks are in use. Only the build with `--cfg pages` does that.
//!
//! A placed block is an aligned block of the real allocator, so any code can free or resize it. The
//! kernel reports accessed bits by mapping, so an advice on read-ahead makes the pages a mapping.

mod allocator;
mod contexts;
mod quota;
mod table;

use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicPtr, AtomicU64};

pub use allocator::{Call, call_of};

use crate::environment::Environment;
use crate::loader::File;
use crate::samples::{self, Sample};
use crate::shared::pages::{ALLOWS_MADVISE, header, obstacle};
use crate::sys::{self, PAGE_BYTES, advice};
use crate::{clock, sandbox};
use contexts::Context;
use table::Placed;

pub const IS_BUILT: bool = cfg!(pages);

/// To clear a large hot block's bits would cost too much, and ticks can judge one of this size.
const MAX_BLOCK_BYTES: usize = 64 << 20;

/// The shim writes a block of up to this size. A larger one may never have become resident.
const MAX_WRITTEN_BYTES: usize = 4 * PAGE_BYTES;

/// The value of [`ALLOWS_MADVISE`] in the environment, if it is 1.
static PERMISSION: AtomicPtr<u8> = AtomicPtr::new(core::ptr::null_mut());

/// When this process was forked, or 0.
static FORKED_NS: AtomicU64 = AtomicU64::new(0);

fn status() -> &'static AtomicU64 {
    table::header(header::OBSTACLE)
}

/// # Safety
/// It may run only once, before the allocator's symbols are redirected.
pub unsafe fn start(allocator: &'static File, environment: Option<Environment>) {
    let variable = |name| environment.and_then(|it| it.trusted(name));
    let permission = variable(ALLOWS_MADVISE).filter(|&it| it == b"1");
    PERMISSION
        .store(permission.map_or(core::ptr::null_mut(), |it| it.as_ptr().cast_mut()), Relaxed);
    let found = if !allocator::adopt(allocator, &variable) {
        obstacle::ALLOCATOR
    } else if (permission.is_none() && sandbox::inherited_filters() != Some(0)) || !map_canary() {
        obstacle::FILTER
    } else {
        let asks = |it: &[u8]| it.windows(7).any(|it| it == b"hugetlb");
        quota::start(!allocator::is_glibc() || variable("GLIBC_TUNABLES").is_some_and(asks));
        obstacle::NONE
    };
    status().store(found, Relaxed);
}

fn map_canary() -> bool {
    sys::map_once(table::header(header::CANARY), PAGE_BYTES).is_some_and(|page| {
        // SAFETY: the page is ours.
        unsafe { (page as *mut u8).write_volatile(1) };
        sys::advise(&(page..page + PAGE_BYTES), advice::DONTDUMP)
    })
}

fn stop(obstacle: u64) {
    let _first_stays = status().compare_exchange(obstacle::NONE, obstacle, Relaxed, Relaxed);
}

/// The process is about to install a seccomp filter, which the programs that it runs inherit.
pub fn note_filter() {
    stop(obstacle::FILTER);
    // SAFETY: it is null, or in the strings on the main stack.
    unsafe { PERMISSION.load(Relaxed).as_mut().into_iter().for_each(|it| *it = b'0') };
}

/// Any placed block may be freed without the shim's knowledge.
pub fn note_unreported_frees() {
    if IS_BUILT {
        stop(obstacle::ALLOCATOR);
        table::all().for_each(|it| it.forget_size());
    }
}

pub fn note_fork() {
    IS_BUILT.then(|| table::header(header::FORKS).fetch_add(1, Relaxed));
}

/// Call this in a new child.
pub fn after_fork() {
    IS_BUILT.then(|| FORKED_NS.store(clock::ns(clock::MONOTONIC_COARSE), Relaxed));
}

/// The program is about to call `madvise`.
pub fn note_advice(start: usize, bytes: usize, given: usize) {
    use advice::{COLD, DONTNEED, FREE, PAGEOUT};
    if IS_BUILT && matches!(given as u32 as usize, COLD | DONTNEED | FREE | PAGEOUT) {
        let overlaps =
            |it: Placed| start < it.pages.end && it.pages.start < start.saturating_add(bytes);
        table::all().filter(|it| it.read().is_some_and(overlaps)).for_each(|it| it.note_advice());
    }
}

pub fn note_interval(bytes: u64) {
    // A store at every sample would move the header between the processors' caches.
    let widen = |widest| (bytes > widest).then_some(bytes);
    let _is_wider = table::header(header::WIDEST_INTERVAL).try_update(Relaxed, Relaxed, widen);
}

/// Takes a sampled block that the program has not seen yet, and gives the one to use instead.
#[inline(never)]
pub fn place(address: usize, size: u64, call: Call, sample: Sample) -> usize {
    let chosen = Context::of(sample).and_then(|it| Some((it, it.choose(quota::full_share())?)));
    let Some((context, samples)) = chosen else { return address };
    let born_ns = clock::ns(clock::MONOTONIC_COARSE);
    let may_place = status().load(Relaxed) == obstacle::NONE
        && size <= MAX_BLOCK_BYTES as u64
        && call.allows_placing(address)
        && quota::may_try(born_ns);
    let wanted = Placed { pages: 0..0, size, usable: 0, born_ns, context, samples, advice: 0 };
    may_place.then(|| try_place(address, call, wanted)).flatten().unwrap_or_else(|| {
        context.note_unplaced(samples.saturating_mul(samples::blocks_and_age_ns(sample).0));
        address
    })
}

fn try_place(original: usize, call: Call, wanted: Placed) -> Option<usize> {
    let usable = allocator::usable_size(original).max(wanted.size as usize).max(1);
    let is_moved = !allocator::has_own_pages(original, usable);
    if is_moved && call == Call::Zeroed && usable > MAX_WRITTEN_BYTES {
        return None;
    }
    let address = if is_moved { allocator::take_pages(usable)? } else { original };
    let pages = address & !(PAGE_BYTES - 1)..(address + usable).next_multiple_of(PAGE_BYTES);
    let Some(entry) = table::claim(address) else {
        is_moved.then(|| allocator::free(address));
        return None;
    };
    let advice = advice_beside_neighbours(&pages);
    let has_room = quota::take(&pages);
    if !(has_room && sys::advise(&pages, advice)) {
        has_room.then(|| quota::give_back(&pages));
        entry.release();
        is_moved.then(|| allocator::free(address));
        return None;
    }
    if is_moved {
        allocator::free(original);
        if usable <= MAX_WRITTEN_BYTES {
            // SAFETY: the block is ours, and has that many bytes.
            unsafe { (address as *mut u8).write_bytes(0, usable) };
            // Another processor cannot clear the bit of a new page until this one has listed it.
            sys::advise(&pages, advice::COLD);
        }
    }
    wanted.context.note_placed(wanted.samples);
    entry.publish(Placed { pages, usable, advice, ..wanted });
    Some(address)
}

/// The kernel would merge adjacent mappings that have the same advice.
fn advice_beside_neighbours(pages: &Range<usize>) -> usize {
    let is_adjacent = |it: &Placed| it.pages.end == pages.start || it.pages.start == pages.end;
    match table::all().filter_map(|it| it.read()).find(is_adjacent) {
        Some(Placed { advice: advice::RANDOM, .. }) => advice::SEQUENTIAL,
        _ => advice::RANDOM,
    }
}

/// A reader that comes later sees only the survivors of a context, so the shim counts the others.
#[inline(always)]
pub fn note_freed(sample: Sample) {
    if IS_BUILT && let Some(context) = Context::of(sample) {
        let (blocks, age_ns) = samples::blocks_and_age_ns(sample);
        context.note_freed(blocks, age_ns / 1_000_000);
    }
}

/// The block is about to be freed or resized. Tells whether it is larger than the program thinks.
#[inline(always)]
pub fn unwatch(address: usize) -> bool {
    IS_BUILT && table::find(address).map(end_watch).is_some()
}

#[inline(never)]
fn end_watch(entry: table::Entry) {
    if let Some(Placed { pages, born_ns, context, samples, .. }) = entry.unpublish() {
        let age_ns = clock::ns(clock::MONOTONIC_COARSE).saturating_sub(born_ns);
        context.note_ended(samples, age_ns);
        // The kernel does not merge the mappings that a child has inherited, so they go on counting.
        (born_ns > FORKED_NS.load(Relaxed)).then(|| quota::give_back(&pages));
        sys::advise(&pages, advice::NORMAL);
    }
    entry.release();
}

/// A resize has left a placed block where it was, so it may still be larger than the program thinks.
pub fn keep_unwatched(address: usize) -> bool {
    table::claim(address).is_some()
}

/// The usable size that the program is told of a block, given the real one.
pub fn usable_size(address: usize, real: usize) -> usize {
    table::find(address).and_then(|it| it.original_size()).map_or(real, |it| it.min(real))
}
