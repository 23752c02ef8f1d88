//! One profile in the making. A process has a second one while `attach` goes through the daemon.

use std::collections::{BTreeMap, BTreeSet};

use profiler_common::event::Allocation;
use profiler_common::shim::insertion::MISSED_FREE;
use profiler_profile::snapshot::{
    Capture, ColdRule, Context, Coverage, Losses, MemoryParts, Safeguard, Snapshot, Source,
};

use super::cross_check::CrossCheck;
use super::frames::Caller;
use super::residency::{Images, Knowledge, Residency};
use super::survival::Survival;
use super::tick_count::TickCount;
use super::windows::{WindowEnd, Windows};
use crate::event::{
    Body, Call, EarlierSample, EarlierSamples, Hit, Lost, PageScan, PlainCall, Role, SOURCES,
    Window,
};
use crate::heap::{
    AllocationTotals, Circumstances, Confidence, ContextId, Heap, Mappings, Moment, SampledAddress,
    Stacks,
};
use crate::process::{BlockState, Footprint, MemoryReading, ResidentReading};

/// To visit more blocks or contexts than this takes over a millisecond or two.
const MANY_BLOCKS: usize = 10_000;
const MANY_CONTEXTS: usize = 50_000;
const MANY_RANGES: usize = 2_000;

/// A burst in a quiet process takes up to this many windows.
const FEW_WINDOWS: u64 = 2;

/// The totals of a recording, which cost almost nothing to read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Summary {
    pub totals: AllocationTotals,
    pub live_bytes: u64,
    /// How many live blocks are tracked.
    pub blocks: usize,
    pub losses: Losses,
    /// The share of its time that was probed.
    pub coverage: f64,
    /// For how long the probes have been off.
    pub off_ns: u64,
    pub is_lower_bound: bool,
    /// The allocations and their bytes in the last window that has closed, and its length.
    pub last_window: (u64, u64),
    pub last_window_ns: u64,
    /// How many distinct stacks the process has been seen to have.
    pub contexts: usize,
    /// Whether it is probed in windows and its memory grows, so that its blocks are followed.
    pub is_growing: bool,
    /// The processor time that reading those blocks has taken.
    pub reading_ns: u64,
    /// The last reading of its resident memory.
    pub memory: Option<MemoryParts>,
}

#[derive(Default)]
pub(super) struct Recording {
    pub role: Role,
    tick_hz: u32,
    started_ns: u64,
    started_unix_ns: u64,
    /// Since the start.
    last_event_ns: u64,
    heap: Heap,
    mappings: Mappings,
    pub cross_check: CrossCheck,
    pub residency: Residency,
    /// The least weight of a USDT sample, which by their convention is the interval.
    least_weight: Option<u64>,
    pub tick_count: TickCount,
    windows: Windows,
    open_window: Option<Window>,
    last_window: (u64, u64),
    /// For each source that it has used: what had been lost before that.
    lost_before: [Option<Lost>; SOURCES.len()],
    /// The losses that no source counts.
    pub own_losses: Losses,
    /// The source's count of lost frees, as of the last hit.
    lost_frees: u32,
    has_earlier_samples: bool,
    /// The count and the bytes of those, by context.
    earlier_totals: BTreeMap<usize, (u64, u64)>,
    pub cold_rule: ColdRule,
    /// Those that its own events have brought.
    safeguards: BTreeSet<Safeguard>,
    /// `None` until the first reading of the footprint.
    survival: Option<Box<Survival>>,
}

impl Recording {
    pub fn new(role: Role, tick_hz: u32, started_ns: u64, started_unix_ns: u64) -> Self {
        let heap = Heap::new(tick_hz);
        Self { role, tick_hz, started_ns, started_unix_ns, heap, ..Self::default() }
    }

    pub fn open(&mut self, time_ns: u64, window: Window) {
        if self.open_window.replace(window).is_none() {
            if !self.windows.have_begun() {
                (self.started_ns, self.started_unix_ns) = (time_ns, window.unix_ns);
            } else {
                self.heap.begin_window(self.since_start(time_ns));
            }
            self.windows.begin(self.since_start(time_ns), window.cpu_ns);
            self.lost_before[window.source as usize].get_or_insert(window.lost_before);
            self.lost_frees = window.lost_before.events.ring_full_frees as u32;
        }
        self.windows.note_sampling(&window);
        self.cross_check.open(&window);
    }

