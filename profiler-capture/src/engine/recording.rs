//! One profile in the making. A process has a second one while `attach` shares a daemon's probes.

use std::time::{SystemTime, UNIX_EPOCH};

use profiler_common::event::{Allocation, Header, Range, kind};

use super::Method;
use super::probing::{Lost, Window};
use super::tick_count::TickCount;
use super::windows::Windows;
use crate::heap::{AllocationTotals, ContextId, Heap, Mappings, Moment, Stacks};
use profiler_profile::os::monotonic_ns;
use profiler_profile::snapshot::{Capture, Context, Ending, Losses, Source};

/// What can be read of a recording at any time, for next to nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Summary {
    pub totals: AllocationTotals,
    pub live_bytes: u64,
    /// How many blocks are followed.
    pub blocks: usize,
    pub losses: Losses,
    pub windows: u64,
    /// The share of its time that was probed.
    pub coverage: f64,
}

pub(super) struct Recording {
    pub method: Method,
    pub heap: Heap,
    mappings: Mappings,
    /// The least weight of a marker's sample, which by their convention is the interval.
    least_weight: Option<u64>,
    pub tick_count: TickCount,
    pub windows: Windows,
    started_ns: u64,
    started: SystemTime,
    /// What was lost before it began.
    lost_before: Lost,
    /// The process's count of lost frees, as of the last event.
    lost_frees: u32,
    last_event_ns: u64,
}

impl Recording {
    pub fn new(method: Method, lost_before: Lost) -> Self {
        Self {
            method,
            heap: Heap::new(method.tick_hz),
            mappings: Mappings::default(),
            least_weight: None,
            tick_count: TickCount::default(),
            windows: Windows::default(),
            started_ns: monotonic_ns(),
            started: SystemTime::now(),
            lost_before,
            lost_frees: lost_before.events.ring_full_frees as u32,
            last_event_ns: 0,
        }
    }

    pub fn begin_window(&mut self, time_ns: u64) {
        if !self.windows.have_begun() {
            (self.started_ns, self.started) = (time_ns, SystemTime::now());
        }
        self.windows.begin(self.since_start(time_ns));
    }

    pub fn end_window(&mut self, window: Window) {
        let end_ns = self.since_start(window.end_ns);
        let factor = self.windows.end(end_ns, window.overhead_ns);
        self.heap.end_window(end_ns, factor);
        self.mappings.end_window(end_ns, factor);
    }

    fn since_start(&self, time_ns: u64) -> u64 {
        time_ns.saturating_sub(self.started_ns)
    }

    /// Takes note of an event, and gives its moment.
    #[inline]
    pub fn reach(&mut self, header: &Header) -> Moment {
        self.note_lost_frees(header.lost_frees);
        self.last_event_ns = self.since_start(header.time_ns);
        self.heap.advance(self.last_event_ns);
        Moment { ns: self.last_event_ns, cpu: header.cpu }
    }

    /// Any live block may be the one whose free was lost.
    #[inline]
    pub fn note_lost_frees(&mut self, count: u32) {
        // Two threads may read the count in one order, and reach the ring in the other.
        if count.wrapping_sub(self.lost_frees).cast_signed() > 0 {
            self.lost_frees = count;
            self.heap.censor(self.last_event_ns);
            self.mappings.censor(self.last_event_ns);
        }
    }

    /// `context` is `None` where the call made no block, or none that was sampled.
    #[inline]
    pub fn allocation(&mut self, event: &Allocation, context: Option<ContextId>) {
        let at = self.reach(&event.header);
        // No block is the right answer to a size of 0, for which `realloc` frees.
        let failed = event.address == 0 && event.size != 0;
        self.heap.counts.failed_allocations += u64::from(failed);
        match event.resized {
            0 => {}
            _ if failed => self.heap.abort_resize(event.header.thread, at),
            _ => self.heap.commit_resize(event.header.thread, at),
        }
        let Some(context) = context else { return };
        let &Allocation { address, size, weight, .. } = event;
        self.mappings.forget_around(address);
        match event.header.kind {
            kind::POOLED => self.heap.allocate_pooled(address, size, weight as f32, context, at),
            kind::SAMPLE => {
                self.least_weight =
                    Some(self.least_weight.map_or(weight, |least| least.min(weight)));
                let blocks = if size == 0 { 1.0 } else { weight as f64 / size as f64 };
                self.heap.allocate(address, size, blocks as f32, context, at);
            }
            _ => self.heap.allocate(address, size, weight as f32, context, at),
        }
    }

