//! Divides a process's resident pages among their owners.
//!
//! The kernel joins neighbouring anonymous mappings, whoever has made them. So a page is judged by
//! its address: by the blocks, mappings, stacks and files that are known to lie there.

mod blocks;
mod images;
mod ranges;
#[cfg(test)]
mod tests;

use std::ops::Range;

use profiler_profile::snapshot::{Losses, MemoryHistory, MemoryParts, margin};

pub use images::Images;

use super::address_set::AddressSet;
use crate::arch::PAGE_BYTES;
use crate::event::Window;
use crate::heap::{Heap, Mappings};
use crate::process::{Area, AreaKind, ResidentReading};
use blocks::{Tally, widened};
use ranges::Ranges;

/// A block stands for the aligned spans of this size that it touches.
const SPAN_BYTES: u64 = 64 << 10;

/// An allocator may fill a huge page for one block. Of sampled blocks, one lies within this many
/// intervals of nearly every other.
const HUGE_PAGE_BYTES: u64 = 2 << 20;
const REACH_INTERVALS: u64 = 4;

/// Free memory further than this from any live block is not kept by one.
const NEAR_BYTES: u64 = 512 << 10;

/// glibc aligns each of its threads' heaps to this.
const ARENA_BYTES: u64 = 64 << 20;

/// After a gap, the blocks of a window tell nothing of the heap until it has lasted this long.
const SETTLING_NS: u64 = 10_000_000_000;

const MAX_EARLIER_RANGES: usize = 1024;

#[derive(Default)]
pub(super) struct Residency {
    pub history: MemoryHistory,
    /// Whether it has seen all since the image's first instruction.
    is_from_start: bool,
    has_had_gap: bool,
    /// What was there at the first reading since every call has been seen.
    earlier: Option<Earlier>,
    /// Wherever a block has been, as far as that is still mapped.
    used: AddressSet,
    lost_blocks: u64,
}

#[derive(Default)]
struct Earlier {
    time_ns: u64,
    mapped: Ranges,
    resident: Ranges,
}

/// What a recording knows at a reading.
pub(super) struct Knowledge<'a> {
    pub time_ns: u64,
    pub heap: &'a Heap,
    pub mappings: &'a Mappings,
    pub images: &'a Images,
    /// `None` while the probes are off.
    pub window: Option<Window>,
    pub losses: Losses,
    /// Whether a shim has handed over its samples from before the recording.
    pub has_earlier_samples: bool,
}

/// The pages that no stack, file or known mapping has, and the areas that hold blocks.
struct Remainder {
    pages: Ranges,
    arenas: Vec<Area>,
    in_arenas: Ranges,
    /// Where blocks are or have been.
    used: Ranges,
}

impl Residency {
    pub fn new(is_from_start: bool) -> Self {
        Self { is_from_start, earlier: is_from_start.then(Earlier::default), ..Self::default() }
    }

    #[inline(always)]
    pub fn note_block(&mut self, address: u64, size: u64) {
        if !blocks::is_apart(address, size) {
            self.used.add(rounded(address..address.saturating_add(size), SPAN_BYTES));
        }
    }

    /// The blocks and mappings so far are no longer known.
    pub fn note_gap(&mut self) {
        (self.is_from_start, self.has_had_gap, self.earlier) = (false, true, None);
    }

    pub fn take_reading(&mut self, reading: &ResidentReading, known: &Knowledge) {
        let Losses { ring_full_allocations, too_many_blocks, .. } = known.losses;
        let lost_blocks = ring_full_allocations.saturating_add(too_many_blocks);
        if std::mem::replace(&mut self.lost_blocks, lost_blocks) != lost_blocks {
            self.note_gap();
        }
        let rings = reading.rings.min(reading.shared);
        let mut parts = MemoryParts {
            time_ns: known.time_ns,
            files: reading.files,
            shared: reading.shared - rings,
            profiler: rings,
            swap: reading.swap,
            ..MemoryParts::default()
        };
        let mut anonymous = reading.anonymous;
        if let Some(pages) = &reading.pages {
            let pages = Ranges::from_iter(pages.iter().cloned());
            anonymous = anonymous.max(pages.bytes());
            self.note_earlier(reading, &pages, known);
            self.divide(reading, pages, known, &mut parts);
        }
        let total =
            [anonymous, reading.files, reading.shared].into_iter().fold(0, u64::saturating_add);
        parts.unattributed = total.saturating_sub(parts.resident());
        parts.unattributed_in_heap = parts.unattributed_in_heap.min(parts.unattributed);
        self.history.allocator.clone_from(&known.images.allocator);
        self.history.push(parts);
    }

