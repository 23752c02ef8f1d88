//! What the governor keeps of one process: its budget, its windows, and how densely they sample.

use std::time::Duration;

use profiler_common::shim::pages;
use profiler_profile::snapshot::Source;

use super::budget::Budget;
use super::overhead::RecentOverhead;
use super::quota::{Grant, Request};
use super::settling::Settling;
use super::{Action, Bucket, Overhead, Phase, Plan, Policy, RestCause, Usage};
use crate::event::CaptureConfig;

/// That of the `otel_memory` convention.
pub const DEFAULT_INTERVAL: u64 = 512 << 10;
const MAX_INTERVAL: u64 = 1 << 30;

/// A window is opened with about this share of the burst to spend.
const WINDOW_SHARE: f64 = 0.15;

/// A settled process is probed for about this share of the time, so that its 99th percentile of
/// latency does not show it. Its window still has this much to spend.
const SETTLED_COVERAGE: f64 = 0.002;
const MIN_SETTLED_WINDOW_NS: f64 = 0.5e6;

/// Costs that are only estimated bring no events, and may be wrong. So the rest after a window is as
/// long as if they were this many times as large, up to the limit.
const ESTIMATE_WEIGHT: f64 = 4.0;
const MAX_ESTIMATE_REST: Duration = Duration::from_secs(9);

/// A process that uses more of a processor than this may be allocating, whatever its size.
const BUSY_CPU_SHARE: f64 = 0.02;

/// Until a window has shown how often it allocates, this much is enough.
const MAYBE_BUSY_CPU_SHARE: f64 = 0.002;

/// An open window gets a new plan when its budget's rate has changed by this factor.
const RATE_CHANGE: f64 = 1.3;

/// A window that saw more blocks is followed by one that samples about this many.
const SAMPLES_IN_A_WINDOW: u64 = 2000;

/// The same while its memory grows. A leak may be a tiny share of the bytes, and few of its blocks
/// fall into a window.
const SAMPLES_WHILE_GROWING: u64 = 20_000;

/// A process with more live blocks is sampled from then on, to about a twentieth of them.
const MAX_BLOCKS: usize = 500_000;

/// If a window lasts this long, its process has gone quiet.
const QUIET_AFTER: Duration = Duration::from_secs(10);

/// Most processes that are younger than this are about to end.
pub const YOUNG: Duration = Duration::from_secs(3);

/// A garbage collector frees in bursts, which the shim's interval need not follow.
const LOAD_SECONDS: f64 = 2.0;

/// Memory gained in about the last minute counts this many times.
const GROWTH_WEIGHT: f64 = 10.0;

/// The shim's interval while nothing changes it.
pub fn shim_default(places_blocks: bool) -> u64 {
    if places_blocks { pages::INTERVAL } else { DEFAULT_INTERVAL }
}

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
    budget: Option<Budget>,
    /// The rate of its budget in its last plan, and whether that shed the perf events.
    planned: (f64, bool),
    /// Whether the policies have changed since its last plan.
    needs_plan: bool,
    sample_bytes: u64,
    min_sample_bytes: u64,
    /// From 0.5 to 1.5. It scales the wait for the next window.
    jitter: f64,
    /// When its last window was found closed, its overhead until then, and what that window cost.
    closed: Duration,
    overhead_at_close: Overhead,
    last_window_cost: Overhead,
    /// Whether its budget has ended its last window, and it has not gone quiet since.
    was_cut_off: bool,
    settling: Settling,
    /// The last window that the next one has been planned from.
    reviewed_windows: u64,
    /// Its usage at the latest step, and the time of that step.
    pub usage: Usage,
    now: Duration,
    /// The share of the budget's rate that its samples have taken since the step before.
    load: f64,
    /// The same over about the last [`LOAD_SECONDS`] at its present interval.
    mean_load: f64,
    recent_overhead: RecentOverhead,
    usual_anonymous: Option<f64>,
}

impl Process {
    pub fn new(policy: Policy, tick_ns: f64, found: Duration, now: Duration) -> Self {
        let mut process = Self { tick_ns, found, now, ..Self::default() };
        (process.planned_at, process.grant_changed) = (now, now);
        process.set_policies(policy, None);
        process
    }

