//! Looks for signs of an allocator that has no probes: frees of blocks that nothing allocated, and
//! more resident memory than all that was seen can explain.

use std::ops::Range;

use profiler_common::event::free_flag;
use profiler_profile::snapshot::{Losses, Source};

use super::address_set::AddressSet;
use super::frames::Caller;
use crate::event::{Body, Call, Hit, Window};
use crate::heap::Heap;
use crate::process::MemoryReading;

/// A block stands for the aligned spans of this size that it touches. That covers its header, its
/// rounding, and the free blocks that its allocator has prepared beside it.
const SPAN_BYTES: u64 = 64 << 10;

/// An allocator's tables and first pages, which may be huge pages, take less than this.
const PROCESS_BYTES: u64 = 20 << 20;
const THREAD_BYTES: u64 = 2 << 20;

#[derive(Default)]
pub(super) struct CrossCheck {
    /// Whether the process had no blocks when the recording began.
    began_empty: bool,
    /// Whether some calls or mappings have gone unseen by design.
    is_over: bool,
    has_pools: bool,
    /// The heap's count, as of the last hit.
    unknown_frees: u64,
    /// Those of them that only passed on another free.
    pub nested_frees: u64,
    unseen_allocations: u64,
    /// Wherever a block has ever been. An allocator may keep all of that, however little is live.
    blocks: AddressSet,
    /// Wherever the program's own mappings and its threads' stacks have been.
    mappings: AddressSet,
    first_reading: Option<MemoryReading>,
    threads: u64,
    /// The most resident memory that was not there, nor set aside, at the first reading.
    growth: u64,
}

impl CrossCheck {
    pub fn new(began_empty: bool) -> Self {
        Self { began_empty, ..Self::default() }
    }

    pub fn open(&mut self, window: &Window) {
        self.is_over |= !matches!(window.source, Source::Allocator | Source::InProcess)
            || window.sample_bytes != 0
            || !window.sees_mappings;
    }

    pub fn close(&mut self) {
        self.is_over = true;
    }

    /// Takes a hit that `heap` has taken. `is_counted` tells whether it has a context.
    #[inline(always)]
    pub fn hit(
        &mut self,
        hit: &Hit,
        is_counted: bool,
        heap: &Heap,
        caller_at: impl Fn(u64) -> Caller,
    ) {
        if self.unknown_frees != heap.counts.unknown_frees {
            self.unknown_frees = heap.counts.unknown_frees;
            self.judge_unknown_free(hit, heap, &caller_at);
        }
        let Body::Returned(call, event, _) = hit.body else { return };
        if self.is_over || event.address == 0 {
            return;
        }
        let (start, end) = (event.address, event.address + event.size);
        if !matches!(call, Call::Map | Call::Remap) {
            self.has_pools |= call == Call::AllocatePooled;
            self.note_block(start, end);
        } else if is_counted || caller_at(event.caller.ip) == Caller::CLibrary {
            self.mappings.add(start..end);
        }
    }

    #[inline]
    pub fn note_block(&mut self, start: u64, end: u64) {
        self.blocks.add(start & !(SPAN_BYTES - 1)..(end | (SPAN_BYTES - 1)).saturating_add(1));
    }

    pub fn note_stack(&mut self, stack: Range<u64>) {
        self.mappings.add(stack);
    }

    /// The mapping has turned out to be an allocator's, and is no longer in the profile.
    pub fn forget_mapping(&mut self, range: Range<u64>) {
        self.mappings.remove(range);
    }

    #[cold]
    fn judge_unknown_free(&mut self, hit: &Hit, heap: &Heap, caller_at: &dyn Fn(u64) -> Caller) {
        let (address, caller, is_pooled) = match (hit.body, hit.release()) {
            (_, Some(free)) if free.flags & free_flag::NESTED != 0 => {
                return self.nested_frees += 1;
            }
            (_, Some(free)) => (free.address, free.caller, free.flags & free_flag::POOLED != 0),
            (Body::Returned(call, it, _), _) => {
                (it.resized, it.caller.ip, call == Call::AllocatePooled)
            }
            _ => return,
        };
        // A pool's own memory is not followed, and an `operator new` may skip a header in its block.
        let is_explained = (self.has_pools && !is_pooled)
            || caller_at(caller) != Caller::Program
            || heap.is_inside_block(address);
        self.unseen_allocations += u64::from(self.began_empty && !self.is_over && !is_explained);
    }

    pub fn read_memory(&mut self, now: MemoryReading) {
        if self.is_over {
            return;
        }
        // Memory that was mapped before the recording may be touched during it.
        let first = *self.first_reading.get_or_insert(now);
        let before = first.dynamic.max(first.anonymous.saturating_sub(first.fixed));
        let known = before.saturating_add(now.fixed.max(first.fixed));
        self.growth = self.growth.max(now.anonymous.saturating_sub(known));
        self.threads = self.threads.max(now.threads);
    }

    /// Adds its findings, unless other losses can account for them. Growth is judged only now,
    /// because a call such as `calloc` may fill its block before it returns.
    pub fn add_to(&self, losses: &mut Losses) {
        if losses.total() > losses.ring_full_stacks {
            return;
        }
        let (blocks, threads) = (self.blocks.bytes(), self.threads.saturating_mul(THREAD_BYTES));
        let parts = [blocks, blocks / 2, self.mappings.bytes(), threads, PROCESS_BYTES];
        losses.uncounted_growth =
            (self.growth > parts.into_iter().fold(0, u64::saturating_add)).into();
        losses.unseen_allocations = self.unseen_allocations;
    }
}
