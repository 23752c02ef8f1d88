//! Adds up what one attachment costs its process: what the kernel programs count, and estimates of
//! what they cannot.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use profiler_profile::os::monotonic;
use profiler_profile::snapshot::Source;

use super::DetachHandle;
use crate::governor::Overhead;
use crate::probes::holder::LEASE;
use crate::probes::{LinkKind, WorkDone};
use crate::source::Activity;

/// The shim traps only for a sample, so a child loses at most about this share of its time.
const SHIM_SHARE_OF_CHILD: f64 = 0.02;

const PROBES_MET_BY_A_CHILD: usize = 8;

#[derive(Default)]
pub(super) struct Charges {
    pub overhead: Overhead,
    work_done: WorkDone,
    /// What a context switch costs now, and how many the process makes in a nanosecond.
    switch_ns: f64,
    switch_rate: f64,
    /// Since when switches have had that cost, and up to when they have been charged.
    switch_cost_since: Duration,
    switches_charged: Duration,
    /// Where the busiest probes are. It is empty if children need not be followed.
    addresses: Arc<[u64]>,
    has_forked: bool,
}

impl Charges {
    /// `links` is how many processes have probes on the same file.
    pub fn update(&mut self, handle: &DetachHandle, links: u32) {
        let work_done = WorkDone::read(&handle.slot.work);
        self.overhead.probes_ns += handle.linking.costs.between(self.work_done, work_done, links);
        self.work_done = work_done;
        if self.switch_ns > 0.0 {
            let now = monotonic();
            let elapsed = now - std::mem::replace(&mut self.switches_charged, now);
            // After a longer wait, the perf events have gone with their holder.
            self.add_switches(handle.source, self.switch_rate, elapsed.min(LEASE));
        }
    }

    pub fn set_switch_cost(&mut self, switch_ns: f64) {
        if std::mem::replace(&mut self.switch_ns, switch_ns) != switch_ns {
            [self.switch_cost_since, self.switches_charged] = [monotonic(); 2];
        }
    }

    fn add_switches(&mut self, source: Source, rate: f64, time: Duration) {
        self.add_perf_events(source, rate * time.as_nanos() as f64 * self.switch_ns);
    }

    fn add_perf_events(&mut self, source: Source, ns: f64) {
        match source {
            Source::Allocator => self.overhead.perf_events_ns += ns,
            _ => self.overhead.sheddable_ns += ns,
        }
    }
}

impl DetachHandle {
    /// What it has cost its process, while it had a budget.
    pub fn overhead(&self) -> Overhead {
        self.lock().charges.overhead
    }

    fn charge(&self, add: impl FnOnce(&mut Charges)) {
        if self.slot.is_governed.load(Relaxed) != 0 {
            add(&mut self.lock().charges);
        }
    }

    /// Call this before each window.
    pub fn follow_children_at(&self, addresses: Vec<u64>) {
        let charges = &mut self.lock().charges;
        (charges.addresses, charges.has_forked) = (addresses.into(), false);
    }

    /// Whether the process has forked in its latest window.
    pub fn has_forked(&self) -> bool {
        self.lock().charges.has_forked
    }

    pub(super) fn charge_page_copies(&self, probes: usize) {
        let ns = self.linking.costs.page_copies_ns(probes);
        self.charge(|it| {
            it.overhead.probes_ns += ns;
            it.overhead.page_copies_ns += ns;
        });
    }

    pub(super) fn charge_child(&self, cpu_time: Duration) {
        let share = if self.source == Source::Shim { SHIM_SHARE_OF_CHILD } else { 1.0 };
        self.charge(|it| it.overhead.children_ns += share * cpu_time.as_nanos() as f64);
    }

    /// The process has made `switches` in the last `span`, which were charged at the rate before.
    pub fn note_switches(&self, switches: u64, span: Duration) {
        let rate = switches as f64 / span.as_nanos().max(1) as f64;
        let charges = &mut self.lock().charges;
        let rise = rate - std::mem::replace(&mut charges.switch_rate, rate);
        let costly = span.min(monotonic() - charges.switch_cost_since);
        charges.add_switches(self.source, rise.max(0.0), costly);
    }

    /// It runs on the reader's thread.
    pub(super) fn note(self: &Arc<Self>, activity: Activity) {
        let (costs, source) = (&self.linking.costs, self.source);
        match activity {
            // Links outlive an exec, and would probe the next program unasked.
            Activity::Execed => self.detach(),
            _ if !self.is_on() && self.closing.amount() == 0 => {}
            Activity::ThreadStarted => {
                self.charge(|it| it.add_perf_events(source, costs.thread_ns()))
            }
            Activity::Mapped => self.charge(|it| it.add_perf_events(source, costs.record_ns())),
            Activity::Forked { child, time_ns } => {
                // A perf link takes its probe out of a child at the first trap.
                let is_perf = self.linking.linker.kind() == LinkKind::Perf;
                self.charge(|it| {
                    it.add_perf_events(source, costs.record_ns());
                    let removed = if is_perf { PROBES_MET_BY_A_CHILD } else { 0 };
                    it.overhead.children_ns += costs.page_copies_ns(removed);
                    it.has_forked = true;
                });
                let addresses = Arc::clone(&self.lock().charges.addresses);
                if !is_perf && !addresses.is_empty() {
                    self.linking.children.add(
                        self,
                        child,
                        Duration::from_nanos(time_ns),
                        addresses,
                    );
                }
            }
        }
    }
}