    fn note_earlier(&mut self, reading: &ResidentReading, pages: &Ranges, known: &Knowledge) {
        let mapped = Ranges::from_iter(reading.areas.iter().map(|it| it.range.clone()));
        let now = match &self.earlier {
            _ if known.window.is_none() => return,
            None => Earlier { time_ns: known.time_ns, mapped, resident: pages.clone() },
            // A page that has been given back has lost its content, unless it went to swap.
            Some(it) => Earlier {
                time_ns: it.time_ns,
                resident: it.resident.and(if reading.swap == 0 { pages } else { &mapped }),
                mapped: it.mapped.and(&mapped),
            },
        };
        let [mapped, resident] =
            [now.mapped, now.resident].map(|it| it.coarsened(MAX_EARLIER_RANGES));
        self.earlier = Some(Earlier { mapped, resident, ..now });
    }

    fn divide(
        &mut self,
        reading: &ResidentReading,
        mut pages: Ranges,
        known: &Knowledge,
        parts: &mut MemoryParts,
    ) {
        let copies = of_kind(&reading.areas, AreaKind::CopyOnWrite);
        let files = of_kind(&reading.areas, AreaKind::File);
        let is_mapped = |it: &Range<u64>| files.overlaps(it.clone()) || copies.overlaps(it.clone());
        // A file that is unloaded is forgotten only a moment later.
        let data = |of_shim| known.images.data(of_shim).filter(is_mapped);
        parts.profiler += pages.take(&data(true).collect());
        parts.static_data = pages.take(&data(false).collect());
        parts.files = parts.files.saturating_add(pages.take(&files));
        let copied = pages.take(&copies);

        let own = Ranges::from_iter(known.mappings.live_ranges());
        parts.stacks = pages.take(&stacks(reading, &own, known.heap));
        let is_settled = |it: &&Earlier| {
            !self.has_had_gap || known.time_ns >= it.time_ns.saturating_add(SETTLING_NS)
        };
        let watched = known.window.zip(self.earlier.as_ref().filter(is_settled));
        if watched.is_some_and(|it| it.0.sees_mappings) {
            parts.own_mappings = Some(pages.take(&own));
        }

        let has_all_blocks = self.is_from_start
            || (known.has_earlier_samples
                && !known.images.has_inserted_sampler
                && !self.has_had_gap);
        let nothing = Ranges::default();
        let unknown = watched.filter(|_| !has_all_blocks).map_or(&nothing, |it| &it.1.resident);
        let blocks = known.heap.live_blocks().chain(known.heap.resizing_blocks());
        let tally = Tally::of(blocks, &pages, unknown, &known.images.allocator);
        let rest = Remainder::new(pages, &reading.areas, &self.used, &tally);
        let in_heap = rest.pages.and(&rest.in_arenas.or(&tally.apart)).bytes();
        if let Some((window, earlier)) = watched {
            rest.divide(&tally, window, earlier, has_all_blocks, parts);
            let Losses { late_probes, unseen_allocations, uncounted_growth, .. } = known.losses;
            // An allocator without probes has blocks that would pass for free memory or for mappings.
            if late_probes > 0 || unseen_allocations > 0 || uncounted_growth > 0 {
                parts.allocator_held = None;
                parts.own_mappings = parts.own_mappings.filter(|_| window.sees_mappings);
                (parts.held_as_overhead, parts.held_far_from_blocks) = (0, 0);
            }
        }
        if let Some(own) = &mut parts.own_mappings {
            (*own, parts.copied_from_files) = (*own + copied, copied);
        }
        let told = parts.live_heap.unwrap_or(0) + parts.allocator_held.unwrap_or(0);
        parts.unattributed_in_heap = in_heap.saturating_sub(told);

        self.used = AddressSet::default();
        let kept = rest.used.and(&rest.in_arenas);
        kept.iter().for_each(|it| self.used.add(rounded(it, SPAN_BYTES)));
    }
}

impl Remainder {
    fn new(pages: Ranges, areas: &[Area], used: &AddressSet, tally: &Tally) -> Self {
        let used = Ranges::from_iter(used.ranges());
        let is_arena = |Area { range, kind }: &&Area| {
            // A span at the edge may be that of a block in the next area.
            let inner = rounded(range.start..range.start, SPAN_BYTES).end
                ..range.end / SPAN_BYTES * SPAN_BYTES;
            *kind == AreaKind::Break || tally.pooled.overlaps(range.clone()) || used.overlaps(inner)
        };
        let arenas = Vec::from_iter(areas.iter().filter(is_arena).cloned());
        let in_arenas = arenas.iter().map(|it| it.range.clone()).collect();
        Self { pages, arenas, in_arenas, used: used.or(&tally.spans()) }
    }