    pub fn close(
        &mut self,
        source: Source,
        time_ns: u64,
        overhead_ns: u64,
        cpu_ns: u64,
        lost: &[Lost],
    ) {
        if self.open_window.take_if(|it| it.source == source).is_some() {
            self.cross_check.close();
            self.residency.note_gap();
            let (ns, (count, bytes)) = (self.since_start(time_ns), self.window_totals());
            self.last_window = (count, bytes);
            let gap = self.windows.end(WindowEnd { ns, cpu_ns, overhead_ns, count, bytes });
            if let Some(survival) = self.survival.as_mut().filter(|_| source == Source::Allocator) {
                let window = ns.saturating_sub(self.windows.last_length_ns())..ns;
                survival.follow(&self.heap, window, self.last_event_ns, &gap);
            }
            self.heap.end_window(ns, &gap, self.circumstances(&self.lost(lost)));
            self.mappings.end_window(ns, &gap);
        }
    }

    pub fn lost_frees_of_shim(&self) -> Option<u32> {
        self.open_window.filter(|it| it.source == Source::Shim).map(|_| self.lost_frees)
    }

    /// After a gap, the blocks from before it have been counted already.
    pub fn wants_earlier_samples(&self) -> bool {
        let reads_shim = self.open_window.is_some_and(|it| it.source == Source::Shim);
        reads_shim && self.windows.is_in_first() && !self.has_earlier_samples
    }

    pub fn take_earlier<'a>(
        &mut self,
        time_ns: u64,
        earlier: &EarlierSamples,
        samples: impl Iterator<Item = (&'a EarlierSample, ContextId)>,
    ) {
        let ns = self.since_start(time_ns);
        (self.has_earlier_samples, self.last_event_ns) = (true, ns);
        self.own_losses.too_many_blocks = earlier.lost;
        self.own_losses.unreported_frees += u64::from(earlier.has_doubtful);
        self.heap.advance(ns);
        for (&EarlierSample { address, size, weight, age_ns, .. }, context) in samples {
            let blocks = weight as f64 / size.max(1) as f64;
            if let Some(added) = self.heap.adopt(address, size, blocks as f32, context, ns, age_ns)
            {
                let sum = self.earlier_totals.entry(context.index()).or_default();
                *sum = (sum.0.saturating_add(added.0), sum.1.saturating_add(added.1));
            }
        }
        if !earlier.samples.is_empty() {
            self.heap.history.start_from_level(ns);
        }
    }

    pub fn take_scan(&mut self, time_ns: u64, scan: &PageScan) {
        self.safeguards.extend(scan.safeguard.as_deref().and_then(Safeguard::from_name));
        if let Some(window) = self.open_window.filter(|it| it.source == Source::Shim) {
            self.windows.note_sampling(&Window { sample_bytes: scan.sample_bytes, ..window });
        }
        self.heap.take_scan(self.since_start(time_ns), scan);
    }

    pub fn note_footprint(&mut self, time_ns: u64, footprint: Footprint) {
        let ns = self.since_start(time_ns);
        self.survival.get_or_insert_default().note_footprint(ns, footprint);
    }

    pub fn is_growing(&self, time_ns: u64) -> bool {
        self.survival.as_ref().is_some_and(|it| it.is_growing(self.since_start(time_ns)))
    }

    pub fn due_survivors(&self, time_ns: u64) -> Vec<(u64, u64)> {
        self.survival.as_ref().map_or(Vec::new(), |it| it.due_blocks(self.since_start(time_ns)))
    }

    pub fn take_block_readings(&mut self, time_ns: u64, readings: &[(u64, BlockState)]) {
        let ns = self.since_start(time_ns);
        self.survival.iter_mut().for_each(|it| it.take_readings(ns, readings));
    }

    pub fn note_stale_address(&mut self) {
        self.own_losses.late_probes += u64::from(self.safeguards.insert(Safeguard::StalePointer));
    }

    fn circumstances(&self, lost: &Lost) -> Circumstances {
        let ticks = self.tick_count.total(self.tick_hz, lost.ticks);
        // The time of brief threads may be among the missed ticks too.
        let unseen = ticks.lost as f64 + ticks.brief_threads.max(ticks.missed) as f64;
        Circumstances {
            cold_rule: self.cold_rule,
            unseen_s: unseen / f64::from(ticks.hz.max(1)),
            // Any context may own a block that was not seen, or use one after the recording's end.
            unwatched_blocks: lost.events.evicted_calls.saturating_add(lost.events.outlived_record),
        }
    }

    /// The allocations and their bytes in the open window.
    fn window_totals(&self) -> (u64, u64) {
        let sizes = &self.heap.window_totals().sizes;
        (sizes.count(), sizes.sum)
    }

