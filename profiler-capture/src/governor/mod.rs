//! Decides which processes are probed when, so that each stays inside its budget and the host
//! inside its own. It is a pure step function: the time and the usage go in, and actions come out.
//! Times are readings of any monotonic clock.

mod bucket;
mod budget;
mod host;
mod overhead;
mod process;
mod quota;
mod settling;
#[cfg(test)]
mod simulation;
mod usage;

use std::collections::BTreeMap;
use std::hash::Hash;
use std::time::Duration;

use profiler_profile::snapshot::Source;

pub use bucket::Bucket;
pub use process::{DEFAULT_INTERVAL, YOUNG, shim_default};
pub use usage::{HostUsage, Overhead, Phase, Usage};

use crate::event::CaptureConfig;
use host::HostBudget;
use process::Process;
use quota::Grant;

/// The quota is not handed out again while this many detaches are pending.
const MAX_CLOSING: usize = 16;

/// A detach is charged only when it ends, so new processes are admitted only while few are pending.
const MAX_CLOSING_FOR_YOUNG: usize = 4;

/// Among many processes, most only wait for a turn. Those are visited once in this long for each
/// process, up to the limit.
const FULL_STEP_FOR_EACH: Duration = Duration::from_millis(4);
const MAX_FULL_STEP: Duration = Duration::from_secs(5);

/// How long a process keeps its priority after `top` has last looked at it.
const WATCH_TIME: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Policy {
    /// The share of its usable time that a process may lose. `None` for no limit.
    pub budget: Option<f64>,
    pub config: CaptureConfig,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct HostLimits {
    /// The share of all processors' time that probes, ticks and changes of links may take.
    pub budget: f64,
    pub links_per_file: usize,
}

impl HostLimits {
    /// For processes that a user has chosen, each of which has only its own budget.
    pub const NONE: Self = Self { budget: 1.0, links_per_file: usize::MAX };
}

/// How a process is to be probed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Plan {
    pub config: CaptureConfig,
    /// Probes on `mmap` and its family would double what a short turn costs.
    pub skips_mappings: bool,
    /// Whether it allows for a second recording that shares the probes.
    pub has_secondary: bool,
    /// It has no ticks and no side-band records for now, because they cost it too much.
    pub sheds_perf_events: bool,
    /// It gets no probes if they would cost it more than this share of its time for good.
    pub max_lasting_share: Option<f64>,
    /// What it may spend before the enforcer detaches. Without one, calls wait rather than be lost.
    pub budget: Option<Bucket>,
}

impl Plan {
    pub fn unlimited(config: CaptureConfig) -> Self {
        Self {
            config,
            skips_mappings: false,
            has_secondary: true,
            sheds_perf_events: false,
            max_lasting_share: None,
            budget: None,
        }
    }

    pub fn sees_mappings(&self, source: Source) -> bool {
        source == Source::Allocator && !self.skips_mappings
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    /// Also changes the probes that are on.
    Attach(Plan),
    Detach,
}

/// Why a process's own budget keeps it from a window. If it is unaffordable, that is so for over a
/// minute.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RestCause {
    Traps {
        is_unaffordable: bool,
    },
    Children {
        is_unaffordable: bool,
    },
    PerfEvents {
        is_unaffordable: bool,
    },
    ShortOfCpu {
        is_unaffordable: bool,
    },
    /// It has never been probed, since that would slow these for good.
    Forks,
    Threads,
    Switches,
    /// It could pay, but its profile needs few more windows.
    Settled,
}

#[derive(Default)]
pub struct Governor {
    processes: BTreeMap<u32, Process>,
    limits: HostLimits,
    pub processors: usize,
    tick_ns: f64,
    host: HostBudget,
    closing: usize,
    /// Whether some process is left without a grant.
    is_crowded: bool,
    /// When the processes that only wait are visited next, and how many had no window the last time.
    next_full_step: Duration,
    unseen: usize,
    random: fastrand::Rng,
}

impl Governor {
    /// `tick_ns` is what one tick costs.
    pub fn new(limits: HostLimits, processors: usize, tick_ns: f64, seed: u64) -> Self {
        let host = HostBudget::full(limits.budget * processors as f64);
        let random = fastrand::Rng::with_seed(seed);
        Self { limits, processors, tick_ns, host, random, ..Self::default() }
    }

    /// Gives `policy` with ticks that take at most half of its budget.
    pub fn affordable(&self, mut policy: Policy) -> Policy {
        let max_hz = policy.budget.map_or(u32::MAX, |it| (it / 2.0 / self.tick_ns * 1e9) as u32);
        policy.config.tick_hz = policy.config.tick_hz.min(max_hz);
        policy
    }

    /// Whether a young process could be probed. If not, admitting it would only add to the debt.
    pub fn affords_young(&self) -> bool {
        self.host.affords_young() && !self.is_crowded && self.closing < MAX_CLOSING_FOR_YOUNG
    }

    /// Its age counts from `found`.
    pub fn add(&mut self, pid: u32, policy: Policy, found: Duration, now: Duration) {
        let mut process = Process::new(policy, self.tick_ns, found, now);
        process.is_chosen = self.limits == HostLimits::NONE;
        self.processes.insert(pid, process);
    }

