//! What the governor keeps of one process: its budget, its windows, and how densely they sample.

use std::collections::VecDeque;
use std::time::Duration;

use profiler_profile::snapshot::Source;

use super::quota::{Grant, Request};
use super::{Action, Bucket, Phase, Plan, Policy, Usage};
use crate::event::CaptureConfig;

/// That of the `otel_memory` convention, and the shim's while nothing changes it.
pub const DEFAULT_INTERVAL: u64 = 512 << 10;
const MAX_INTERVAL: u64 = 1 << 30;

/// A process may spend this many seconds' budget at once, up to the longest burst.
const BURST_SECONDS: f64 = 5.0;
const MAX_BURST_NS: f64 = 100e6;

/// A window is opened with about this share of the burst to spend.
const WINDOW_SHARE: f64 = 0.15;

/// A window that saw more blocks is followed by one that samples about this many.
const SAMPLES_IN_A_WINDOW: u64 = 2000;

/// A process with more live blocks is sampled from then on, to about a twentieth of them.
const MAX_BLOCKS: usize = 500_000;

/// If a window lasts this long, its process has gone quiet.
const QUIET_AFTER: Duration = Duration::from_secs(10);

/// Most processes that are younger than this are about to end.
pub const YOUNG: Duration = Duration::from_secs(3);

/// The share of the host's burst that no young process may spend.
pub(super) const RESERVE_FROM_YOUNG: f64 = 0.6;

const OVERHEAD_SPAN: Duration = Duration::from_secs(60);

/// Memory gained in about the last minute counts this many times.
const GROWTH_WEIGHT: f64 = 10.0;

#[derive(Default)]
pub(super) struct Process {
    pub policy: Policy,
    /// That of an `attach` that shares the probes.
    pub secondary: Option<Policy>,
    pub is_chosen: bool,
    pub watched_until: Duration,
    pub grant: Grant,
    /// When it was last given a plan, or last was too busy to count as quiet.
    pub planned_at: Duration,
    /// When it last got its grant or lost it.
    grant_changed: Duration,
    skips_mappings: bool,
    found: Duration,
    tick_ns: f64,
    pub bucket: Option<Bucket>,
    /// Whether the policies have changed since its last plan.
    needs_plan: bool,
    sample_bytes: u64,
    min_sample_bytes: u64,
    /// What its budget must hold before the next window.
    next_window_ns: f64,
    /// The last window that the next one has been planned from.
    reviewed_windows: u64,
    /// Its usage at the latest step, and the time of that step.
    pub usage: Usage,
    now: Duration,
    /// The share of the budget's rate that it has spent since the step before.
    load: f64,
    /// Its total overhead, about once a second.
    recent_overhead: VecDeque<(Duration, f64)>,
    usual_anonymous: Option<f64>,
}

impl Process {
    pub fn new(policy: Policy, tick_ns: f64, found: Duration, now: Duration) -> Self {
        let recent_overhead = [(now, 0.0)].into();
        let mut process = Self { tick_ns, found, now, recent_overhead, ..Self::default() };
        (process.planned_at, process.grant_changed) = (now, now);
        process.set_policies(policy, None);
        process
    }

    pub fn set_policies(&mut self, policy: Policy, secondary: Option<Policy>) {
        self.needs_plan |= (policy, secondary) != (self.policy, self.secondary);
        (self.policy, self.secondary) = (policy, secondary);
        let budgets = policy.budget.zip(secondary.map_or(Some(0.0), |it| it.budget));
        let Some(budget) = budgets.map(|(own, other)| own.max(other)) else {
            return (self.sample_bytes, self.bucket) = (0, None);
        };
        // Ticks slow each thread alike, however many there are, so their share is set aside.
        let rate = (budget - self.tick_share()).max(budget / 4.0);
        let burst_ns = (budget * BURST_SECONDS * 1e9).min(MAX_BURST_NS);
        let full = Bucket::full(rate, burst_ns, self.now).counted_from(self.usage.overhead_ns);
        let bucket = self.bucket.get_or_insert(full);
        (bucket.rate, bucket.capacity_ns) = (rate, burst_ns);
        self.next_window_ns = self.next_window_ns.min(burst_ns / 2.0);
    }

