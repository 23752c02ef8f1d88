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

/// The ids that there can be.
const MAX_PID: u32 = 1 << 22;

#[derive(Default)]
pub struct Images {
    /// By pid.
    processes: Mutex<FxHashMap<u32, Process>>,
    /// By pid: whether it has connected, or has only been forked.
    has_connected: Mutex<FxHashMap<u32, bool>>,
}

impl Images {
    pub fn expect_child(&self, pid: u32) {
        self.has_connected.lock().unwrap().entry(pid % MAX_PID).or_insert(false);
    }

    /// `pids` are its ids in every namespace, since its parent may be in any.
    pub fn note_connection(&self, pids: Vec<u32>) {
        self.has_connected.lock().unwrap().extend(pids.into_iter().map(|it| (it, true)));
    }

    /// How many forked children have never connected.
    pub fn missing_children(&self) -> usize {
        self.has_connected.lock().unwrap().values().filter(|&&it| !it).count()
    }

    /// Ends the last image with this pid, and gives the exec count of the next.
    pub fn replace(&self, pid: u32, least_count: u32) -> u32 {
        let start_ticks = process::stat(pid).map_or(0, |it| it.starttime);
        let mut all = self.processes.lock().unwrap();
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
        self.processes.lock().unwrap().entry(pid).and_modify(|it| {
            it.is_probed = link.is_none();
            (it.next_count, it.latest) =
                (it.next_count + 1, link.map(Arc::downgrade).unwrap_or_default());
        });
    }

    pub fn is_probed(&self, pid: u32) -> bool {
        let start_ticks = || process::stat(pid).map_or(0, |it| it.starttime);
        self.processes
            .lock()
            .unwrap()
            .get(&pid)
            .is_some_and(|it| it.is_probed && it.start_ticks == start_ticks())
    }

    pub fn is_followed(&self, pid: u32) -> bool {
        self.processes.lock().unwrap().get(&pid).is_some_and(|it| it.latest.strong_count() > 0)
    }

    pub fn pids(&self) -> Vec<u32> {
        self.processes.lock().unwrap().keys().copied().collect()
    }

    pub fn end(&self, pid: u32, ending: Ending) {
        let link = self.processes.lock().unwrap().remove(&pid).and_then(|it| it.latest.upgrade());
        link.inspect(|it| it.end(ending));
    }
}
