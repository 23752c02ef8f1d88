//! When each process's profile is next written.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use profiler_capture::{SnapshotHandle, Target};
use rustc_hash::FxHashMap;

/// What a snapshot would differ by.
type Progress = (u64, u64, u64);

struct Entry {
    since: Instant,
    written: Option<Progress>,
    /// Alive until its latest snapshot has been written.
    queued: Weak<SnapshotHandle>,
}

#[derive(Default)]
pub struct Schedule(FxHashMap<u32, Entry>);

impl Schedule {
    /// Whether an interval has passed since the last write, in which the profile changed. Live
    /// blocks age, which counts as a change.
    pub fn is_due(&mut self, target: &Target, interval: Duration, now: Instant) -> bool {
        if target.windows == 0 {
            return false;
        }
        let new = || Entry { since: now, written: None, queued: Weak::new() };
        let entry = self.0.entry(target.info.pid).or_insert_with(new);
        if entry.queued.strong_count() > 0 {
            entry.since = now;
        }
        now - entry.since >= interval
            && (entry.written != Some(progress(target)) || target.summary.live_bytes > 0)
    }

    pub fn note_queued(&mut self, target: &Target, handle: &Arc<SnapshotHandle>) {
        let (written, queued) = (Some(progress(target)), Arc::downgrade(handle));
        self.0.insert(target.info.pid, Entry { since: Instant::now(), written, queued });
    }

    /// Some write has failed, so no profile can be trusted to be on the disk.
    pub fn write_all_again(&mut self) {
        self.0.values_mut().for_each(|it| it.written = it.written.and(Some((u64::MAX, 0, 0))));
    }

    /// Tells whether the process was ever written.
    pub fn forget(&mut self, pid: u32) -> bool {
        self.0.remove(&pid).is_some_and(|entry| entry.written.is_some())
    }
}

fn progress(Target { summary, .. }: &Target) -> Progress {
    (summary.totals.sizes.count(), summary.live_bytes, summary.losses.total())
}