    fn tick_hz(&self) -> u32 {
        self.policy.config.tick_hz.max(self.secondary.map_or(0, |it| it.config.tick_hz))
    }

    fn tick_share(&self) -> f64 {
        f64::from(self.tick_hz()) * self.tick_ns * 1e-9
    }

    /// Such a process waits neither for the quota nor for the host's budget.
    pub fn has_priority(&self) -> bool {
        self.is_chosen || self.secondary.is_some() || self.now < self.watched_until
    }

    fn is_young(&self) -> bool {
        self.now - self.found < YOUNG
    }

    /// The processor time that probes and ticks have taken from it since the latest step.
    pub fn newly_spent_ns(&self, usage: &Usage) -> f64 {
        let spent_ns = |it: &Usage| it.overhead_ns + it.ticks as f64 * self.tick_ns;
        spent_ns(usage) - spent_ns(&self.usage)
    }

    pub fn overhead(&self) -> f64 {
        let probes_ns = self.usage.overhead_ns - self.recent_overhead[0].1;
        let ticks = if self.usage.phase == Phase::On { self.tick_share() } else { 0.0 };
        probes_ns / OVERHEAD_SPAN.as_nanos() as f64 + ticks
    }

    /// Begins a step. The methods below decide by this usage and this time.
    pub fn observe(&mut self, usage: Usage, now: Duration, random: &mut fastrand::Rng) {
        let Usage { overhead_ns, windows, .. } = usage;
        let last = std::mem::replace(&mut self.usage, usage);
        let elapsed = now - std::mem::replace(&mut self.now, now);
        if let Some(bucket) = &mut self.bucket {
            bucket.update(overhead_ns, now);
            let earned_ns = elapsed.as_nanos().max(1) as f64 * bucket.rate;
            self.load = (overhead_ns - last.overhead_ns) / earned_ns;
        }
        if last.windows == 0 && windows > 0 {
            // A first turn is short, and its probes may have come late.
            self.grant_changed = now - elapsed;
        }
        if self.recent_overhead.back().is_some_and(|it| (now - it.0).as_secs() >= 1) {
            self.recent_overhead.push_back((now, overhead_ns));
            while self.recent_overhead.pop_front_if(|it| now - it.0 > OVERHEAD_SPAN).is_some() {}
        }
        let usual = self.usual_anonymous.get_or_insert(usage.anonymous_bytes as f64);
        let forgotten = (elapsed.as_secs_f64() / 60.0).min(1.0);
        *usual += forgotten * (usage.anonymous_bytes as f64 - *usual);

        if usage.phase == Phase::Off
            && std::mem::replace(&mut self.reviewed_windows, windows) < windows
        {
            let (count, bytes) = usage.last_window;
            self.sample_bytes = MAX_INTERVAL.min(match usage.source {
                Source::Shim => 4 * self.shim_interval(),
                _ if count > SAMPLES_IN_A_WINDOW => bytes / SAMPLES_IN_A_WINDOW,
                _ => 0,
            });
            // At random, so that windows do not fall in step with the process's own rhythm.
            let burst_ns = self.bucket.map_or(0.0, |it| it.capacity_ns);
            self.next_window_ns = burst_ns * WINDOW_SHARE * (0.5 + random.f64());
        }
    }

