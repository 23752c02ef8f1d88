//! Finds the processes that a command has left running, without a tracer.

use std::collections::BTreeSet;
use std::iter::successors;
use std::os::unix::ffi::OsStrExt;

use profiler_capture::in_process::Recorder;
use profiler_capture::process;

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
    let orphans = process::all().into_iter().filter(is_orphan).filter(is_ours);
    let connected = recorder.pids().into_iter().filter(|&pid| running(pid).is_some());
    BTreeSet::from_iter(orphans.chain(connected)).into_iter().collect()
}
