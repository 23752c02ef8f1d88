//! Counts a process's ticks, and the threads that they say too little of.
//!
//! A thread's first tick comes after a whole period, so a thread that lives less is never seen.

use profiler_profile::snapshot::Ticks;
use rustc_hash::FxHashMap;

/// From here on, the part of a period at a thread's end is small beside the rest.
const ENOUGH_TICKS: u8 = 10;

const MAX_THREADS: usize = 1 << 16;

#[derive(Default)]
pub(super) struct TickCount {
    seen: u64,
    pub missed: u64,
    by_thread: FxHashMap<u32, u8>,
    started_threads: u64,
    threads_with_enough: u64,
}

impl TickCount {
    pub fn thread_started(&mut self) {
        self.started_threads += 1;
    }

    pub fn tick(&mut self, thread: u32) {
        if self.by_thread.len() == MAX_THREADS {
            self.by_thread.clear();
        }
        self.seen += 1;
        let count = self.by_thread.entry(thread).or_default();
        *count = count.saturating_add(1);
        self.threads_with_enough += u64::from(*count == ENOUGH_TICKS);
    }

    pub fn total(&self, hz: u32, lost: u64) -> Ticks {
        let brief_threads = self.started_threads.saturating_sub(self.threads_with_enough);
        let (brief_threads, missed) = if hz == 0 { (0, 0) } else { (brief_threads, self.missed) };
        Ticks { hz, seen: self.seen, lost, brief_threads, missed }
    }
}
