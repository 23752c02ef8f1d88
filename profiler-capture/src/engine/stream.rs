//! Reads the ring and the side-band records in order, and hands each to its process's tracker.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use profiler_common::event::Header;
use rustc_hash::FxHashMap;

use super::tracker::Tracker;
use crate::probes::Ring;
use crate::probes::sideband::{Record, Sideband};
use crate::process::Files;
use profiler_profile::os::monotonic_ns;

/// Something that a watched process did, which its front end may need to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// Its target takes no more events, and should be finished.
    Execed {
        pid: u32,
    },
    Forked {
        parent: u32,
        child: u32,
    },
}

pub(super) struct Stream {
    ring: Ring,
    pub watched: Watched,
    pub events: u64,
}

pub(super) struct Watched {
    pub sideband: Sideband,
    files: Arc<Files>,
    /// By the number that their events carry.
    pub trackers: FxHashMap<u32, Tracker>,
    notify: Box<dyn FnMut(Notice) + Send>,
}

impl Stream {
    pub fn new(
        ring: Ring,
        files: Arc<Files>,
        notify: Box<dyn FnMut(Notice) + Send>,
    ) -> Result<Self> {
        let trackers = FxHashMap::default();
        let watched = Watched { sideband: Sideband::new()?, files, trackers, notify };
        Ok(Self { ring, watched, events: 0 })
    }

    /// The descriptors that signal work.
    pub fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.watched.sideband.descriptors().map(AsFd::as_fd).chain([self.ring.as_fd()])
    }

    /// Reads the events from before this call, as far as they are ready. Tells whether it met a
    /// later one, and so has read them all.
    pub fn read_batch(&mut self) -> bool {
        // Whatever an event from before this moment had mapped is in the side band by now.
        let horizon = monotonic_ns();
        self.watched.read_sideband();
        while let Some(record) = self.ring.next() {
            let header: &Header = bytemuck::from_bytes(&record[..size_of::<Header>()]);
            let is_later = header.time_ns > horizon;
            if is_later {
                self.watched.read_sideband();
            }
            if let Some(tracker) = self.watched.trackers.get_mut(&header.process) {
                tracker.handle(header, &record, &self.watched.files);
            }
            self.events += 1;
            if is_later {
                return true;
            }
        }
        false
    }

    /// Reads every event from before this call.
    pub fn catch_up(&mut self) {
        // A record that a preempted thread is still writing holds up the ones behind it.
        while !self.read_batch() && self.ring_holds_anything() {
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    fn ring_holds_anything(&self) -> bool {
        let ring = PollFd::new(self.ring.as_fd(), PollFlags::POLLIN);
        poll(&mut [ring], PollTimeout::ZERO) != Ok(0)
    }
}

impl Watched {
    pub fn read_sideband(&mut self) {
        for (time, record) in self.sideband.read() {
            let trackers = self.trackers.values_mut();
            let of = |pid| move |tracker: &&mut Tracker| tracker.follows(pid, time);
            match record {
                Record::Mapped { pid, mapping } => {
                    if let Some(tracker) = trackers.into_iter().find(of(pid)) {
                        tracker.will_map(time, mapping, &self.files);
                    }
                }
                Record::Execed { pid } => {
                    if let Some(tracker) = trackers.into_iter().find(of(pid)) {
                        tracker.end_at(time);
                        (self.notify)(Notice::Execed { pid });
                    }
                }
                Record::Forked { parent, child } => (self.notify)(Notice::Forked { parent, child }),
                Record::ThreadStarted { pid } => {
                    if let Some(tracker) = trackers.into_iter().find(of(pid)) {
                        tracker.recordings.iter_mut().for_each(|it| it.tick_count.thread_started());
                    }
                }
                Record::Lost => trackers
                    .filter(|it| it.epoch.is_some())
                    .for_each(|tracker| tracker.read_mappings(&self.files)),
            }
        }
    }
}
