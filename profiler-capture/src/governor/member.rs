//! One governed process: its budget, its windows, and how densely they sample.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Policy;
use super::breaker::{Breaker, Fuse};
use super::bucket::Bucket;
use super::seats::Seat;
use crate::engine::{DEFAULT_INTERVAL, Method, START_TIME, Summary, Target};
use crate::probes::Costs;
use crate::process::Memory;
use profiler_profile::file::FileId;
use profiler_profile::snapshot::Source;

/// A process may spend this many seconds' budget at once, up to the longest burst.
const BURST_SECONDS: f64 = 5.0;
const MAX_BURST_NS: f64 = 100e6;

/// A window is opened with about this share of the burst to spend.
const WINDOW_SHARE: f64 = 0.15;

/// A window that saw more blocks is followed by one that samples about as many.
const SAMPLES_IN_A_WINDOW: u64 = 2000;

/// A process with more live blocks is sampled from then on, to about a twentieth of them.
const MAX_BLOCKS: usize = 500_000;

const WIDEST_INTERVAL: u64 = 1 << 30;

/// A window that lasts this long is of a process that has gone quiet.
const QUIET_AFTER: Duration = Duration::from_secs(10);

/// Most processes that are younger are about to end.
pub const YOUNG: Duration = Duration::from_secs(3);

/// Of the host's burst, which no young process may spend.
pub(super) const SHARE_KEPT_FROM_YOUNG: f64 = 0.6;

const OVERHEAD_SPAN: Duration = Duration::from_secs(60);

/// Memory gained in about the last minute counts this many times.
const GROWTH_WEIGHT: f64 = 10.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Probed,
    /// Between two windows.
    Resting,
    /// For a seat, or for its start to be over.
    Waiting,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Probed => "probed",
            Self::Resting => "resting",
            Self::Waiting => "waiting",
        }
    }
}

pub struct Member {
    pub target: Target,
    pub summary: Summary,
    pub memory: Memory,
    pub(super) exit: OwnedFd,
    pub(super) files: Vec<FileId>,
    pub(super) seat: Seat,
    /// Their probes would double what a turn costs.
    pub(super) skips_mappings: bool,
    pub(super) moved: Instant,
    pub(super) policy: Policy,
    /// That of an `attach` that shares the probes.
    pub(super) guest: Option<Policy>,
    /// When its children's breakpoints are to be cleared, and the children that are known.
    pub(super) clearing: Option<(Instant, Vec<u32>)>,
    pub(super) cleared: Instant,
    /// When its program started, or at least was found.
    pub(super) started: Instant,
    costs: Costs,
    fuse: Option<Arc<Fuse>>,
    tick_hz: u32,
    sample_bytes: u64,
    least_sample_bytes: u64,
    /// When the shim's interval was last looked at, and the overhead up to then.
    paced: (Instant, f64),
    next_window_ns: f64,
    window_opened: Instant,
    found: Instant,
    recent_overhead: VecDeque<(Instant, f64)>,
    usual_anonymous: f64,
    memory_read: Instant,
}

impl Member {
    pub(super) fn new(
        mut target: Target,
        exit: OwnedFd,
        found: Instant,
        policy: Policy,
        costs: Costs,
    ) -> Self {
        let (now, memory) = (Instant::now(), target.read_memory());
        let mut member = Self {
            files: target.allocator_files(),
            target,
            summary: Summary::default(),
            memory,
            exit,
            seat: Seat::None,
            skips_mappings: false,
            moved: now,
            policy,
            guest: None,
            clearing: None,
            cleared: now,
            started: found,
            costs,
            fuse: None,
            tick_hz: 0,
            sample_bytes: 0,
            least_sample_bytes: 0,
            paced: (now, 0.0),
            next_window_ns: 0.0,
            window_opened: now,
            found,
            recent_overhead: VecDeque::from([(now, 0.0)]),
            usual_anonymous: memory.anonymous as f64,
            memory_read: now,
        };
        member.apply_policy();
        member
    }

    /// `None` for no limit.
    pub fn budget(&self) -> Option<f64> {
        let guest = self.guest.map_or(Some(0.0), |guest| guest.budget);
        Some(self.policy.budget?.max(guest?))
    }