    pub fn request<'a, File>(&self, files: &'a [File]) -> Request<'a, File> {
        let held = self.usage.anonymous_bytes as f64;
        let score = held + GROWTH_WEIGHT * (held - self.usual_anonymous.unwrap_or(held)).max(0.0);
        Request {
            files,
            score: if self.has_priority() { f64::INFINITY } else { score },
            grant: self.grant,
            since: self.now - self.grant_changed,
            has_had_a_turn: self.usage.windows > 0,
            is_young: self.is_young(),
        }
    }

    /// Tells whether it has lost its grant.
    pub fn set_grant(&mut self, grant: Grant, is_crowded: bool) -> bool {
        self.skips_mappings = is_crowded && grant == Grant::RoundRobin;
        let had_one = std::mem::replace(&mut self.grant, grant) != Grant::None;
        if had_one != (grant != Grant::None) {
            // A window that the quota has ended says nothing of how densely to sample.
            (self.grant_changed, self.reviewed_windows) = (self.now, self.usage.windows);
        }
        had_one && grant == Grant::None
    }

    /// The share of the host's burst that its links must leave, so that neither a stream of brief
    /// processes nor the windows of busy ones keep a new service waiting.
    pub fn host_reserve(&self) -> f64 {
        match self.usage.windows {
            0 if self.is_young() => RESERVE_FROM_YOUNG,
            0 => 0.0,
            _ => 0.3,
        }
    }

    pub fn decide(&mut self, host_can_pay: bool) -> Option<Action> {
        if self.grant == Grant::None && self.has_priority() {
            self.set_grant(Grant::Pinned, false);
        }
        let Usage { phase, source, live_blocks, live_bytes, .. } = self.usage;
        let has_too_many = live_blocks > MAX_BLOCKS && source == Source::Allocator;
        let wants_plan = match phase {
            _ if self.grant == Grant::None => false,
            Phase::On if has_too_many && self.bucket.is_some() => {
                let interval = live_bytes / (MAX_BLOCKS as u64 / 20);
                self.min_sample_bytes = interval.clamp(2, MAX_INTERVAL);
                return Some(Action::Detach);
            }
            _ if self.needs_plan && (phase == Phase::On || self.secondary.is_some()) => true,
            Phase::On if source == Source::Shim => self.adjust_shim_interval(),
            Phase::On => self.stop_sampling_if_quiet(),
            Phase::Closing => false,
            Phase::Off => {
                let can_pay = self.bucket.is_none_or(|it| it.left_ns() > self.next_window_ns);
                can_pay && (host_can_pay || self.has_priority())
            }
        };
        wants_plan.then(|| Action::Attach(self.plan()))
    }

    fn plan(&mut self) -> Plan {
        (self.planned_at, self.needs_plan) = (self.now, false);
        let wanted = self.secondary.unwrap_or(self.policy).config;
        let sample_bytes = match (self.bucket, self.usage.source) {
            (None, _) => wanted.sample_bytes,
            (_, Source::Shim) => self.shim_interval(),
            _ => self.sample_bytes.max(wanted.sample_bytes).max(self.min_sample_bytes),
        };
        Plan {
            config: CaptureConfig { tick_hz: self.tick_hz(), sample_bytes, ..wanted },
            skips_mappings: self.skips_mappings && self.secondary.is_none(),
            has_secondary: self.secondary.is_some(),
            budget: self.bucket,
        }
    }

    fn shim_interval(&self) -> u64 {
        let wanted = self.secondary.unwrap_or(self.policy).config.sample_bytes;
        self.sample_bytes.max(if wanted == 0 { DEFAULT_INTERVAL } else { wanted })
    }

    /// Widens the shim's interval before the budget runs out, which keeps lifetimes whole, and
    /// narrows it again in calm times. Tells whether it has changed.
    fn adjust_shim_interval(&mut self) -> bool {
        let (Some(bucket), before) = (self.bucket, self.shim_interval()) else { return false };
        if self.load > 0.7 && bucket.share_left() < 0.9 {
            let factor = ((2.0 * self.load).min(1e6) as u64 + 1).next_power_of_two();
            self.sample_bytes = before.saturating_mul(factor).min(MAX_INTERVAL);
        } else if self.load > 0.25 {
            self.planned_at = self.now;
        } else if self.now - self.planned_at > QUIET_AFTER {
            self.sample_bytes /= 2;
        }
        self.shim_interval() != before
    }

    /// Tells whether it was sampled, and can now afford not to be.
    fn stop_sampling_if_quiet(&mut self) -> bool {
        let has_plenty = self.bucket.is_some_and(|it| it.share_left() > 0.9);
        has_plenty
            && self.now - self.planned_at > QUIET_AFTER
            && std::mem::take(&mut self.sample_bytes) != 0
    }
}
