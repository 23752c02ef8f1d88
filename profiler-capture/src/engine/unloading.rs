//! Closes the files that processes no longer map.
//!
//! The kernel sends no record of an unmapping. So a process's mappings are read soon after it has
//! mapped a new file, and whenever the size of its libraries has changed.

use std::sync::Weak;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::Shared;
use crate::process;
use profiler_profile::os::monotonic_ns;

/// How often the size of a probed process's libraries is read, and that of any other.
const CHECK_PROBED_EVERY: Duration = Duration::from_secs(1);
const CHECK_OTHERS_EVERY: Duration = Duration::from_secs(10);

/// The thread rests this many times as long as it has read mappings, within these bounds.
const REST_FACTOR: u32 = 9;
const SHORTEST_REST: Duration = Duration::from_millis(10);
const LONGEST_REST: Duration = Duration::from_secs(1);

/// Runs until the engine is gone. A message tells that some process has mapped a new file.
pub(super) fn run(shared: &Weak<Shared>, new_files: &Receiver<()>) {
    // By process: when the size of its libraries was last read, and what it was.
    let mut checks = FxHashMap::<u32, (Instant, Option<u32>)>::default();
    while new_files.recv_timeout(CHECK_PROBED_EVERY) != Err(RecvTimeoutError::Disconnected) {
        let Some(shared) = shared.upgrade() else { return };
        let (now, mut reading_time) = (Instant::now(), Duration::ZERO);
        let mut stream = shared.stream();
        let trackers = &mut stream.watched.trackers;
        checks.retain(|process, _| trackers.contains_key(process));
        let processes = Vec::from_iter(trackers.iter_mut().map(|(&process, it)| {
            (process, it.pid(), it.epoch.is_some(), std::mem::take(&mut it.has_new_files))
        }));
        drop(stream);

        for (process, pid, is_probed, has_new_files) in processes {
            let (checked, size) = checks.entry(process).or_insert((now, None));
            let period = if is_probed { CHECK_PROBED_EVERY } else { CHECK_OTHERS_EVERY };
            if has_new_files || now - *checked >= period {
                *checked = now;
                let before = std::mem::replace(size, process::library_kib(pid));
                if has_new_files || before != *size {
                    reading_time += close_unmapped(&shared, process, pid);
                }
            }
        }
        drop(shared);
        thread::sleep((REST_FACTOR * reading_time).clamp(SHORTEST_REST, LONGEST_REST));
    }
}

/// Returns how long it took to read the mappings.
pub(super) fn close_unmapped(shared: &Shared, process: u32, pid: u32) -> Duration {
    let read_ns = monotonic_ns();
    let mapped = process::mapped_inodes(pid);
    let reading_time = Duration::from_nanos(monotonic_ns() - read_ns);

    let mut stream = shared.stream();
    let tracker = stream.watched.trackers.get(&process);
    if tracker.is_none_or(|it| it.unmapped_files(&mapped, read_ns).is_empty()) {
        return reading_time;
    }
    // Stacks from before the unmapping still need the files.
    stream.catch_up();
    let Some(tracker) = stream.watched.trackers.get_mut(&process) else { return reading_time };
    let unmapped = tracker.unmapped_files(&mapped, read_ns);
    let closing = Vec::from_iter(unmapped.into_iter().map(|file| tracker.unload(file, read_ns)));
    // To copy a file takes time, and so does the last close of a deleted one.
    drop(stream);
    for (_file, unloaded) in closing {
        unloaded.inspect(|unloaded| shared.unloaded.add(unloaded));
    }
    reading_time
}
