//! Tells the tracker how a process's memory grows, so that it can hold its counts against that.

use std::time::{Duration, Instant};

use profiler_profile::snapshot::Source;

use super::Target;
use crate::attachment::State;
use crate::event::Event;
use crate::process::{self, Footprint, MemoryReading};
use crate::source::Input;

/// A reading lists the process's mappings. So the next is taken only after this much growth, or
/// an eighth of the growth so far.
const STEP_BYTES: u64 = 4 << 20;

#[derive(Default)]
pub(crate) struct GrowthWatch {
    /// The anonymous bytes at the first reading and at the latest.
    first: u64,
    latest: u64,
    looked: Option<Instant>,
}

impl GrowthWatch {
    pub fn is_due(&self, anonymous_bytes: u64) -> bool {
        anonymous_bytes >= self.latest + STEP_BYTES.max(self.latest.saturating_sub(self.first) / 8)
    }

    pub fn note(&mut self, anonymous_bytes: u64, is_first: bool) {
        self.latest = anonymous_bytes;
        if is_first {
            self.first = anonymous_bytes;
        }
    }
}

impl Target {
    /// Whether some recording has seen every call and every mapping since it began.
    fn has_whole_recording(&self) -> bool {
        let State::Active(plan) = self.state(Source::Allocator) else { return false };

        plan.config.sample_bytes == 0
            && plan.sees_mappings(Source::Allocator)
            && (self.windows <= 1 || self.secondary.is_some())
            && !self.allocators.risks.keeps_own_tables()
    }

    /// Call this when a recording's first window has opened.
    pub(super) fn start_watching_growth(&mut self) {
        if self.has_whole_recording() {
            self.send_memory_reading(true);
        }
    }

    pub(crate) fn look_for_growth_every(&mut self, period: Duration, now: Instant) {
        if self.growth.looked.is_none_or(|looked| now - looked >= period)
            && self.has_whole_recording()
        {
            self.growth.looked = Some(now);
            self.note_anonymous_bytes(process::memory(self.info.pid).anonymous);
        }
    }

    pub(super) fn note_anonymous_bytes(&mut self, bytes: u64) {
        if self.growth.is_due(bytes) && self.has_whole_recording() {
            self.send_memory_reading(false);
        }
    }

    /// Where windows censor its blocks, the tracker follows them while this footprint grows.
    pub(super) fn send_footprint(&self) {
        let has_gaps = self.windows > u64::from(self.is_probed());
        if has_gaps
            && self.source == Source::Allocator
            && !self.allocators.places_blocks()
            && let Some(footprint) = Footprint::take(self.info.pid)
        {
            self.tracker.send_without_waking(Input::Event(Event::FootprintRead(footprint).into()));
        }
    }

    fn send_memory_reading(&mut self, is_first: bool) {
        let pid = self.info.pid;
        // After an exec, it would be the next program's.
        let reading = MemoryReading::take(pid).filter(|_| self.is_image_of(pid) != Some(false));
        if let Some(reading) = reading {
            self.growth.note(reading.anonymous, is_first);
            self.tracker.event(Event::MemoryRead(reading));
        }
    }
}
