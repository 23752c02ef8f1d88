//! Finds the processes that a command has left running, without a tracer.

use std::ffi::OsString;
use std::iter::successors;
use std::os::unix::ffi::OsStrExt;

use profiler_capture::process;

pub struct Descendants {
    start_ticks: u64,
    /// The value of a variable that only the command's processes have.
    mark: OsString,
    /// An orphan goes to one of these, which are memprofd and its ancestors.
    reapers: Vec<u32>,
}

impl Descendants {
    pub fn of(root: u32, mark: OsString) -> Self {
        let parent =
            |&pid: &u32| process::stat(pid).ok().map(|it| it.ppid as u32).filter(|&it| it != 0);
        let reapers = successors(Some(std::process::id()), parent).chain([1]).collect();
        Self { start_ticks: process::stat(root).map_or(0, |it| it.starttime), mark, reapers }
    }

    /// `known` are some of them. After the command's end, any other is below an orphan.
    pub fn running(&self, known: impl IntoIterator<Item = u32>) -> Vec<u32> {
        let is_running = |pid: u32| {
            process::stat(pid).ok().filter(|it| it.state != 'Z' && it.starttime >= self.start_ticks)
        };
        let is_marked = |pid| {
            let environment = process::environment(pid);
            environment.split(|&byte| byte == 0).any(|it| it.ends_with(self.mark.as_bytes()))
        };
        let is_ours = |&pid: &u32| {
            is_running(pid).is_some_and(|it| self.reapers.contains(&(it.ppid as u32)))
                && is_marked(pid)
        };
        let known = known.into_iter().filter(|&pid| is_running(pid).is_some());
        let mut all = Vec::from_iter(process::all().into_iter().filter(is_ours).chain(known));
        all.sort_unstable();
        all.dedup();
        all
    }
}
