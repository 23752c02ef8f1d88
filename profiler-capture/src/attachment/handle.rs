//! Holds an attachment's open links, so that another thread can take them off.
//!
//! The budget enforcer does that when the budget is spent, and the reader at an exec. The lock is
//! never held across a system call, so neither can be kept waiting.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use profiler_profile::os::monotonic_ns;
use profiler_profile::snapshot::Source;

use super::Linking;
use super::charges::Charges;
use crate::event::{Event, stream_number};
use crate::files::SearchedFile;
use crate::governor::Bucket;
use crate::probes::{Holder, Link, SlotLease, Timers};
use crate::source::{Report, TrackerHandle};
use crate::thread::Pending;

/// What a set of links is for.
#[derive(Clone)]
pub enum Purpose {
    File(Arc<SearchedFile>),
    /// The USDT probe at this file offset, which changes the shim's interval.
    Interval(u64),
    Ticks(Arc<Timers>),
}

pub struct DetachHandle {
    pub slot: Arc<SlotLease>,
    /// How many of its sets of links are being closed.
    pub closing: Pending,
    pub(super) source: Source,
    pub(super) linking: Arc<Linking>,
    pub(super) tracker: TrackerHandle,
    pub(super) open: Mutex<OpenLinks>,
}

#[derive(Default)]
pub(super) struct OpenLinks {
    /// From before the first link is made, until the detach.
    is_on: bool,
    /// Whether the last window ended with its lease.
    has_lapsed: bool,
    sets: Vec<(Purpose, Vec<Link>)>,
    budget: Option<Bucket>,
    holder: Option<Arc<Holder>>,
    pub charges: Charges,
    probes_before_window_ns: f64,
}

/// Tells the session when it is dropped, which is after the links before it have closed.
struct Closed(Arc<DetachHandle>);

impl Drop for Closed {
    fn drop(&mut self) {
        self.0.tracker.report(Report::LinksClosed);
    }
}

impl DetachHandle {
    /// Also brings the overhead up to date.
    pub(super) fn lock(&self) -> MutexGuard<'_, OpenLinks> {
        let mut open = self.open.lock().unwrap();
        let linked_processes = open.sets.iter().map(|(purpose, _)| match purpose {
            Purpose::File(file) => file.inode.linked_processes.load(Relaxed),
            _ => 0,
        });
        let links = linked_processes.max().unwrap_or(0);
        open.charges.update(self, links);
        open
    }

    pub fn is_on(&self) -> bool {
        self.open.lock().unwrap().is_on
    }

    pub fn has_lapsed(&self) -> bool {
        self.open.lock().unwrap().has_lapsed
    }

    pub(super) fn purposes(&self) -> Vec<Purpose> {
        self.lock().sets.iter().map(|(purpose, _)| purpose.clone()).collect()
    }

    pub(super) fn begin(&self, holder: Option<Arc<Holder>>) {
        let mut open = self.lock();
        let _earlier = std::mem::replace(&mut open.holder, holder);
        open.is_on = true;
        drop(open);
    }

    /// That of the latest window.
    pub(super) fn holder(&self) -> Option<Arc<Holder>> {
        self.open.lock().unwrap().holder.clone()
    }

    /// The links are closed at once if the attachment was detached while they were being made.
    pub(super) fn add(self: &Arc<Self>, purpose: Purpose, links: Vec<Link>) {
        if let Purpose::File(file) = &purpose {
            file.inode.linked_processes.fetch_add(1, Relaxed);
        }
        let mut open = self.lock();
        open.sets.push((purpose, links));
        if !open.is_on {
            drop(open);
            self.close(|_| true);
        }
    }

    /// Lets hits count, within `budget`. `switch_ns` is what a context switch costs meanwhile.
    pub(super) fn count_hits(&self, budget: Option<Bucket>, switch_ns: f64) {
        let mut open = self.lock();
        open.budget = budget.map(|bucket| bucket.counted_from(open.charges.overhead.enforced_ns()));
        let is_charged = open.is_on && budget.is_some();
        open.charges.set_switch_cost(if is_charged { switch_ns } else { 0.0 });
        self.slot.is_governed.store(budget.is_some().into(), Relaxed);
        let stream = stream_number(self.tracker.id.number, self.source);
        if open.is_on && self.slot.process.swap(stream.into(), SeqCst) == 0 {
            open.probes_before_window_ns = open.charges.overhead.probes_ns;
        }
    }

    /// Detaches if the budget is spent. Otherwise gives what is left of it, if there is one.
    pub(super) fn enforce(self: &Arc<Self>, now: Duration) -> Option<f64> {
        let mut open = self.lock();
        let overhead_ns = open.charges.overhead.enforced_ns();
        let left_ns = open.budget.as_mut()?.update(overhead_ns, now);
        drop(open);
        if left_ns <= 0.0 {
            self.detach();
        }
        (left_ns > 0.0).then_some(left_ns)
    }

    /// Hits stop counting at once, and the probes go a little later.
    pub(super) fn detach(self: &Arc<Self>) {
        self.detach_since(None);
    }

    /// With a time, the probes may have been off since then.
    pub(super) fn detach_since(self: &Arc<Self>, time_ns: Option<u64>) {
        let mut open = self.lock();
        if !std::mem::take(&mut open.is_on) {
            return;
        }
        (open.budget, open.has_lapsed) = (None, time_ns.is_some());
        open.charges.set_switch_cost(0.0);
        let overhead_ns = (open.charges.overhead.probes_ns - open.probes_before_window_ns) as u64;
        // This is counted under the lock, so that the loop never sees it off with nothing closing.
        let _closing = (self.closing.add(1), Closed(Arc::clone(self)));
        drop(open);
        // In this order, no snapshot can call a block live whose free was ignored.
        let epoch = self.slot.epoch.load(Relaxed) as u8;
        let (time_ns, cpu_ns) = match time_ns {
            Some(time_ns) => (time_ns, 0),
            None => (monotonic_ns(), crate::process::cpu_ns(self.tracker.id.pid)),
        };
        let closed = Event::WindowClosed { source: self.source, epoch, overhead_ns, cpu_ns };
        self.tracker.event_at(time_ns, closed);
        self.slot.process.store(0, SeqCst);
        self.close(|_| true);
    }

    pub(super) fn close(self: &Arc<Self>, is_chosen: impl Fn(&Purpose) -> bool) {
        let sets = Vec::from_iter(self.lock().sets.extract_if(.., |(it, _)| is_chosen(it)));
        if sets.is_empty() {
            return;
        }
        // The interval stays as it is until the probes that sample at it are gone.
        let (mut first, mut last) = (Vec::new(), sets);
        let timers = Vec::from_iter(last.extract_if(.., |it| matches!(it.0, Purpose::Ticks(_))));
        for (purpose, links) in &mut last {
            if let Purpose::File(file) = purpose {
                file.inode.linked_processes.fetch_sub(1, Relaxed);
                first.append(links);
            }
        }
        self.linking.close(timers, first, (last, self.closing.add(1), Closed(Arc::clone(self))));
    }
}