    fn coverage(&self, duration_ns: u64, losses: &Losses) -> (Coverage, Confidence) {
        self.windows.coverage(duration_ns, self.window_totals(), losses.total() > 0)
    }

    pub fn miss_ticks(&mut self, source: Source, change: i64) {
        if self.lost_before[source as usize].is_some() {
            self.tick_count.missed = self.tick_count.missed.saturating_add_signed(change);
        }
    }

    pub fn read_memory(&mut self, reading: MemoryReading) {
        if self.open_window.is_some() {
            self.cross_check.read_memory(reading);
        }
    }

    pub fn is_slow_to_divide(&self, reading: &ResidentReading) -> bool {
        let ranges = reading.areas.len() + reading.pages.as_ref().map_or(0, Vec::len);
        self.is_large() || ranges + self.mappings.pieces() > MANY_RANGES
    }

    pub fn read_resident(
        &mut self,
        time_ns: u64,
        reading: &ResidentReading,
        images: &Images,
        lost: &[Lost],
    ) {
        let sampled = |it: Window| Window { sample_bytes: self.interval_of(it), ..it };
        let known = Knowledge {
            time_ns: self.since_start(time_ns),
            heap: &self.heap,
            mappings: &self.mappings,
            images,
            window: self.open_window.map(sampled),
            losses: self.lost(lost).events,
            has_earlier_samples: self.has_earlier_samples,
        };
        if self.windows.have_begun() {
            self.residency.take_reading(reading, &known);
        }
    }

    fn interval_of(&self, window: Window) -> u64 {
        self.least_weight.filter(|_| window.source == Source::Usdt).unwrap_or(window.sample_bytes)
    }

    /// Call this after [`Self::hit`].
    #[inline(always)]
    pub fn check(&mut self, hit: &Hit, is_counted: bool, caller_at: impl Fn(u64) -> Caller) {
        self.cross_check.hit(hit, is_counted, &self.heap, caller_at);
    }

    fn since_start(&self, time_ns: u64) -> u64 {
        time_ns.saturating_sub(self.started_ns)
    }

    #[inline]
    pub fn takes(&self, hit: &Hit) -> bool {
        let window = self.open_window.as_ref();
        window.is_some_and(|it| it.source == hit.source && it.epoch == hit.header.epoch)
    }

    pub fn is_large(&self) -> bool {
        self.heap.blocks() > MANY_BLOCKS || self.heap.contexts_in_window() > MANY_BLOCKS
    }

    /// Whether a hit would censor many blocks, or read the live bytes of many contexts.
    #[inline]
    pub fn would_walk_heap(&self, time_ns: u64, hit: &Hit, stacks: &Stacks) -> bool {
        (self.may_have_missed_free(hit) && self.is_large())
            || (stacks.all().len() > MANY_CONTEXTS && self.heap.is_due(self.since_start(time_ns)))
    }

    #[inline]
    fn may_have_missed_free(&self, hit: &Hit) -> bool {
        matches!(hit.body, Body::Malformed | Body::UnreportedFrees | Body::FreeAll)
            || self.is_new_count(hit.header.lost_frees)
    }

    /// Two threads may read the count of lost frees in one order, and reach the ring in the other.
    #[inline]
    fn is_new_count(&self, lost_frees: u32) -> bool {
        lost_frees.wrapping_sub(self.lost_frees).cast_signed() > 0
    }

    /// Any live block may be the one whose free was missed.
    #[cold]
    fn censor(&mut self) {
        self.heap.censor(self.last_event_ns);
        self.mappings.censor(self.last_event_ns);
        self.residency.note_gap();
    }

