//! Tells the tracker how a process's memory grows, so that it can hold its counts against that.

use std::time::{Duration, Instant};

use profiler_profile::snapshot::{Safeguard, Source};

use super::Target;
use crate::attachment::State;
use crate::event::Event;
use crate::process::{self, MemoryReading};

/// A reading lists the process's mappings. So the next is taken only after this much growth, or
/// an eighth of the growth so far.
const STEP_BYTES: u64 = 4 << 20;

#[derive(Default)]
pub(super) struct GrowthWatch {
    /// The anonymous bytes at the first reading and at the latest.
    first: u64,
    latest: u64,
    looked: Option<Instant>,
}

impl Target {
    /// Whether some recording has seen every call and every mapping since it began.
    fn has_whole_recording(&self) -> bool {
        let State::Active(plan) = self.state(Source::Allocator) else { return false };
        // These tools keep tables of their own, in proportion to the heap or to its calls.
        let keeps_tables = [Safeguard::Sanitizer, Safeguard::RecordsStacks];
        plan.config.sample_bytes == 0
            && plan.sees_mappings(Source::Allocator)
            && (self.windows <= 1 || self.secondary.is_some())
            && !keeps_tables.iter().any(|it| self.allocators.risks.safeguards.contains(it))
    }

    /// Call this when a recording's first window has opened.
    pub(super) fn start_watching_growth(&mut self) {
        if self.has_whole_recording() {
            self.send_memory_reading();
            self.growth.first = self.growth.latest;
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
        let GrowthWatch { first, latest, .. } = self.growth;
        if bytes >= latest + STEP_BYTES.max(latest.saturating_sub(first) / 8)
            && self.has_whole_recording()
        {
            self.send_memory_reading();
        }
    }

    fn send_memory_reading(&mut self) {
        let pid = self.info.pid;
        // After an exec, it would be the next program's.
        let reading = MemoryReading::take(pid).filter(|_| self.is_image_of(pid) != Some(false));
        if let Some(reading) = reading {
            self.growth.latest = reading.anonymous;
            self.tracker.event(Event::MemoryRead(reading));
        }
    }
}
