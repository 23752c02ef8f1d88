//! One process's budget, which is a share of the time that the process could use.

use std::time::Duration;

use profiler_profile::snapshot::Source;

use super::{Bucket, Usage};

/// A process may spend this many seconds' budget at once, up to the longest burst.
const BURST_SECONDS: f64 = 5.0;
const MAX_BURST_NS: f64 = 100e6;

/// Beside USDT probes, perf events may take this part of the budget.
const SHEDDABLE_SHARE: f64 = 0.4;

/// The costs that outlast the probes may take this part of the budget. If they grow beyond it, they
/// still leave the smaller part for windows.
const MAX_LASTING_SHARE: f64 = 0.8;
const MIN_SHARE_LEFT: f64 = 0.1;

/// No window costs less, since the enforcer needs about this long to end it.
const MIN_WINDOW_NS: f64 = 2e6;

/// A process that cannot pay for a window in this long is not probed.
const MAX_SAVING_NS: f64 = 60e9;

pub(super) struct Budget {
    /// Pays for all that only a detach can stop.
    pub bucket: Bucket,
    sheddable: Bucket,
    /// Whether it goes without perf events, until their bucket is half full again.
    pub sheds_perf_events: bool,
    pub max_lasting_share: f64,
    /// These two are for a process that never waits for a CPU.
    rate: f64,
    burst_ns: f64,
}

impl Budget {
    pub fn full(share: f64, tick_share: f64, usage: &Usage, now: Duration) -> Self {
        let full = |spent_ns| Bucket::full(0.0, MAX_BURST_NS, now).counted_from(spent_ns);
        let (bucket, sheddable) =
            (full(usage.overhead.enforced_ns()), full(usage.overhead.sheddable_ns));
        let mut budget = Self {
            bucket,
            sheddable,
            sheds_perf_events: false,
            max_lasting_share: 0.0,
            rate: 0.0,
            burst_ns: 0.0,
        };
        budget.set_share(share, tick_share, usage, now);
        budget
    }

    pub fn set_share(&mut self, share: f64, tick_share: f64, usage: &Usage, now: Duration) {
        // Ticks slow each thread alike, however many there are, so their share is set aside.
        self.rate = (share - tick_share).max(share / 4.0);
        self.burst_ns = (share * BURST_SECONDS * 1e9).min(MAX_BURST_NS);
        self.update(usage, now);
    }

    pub fn update(&mut self, usage: &Usage, now: Duration) {
        let usable = (1.0 - usage.waiting_share).max(1e-6);
        let sheddable = if usage.source == Source::Allocator { 0.0 } else { SHEDDABLE_SHARE };
        self.max_lasting_share = MAX_LASTING_SHARE * usable * self.rate;
        let rate =
            (usable * self.rate - usage.lasting_share()).max(MIN_SHARE_LEFT * usable * self.rate);
        (self.bucket.rate, self.bucket.capacity_ns) =
            (rate * (1.0 - sheddable), usable * self.burst_ns);
        self.bucket.update(usage.overhead.enforced_ns(), now);
        (self.sheddable.rate, self.sheddable.capacity_ns) =
            (rate * SHEDDABLE_SHARE, usable * self.burst_ns * SHEDDABLE_SHARE);
        self.sheddable.update(usage.overhead.sheddable_ns, now);
        let needed = if self.sheds_perf_events { 0.5 } else { 0.0 };
        self.sheds_perf_events = sheddable > 0.0 && self.sheddable.share_left() < needed;
    }

    /// Whether it is too short of CPU time for any window, or too deep in debt from the last.
    pub fn is_unaffordable(&self, usage: &Usage) -> bool {
        let is_starved =
            usage.waiting_share > 0.5 && MIN_WINDOW_NS > self.bucket.rate * MAX_SAVING_NS;
        is_starved || -self.bucket.left_ns() > self.bucket.rate * MAX_SAVING_NS
    }
}
