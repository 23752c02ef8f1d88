//! When each process's profile is next written.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use profiler_capture::governor::Member;

/// What a snapshot would differ by.
type Progress = (u64, u64, u64);

struct Entry {
    since: Instant,
    written: Option<Progress>,
}

#[derive(Default)]
pub struct Schedule(FxHashMap<u32, Entry>);

impl Schedule {
    /// Whether an interval has passed in which the profile changed. Live blocks age, which counts.
    pub fn is_due(&mut self, member: &Member, interval: Duration, now: Instant) -> bool {
        if member.summary.windows == 0 {
            return false;
        }
        let entry =
            self.0.entry(member.target.info.pid).or_insert(Entry { since: now, written: None });
        now - entry.since >= interval
            && (entry.written != Some(progress(member)) || member.summary.live_bytes > 0)
    }

    pub fn note_written(&mut self, member: &Member) {
        let entry = Entry { since: Instant::now(), written: Some(progress(member)) };
        self.0.insert(member.target.info.pid, entry);
    }

    /// Some write has failed, so none can be trusted to be there.
    pub fn write_all_again(&mut self) {
        self.0
            .values_mut()
            .for_each(|entry| entry.written = entry.written.and(Some((u64::MAX, 0, 0))));
    }

    /// Tells whether the process was ever written.
    pub fn forget(&mut self, pid: u32) -> bool {
        self.0.remove(&pid).is_some_and(|entry| entry.written.is_some())
    }
}

fn progress(member: &Member) -> Progress {
    let summary = &member.summary;
    (summary.totals.sizes.count(), summary.live_bytes, summary.losses.total())
}