    /// The addresses that are the allocator's.
    fn of_allocator(&self, tally: &Tally, window: Window, has_all_blocks: bool) -> Ranges {
        let reach = window.sample_bytes.saturating_mul(REACH_INTERVALS);
        let around = self.used.iter().map(|it| rounded(widened(it, reach), HUGE_PAGE_BYTES));
        // Otherwise an area may have been joined with a mapping or a heap that was not seen.
        let is_all_its_own = |Area { range, kind }: &&Area| {
            let is_of_thread =
                range.start.is_multiple_of(ARENA_BYTES) && range.end - range.start <= ARENA_BYTES;
            has_all_blocks
                && self.used.overlaps(range.clone())
                && (window.sees_mappings || *kind == AreaKind::Break || is_of_thread)
        };
        let near_blocks = Ranges::from_iter(around).and(&self.in_arenas);
        let whole = self.arenas.iter().filter(is_all_its_own).map(|it| it.range.clone()).collect();
        near_blocks.or(&whole).or(&tally.apart)
    }

    fn divide(
        &self,
        tally: &Tally,
        window: Window,
        earlier: &Earlier,
        has_all_blocks: bool,
        parts: &mut MemoryParts,
    ) {
        let of_allocator = self.of_allocator(tally, window, has_all_blocks);
        let (heap, outside) = (self.pages.and(&of_allocator), self.pages.without(&of_allocator));
        let new_heap = if has_all_blocks { heap.clone() } else { heap.without(&earlier.resident) };
        let outside = outside.without(&self.in_arenas);
        let unsampled = (tally.unsampled_apart as u64).min(outside.bytes());

        // An estimate from samples can be more than there is.
        let old_live = (tally.in_earlier_pages as u64).min(heap.bytes() - new_heap.bytes());
        let room = new_heap.bytes() + unsampled;
        let new_live = ((tally.bytes - tally.in_earlier_pages) as u64).min(room);
        let held = room - new_live;
        (parts.live_heap, parts.allocator_held) = (Some(old_live + new_live), Some(held));
        parts.held_as_overhead = (tally.overhead as u64).min(held);
        let reach = NEAR_BYTES.max(window.sample_bytes.saturating_mul(REACH_INTERVALS));
        parts.held_far_from_blocks = new_heap.without(&tally.near(reach)).bytes().min(held);
        if window.sample_bytes > 0 {
            parts.margin = Some(margin(tally.variance, window.sample_bytes as f64) as u64);
            // What was mapped since, and has had no sample, is no allocator's.
            let mapped = outside.without(&earlier.mapped).bytes().saturating_sub(unsampled);
            parts.own_mappings.get_or_insert(mapped);
        }
    }
}

fn of_kind(areas: &[Area], kind: AreaKind) -> Ranges {
    areas.iter().filter(|it| it.kind == kind).map(|it| it.range.clone()).collect()
}

/// A thread's stack reaches from the start of its area to its top. Where that is not known, as for
/// a thread that has ended, a guard page marks it. A stack in a block or a mapping is left to those.
fn stacks(reading: &ResidentReading, own: &Ranges, heap: &Heap) -> Ranges {
    let tops = Ranges::from_iter(reading.stack_tops.iter().map(|&it| it..it.saturating_add(1)));
    let stack_in = |Area { range, kind }: &Area| {
        let top = tops.within(range.clone()).last().map(|it| rounded(it, PAGE_BYTES).end);
        let stack = range.start..top.unwrap_or(range.end);
        let is_stack = match (kind, top) {
            (AreaKind::MainStack, _) => return Some(range.clone()),
            (AreaKind::Guarded, Some(_)) => true,
            (AreaKind::Guarded, None) | (AreaKind::Anonymous, Some(_)) => {
                !own.overlaps(stack.clone())
            }
            _ => false,
        };
        (is_stack && !heap.has_block_in(stack.clone())).then_some(stack)
    };
    reading.areas.iter().filter_map(stack_in).collect()
}

/// The multiples of `step`, a power of two, around the range.
#[inline(always)]
fn rounded(range: Range<u64>, step: u64) -> Range<u64> {
    range.start & !(step - 1)..range.end.saturating_add(step - 1) & !(step - 1)
}