    pub fn set_policies(&mut self, policy: Policy, secondary: Option<Policy>) {
        self.needs_plan |= (policy, secondary) != (self.policy, self.secondary);
        (self.policy, self.secondary) = (policy, secondary);
        let budgets = policy.budget.zip(secondary.map_or(Some(0.0), |it| it.budget));
        let Some(share) = budgets.map(|(own, other)| own.max(other)) else {
            return (self.sample_bytes, self.budget) = (0, None);
        };
        let (tick_share, usage, now) = (self.tick_share(), &self.usage, self.now);
        let budget = self.budget.get_or_insert_with(|| Budget::full(share, tick_share, usage, now));
        budget.set_share(share, tick_share, usage, now);
    }

    fn bucket(&self) -> Option<Bucket> {
        self.budget.as_ref().map(|it| it.bucket)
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

    /// Whether it does more than wait for its turn.
    pub fn needs_each_step(&self, now: Duration) -> bool {
        self.grant != Grant::None
            || self.usage.phase != Phase::Off
            || self.has_priority()
            || now < self.watched_until
            || self.is_busy()
    }

    pub fn is_young(&self) -> bool {
        self.now - self.found < YOUNG
    }

    pub fn is_busy(&self) -> bool {
        let least = if self.usage.windows == 0 { MAYBE_BUSY_CPU_SHARE } else { BUSY_CPU_SHARE };
        self.was_cut_off || self.usage.cpu_share > least
    }

    /// The processor time that probes and ticks have taken from it since the latest step.
    pub fn newly_spent_ns(&self, usage: &Usage) -> f64 {
        let spent_ns = |it: &Usage| it.overhead.total_ns() + it.ticks as f64 * self.tick_ns;
        spent_ns(usage) - spent_ns(&self.usage)
    }

    pub fn overhead(&self) -> f64 {
        self.recent_overhead.share(1.0 - self.usage.waiting_share, self.now)
    }

    /// Begins a step. The methods below decide by this usage and this time.
    pub fn observe(&mut self, usage: Usage, now: Duration, random: &mut fastrand::Rng) {
        let Usage { overhead, windows, .. } = usage;
        let last = std::mem::replace(&mut self.usage, usage);
        let elapsed = now - std::mem::replace(&mut self.now, now);
        let elapsed_ns = elapsed.as_nanos().max(1) as f64;
        if let Some(budget) = &mut self.budget {
            budget.update(&usage, now);
            let spent_ns = overhead.samples_ns() - last.overhead.samples_ns();
            self.load = spent_ns / (elapsed_ns * budget.bucket.rate);
            self.mean_load +=
                (elapsed.as_secs_f64() / LOAD_SECONDS).min(1.0) * (self.load - self.mean_load);
        }
        if last.source != usage.source {
            // What its earlier windows could afford says nothing of an inserted sampler.
            (self.sample_bytes, self.reviewed_windows, self.was_cut_off) = (0, windows, false);
            self.needs_plan = true;
        }
        if last.windows == 0 && windows > 0 {
            // A first turn is short, and its probes may have come late.
            self.grant_changed = now - elapsed;
        }
        // Ticks slow all threads at once, so the process loses no more than one thread does.
        let ticks_ns = (usage.ticks - last.ticks) as f64 * self.tick_ns / usage.cpu_share.max(1.0);
        let lost_ns = overhead.total_ns() - last.overhead.total_ns()
            + ticks_ns
            + elapsed_ns * usage.lasting_share();
        self.recent_overhead.add(lost_ns, elapsed_ns * (1.0 - usage.waiting_share), now);
        let usual = self.usual_anonymous.get_or_insert(usage.anonymous_bytes as f64);
        let forgotten = (elapsed.as_secs_f64() / 60.0).min(1.0);
        *usual += forgotten * (usage.anonymous_bytes as f64 - *usual);

        self.settling.observe(&usage, now);
        if usage.phase == Phase::On && now - self.planned_at > QUIET_AFTER {
            self.was_cut_off = false;
            // It is probed without gaps, so nothing is known of how its windows would differ.
            self.settling.note_change(&usage, now);
        }
        if usage.phase == Phase::Off
            && std::mem::replace(&mut self.reviewed_windows, windows) < windows
        {
            match usage.was_interrupted {
                // That says nothing of how busy it is.
                true => self.overhead_at_close = overhead,
                false => self.review_window(random),
            }
        }
    }

    fn review_window(&mut self, random: &mut fastrand::Rng) {
        let Usage { last_window: (count, bytes), overhead, source, is_growing, .. } = self.usage;
        let samples = if is_growing { SAMPLES_WHILE_GROWING } else { SAMPLES_IN_A_WINDOW };
        self.last_window_cost =
            overhead.since(std::mem::replace(&mut self.overhead_at_close, overhead));
        let cost = self.last_window_cost;
        self.sample_bytes = MAX_INTERVAL.min(match source {
            Source::Shim if cost.samples_ns() < cost.enforced_ns() / 2.0 => self.sample_bytes,
            Source::Shim => 4 * self.shim_interval(),
            _ if count > samples => bytes / samples,
            _ => 0,
        });
        self.settling.review(&self.usage, count.min(samples), self.now);
        // At random, so that windows do not fall in step with the process's own rhythm.
        (self.jitter, self.closed, self.was_cut_off) = (0.5 + random.f64(), self.now, true);
    }

    /// The mean time between its windows, if they are to be rare.
    fn settled_gap(&self) -> Option<Duration> {
        let needs_windows = self.has_priority() || self.usage.is_growing;
        self.settling.gap(self.now).filter(|_| self.was_cut_off && !needs_windows)
    }

    /// After the first window those costs are paid anyway. A user who asks for a process gets it.
    fn max_lasting_share(&self) -> Option<f64> {
        let budget =
            self.budget.as_ref().filter(|_| self.usage.windows == 0 && !self.has_priority());
        budget.map(|it| it.max_lasting_share)
    }

    /// Why it cannot have a window now, as far as its own budget goes.
    pub fn rest_cause(&self) -> Option<RestCause> {
        let (budget, cost) = (self.budget.as_ref()?, self.last_window_cost);
        let (bucket, rested) = (budget.bucket, self.now - self.closed);
        let shares = self.usage.lasting_shares;
        if self.max_lasting_share().is_some_and(|it| shares.iter().sum::<f64>() > it) {
            let causes = [RestCause::Forks, RestCause::Threads, RestCause::Switches];
            return causes
                .into_iter()
                .zip(shares)
                .max_by(|a, b| a.1.total_cmp(&b.1))
                .map(|it| it.0);
        }
        let is_unaffordable = budget.is_unaffordable(&self.usage);
        let estimated_ns = cost.children_ns + cost.perf_events_ns;
        let rest_ns =
            ESTIMATE_WEIGHT * estimated_ns / bucket.rate - self.usage.last_window_ns as f64;
        let is_resting = is_unaffordable
            || bucket.share_left() <= WINDOW_SHARE * self.jitter
            || (rested < MAX_ESTIMATE_REST
                && (rested.as_nanos() as f64) < rest_ns
                && !self.has_priority());
        if !is_resting {
            let is_early = self.settled_gap().is_some_and(|it| rested < it.mul_f64(self.jitter));
            return is_early.then_some(RestCause::Settled);
        }
        Some(match () {
            () if self.usage.waiting_share > 0.8 => RestCause::ShortOfCpu { is_unaffordable },
            () if ESTIMATE_WEIGHT * estimated_ns <= cost.probes_ns => {
                RestCause::Traps { is_unaffordable }
            }
            () if cost.children_ns > cost.perf_events_ns => RestCause::Children { is_unaffordable },
            () => RestCause::PerfEvents { is_unaffordable },
        })
    }

    /// What its next window may spend before it must live on what it earns.
    pub fn window_budget(&self) -> Option<Bucket> {
        let (bucket, Some(gap)) = (self.bucket()?, self.settled_gap()) else {
            return self.bucket();
        };
        let load = self.last_window_cost.enforced_ns() / self.usage.last_window_ns.max(1) as f64;
        let wanted_ns =
            (load * SETTLED_COVERAGE * gap.as_nanos() as f64).max(MIN_SETTLED_WINDOW_NS);
        Some(bucket.drained_to(wanted_ns.min(WINDOW_SHARE * bucket.capacity_ns)))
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
            busy: self.is_busy().then(|| (self.usage.phase, self.rest_cause().is_none())),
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

    pub fn decide(&mut self, host_can_pay: bool) -> Option<Action> {
        if self.grant == Grant::None && self.has_priority() {
            self.set_grant(Grant::Pinned, false);
        }
        let Usage { phase, source, live_blocks, live_bytes, .. } = self.usage;
        let has_too_many = live_blocks > MAX_BLOCKS && source == Source::Allocator;
        let wants_plan = match phase {
            _ if self.grant == Grant::None => false,
            Phase::On if has_too_many && self.budget.is_some() => {
                let interval = live_bytes / (MAX_BLOCKS as u64 / 20);
                self.min_sample_bytes = interval.clamp(2, MAX_INTERVAL);
                return Some(Action::Detach);
            }
            _ if self.needs_plan && (phase == Phase::On || self.secondary.is_some()) => true,
            Phase::On => {
                let has_new_sampling = match source {
                    Source::Shim => self.adjust_shim_interval(),
                    _ => self.stop_sampling_if_quiet(),
                };
                if !has_new_sampling && self.has_new_budget() {
                    // It does not count as a new plan, since a process must be quiet for a while after one.
                    return Some(Action::Attach(self.current_plan()));
                }
                has_new_sampling
            }
            Phase::Closing => false,
            Phase::Off => (host_can_pay || self.has_priority()) && self.rest_cause().is_none(),
        };
        wants_plan.then(|| Action::Attach(self.plan()))
    }

    fn has_new_budget(&self) -> bool {
        let ((rate, sheds_perf_events), Some(budget)) = (self.planned, &self.budget) else {
            return false;
        };
        budget.sheds_perf_events != sheds_perf_events
            || !(rate / RATE_CHANGE..rate * RATE_CHANGE).contains(&budget.bucket.rate)
    }

    fn plan(&mut self) -> Plan {
        (self.planned_at, self.needs_plan) = (self.now, false);
        self.current_plan()
    }

    fn current_plan(&mut self) -> Plan {
        self.planned =
            self.budget.as_ref().map_or((0.0, false), |it| (it.bucket.rate, it.sheds_perf_events));
        let wanted = self.secondary.unwrap_or(self.policy).config;
        let sample_bytes = match (self.bucket(), self.usage.source) {
            (None, _) => wanted.sample_bytes,
            (_, Source::Shim) => self.shim_interval(),
            _ => self.sample_bytes.max(wanted.sample_bytes).max(self.min_sample_bytes),
        };
        Plan {
            config: CaptureConfig { tick_hz: self.tick_hz(), sample_bytes, ..wanted },
            skips_mappings: self.skips_mappings && self.secondary.is_none(),
            has_secondary: self.secondary.is_some(),
            sheds_perf_events: self.planned.1,
            max_lasting_share: self.max_lasting_share(),
            budget: if self.usage.phase == Phase::Off {
                self.window_budget()
            } else {
                self.bucket()
            },
        }
    }

    fn shim_interval(&self) -> u64 {
        let wanted = self.secondary.unwrap_or(self.policy).config.sample_bytes;
        self.sample_bytes.max(if wanted == 0 {
            shim_default(self.usage.places_blocks)
        } else {
            wanted
        })
    }

    /// Widens the shim's interval before the budget runs out, which keeps lifetimes whole, and
    /// narrows it again in calm times. Tells whether it has changed.
    fn adjust_shim_interval(&mut self) -> bool {
        let (Some(bucket), before) = (self.bucket(), self.shim_interval()) else { return false };
        // A start-up allocates most of the cold memory, so page evidence is worth more of the burst.
        let reserve = if self.usage.places_blocks { 0.5 } else { 0.9 };
        let load = if bucket.share_left() < 0.7 { self.load } else { self.mean_load };
        if load > 0.7 && bucket.share_left() < reserve {
            let factor = ((2.0 * load).min(1e6) as u64 + 1).next_power_of_two();
            self.mean_load /= factor as f64;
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
        let has_plenty = self.bucket().is_some_and(|it| it.share_left() > 0.9);
        has_plenty
            && self.now - self.planned_at > QUIET_AFTER
            && std::mem::take(&mut self.sample_bytes) != 0
    }
}
