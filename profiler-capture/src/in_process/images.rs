//! Numbers the programs that each process runs, and tells the follower of one when it has ended.

use std::sync::{Arc, Mutex, Weak};

use profiler_profile::snapshot::Ending;
use rustc_hash::FxHashMap;

use super::follower::Link;
use crate::process;

#[derive(Default)]
struct Process {
    start_ticks: u64,
    next_count: u32,
    latest: Weak<Link>,
    is_probed: bool,
}

/// By pid.
#[derive(Default)]
pub struct Images(Mutex<FxHashMap<u32, Process>>);

impl Images {
    /// Ends the last image with this pid, and gives the exec count of the next.
    pub fn replace(&self, pid: u32, least_count: u32) -> u32 {
        let start_ticks = process::stat(pid).map_or(0, |it| it.starttime);
        let mut all = self.0.lock().unwrap();
        let old = all.remove(&pid).unwrap_or_default();
        let is_same = old.start_ticks == start_ticks;
        old.latest
            .upgrade()
            .inspect(|it| it.end(if is_same { Ending::Execed } else { Ending::Exited }));
        let next_count = least_count.max(if is_same { old.next_count } else { 0 });
        all.insert(pid, Process { start_ticks, next_count, ..Process::default() });
        next_count
    }

    /// Call this after [`Self::replace`], for an image that gets a profile. Without a link, it gets probes.
    pub fn begin(&self, pid: u32, link: Option<&Arc<Link>>) {
        self.0.lock().unwrap().entry(pid).and_modify(|it| {
            it.is_probed = link.is_none();
            (it.next_count, it.latest) =
                (it.next_count + 1, link.map(Arc::downgrade).unwrap_or_default());
        });
    }

    pub fn is_probed(&self, pid: u32) -> bool {
        let start_ticks = || process::stat(pid).map_or(0, |it| it.starttime);
        self.0
            .lock()
            .unwrap()
            .get(&pid)
            .is_some_and(|it| it.is_probed && it.start_ticks == start_ticks())
    }

    pub fn is_followed(&self, pid: u32) -> bool {
        self.0.lock().unwrap().get(&pid).is_some_and(|it| it.latest.strong_count() > 0)
    }

    pub fn pids(&self) -> Vec<u32> {
        self.0.lock().unwrap().keys().copied().collect()
    }

    pub fn end(&self, pid: u32, ending: Ending) {
        let link = self.0.lock().unwrap().remove(&pid).and_then(|it| it.latest.upgrade());
        link.inspect(|it| it.end(ending));
    }
}
