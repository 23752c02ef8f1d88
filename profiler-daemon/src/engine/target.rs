//! A front end's handle on one watched process image.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, mpsc};

use anyhow::Result;

use super::probing::{Job, Probing};
use super::sideband::Subscription;
use super::tracker::{Profile, Tracker};
use super::{Method, Shared, monotonic_ns};
use crate::process::Image;
use crate::snapshot::{Ending, ProcessInfo};

/// How a process image came to be watched.
#[derive(Clone, Copy, Debug, Default)]
pub struct Origin {
    /// Whether it is held before its first instruction.
    pub from_start: bool,
    /// How many images of the process were watched before it.
    pub exec_count: u32,
}

/// Dropping it removes the probes and discards the profile.
pub struct Target {
    shared: Arc<Shared>,
    pub info: ProcessInfo,
    origin: Origin,
    /// The number that its events carry.
    process: u32,
    probing: Arc<Mutex<Probing>>,
    _subscription: Subscription,
}

impl Target {
    pub(super) fn new(
        shared: Arc<Shared>,
        pid: u32,
        origin: Origin,
        method: Method,
    ) -> Result<Self> {
        let image = Image::read(pid, origin.exec_count)?;
        let info = image.info.clone();
        let slot = shared.slots.lease()?;
        slot.main_stack_top.store(image.main_stack_top, Relaxed);
        slot.waits_for_reader.store(1, Relaxed);
        let process = shared.next_process.fetch_add(1, Relaxed);
        let probing =
            Arc::new(Mutex::new(Probing::new(&shared, slot, pid, process, method.tick_hz)));

        let (jobs, weak) = (shared.jobs.clone(), Arc::downgrade(&probing));
        let mut tracker = Tracker::new(
            image,
            method,
            Box::new(move |mapping, file| {
                drop(jobs.send(Job::Consider(weak.clone(), mapping, file)))
            }),
        );
        let subscription = {
            // Under the lock, so that no record is read before its tracker is there.
            let watched = &mut shared.stream().watched;
            let subscription = watched.sideband.subscribe(pid);
            tracker.sees_every_mapping = subscription.is_complete;
            tracker.read_mappings(&watched.files);
            watched.trackers.insert(process, tracker);
            subscription
        };
        let target = Self { shared, info, origin, process, probing, _subscription: subscription };
        target.settle_mappings();
        Ok(target)
    }

    fn probing(&self) -> MutexGuard<'_, Probing> {
        self.probing.lock().unwrap()
    }

    /// Returns when every file that the process has mapped so far has been searched for an
    /// allocator, and probed unless the target is paused. That happens by itself too, a moment later.
    pub fn settle_mappings(&self) {
        self.shared.stream().watched.read_sideband();
        let (done, wait) = mpsc::sync_channel(1);
        if self.shared.jobs.send(Job::Flush(done)).is_ok() {
            let _ = wait.recv();
        }
    }

    pub fn has_allocator(&self) -> bool {
        self.probing().has_allocator()
    }

    /// Sets the probes.
    pub fn resume(&self) -> Result<()> {
        self.probing().resume()
    }

    /// Removes the probes, and gives everything up to now.
    pub fn finish(self, ending: Ending) -> Profile {
        let now_ns = monotonic_ns();
        self.probing().pause();
        let tracker = {
            let mut stream = self.shared.stream();
            stream.catch_up();
            stream.watched.trackers.remove(&self.process)
        };
        let mut tracker = tracker.expect("a target has a tracker");
        tracker.advance_to(now_ns);
        let losses = self.probing().losses();
        let lost_ticks = self.probing().lost_ticks();
        tracker.profile(now_ns, self.origin.from_start, ending, losses, lost_ticks)
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        let tracker = self.shared.stream().watched.trackers.remove(&self.process);
        drop(tracker);
    }
}