    /// `context` is `None` unless the call made a block that was sampled, or the program itself
    /// mapped anonymous memory. `addresses` are those of a tick.
    #[inline(always)]
    pub fn hit(
        &mut self,
        time_ns: u64,
        hit: &Hit,
        context: Option<ContextId>,
        addresses: &[SampledAddress],
    ) {
        let (header, thread) = (hit.header, hit.header.thread);
        if self.may_have_missed_free(hit) {
            self.censor();
            if !matches!(hit.body, Body::Malformed) && self.is_new_count(header.lost_frees) {
                self.lost_frees = header.lost_frees;
            }
        }
        let at = Moment { ns: self.since_start(time_ns), cpu: header.cpu };
        self.last_event_ns = at.ns;
        self.heap.advance(at.ns);
        if let Some(survival) = &mut self.survival {
            survival.hit(hit.body);
        }
        match hit.body {
            Body::Returned(Call::Map, event, _) if event.address == 0 => {}
            Body::Returned(Call::Map, it, _) => self.mappings.map(it.address, it.size, context, at),
            Body::Returned(Call::Remap, event, _) => {
                self.mappings.finish_move(thread, event.address, event.size, context, at);
            }
            Body::Returned(call, event, _) => self.allocate(call, event, context, at),
            Body::Free(address) if address & MISSED_FREE != 0 && hit.source == Source::Shim => {
                self.heap.note_missed_free(address & !MISSED_FREE, at);
            }
            Body::Free(address) => self.heap.free(address, at),
            Body::FreeAll => self.own_losses.bulk_releases += 1,
            Body::Resize(address) => self.heap.begin_resize(thread, address, at),
            Body::Unmap { address, size } => self.mappings.unmap(address, size, at),
            Body::Remap { address, size } => self.mappings.begin_move(thread, address, size),
            Body::InterruptedStack(..)
            | Body::PythonStack(..)
            | Body::PythonCode(..)
            | Body::UnreadPythonCode(_) => {}
            Body::Tick(_) if self.tick_hz == 0 => {}
            Body::Tick(_) => {
                self.tick_count.tick(thread);
                self.heap.tick(addresses);
            }
            Body::UnreportedFrees => self.own_losses.unreported_frees += 1,
            Body::Malformed => self.own_losses.unpaired_calls += 1,
        }
    }

    #[inline(always)]
    fn allocate(&mut self, call: Call, event: &Allocation, context: Option<ContextId>, at: Moment) {
        let &Allocation { header, address, size, weight, resized, .. } = event;
        // No block is the right answer to a size of 0, for which `realloc` frees.
        let failed = address == 0 && size != 0;
        self.heap.counts.failed_allocations += u64::from(failed);
        let is_of_shim = self.open_window.is_some_and(|it| it.source == Source::Shim);
        // The shim's ring and its probes name a thread differently, and a call may have used both.
        let thread = |heap: &Heap| {
            if is_of_shim { heap.resizer_of(resized, header.thread) } else { header.thread }
        };
        match resized {
            0 => {}
            _ if failed => self.heap.abort_resize(thread(&self.heap), at),
            _ => self.heap.commit_resize(thread(&self.heap), at),
        }
        let Some(context) = context else { return };
        self.note_block(address, size, at);
        match call {
            Call::AllocatePooled => {
                self.heap.allocate_pooled(address, size, weight as f32, context, at);
            }
            // The sample was in the shim's table a moment before its probe fired.
            Call::Sample if self.has_earlier_samples && self.heap.has_adopted(address, size) => {}
            Call::Sample => {
                self.least_weight = Some(self.least_weight.map_or(weight, |it| it.min(weight)));
                // The shim samples an empty block as if it had one byte.
                let is_unweighted = size == 0 && !is_of_shim;
                let blocks = if is_unweighted { 1.0 } else { weight as f64 / size.max(1) as f64 };
                self.heap.allocate(address, size, blocks as f32, context, at);
            }
            _ => self.heap.allocate(address, size, weight as f32, context, at),
        }
    }

    /// Does what [`Self::hit`] and [`Self::check`] would for a call without anything special. Returns
    /// `false` for any other, which must then come as a hit.
    #[inline(always)]
    pub fn plain_call(
        &mut self,
        time_ns: u64,
        cpu: u16,
        lost_frees: u32,
        call: PlainCall,
        context: impl FnOnce(u32) -> Option<ContextId>,
    ) -> bool {
        let at = Moment { ns: self.since_start(time_ns), cpu };
        if self.heap.is_due(at.ns) || self.lost_frees != lost_frees {
            return false;
        }
        self.last_event_ns = at.ns;
        match call {
            PlainCall::Free(address) => self.heap.free_if_known(address, at),
            PlainCall::Allocate { address, size, stack } => {
                let Some(context) = context(stack) else { return false };
                self.note_block(address, size, at);
                self.heap.allocate_one(address, size, context, at);
                self.cross_check.note_block(address, address + size);
                true
            }
        }
    }

    #[inline(always)]
    fn note_block(&mut self, address: u64, size: u64, at: Moment) {
        self.windows.note_allocation(at.ns);
        self.residency.note_block(address, size);
        if let Some(range) = self.mappings.forget_around(address) {
            self.cross_check.forget_mapping(range);
        }
    }