    /// `context` is `None` unless the program itself has mapped anonymous memory.
    pub fn mapped(&mut self, event: &Allocation, context: Option<ContextId>) {
        let (at, &Allocation { header, address, size, .. }) = (self.reach(&event.header), event);
        match header.kind {
            kind::REMAPPED => self.mappings.finish_move(header.thread, address, size, context, at),
            _ if address != 0 => self.mappings.map(address, size, context, at),
            _ => {}
        }
    }

    pub fn unmapping(&mut self, &Range { ref header, address, size }: &Range) {
        let at = self.reach(header);
        match header.kind {
            kind::REMAP => self.mappings.begin_move(header.thread, address, size),
            _ => self.mappings.unmap(address, size, at),
        }
    }

    pub fn mapping_contexts(&self, stacks: &Stacks, now_ns: u64) -> Vec<Context> {
        let context = |(id, stats): (usize, _)| {
            let (stack, cut) = stacks.all()[id].clone();
            Context { stack, cut, stats }
        };
        self.mappings.stats(self.since_start(now_ns)).into_iter().map(context).collect()
    }

    fn losses(&self, lost: Lost) -> Losses {
        let mut losses = lost.events.combined(self.lost_before.events, u64::saturating_sub);
        losses.unpaired_calls +=
            self.heap.counts.unseen_frees.saturating_sub(losses.ring_full_frees);
        Losses { too_many_blocks: self.heap.counts.too_many_blocks, ..losses }
    }

    pub fn summary(&self, now_ns: u64, lost: Lost) -> Summary {
        let duration_ns = self.since_start(now_ns);
        let coverage = self.windows.coverage(duration_ns);
        Summary {
            totals: self.heap.totals(),
            live_bytes: self.heap.live_bytes(),
            blocks: self.heap.blocks(),
            losses: self.losses(lost),
            windows: coverage.windows,
            coverage: if coverage.windows == 0 { 0.0 } else { coverage.share_of(duration_ns) },
        }
    }

    /// The state at `now_ns`.
    pub fn contents(
        &mut self,
        stacks: &Stacks,
        now_ns: u64,
        ending: Ending,
        lost: Lost,
    ) -> (Capture, Losses, Vec<Context>) {
        let duration_ns = self.since_start(now_ns);
        let mut coverage = self.windows.coverage(duration_ns);
        if coverage.source() == Source::Usdt {
            coverage.sample_bytes = self.least_weight.unwrap_or(coverage.sample_bytes);
        }
        self.heap.advance(duration_ns);
        let ticks = self.tick_count.total(self.method.tick_hz, lost.ticks - self.lost_before.ticks);
        let unseen_s = (ticks.lost + ticks.brief_threads) as f64 / f64::from(ticks.hz.max(1));
        let capture = Capture {
            started_unix_ns: self.started.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos()
                as u64,
            duration_ns,
            ending,
            // Unless every block is followed, most frees are of unknown ones.
            unknown_frees: if coverage.is_whole() { self.heap.counts.unknown_frees } else { 0 },
            failed_allocations: self.heap.counts.failed_allocations,
            timeline: self.heap.history.timeline(),
            lives: self.heap.history.size_lifetimes(),
            history_step_ns: self.heap.history.step_ns,
            coverage,
            ticks,
            cold_rule: self.method.cold_rule,
            ..Capture::default()
        };
        let all = self.heap.stats(duration_ns);
        let mut contexts = Vec::with_capacity(all.len());
        for ((stack, cut), mut stats) in stacks.all().iter().zip(all) {
            stats.evidence.unseen_s = unseen_s;
            if stats.mib.alloc_count > 0 {
                contexts.push(Context { stack: stack.clone(), cut: *cut, stats });
            }
        }
        (capture, self.losses(lost), contexts)
    }
}
