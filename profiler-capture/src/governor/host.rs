//! The host's budget, and who may draw on it when not all can.

use std::time::Duration;

use super::process::Process;
use super::quota::Grant;
use super::{Bucket, Usage};

/// The host may spend this many seconds' budget at once. On two processors, that pays for
/// attaching to 500 processes once.
pub(super) const BURST_SECONDS: f64 = 120.0;

/// The shares of the burst that an attach must leave. So neither a stream of brief processes nor
/// the windows of known ones keep a new service waiting.
const RESERVE_FROM_YOUNG: f64 = 0.6;
const RESERVE_FROM_KNOWN: f64 = 0.3;
const RESERVE_FROM_NEW: f64 = 0.03;

/// Busy processes may take this share of the budget out of those reserves, with this many seconds'
/// worth at once. So a crowd of quiet ones cannot starve them.
const BUSY_SHARE: f64 = 0.5;
const BUSY_BURST_SECONDS: f64 = 5.0;

/// If a first turn for everyone would take more than this many bursts, nothing is gained by
/// hurrying. Turns then take only this share of the budget.
const LONG_ROUND_BURSTS: f64 = 5.0;
const LONG_ROUND_SHARE: f64 = 0.3;

/// What attaching will cost is only an estimate, so one step does not do much of it.
const MAX_ATTACHES_IN_A_STEP: usize = 16;

#[derive(Default)]
pub(super) struct HostBudget {
    /// Pays for everything. While it is empty, no link is made.
    all: Bucket,
    /// Pays for hits and ticks alone. While it is empty, probes go. Changes of links are left out,
    /// since removing probes to pay for those would cost more of them.
    running: Bucket,
    busy: Bucket,
    running_ns: f64,
    linking_ns: f64,
    busy_ns: f64,
    /// The parts of the first two that a user's `attach` has asked for, which no bucket pays.
    exempt_running_ns: f64,
    exempt_linking_ns: f64,
    attaches: u64,
    next_turn: Duration,
    step: Step,
}

#[derive(Default)]
struct Step {
    now: Duration,
    /// What is left, less what this step's attaches may spend.
    left_ns: f64,
    /// The mean cost of an attach with its detach. `None` until one has been measured.
    attach_ns: Option<f64>,
    attaches: usize,
    is_long_round: bool,
}

impl HostBudget {
    /// `rate` is in processors.
    pub fn full(rate: f64) -> Self {
        let full = Bucket::full(0.0, f64::MAX, Duration::ZERO);
        let mut budget = Self { all: full, running: full, busy: full, ..Self::default() };
        budget.set_rate(rate);
        budget
    }

    pub fn set_rate(&mut self, rate: f64) {
        for bucket in [&mut self.all, &mut self.running] {
            (bucket.rate, bucket.capacity_ns) = (rate, rate * BURST_SECONDS * 1e9);
        }
        self.busy.rate = rate * BUSY_SHARE;
        self.busy.capacity_ns = self.busy.rate * BUSY_BURST_SECONDS * 1e9;
    }

    pub fn rate(&self) -> f64 {
        self.all.rate
    }

    pub fn spent_ns(&self) -> f64 {
        self.running_ns + self.linking_ns
    }

    /// Call this before the process observes `usage`.
    pub fn charge(&mut self, process: &Process, usage: &Usage) {
        let spent_ns = process.newly_spent_ns(usage);
        self.running_ns += spent_ns;
        if process.secondary.is_some() {
            self.exempt_running_ns += spent_ns;
        }
    }

    /// `unseen` processes have had no window yet.
    pub fn begin_step(&mut self, linking_ns: f64, unseen: usize, now: Duration) {
        self.linking_ns = linking_ns;
        let running_ns = self.running_ns - self.exempt_running_ns;
        self.running.update(running_ns, now);
        self.busy.update(self.busy_ns, now);
        let left_ns = self.all.update(running_ns + linking_ns - self.exempt_linking_ns, now);
        let attach_ns = (self.attaches > 0).then(|| linking_ns / self.attaches as f64);
        let round_ns = unseen as f64 * attach_ns.unwrap_or(0.0);
        let is_long_round = round_ns > LONG_ROUND_BURSTS * self.all.capacity_ns;
        self.step = Step { now, left_ns, attach_ns, attaches: 0, is_long_round };
    }

    pub fn is_long_round(&self) -> bool {
        self.step.is_long_round
    }

    pub fn is_overrun(&self) -> bool {
        self.running.left_ns() < 0.0
    }

    pub fn has_any_left(&self) -> bool {
        self.all.left_ns() > 0.0
    }

    pub fn affords_young(&self) -> bool {
        self.all.share_left() > RESERVE_FROM_YOUNG
    }

    fn draws_on_busy_share(&self, process: &Process) -> bool {
        process.is_busy() && !process.is_young() && self.busy.left_ns() > 0.0
    }

    fn takes_slow_turn(&self, process: &Process) -> bool {
        self.step.is_long_round && process.grant == Grant::RoundRobin && !process.is_busy()
    }

    pub fn can_pay_for(&self, process: &Process) -> bool {
        let reserve = match process.usage.windows {
            _ if self.draws_on_busy_share(process) => 0.0,
            0 if process.is_young() => RESERVE_FROM_YOUNG,
            0 => RESERVE_FROM_NEW,
            _ => RESERVE_FROM_KNOWN,
        };
        self.step.attaches < MAX_ATTACHES_IN_A_STEP
            && self.step.left_ns > reserve * self.all.capacity_ns
            && !(self.takes_slow_turn(process) && self.step.now < self.next_turn)
    }

    pub fn note_attach(&mut self, process: &Process) {
        self.attaches += 1;
        let attach_ns = self.step.attach_ns.unwrap_or(0.0);
        if process.secondary.is_some() {
            return self.exempt_linking_ns += attach_ns;
        }
        // It may spend all that it has before the next step sees that.
        let cost_ns = attach_ns + process.window_budget().map_or(0.0, |it| it.left_ns());
        // Until one attach has been measured, it counts as costing all that there is.
        self.step.left_ns -= self.step.attach_ns.map_or(f64::INFINITY, |_| cost_ns);
        self.step.attaches += 1;
        if self.draws_on_busy_share(process) {
            self.busy_ns += cost_ns;
            self.busy.update(self.busy_ns, self.step.now);
        } else if self.takes_slow_turn(process) {
            let pause_ns = attach_ns / (LONG_ROUND_SHARE * self.all.rate);
            self.next_turn = self.step.now + Duration::from_nanos(pause_ns as u64);
        }
    }
}
