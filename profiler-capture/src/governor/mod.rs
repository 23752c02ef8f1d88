//! Decides which processes are probed when, so that each stays inside its budget and the host
//! inside its own. It is a pure step function: the time and the usage go in, and actions come out.
//! Times are readings of any monotonic clock.

mod bucket;
mod process;
mod quota;
#[cfg(test)]
mod simulation;

use std::collections::BTreeMap;
use std::hash::Hash;
use std::time::Duration;

use profiler_profile::snapshot::Source;

pub use bucket::Bucket;
pub use process::{DEFAULT_INTERVAL, YOUNG};

use crate::event::CaptureConfig;
use process::Process;
use quota::Grant;

/// The host may spend this many seconds' budget at once. On two processors, that pays for
/// attaching to 500 processes once.
const HOST_BURST_SECONDS: f64 = 120.0;

/// The quota is not handed out again while this many detaches are pending.
const MAX_CLOSING: usize = 16;

/// A detach is charged only when it ends, so new processes are admitted only while few are pending.
const MAX_CLOSING_FOR_YOUNG: usize = 4;

/// What attaching will cost is only an estimate, so one step does not do much of it.
const MAX_ATTACHES_IN_A_STEP: usize = 16;

/// How long a process keeps its priority after `top` has last looked at it.
const WATCH_TIME: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Policy {
    /// The share of its wall time that a process may lose. `None` for no limit.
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
    /// What it may spend before the enforcer detaches. Without one, calls wait rather than be lost.
    pub budget: Option<Bucket>,
}

impl Plan {
    pub fn unlimited(config: CaptureConfig) -> Self {
        Self { config, skips_mappings: false, has_secondary: true, budget: None }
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
    /// The same for a long time, so its mappings need not be followed either.
    Suspend,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// It has a plan, whether or not its probes are on yet.
    On,
    Closing,
    #[default]
    Off,
}

/// What is known of one process at a step. The counts are totals.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub source: Source,
    pub phase: Phase,
    pub windows: u64,
    pub overhead_ns: f64,
    pub ticks: u64,
    pub anonymous_bytes: u64,
    pub live_blocks: usize,
    pub live_bytes: u64,
    /// The allocations and their bytes in the last window that has closed.
    pub last_window: (u64, u64),
}

#[derive(Clone, Copy, Default)]
pub struct HostUsage {
    /// The processor time that admissions and changes of links have taken in all.
    pub linking_ns: f64,
    /// How many detaches are pending.
    pub closing: usize,
}

#[derive(Default)]
pub struct Governor {
    processes: BTreeMap<u32, Process>,
    limits: HostLimits,
    pub processors: usize,
    tick_ns: f64,
    /// Pays for everything. While it is empty, no link is made.
    host: Bucket,
    /// Pays for hits and ticks alone. While it is empty, probes go. Changes of links are left out,
    /// since removing probes to pay for those would cost more of them.
    running: Bucket,
    running_ns: f64,
    host_usage: HostUsage,
    attaches: u64,
    random: fastrand::Rng,
}

impl Governor {
    /// `tick_ns` is what one tick costs.
    pub fn new(limits: HostLimits, processors: usize, tick_ns: f64, seed: u64) -> Self {
        let (rate, capacity_ns) = host_allowance(limits, processors);
        let (host, random) =
            (Bucket::full(rate, capacity_ns, Duration::ZERO), fastrand::Rng::with_seed(seed));
        Self { limits, processors, tick_ns, host, running: host, random, ..Self::default() }
    }

    /// Gives `policy` with ticks that take at most half of its budget.
    pub fn affordable(&self, mut policy: Policy) -> Policy {
        let max_hz = policy.budget.map_or(u32::MAX, |it| (it / 2.0 / self.tick_ns * 1e9) as u32);
        policy.config.tick_hz = policy.config.tick_hz.min(max_hz);
        policy
    }

    /// Whether a young process could be probed. If not, admitting it would only add to the debt.
    pub fn affords_young(&self) -> bool {
        self.host.share_left() > process::RESERVE_FROM_YOUNG
            && self.host_usage.closing < MAX_CLOSING_FOR_YOUNG
    }

