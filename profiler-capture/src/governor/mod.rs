//! Decides which processes are probed when, so that each stays inside its budget and the host
//! inside its own. This is the only arrow back in the way of the data.

mod breaker;
mod bucket;
mod member;
mod seats;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

pub use member::{Member, State, YOUNG};

use crate::engine::{self, Engine, Method, Notice, Origin};
use crate::probes::Costs;
use crate::process;
use breaker::Breaker;
use bucket::Bucket;
use profiler_profile::os;
use profiler_profile::snapshot::{Ending, ProcessInfo, Source};
use profiler_profile::symbolize::Profile;
use seats::{Claim, Seat};

/// The host may spend this many seconds' budget at once: on two processors, a first turn for 500
/// processes.
const HOST_BURST_SECONDS: f64 = 120.0;

/// No more processes are seated while this many are still being unlinked.
const MAX_UNLINKING: u32 = 16;

/// An unlinking is paid when it is over, so young processes wait for fewer of them.
const MAX_UNLINKING_FOR_YOUNG: u32 = 4;

const MAX_FORMER: usize = 1024;

/// Most children call exec by then, which clears their breakpoints for free.
const CLEAR_CHILD_AFTER: Duration = Duration::from_millis(30);

/// How soon breakpoints are cleared that may be in a child that is not known.
const CLEAR_UNKNOWN_AFTER: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Policy {
    /// The share of its wall time that a process may lose. `None` for no limit.
    pub budget: Option<f64>,
    pub method: Method,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HostLimits {
    /// The share of all processors' time that probes, ticks and changes of links may take.
    pub budget: f64,
    pub links_per_file: usize,
}

/// A process image that is no longer governed.
pub struct Ended {
    pub pid: u32,
    pub summary: engine::Summary,
    pub profile: Profile,
    pub guests_profile: Option<Profile>,
}

pub struct Governor {
    members: BTreeMap<u32, Member>,
    ended: Vec<Ended>,
    /// The pids, start times and counts of the latest images that were let go of while running.
    former: VecDeque<(u32, u64, u32)>,
    breaker: Breaker,
    limits: HostLimits,
    /// Pays for everything. While it is empty, no link is made.
    host: Bucket,
    /// Pays for hits and ticks alone. While it is empty, probes go. Changes of links are left out,
    /// since removing probes to pay for those would cost more of them.
    running: Bucket,
    spent_by_former_ns: f64,
    spent_on_admission_ns: f64,
    pub costs: Costs,
    pub processors: usize,
    pub engine: Engine,
}

impl Governor {
    pub fn new(engine: Engine, limits: HostLimits) -> Result<Self> {
        let (rate, capacity_ns) = host_allowance(limits);
        Ok(Self {
            members: BTreeMap::new(),
            ended: Vec::new(),
            former: VecDeque::new(),
            breaker: Breaker::start()?,
            limits,
            host: Bucket::full(rate, capacity_ns, 0.0, Instant::now()),
            running: Bucket::full(rate, capacity_ns, 0.0, Instant::now()),
            spent_by_former_ns: 0.0,
            spent_on_admission_ns: 0.0,
            costs: engine.costs()?,
            processors: processors(),
            engine,
        })
    }

    /// For processes that a user has chosen. Each has its own budget, and the host none.
    pub fn of_chosen(engine: Engine, pids: &[u32], policy: Policy) -> Result<Self> {
        let unlimited = HostLimits { budget: 1.0, links_per_file: usize::from(u16::MAX) };
        let mut governor = Self::new(engine, unlimited)?;
        for &pid in pids {
            governor.admit(pid, 0, started(pid)?, policy, |_| None)?;
        }
        Ok(governor)
    }

    pub fn members(&self) -> &BTreeMap<u32, Member> {
        &self.members
    }

    pub fn member_mut(&mut self, pid: u32) -> Option<&mut Member> {
        self.members.get_mut(&pid)
    }

    /// `policy`, with ticks that take at most half of its budget.
    fn affordable(&self, mut policy: Policy) -> Policy {
        if let Some(budget) = policy.budget {
            let most_hz = (budget / 2.0 / self.costs.tick_ns() * 1e9) as u32;
            policy.method.tick_hz = policy.method.tick_hz.min(most_hz);
        }
        policy
    }

    /// Whether a young process could be probed. If not, taking it in would only add to the debt.
    pub fn affords_young(&self) -> bool {
        self.host.share_left() > member::SHARE_KEPT_FROM_YOUNG
            && self.engine.unlinking() < MAX_UNLINKING_FOR_YOUNG
    }

    /// Takes a process in, unless `refusal` gives a reason. It is probed from the next step on,
    /// if there is a seat. Its age counts from `found`.
    pub fn admit(
        &mut self,
        pid: u32,
        exec_count: u32,
        found: Instant,
        policy: Policy,
        refusal: impl FnOnce(&ProcessInfo) -> Option<&'static str>,
    ) -> Result<()> {
        let (policy, start) = (self.affordable(policy), os::thread_cpu_time());
        let exit = process::open_pidfd(pid)?;
        let method = Method { is_governed: policy.budget.is_some(), ..policy.method };
        let target = self.engine.watch(pid, Origin { from_start: false, exec_count }, method);
        self.spent_on_admission_ns += (os::thread_cpu_time() - start).as_nanos() as f64;
        let target = target?;
        if let Some(refusal) = refusal(&target.info) {
            bail!(refusal);
        }
        target.check_safety()?;
        target.check_allocator()?;
        let is_forked = process::stat(pid).is_ok_and(|stat| process::is_forked_image(&stat));
        let mut member = Member::new(target, exit, found, policy, self.costs);
        member.started = if is_forked { started(pid)? } else { found };
        self.members.insert(pid, member);
        Ok(())
    }

    /// One more than that of the process's last image here, whose profile may not be stored yet.
    pub fn next_exec_count(&self, process: &ProcessInfo) -> u32 {
        let mut earlier = self.former.iter().rev();
        let last = earlier.find(|&&(pid, start_ticks, _)| {
            (pid, start_ticks) == (process.pid, process.start_ticks)
        });
        last.map_or(0, |&(.., exec_count)| exec_count + 1)
    }

    /// The rate of ticks of a process that is in already stays, as its evidence rests on it.
    pub fn reconfigure(&mut self, limits: HostLimits, policy: Policy) {
        self.limits = limits;
        for bucket in [&mut self.host, &mut self.running] {
            (bucket.rate, bucket.capacity_ns) = host_allowance(limits);
        }
        for member in self.members.values_mut() {
            member.policy.budget = policy.budget;
            member.policy.method.sample_bytes = policy.method.sample_bytes;
            member.target.set_cold_rule(policy.method.cold_rule);
            member.apply_policy();
        }
    }

    /// Starts a second profile of a member, on its probes, with the larger of the two budgets.
    pub fn add_guest(&mut self, pid: u32, policy: Policy) -> Result<()> {
        let policy = self.affordable(policy);
        let member =
            self.members.get_mut(&pid).with_context(|| format!("process {pid} has gone"))?;
        ensure!(
            member.guest.is_none(),
            "another `memprofd attach` has process {pid}; wait for it to leave"
        );
        if member.target.info.exec_count == 0 {
            // It may have run for long before it was found.
            member.started = member.started.min(started(pid)?);
        }
        (member.guest, member.seat) = (Some(policy), Seat::Held);
        member.apply_policy();
        let resumed = member.resume(&self.breaker);
        if resumed.is_ok() {
            member.target.add_guest(policy.method);
        } else {
            member.guest = None;
            member.apply_policy();
        }
        resumed
    }

    pub fn remove_guest(&mut self, pid: u32) -> Option<Profile> {
        let member = self.members.get_mut(&pid)?;
        member.guest.take()?;
        let profile = member.target.finish_guest(Ending::Detached);
        member.apply_policy();
        if member.state() == State::Probed && member.resume(&self.breaker).is_err() {
            member.target.switch().turn_off();
        }
        Some(profile)
    }

    /// [`Self::take_ended`] gives its profile.
    pub fn release(&mut self, pid: u32, ending: Ending) {
        let Some(mut member) = self.members.remove(&pid) else { return };
        self.spent_by_former_ns += member.spent_ns();
        if ending != Ending::Exited {
            let ProcessInfo { start_ticks, exec_count, .. } = member.target.info;
            self.former.push_back((pid, start_ticks, exec_count));
            self.former.drain(..self.former.len().saturating_sub(MAX_FORMER));
        }
        let guests_profile = member.guest.map(|_| member.target.finish_guest(ending));
        let summary = member.target.summary();
        self.ended.push(Ended {
            pid,
            summary,
            profile: member.target.finish(ending),
            guests_profile,
        });
    }

    /// Removes all probes, and gives the last profiles.
    pub fn finish(mut self) -> (Engine, Vec<Ended>) {
        self.release_exited();
        while let Some(&pid) = self.members.keys().next() {
            self.release(pid, Ending::Detached);
        }
        (self.engine, self.ended)
    }

    pub fn notice(&mut self, notice: Notice) {
        match notice {
            Notice::Execed { pid }
                if self.members.get(&pid).is_some_and(|it| it.target.has_execed()) =>
            {
                self.release(pid, Ending::Execed);
            }
            Notice::Execed { .. } => {}
            Notice::Forked { parent, child } => {
                let Some(member) = self.members.get_mut(&parent) else { return };
                let soon = Instant::now() + CLEAR_CHILD_AFTER;
                let (due, children) = member.clearing.get_or_insert((soon, Vec::new()));
                *due = soon.min(*due);
                children.push(child);
            }
        }
    }

    /// How long to wait for a notice before the next step. At random, as windows open at steps.
    /// A step visits every member, so it comes less often among many.
    pub fn pause_between_steps(members: usize) -> Duration {
        Duration::from_millis(fastrand::u64(30..100) + members.min(600) as u64 / 4)
    }

    /// The processor time that probes, ticks and changes of links have taken on the host.
    pub fn spent_ns(&self) -> f64 {
        self.running_ns() + self.spent_on_admission_ns + self.engine.linking_ns()
    }

    fn running_ns(&self) -> f64 {
        self.spent_by_former_ns + self.members.values().map(Member::spent_ns).sum::<f64>()
    }

    pub fn step(&mut self) {
        let now = Instant::now();
        self.release_exited();
        let (running_ns, linking_ns) = (self.running_ns(), self.engine.linking_ns());
        let host_left_ns =
            self.host.update(running_ns + self.spent_on_admission_ns + linking_ns, now);
        if self.running.update(running_ns, now) < 0.0 {
            let probed = self
                .members
                .values()
                .filter(|it| it.state() == State::Probed && it.guest.is_none());
            if let Some(dearest) = probed.max_by(|a, b| a.overhead().total_cmp(&b.overhead())) {
                dearest.target.switch().turn_off();
            }
        } else if host_left_ns > 0.0 && self.engine.unlinking() < MAX_UNLINKING {
            self.assign_seats(now);
        }

        let mut gone = Vec::new();
        for (&pid, member) in &mut self.members {
            let kept = member.share_kept_for_others(now);
            let left_ns = host_left_ns - (self.engine.linking_ns() - linking_ns);
            if let Err(ending) =
                tend(member, &self.breaker, left_ns > kept * self.host.capacity_ns, now)
            {
                gone.push((pid, ending));
            }
        }
        gone.into_iter().for_each(|(pid, ending)| self.release(pid, ending));
    }

    pub fn take_ended(&mut self) -> Vec<Ended> {
        std::mem::take(&mut self.ended)
    }

    fn release_exited(&mut self) {
        let exits = self.members.values().map(|it| PollFd::new(it.exit.as_fd(), PollFlags::POLLIN));
        let mut exits: Vec<PollFd> = exits.collect();
        let _interrupted = poll(&mut exits, PollTimeout::ZERO);
        let exited = self.members.keys().zip(&exits).filter(|(_, exit)| exit.any() == Some(true));
        for pid in Vec::from_iter(exited.map(|(&pid, _)| pid)) {
            self.release(pid, Ending::Exited);
        }
    }

    fn assign_seats(&mut self, now: Instant) {
        let claims = self.members.values().map(|member| Claim {
            files: &member.files,
            score: member.score(),
            seat: member.seat,
            since: now - member.moved,
            is_young: member.is_young(now),
            has_had_a_turn: member.summary.windows > 0,
        });
        let seats = seats::assign(&claims.collect::<Vec<_>>(), self.limits.links_per_file);
        let is_crowded = seats.contains(&Seat::None);
        for (member, seat) in self.members.values_mut().zip(seats) {
            member.skips_mappings = is_crowded && seat == Seat::Turn;
            if (member.seat == Seat::None) != (seat == Seat::None) {
                member.moved = now;
                member.target.suspend();
                member.refresh(now);
            }
            member.seat = seat;
        }
    }
}

/// When the process's program started, as far as the kernel tells.
fn started(pid: u32) -> Result<Instant> {
    let (age, now) = (process::image_age(pid)?, Instant::now());
    Ok(now.checked_sub(age.min(engine::START_TIME)).unwrap_or(now))
}

fn host_allowance(limits: HostLimits) -> (f64, f64) {
    let rate = limits.budget * processors() as f64;
    (rate, rate * HOST_BURST_SECONDS * 1e9)
}

fn processors() -> usize {
    aya::util::online_cpus().map_or(1, |cpus| cpus.len())
}

/// Does what is due for one member. An error is the reason to let it go.
fn tend(
    member: &mut Member,
    breaker: &Breaker,
    host_can_pay: bool,
    now: Instant,
) -> Result<(), Ending> {
    let pid = member.target.info.pid;
    let is_stale = member.is_stale(now);
    if is_stale {
        member.refresh(now);
    }
    let state = member.state();
    if state == State::Resting {
        member.settle_window();
    }
    let should_resume = match state {
        State::Resting => (host_can_pay || member.guest.is_some()) && member.may_resume(),
        State::Probed if member.target.source() == Source::Shim => member.pace_shim(now),
        State::Probed => is_stale && member.stop_sampling_if_quiet(),
        State::Waiting => false,
    };
    // No notice comes of an exec while it waits, nor of one that raises its privilege.
    if (is_stale || should_resume) && runs_same_image(member, pid) == Some(false) {
        return Err(Ending::Execed);
    }
    if should_resume {
        if let Err(error) = member.resume(breaker) {
            if runs_same_image(member, pid).is_none() {
                return Ok(());
            }
            log::warn!("process {pid} is no longer profiled: {error:#}");
            return Err(Ending::Detached);
        }
        member.summary = member.target.summary();
    }
    clear_children_if_due(member, now);
    Ok(())
}

/// `None` when `pid` has gone or is going.
fn runs_same_image(member: &Member, pid: u32) -> Option<bool> {
    let stack_top = process::stat(pid).ok()?.startstack;
    (stack_top != 0).then_some(stack_top == member.target.main_stack_top)
}

fn clear_children_if_due(member: &mut Member, now: Instant) {
    if member.state() != State::Probed {
        member.clearing = None;
        return;
    }
    if !member.target.reports_every_fork() {
        member.clearing.get_or_insert((now + CLEAR_UNKNOWN_AFTER, Vec::new()));
    }
    let Some((_, children)) = member.clearing.take_if(|(due, _)| *due <= now) else { return };
    let has_breakpoints = |&child: &u32| runs_same_image(member, child) == Some(true);
    let is_time = children.is_empty() || member.cleared + CLEAR_UNKNOWN_AFTER <= now;
    if is_time || children.iter().any(has_breakpoints) {
        member.cleared = now;
        if let Err(error) = member.target.clear_children() {
            log::debug!("cannot clear the breakpoints of children: {error:#}");
        }
    } else {
        // One that has gone may have left a child of its own.
        member.clearing = Some((member.cleared + CLEAR_UNKNOWN_AFTER, Vec::new()));
    }
}