    /// Ticks slow each thread alike, however many there are, so their share is set aside.
    pub(super) fn apply_policy(&mut self) {
        let wanted_hz =
            self.policy.method.tick_hz.max(self.guest.map_or(0, |it| it.method.tick_hz));
        let Some(budget) = self.budget() else {
            (self.tick_hz, self.sample_bytes, self.fuse) = (wanted_hz, 0, None);
            return;
        };
        self.tick_hz = wanted_hz;
        let rate = (budget - self.tick_share()).max(budget / 4.0);
        let burst_ns = (budget * BURST_SECONDS * 1e9).min(MAX_BURST_NS);
        match &self.fuse {
            Some(fuse) => {
                let mut bucket = fuse.bucket.lock().unwrap();
                (bucket.rate, bucket.capacity_ns) = (rate, burst_ns);
            }
            None => {
                let switch = self.target.switch();
                let bucket =
                    Mutex::new(Bucket::full(rate, burst_ns, switch.overhead_ns(), Instant::now()));
                self.fuse = Some(Arc::new(Fuse { switch, bucket }));
            }
        }
        self.next_window_ns = self.next_window_ns.min(burst_ns / 2.0);
    }

    fn tick_share(&self) -> f64 {
        f64::from(self.tick_hz) * self.costs.tick_ns() * 1e-9
    }

    pub fn state(&self) -> State {
        match self.seat {
            Seat::None => State::Waiting,
            _ if self.target.switch().is_on() => State::Probed,
            _ if self.is_starting() => State::Waiting,
            _ => State::Resting,
        }
    }

    /// Whether it may be about to copy code that would have probes.
    pub fn is_starting(&self) -> bool {
        self.started.elapsed() < START_TIME && self.target.probes_executable()
    }

    pub(super) fn is_young(&self, now: Instant) -> bool {
        now - self.found < YOUNG
    }

    /// How much of the host's burst its links must leave, so that neither a stream of brief
    /// processes nor the windows of busy ones keep a new service waiting.
    pub(super) fn share_kept_for_others(&self, now: Instant) -> f64 {
        match self.summary.windows {
            0 if self.is_young(now) => SHARE_KEPT_FROM_YOUNG,
            0 => 0.0,
            _ => 0.3,
        }
    }

    pub(super) fn may_resume(&self) -> bool {
        let can_pay = self.fuse.as_ref().is_none_or(|fuse| fuse.left_ns() > self.next_window_ns);
        can_pay && !self.target.is_unlinking()
    }

    /// Turns the probes on, or brings those that are on in line with the policy.
    pub(super) fn resume(&mut self, breaker: &Breaker) -> Result<()> {
        if self.is_starting() {
            return Ok(());
        }
        let sample_bytes = match self.target.source() {
            Source::Shim if self.fuse.is_some() => self.shim_interval(),
            _ => self.sample_bytes.max(self.guest.unwrap_or(self.policy).method.sample_bytes),
        };
        let is_governed = self.fuse.is_some();
        let sample_bytes = sample_bytes.max(if is_governed { self.least_sample_bytes } else { 0 });
        self.window_opened = Instant::now();
        if self.summary.windows == 0 {
            // A first turn is short, and the host may not have afforded its probes at once.
            self.moved = self.window_opened;
        }
        self.target.resume(&Method {
            tick_hz: self.tick_hz,
            sample_bytes,
            is_governed,
            skips_mappings: self.skips_mappings && self.guest.is_none(),
            ignores_markers: self.guest.unwrap_or(self.policy).method.ignores_markers,
            ..self.policy.method
        })?;
        self.fuse.iter().for_each(|fuse| breaker.arm(fuse));
        Ok(())
    }

    /// Plans the next window if one has just ended.
    pub(super) fn settle_window(&mut self) {
        let Some(seen) = self.target.settle_window() else { return };
        self.sample_bytes = match self.target.source() {
            Source::Shim => (4 * self.shim_interval()).min(WIDEST_INTERVAL),
            _ if seen.sizes.count() > SAMPLES_IN_A_WINDOW => {
                (seen.sizes.sum / SAMPLES_IN_A_WINDOW).min(WIDEST_INTERVAL)
            }
            _ => 0,
        };
        // At random, so that windows do not fall in step with the process's own rhythm.
        let burst_ns =
            self.fuse.as_ref().map_or(0.0, |fuse| fuse.bucket.lock().unwrap().capacity_ns);
        self.next_window_ns = burst_ns * WINDOW_SHARE * (0.5 + fastrand::f64());
    }