    pub fn remove(&mut self, pid: u32, usage: &Usage) {
        if let Some(process) = self.processes.remove(&pid) {
            self.host.charge(&process, usage);
        }
    }

    /// A process keeps its rate of ticks, because its evidence rests on that.
    pub fn reconfigure(&mut self, limits: HostLimits, policy: Policy) {
        self.limits = limits;
        self.host.set_rate(limits.budget * self.processors as f64);
        for process in self.processes.values_mut() {
            let config =
                CaptureConfig { sample_bytes: policy.config.sample_bytes, ..process.policy.config };
            process.set_policies(Policy { budget: policy.budget, config }, process.secondary);
        }
    }

    /// While a second recording shares a process's probes, the larger of the two budgets holds.
    pub fn set_secondary(&mut self, pid: u32, secondary: Option<Policy>) {
        self.processes.entry(pid).and_modify(|it| it.set_policies(it.policy, secondary));
    }

    /// Somebody is looking at this process, so for a while it waits for no other.
    pub fn watch(&mut self, pid: u32, now: Duration) {
        self.processes.entry(pid).and_modify(|it| it.watched_until = now + WATCH_TIME);
    }

    /// Whether the process has its share of the quota, and so gets windows.
    pub fn has_grant(&self, pid: u32) -> bool {
        self.processes.get(&pid).is_some_and(|it| it.grant != Grant::None)
    }

    pub fn rest_cause(&self, pid: u32) -> Option<RestCause> {
        self.processes.get(&pid)?.rest_cause()
    }

    /// The share of its usable time in the last minute that a process has lost.
    pub fn overhead(&self, pid: u32) -> f64 {
        self.processes.get(&pid).map_or(0.0, Process::overhead)
    }

    /// The processor time that probes, ticks and changes of links have taken on the host.
    pub fn spent_ns(&self) -> f64 {
        self.host.spent_ns()
    }

    /// How long to wait for the next step. It is random, since windows open at steps, and longer
    /// among many processes, where a step has more to do.
    pub fn pause(&mut self) -> Duration {
        Duration::from_millis(self.random.u64(30..100) + self.processes.len().min(1600) as u64 / 4)
    }

    /// `files_of` gives the files that a process has links on, or would have.
    pub fn step<'a, File: Hash + Eq + 'a>(
        &mut self,
        now: Duration,
        host: HostUsage,
        usage_of: impl Fn(u32) -> Usage,
        files_of: impl Fn(u32) -> &'a [File],
    ) -> Vec<(u32, Action)> {
        self.closing = host.closing;
        let (count, is_full) = (self.processes.len(), self.next_full_step <= now);
        let hurries = !self.host.is_long_round();
        let is_visited =
            |it: &Process| is_full || it.needs_each_step(now) || (hurries && it.usage.windows == 0);
        let mut all = Vec::from_iter(self.processes.iter_mut().filter(|(_, it)| is_visited(it)));
        for (pid, process) in &mut all {
            let usage = usage_of(**pid);
            self.host.charge(process, &usage);
            process.observe(usage, now, &mut self.random);
        }
        if is_full {
            self.next_full_step = now + MAX_FULL_STEP.min(FULL_STEP_FOR_EACH * count as u32);
            self.unseen = all.iter().filter(|(_, it)| it.usage.windows == 0).count();
        }
        let mut actions = Vec::new();
        self.host.begin_step(host.linking_ns, self.unseen, now);
        if self.host.is_overrun() {
            let probed = |it: &Process| it.usage.phase == Phase::On && !it.has_priority();
            let probed = Vec::from_iter(all.iter_mut().filter(|(_, it)| probed(it)));
            // To cut off a process that costs next to nothing would not pay the debt.
            let fair_share = self.host.rate() / (2 * probed.len()) as f64;
            let costly = probed.into_iter().filter(|(_, it)| it.overhead() > fair_share);
            let costliest = costly.max_by(|(_, a), (_, b)| a.overhead().total_cmp(&b.overhead()));
            if let Some((pid, process)) = costliest {
                process.usage.phase = Phase::Closing;
                actions.push((**pid, Action::Detach));
            }
        } else if self.host.has_any_left() && host.closing < MAX_CLOSING {
            let requests = Vec::from_iter(all.iter().map(|(pid, it)| it.request(files_of(**pid))));
            let grants = quota::assign(&requests, count, self.limits.links_per_file);
            self.is_crowded = grants.contains(&Grant::None) || all.len() < count;
            for ((pid, process), grant) in all.iter_mut().zip(grants) {
                if process.set_grant(grant, self.is_crowded) {
                    actions.push((**pid, Action::Detach));
                }
            }
        }

        // Those that have waited longest come first, in case not all can be paid for.
        all.retain(|(_, it)| it.grant != Grant::None || it.has_priority());
        all.sort_by_key(|(_, process)| process.planned_at);
        for (&pid, process) in all {
            let Some(action) = process.decide(self.host.can_pay_for(process)) else { continue };
            if process.usage.phase != Phase::On {
                self.host.note_attach(process);
            }
            actions.push((pid, action));
        }
        actions
    }
}