    /// Its part of `by_source`, with its own losses.
    fn lost(&self, by_source: &[Lost]) -> Lost {
        let mut sum = Lost { events: self.own_losses, ticks: 0 };
        for (now, before) in by_source.iter().zip(self.lost_before) {
            let Some(before) = before else { continue };
            let events = now.events.combined(before.events, u64::saturating_sub);
            sum.events = sum.events.combined(events, u64::saturating_add);
            sum.ticks = sum.ticks.saturating_add(now.ticks.saturating_sub(before.ticks));
        }
        let unexplained = self.heap.counts.unseen_frees.saturating_sub(sum.events.ring_full_frees);
        sum.events.unpaired_calls = sum.events.unpaired_calls.saturating_add(unexplained);
        sum.events.too_many_blocks =
            sum.events.too_many_blocks.saturating_add(self.heap.counts.too_many_blocks);
        self.cross_check.add_to(&mut sum.events);
        sum
    }

    pub fn summary(&self, time_ns: u64, lost: &[Lost]) -> Summary {
        let (duration_ns, losses) = (self.since_start(time_ns), self.lost(lost).events);
        let (coverage, _) = self.coverage(duration_ns, &losses);
        Summary {
            totals: self.heap.totals(),
            live_bytes: self.heap.live_bytes(),
            blocks: self.heap.blocks(),
            losses,
            off_ns: self.windows.off_ns(duration_ns),
            is_lower_bound: coverage.is_understated || losses.total() > 0,
            coverage: if coverage.windows == 0 { 0.0 } else { coverage.share_of(duration_ns) },
            last_window: self.last_window,
            last_window_ns: self.windows.last_length_ns(),
            contexts: 0,
            is_growing: self.is_growing(time_ns),
            reading_ns: 0,
            memory: self.residency.history.last().copied(),
        }
    }

    /// Writes its state at `time_ns` into a snapshot.
    pub fn fill(&mut self, snapshot: &mut Snapshot, stacks: &Stacks, time_ns: u64, lost: &[Lost]) {
        // A free may have been lost after the last hit, which then could not tell of it.
        let lost_frees = |window: Window| lost[window.source as usize].events.ring_full_frees;
        if self.open_window.is_some_and(|window| self.is_new_count(lost_frees(window) as u32)) {
            self.censor();
        }
        let (duration_ns, lost) = (self.since_start(time_ns), self.lost(lost));
        let (mut coverage, confidence) = self.coverage(duration_ns, &lost.events);
        if coverage.source() == Source::Usdt {
            coverage.sample_bytes = self.least_weight.unwrap_or(coverage.sample_bytes);
        }
        self.heap.advance(duration_ns);
        snapshot.losses = lost.events;
        snapshot.capture = Capture {
            started_unix_ns: self.started_unix_ns,
            duration_ns,
            // Unless every block is tracked, most frees are of unknown ones.
            unknown_frees: if coverage.is_whole() {
                self.heap.counts.unknown_frees - self.cross_check.nested_frees
            } else {
                0
            },
            failed_allocations: self.heap.counts.failed_allocations,
            memory: self.residency.history.clone(),
            timeline: self.heap.history.timeline(),
            size_lifetimes: self.heap.history.size_lifetimes(),
            history_step_ns: self.heap.history.step_ns,
            coverage,
            ticks: self.tick_count.total(self.tick_hz, lost.ticks),
            pages: self.heap.page_scans(),
            cold_rule: self.cold_rule,
            safeguards: self.safeguards.clone(),
            ..Capture::default()
        };
        let context = |(id, stats): (usize, _)| {
            let (stack, truncation) = stacks.all()[id].clone();
            Context { stack, truncation, stats }
        };
        let all = self.heap.stats(duration_ns, confidence, self.circumstances(&lost));
        snapshot.contexts.reserve_exact(all.len());
        let candidates = self.survival.as_ref().map(|it| it.candidates(duration_ns, stacks));
        let is_in_windows = coverage.source() == Source::Allocator
            && coverage.windows > FEW_WINDOWS
            && coverage.share_of(duration_ns) < 0.5;
        for (id, mut stats) in all.enumerate().filter(|it| it.1.mib.alloc_count > 0) {
            stats.leak_candidate = candidates.as_ref().and_then(|it| Some((*it.get(&id)?).into()));
            // A cache that takes longer than a window to turn over seems to grow in each of them.
            if is_in_windows && stats.leak_candidate.is_none() {
                (stats.history, stats.earlier_growth) = Default::default();
            }
            if let Some(&totals) = self.earlier_totals.get(&id) {
                let uncertainty = stats.uncertainty.get_or_insert_default();
                (uncertainty.earlier_count, uncertainty.earlier_bytes) = totals;
            }
            snapshot.contexts.push(context((id, stats)));
        }
        snapshot.mappings =
            self.mappings.stats(duration_ns, confidence).into_iter().map(context).collect();
    }
}
