//! Finds the processes that a command has left running, without a tracer.

use std::collections::BTreeSet;
use std::iter::successors;
use std::os::unix::ffi::OsStrExt;

use profiler_capture::in_process::Recorder;
use profiler_capture::process;

/// On a busy host there are always new processes.
const MAX_ROUNDS: usize = 4;

/// Call this after the end of the command, which began at `start_ticks`. A process that has yet to
/// connect is then an orphan, or is below one.
pub fn running(start_ticks: u64, recorder: &Recorder) -> Vec<u32> {
    let parent =
        |&pid: &u32| process::stat(pid).ok().map(|it| it.ppid as u32).filter(|&it| it != 0);
    let reapers = Vec::from_iter(successors(Some(std::process::id()), parent).chain([1]));
    let running = |pid: u32| {
        process::stat(pid).ok().filter(|it| it.state != 'Z' && it.starttime >= start_ticks)
    };
    let is_orphan = |&pid: &u32| running(pid).is_some_and(|it| reapers.contains(&(it.ppid as u32)));
    let address = recorder.address();
    let is_ours = |&pid: &u32| {
        process::environment(pid)
            .split(|&byte| byte == 0)
            .any(|it| it.ends_with(address.as_bytes()))
    };
    let mut seen = BTreeSet::new();
    // A process may fork and exit while the others are looked at, as one does to become a daemon.
    for _ in 0..MAX_ROUNDS {
        let new = Vec::from_iter(process::all().into_iter().filter(|&pid| seen.insert(pid)));
        let connected = recorder.pids().into_iter().filter(|&pid| running(pid).is_some());
        let found = BTreeSet::from_iter(
            new.iter().copied().filter(is_orphan).filter(is_ours).chain(connected),
        );
        if new.is_empty() || !found.is_empty() {
            return found.into_iter().collect();
        }
    }
    Vec::new()
}