    fn shim_interval(&self) -> u64 {
        let wanted = self.guest.unwrap_or(self.policy).method.sample_bytes;
        self.sample_bytes.max(if wanted == 0 { DEFAULT_INTERVAL } else { wanted })
    }

    /// Widens the shim's interval before the budget runs out, which keeps lifetimes whole, and
    /// narrows it again in calm times. Tells whether it has changed.
    pub(super) fn pace_shim(&mut self, now: Instant) -> bool {
        let Some(fuse) = &self.fuse else { return false };
        let (left_ns, bucket) = (fuse.left_ns(), *fuse.bucket.lock().unwrap());
        let spent_ns = fuse.switch.overhead_ns();
        let (then, spent_before_ns) = std::mem::replace(&mut self.paced, (now, spent_ns));
        let load =
            (spent_ns - spent_before_ns) / (now - then).as_nanos().max(1) as f64 / bucket.rate;
        let before = self.shim_interval();
        if load > 0.7 && left_ns < 0.9 * bucket.capacity_ns {
            let factor = ((2.0 * load).min(1e6) as u64 + 1).next_power_of_two();
            self.sample_bytes = (before * factor).min(WIDEST_INTERVAL);
        } else if load > 0.25 {
            self.window_opened = now;
        } else if now - self.window_opened > QUIET_AFTER {
            self.sample_bytes /= 2;
        }
        self.shim_interval() != before
    }

    /// Whether it is sampled though it could now afford not to be.
    pub(super) fn stop_sampling_if_quiet(&mut self) -> bool {
        let has_plenty =
            |fuse: &Arc<Fuse>| fuse.left_ns() > 0.9 * fuse.bucket.lock().unwrap().capacity_ns;
        let is_quiet = self.sample_bytes != 0
            && self.window_opened.elapsed() > QUIET_AFTER
            && self.fuse.as_ref().is_some_and(has_plenty);
        if is_quiet {
            self.sample_bytes = 0;
        }
        is_quiet
    }

    /// The processor time that probes and ticks have taken from it so far.
    pub(super) fn spent_ns(&self) -> f64 {
        self.target.switch().overhead_ns() + self.target.ticks() as f64 * self.costs.tick_ns()
    }

    /// The share of the last minute that probes took, with that of the ticks in a busy thread.
    pub fn overhead(&self) -> f64 {
        let at =
            |entry: Option<&(Instant, f64)>| entry.map_or(0.0, |&(_, overhead_ns)| overhead_ns);
        let probes_ns = at(self.recent_overhead.back()) - at(self.recent_overhead.front());
        let is_ticking = self.state() == State::Probed;
        probes_ns / OVERHEAD_SPAN.as_nanos() as f64
            + if is_ticking { self.tick_share() } else { 0.0 }
    }

    pub(super) fn refresh(&mut self, now: Instant) {
        self.summary = self.target.summary();
        if self.summary.blocks > MAX_BLOCKS
            && self.fuse.is_some()
            && self.target.source() == Source::Allocator
        {
            self.least_sample_bytes =
                (20 * self.summary.live_bytes / MAX_BLOCKS as u64).clamp(2, WIDEST_INTERVAL);
            self.target.switch().turn_off();
        }
        self.files = self.target.allocator_files();
        self.recent_overhead.push_back((now, self.target.switch().overhead_ns()));
        while self.recent_overhead.pop_front_if(|(time, _)| now - *time > OVERHEAD_SPAN).is_some() {
        }

        self.memory = self.target.read_memory();
        let forgotten = ((now - self.memory_read).as_secs_f64() / 60.0).min(1.0);
        self.usual_anonymous += forgotten * (self.memory.anonymous as f64 - self.usual_anonymous);
        self.memory_read = now;
    }

    pub(super) fn is_stale(&self, now: Instant) -> bool {
        let fresh_for = if self.seat == Seat::None { 10 } else { 1 };
        now - self.memory_read >= Duration::from_secs(fresh_for)
    }

    pub(super) fn score(&self) -> f64 {
        let held = self.memory.anonymous as f64;
        match self.guest {
            Some(_) => f64::INFINITY,
            None => held + GROWTH_WEIGHT * (held - self.usual_anonymous).max(0.0),
        }
    }
}
