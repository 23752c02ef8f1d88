//! The ring in which a shim sends its samples while its probes are on, to spare them the traps.
//!
//! The shim fires a probe for whatever does not fit, so the two are merged by time.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use profiler_profile::snapshot::Source;

use super::Collector;
use crate::event::{Event, PlainCall};
use crate::probes::SlotLease;
use crate::shared_ring::clock::{Clock, Reading};
use crate::shared_ring::{Consumer, Decoder, Pause, SharedRing};

/// How long a thread may take to finish its record while a later hit waits for it.
const MAX_WAIT: Duration = Duration::from_millis(500);

/// What to do at a record that is not finished.
#[derive(Clone, Copy, PartialEq)]
pub enum Unfinished {
    Stop,
    /// The records behind it may be of the block that a hit is about.
    Wait,
    /// Nothing follows that could depend on it.
    Skip,
}

pub struct SampleRing {
    ring: SharedRing,
    decoder: Decoder,
}

struct Until<'a> {
    collector: &'a mut Collector,
    time_ns: u64,
    has_time: bool,
    needs_time: bool,
}

impl Consumer for Until<'_> {
    fn plain_call(&mut self, _: u64, _: u16, _: u32, _: PlainCall) -> bool {
        false
    }

    fn event(&mut self, time_ns: u64, event: &Event) -> bool {
        let is_due = time_ns <= self.time_ns;
        self.needs_time = is_due && !self.collector.apply(time_ns, event, self.has_time);
        is_due && !self.needs_time
    }
}

impl SampleRing {
    /// Gives `None` if the process has made none.
    pub fn open(pid: u32, epoch: u8) -> Result<Option<Self>> {
        Ok(SharedRing::of_process(pid)?.map(|ring| {
            let mut decoder = Decoder::new(Clock::new(Reading::default(), 0), Source::Shim);
            // An earlier reader may have left records, which are from before the window.
            (decoder.position, decoder.epoch) =
                (ring.control().tail.0.load(Acquire) & u64::MAX >> 1, epoch);
            ring.control().settings.0.readers.fetch_add(1, Relaxed);
            ring.control().settings.0.is_closed.store(0, Relaxed);
            Self { ring, decoder }
        }))
    }

    /// Applies the records up to `time_ns`. Returns `false` if that is slow and there is no time.
    pub fn read(
        &mut self,
        collector: &mut Collector,
        slot: &SlotLease,
        time_ns: u64,
        unfinished: Unfinished,
        has_time: bool,
    ) -> bool {
        let (Self { ring, decoder }, mut started) = (self, None);
        let head = ring.head_for(decoder.position);
        let mut until = Until { collector, time_ns, has_time, needs_time: false };
        while decoder.position < head {
            decoder.clock.set(Reading::now());
            // Only the hits tell of lost frees, and a count that is too low is no news.
            decoder.lost_frees = until.collector.aggregator.lost_frees();
            let (before, pause) = (decoder.records, decoder.read(ring.words(), head, &mut until));
            slot.work.ring_records.fetch_add(decoder.records - before, Relaxed);
            ring.control().tail.0.store(decoder.position, Relaxed);
            match (pause, unfinished) {
                (Pause::Refused, _) | (Pause::Unfinished, Unfinished::Stop) => break,
                (Pause::Unfinished, _) if !has_time => return false,
                (Pause::Unfinished, Unfinished::Wait)
                    if started.get_or_insert_with(Instant::now).elapsed() < MAX_WAIT =>
                {
                    std::thread::sleep(Duration::from_micros(200));
                }
                (Pause::Unfinished, _) => {
                    decoder.skip_unfinished(ring.words(), head);
                    slot.lost.frees.fetch_add((unfinished == Unfinished::Wait).into(), Relaxed);
                }
                _ => {}
            }
        }
        !until.needs_time
    }

    /// How many records it has read since the last call.
    pub fn take_count(&mut self) -> u64 {
        std::mem::take(&mut self.decoder.records)
    }
}
