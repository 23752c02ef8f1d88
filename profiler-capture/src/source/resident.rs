//! Reads the processes' resident pages on a thread of its own, and says how often that may be.

use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};

use profiler_profile::os::thread_cpu_time;

use super::{Input, TrackerHandle};
use crate::process::ResidentReading;

/// The readings of a process that a user waits for take one part in this many of a CPU. Those of
/// all the daemon's processes together take the second, and may run ahead by the burst.
const INTERACTIVE_REST_FACTOR: u32 = 100;
const REST_FACTOR: u32 = 1000;
const BURST: Duration = Duration::from_millis(100);

/// When one process was last read.
#[derive(Default)]
pub struct ResidentPace {
    /// The times of the first reading and of the last.
    read: Option<(Instant, Instant)>,
    resident_bytes: u64,
    /// The processor time that the last one took.
    pub cost: Duration,
}

impl ResidentPace {
    pub fn note_reading(&mut self, now: Instant, resident_bytes: u64) {
        let first = self.read.map_or(now, |it| it.0);
        (self.read, self.resident_bytes) = (Some((first, now)), resident_bytes);
    }

    pub fn has_begun(&self) -> bool {
        self.read.is_some()
    }

    /// The time since the last reading, in its periods. The next is due from 1 on.
    pub fn lateness(&self, now: Instant, resident_bytes: u64, is_interactive: bool) -> f64 {
        let Some((first, last)) = self.read else { return f64::INFINITY };
        let (age, seconds) = (last - first, Duration::from_secs);
        let has_changed = resident_bytes.abs_diff(self.resident_bytes) > self.resident_bytes / 20;
        let (period, rest_factor) = match is_interactive {
            true => ((age / 50).clamp(seconds(1) / 20, seconds(1)), INTERACTIVE_REST_FACTOR),
            false if has_changed => (seconds(1), REST_FACTOR),
            false => ((age / 8).clamp(seconds(2), seconds(60)), REST_FACTOR),
        };
        now.saturating_duration_since(last).div_duration_f64(period.max(self.cost * rest_factor))
    }
}

/// What it takes to read one process.
pub struct ResidentRequest {
    pub tracker: TrackerHandle,
    pub main_stack_top: u64,
}

impl ResidentRequest {
    pub fn serve(self) {
        let start = thread_cpu_time();
        if let Some(reading) = ResidentReading::take(self.tracker.id.pid, self.main_stack_top) {
            let event = crate::event::Event::ResidentRead(reading.into());
            self.tracker.send(Input::Resident(event.into(), thread_cpu_time() - start));
        }
    }
}

/// Its thread ends when it is dropped.
pub struct ResidentReader {
    requests: SyncSender<ResidentRequest>,
    paid_at: Instant,
}

impl ResidentReader {
    pub fn start() -> std::io::Result<Self> {
        let (requests, queue) = mpsc::sync_channel(0);
        crate::thread::spawn("resident", || queue.into_iter().for_each(ResidentRequest::serve))?;
        Ok(Self { requests, paid_at: Instant::now() })
    }

    /// Returns `false` if the thread is busy.
    pub fn try_request(&self, request: ResidentRequest) -> bool {
        self.requests.try_send(request).is_ok()
    }

    /// Whether a process that no user waits for may be read.
    pub fn has_credit(&self, now: Instant) -> bool {
        self.paid_at <= now + REST_FACTOR * BURST
    }

    pub fn charge(&mut self, cost: Duration) {
        self.paid_at = self.paid_at.max(Instant::now()) + REST_FACTOR * cost;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_costly_or_steady_process_is_read_more_rarely() {
        let (start, mut pace) = (Instant::now(), ResidentPace::default());
        let at = |seconds| start + Duration::from_secs(seconds);
        pace.note_reading(at(0), 1000);
        pace.note_reading(at(3600), 1000);
        assert!(pace.lateness(at(3630), 1010, false) < 1.0);
        assert!(pace.lateness(at(3602), 2000, false) > 1.0);
        pace.cost = Duration::from_millis(100);
        assert!(pace.lateness(at(3690), 2000, false) < 1.0);
        assert!(pace.lateness(at(3609), 2000, true) < 1.0);
        assert!(pace.lateness(at(3611), 2000, true) > 1.0);
    }
}