    /// Its age counts from `found`.
    pub fn add(&mut self, pid: u32, policy: Policy, found: Duration, now: Duration) {
        let mut process = Process::new(policy, self.tick_ns, found, now);
        process.is_chosen = self.limits == HostLimits::NONE;
        self.processes.insert(pid, process);
    }

    pub fn remove(&mut self, pid: u32, usage: &Usage) {
        if let Some(process) = self.processes.remove(&pid) {
            self.running_ns += process.newly_spent_ns(usage);
        }
    }

    /// A process keeps its rate of ticks, because its evidence rests on that.
    pub fn reconfigure(&mut self, limits: HostLimits, policy: Policy) {
        self.limits = limits;
        for bucket in [&mut self.host, &mut self.running] {
            (bucket.rate, bucket.capacity_ns) = host_allowance(limits, self.processors);
        }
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

    /// The share of the last minute that probes took from a process, with that of the ticks in a
    /// busy thread.
    pub fn overhead(&self, pid: u32) -> f64 {
        self.processes.get(&pid).map_or(0.0, Process::overhead)
    }

    /// The processor time that probes, ticks and changes of links have taken on the host.
    pub fn spent_ns(&self) -> f64 {
        self.running_ns + self.host_usage.linking_ns
    }

    /// How long to wait for the next step. It is random, since windows open at steps, and longer
    /// among many processes, since a step visits each.
    pub fn pause(&mut self) -> Duration {
        Duration::from_millis(self.random.u64(30..100) + self.processes.len().min(600) as u64 / 4)
    }

    /// `files_of` gives the files that a process has links on, or would have.
    pub fn step<'a, File: Hash + Eq + 'a>(
        &mut self,
        now: Duration,
        host: HostUsage,
        usage_of: impl Fn(u32) -> Usage,
        files_of: impl Fn(u32) -> &'a [File],
    ) -> Vec<(u32, Action)> {
        self.host_usage = host;
        for (&pid, process) in &mut self.processes {
            let usage = usage_of(pid);
            self.running_ns += process.newly_spent_ns(&usage);
            process.observe(usage, now, &mut self.random);
        }
        let (mut all, mut actions) = (Vec::from_iter(&mut self.processes), Vec::new());
        let mut host_left_ns = self.host.update(self.running_ns + host.linking_ns, now);
        if self.running.update(self.running_ns, now) < 0.0 {
            let probed =
                all.iter_mut().filter(|(_, it)| it.usage.phase == Phase::On && !it.has_priority());
            let costliest = probed.max_by(|(_, a), (_, b)| a.overhead().total_cmp(&b.overhead()));
            if let Some((pid, process)) = costliest {
                process.usage.phase = Phase::Closing;
                actions.push((**pid, Action::Detach));
            }
        } else if host_left_ns > 0.0 && host.closing < MAX_CLOSING {
            let requests = Vec::from_iter(all.iter().map(|(pid, it)| it.request(files_of(**pid))));
            let grants = quota::assign(&requests, self.limits.links_per_file);
            let is_crowded = grants.contains(&Grant::None);
            for ((pid, process), grant) in all.iter_mut().zip(grants) {
                if process.set_grant(grant, is_crowded) {
                    actions.push((**pid, Action::Suspend));
                }
            }
        }

        // Those that have waited longest come first, in case not all can be paid for.
        all.sort_by_key(|(_, process)| process.planned_at);
        // Until one attach has been measured, it counts as costing all that there is.
        let attach_ns =
            if self.attaches == 0 { f64::INFINITY } else { host.linking_ns / self.attaches as f64 };
        let mut attaches = 0;
        for (&pid, process) in all {
            let host_can_pay = attaches < MAX_ATTACHES_IN_A_STEP
                && host_left_ns > process.host_reserve() * self.host.capacity_ns;
            let Some(action) = process.decide(host_can_pay) else { continue };
            if process.usage.phase != Phase::On {
                // It may spend its whole burst before the next step sees that.
                host_left_ns -= attach_ns + process.bucket.map_or(0.0, |it| it.left_ns());
                attaches += 1;
            }
            actions.push((pid, action));
        }
        self.attaches += attaches as u64;
        actions
    }
}

fn host_allowance(limits: HostLimits, processors: usize) -> (f64, f64) {
    let rate = limits.budget * processors as f64;
    (rate, rate * HOST_BURST_SECONDS * 1e9)
}
