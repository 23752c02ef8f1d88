//! Runs the governor against a seeded model of a host. The model plays the kernel and the enforcer.

use std::ops::RangeInclusive;

use super::*;

const MS: Duration = Duration::from_millis(1);
const BUDGET: f64 = 0.01;
const BURST_NS: f64 = 50e6;
const LIMITS: HostLimits = HostLimits { budget: 0.01, links_per_file: 32 };
const PROCESSORS: usize = 8;
const TRAP_NS: f64 = 1500.0;
const LINKING_NS: f64 = 1e6;

/// The enforcer looks at least this often, so a process may overshoot by what it spends meanwhile.
const ENFORCER_NS: f64 = 1e6;

struct Program {
    files: [u32; 1],
    source: Source,
    /// The share of its time that it would lose if it were probed, at the default interval.
    load: f64,
    anonymous_bytes: u64,
    plan: Option<Plan>,
    closed_at: Duration,
    started: Duration,
    overhead_ns: f64,
    overhead_before_window_ns: f64,
    windows: u64,
    last_window: (u64, u64),
}

impl Program {
    fn usage(&self, now: Duration) -> Usage {
        let &Self { source, windows, overhead_ns, anonymous_bytes, last_window, .. } = self;
        let phase = match self.plan {
            Some(_) => Phase::On,
            None if now < self.closed_at => Phase::Closing,
            None => Phase::Off,
        };
        Usage {
            source,
            phase,
            windows,
            overhead: Overhead { probes_ns: overhead_ns, ..Overhead::default() },
            anonymous_bytes,
            last_window,
            ..Usage::default()
        }
    }

    fn detach(&mut self, closed_at: Duration) {
        if self.plan.take().is_some() {
            let calls = ((self.overhead_ns - self.overhead_before_window_ns) / TRAP_NS) as u64;
            (self.closed_at, self.last_window) = (closed_at, (calls, 100 * calls));
        }
    }

    fn run(&mut self, time: Duration, now: Duration, closing_time: Duration) {
        let Some(Plan { budget, config, .. }) = &mut self.plan else { return };
        let thinning = match self.source {
            Source::Shim => DEFAULT_INTERVAL as f64 / config.sample_bytes as f64,
            _ => 1.0,
        };
        let (load, wanted_ns) =
            (self.load * thinning, self.load * thinning * time.as_nanos() as f64);
        let left_ns = budget.as_mut().map_or(f64::INFINITY, |it| it.update(self.overhead_ns, now));
        self.overhead_ns += wanted_ns.min(left_ns.max(0.0) + load * ENFORCER_NS);
        if wanted_ns >= left_ns {
            self.detach(now + closing_time);
        }
    }
}

struct Host {
    governor: Governor,
    programs: BTreeMap<u32, Program>,
    started: Duration,
    now: Duration,
    linking_ns: f64,
    random: fastrand::Rng,
    next_pid: u32,
}

impl Host {
    fn new(seed: u64, now: Duration) -> Self {
        let (governor, random) =
            (Governor::new(LIMITS, PROCESSORS, 1e4, seed), fastrand::Rng::with_seed(seed));
        Self {
            governor,
            programs: BTreeMap::new(),
            started: now,
            now,
            linking_ns: 0.0,
            random,
            next_pid: 1,
        }
    }

    fn spawn(&mut self, file: u32, source: Source, load: f64, anonymous_bytes: u64) -> u32 {
        let (pid, now) = (self.next_pid, self.now);
        self.next_pid += 1;
        let (plan, overhead_ns, overhead_before_window_ns, windows, last_window) =
            Default::default();
        let (files, closed_at, started) = ([file], now, now);
        let program = Program {
            files,
            source,
            load,
            anonymous_bytes,
            plan,
            closed_at,
            started,
            overhead_ns,
            overhead_before_window_ns,
            windows,
            last_window,
        };
        self.programs.insert(pid, program);
        self.governor.add(
            pid,
            Policy { budget: Some(BUDGET), config: CaptureConfig::default() },
            now,
            now,
        );
        pid
    }

    /// One in ten is busy, and the others allocate little.
    fn spawn_any(&mut self, files: RangeInclusive<u32>) -> u32 {
        let load =
            if self.random.u32(..10) == 0 { self.random.f64() } else { 1e-4 * self.random.f64() };
        let (file, bytes) = (self.random.u32(files), self.random.u64(1 << 20..1 << 30));
        self.spawn(file, Source::Allocator, load, bytes)
    }

    /// Checks what must hold at every step, and gives the actions.
    fn step(&mut self) -> Vec<(u32, Action)> {
        let pause = self.governor.pause();
        self.now += pause;
        let (now, closing_time) = (self.now, self.random.u32(10..150) * MS);
        self.programs.values_mut().for_each(|it| it.run(pause, now, closing_time));
        let closing = self.programs.values().filter(|it| now < it.closed_at).count();
        let host = HostUsage { linking_ns: self.linking_ns, closing };
        let actions = self.governor.step(
            now,
            host,
            |pid| self.programs[&pid].usage(now),
            |pid| &self.programs[&pid].files[..],
        );
        for &(pid, action) in &actions {
            let program = self.programs.get_mut(&pid).unwrap();
            let Action::Attach(mut plan) = action else {
                program.detach(now + closing_time);
                continue;
            };
            plan.budget = plan.budget.map(|it| it.counted_from(program.overhead_ns));
            if program.plan.replace(plan).is_none() {
                assert!(
                    now >= program.closed_at,
                    "process {pid} is attached while its links close"
                );
                (program.windows, program.overhead_before_window_ns) =
                    (program.windows + 1, program.overhead_ns);
                self.linking_ns += LINKING_NS;
            }
        }
        actions
    }

    fn run_for(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        while self.now < end {
            self.step();
        }
    }

    fn assert_within_limits(&self) {
        let mut links = BTreeMap::<u32, usize>::new();
        for (pid, program) in &self.programs {
            let allowed_ns = BUDGET * (self.now - program.started).as_nanos() as f64 + BURST_NS;
            assert!(
                program.overhead_ns <= allowed_ns + ENFORCER_NS,
                "process {pid} is over its budget"
            );
            *links.entry(program.files[0]).or_default() += usize::from(program.plan.is_some());
        }
        assert!(links.values().all(|&count| count <= LIMITS.links_per_file), "{links:?}");
        let seconds = (self.now - self.started).as_secs_f64() + host::BURST_SECONDS;
        let allowed_ns = LIMITS.budget * PROCESSORS as f64 * seconds * 1e9;
        // A window that opens just before the host's bucket empties still runs its course.
        assert!(self.governor.spent_ns() <= 1.05 * allowed_ns, "the host is over its budget");
    }
}

#[test]
fn thousands_of_processes_that_come_and_go_stay_within_every_limit_and_all_get_probed() {
    for seed in 0..3 {
        let mut host = Host::new(seed, Duration::ZERO);
        let services = Vec::from_iter((0..3000).map(|_| host.spawn_any(0..=3)));
        let mut brief = std::collections::VecDeque::new();
        while host.now - host.started < Duration::from_secs(300) {
            brief.extend((0..3).map(|_| host.spawn_any(0..=0)));
            for pid in brief.drain(..brief.len().saturating_sub(30)) {
                let program = host.programs.remove(&pid).unwrap();
                host.governor.remove(pid, &program.usage(host.now));
            }
            host.step();
            host.assert_within_limits();
        }
        let unseen = services.iter().filter(|pid| host.programs[pid].windows == 0).count();
        assert_eq!(unseen, 0, "seed {seed}");
    }
}

#[test]
fn busy_processes_that_together_exceed_the_hosts_budget_are_held_to_it() {
    let mut host = Host::new(1, Duration::ZERO);
    let pids = Vec::from_iter((0..2000).map(|file| host.spawn(file, Source::Allocator, 0.5, 1)));
    while host.now - host.started < Duration::from_secs(600) {
        host.step();
        host.assert_within_limits();
    }
    assert!(pids.iter().filter(|pid| host.programs[pid].windows > 0).count() > 500);
}

#[test]
fn the_same_seed_gives_the_same_actions() {
    let now = Duration::ZERO;
    let actions = |seed| {
        let mut host = Host::new(seed, now);
        (0..200).for_each(|_| _ = host.spawn_any(0..=1));
        Vec::from_iter((0..300).flat_map(|_| host.step()))
    };
    assert!(actions(7) == actions(7) && actions(7) != actions(8));
}

#[test]
fn a_quiet_process_keeps_one_window_and_a_busy_one_is_sampled_in_many() {
    let mut host = Host::new(2, Duration::ZERO);
    let [quiet, busy] = [0.002, 0.5].map(|load| host.spawn(0, Source::Allocator, load, 1));
    host.run_for(120);
    let (quiet, busy) = (&host.programs[&quiet], &host.programs[&busy]);
    assert_eq!((quiet.windows, quiet.plan.unwrap().config.sample_bytes), (1, 0));
    assert!(busy.windows > 50 && busy.overhead_ns > 0.9 * BUDGET * 120e9, "{}", busy.windows);
    host.assert_within_limits();
}

#[test]
fn the_shims_interval_widens_without_a_gap_and_narrows_again() {
    let mut host = Host::new(3, Duration::ZERO);
    let pid = host.spawn(0, Source::Shim, 0.05, 1);
    let interval = |host: &Host| host.programs[&pid].plan.unwrap().config.sample_bytes;
    host.run_for(30);
    assert!(interval(&host) >= 8 * DEFAULT_INTERVAL);
    host.programs.get_mut(&pid).unwrap().load = 1e-5;
    host.run_for(120);
    assert_eq!((interval(&host), host.programs[&pid].windows), (DEFAULT_INTERVAL, 1));
}

#[test]
fn a_watched_process_is_probed_at_the_next_step_ahead_of_a_crowd() {
    let mut host = Host::new(4, Duration::ZERO);
    (0..1000).for_each(|_| _ = host.spawn(0, Source::Allocator, 1e-5, 1 << 30));
    let pid = host.spawn(0, Source::Allocator, 1e-5, 1);
    host.run_for(5);
    assert_eq!(host.programs[&pid].windows, 0);
    host.governor.watch(pid, host.now);
    host.step();
    assert_eq!(host.programs[&pid].windows, 1);
    host.assert_within_limits();
}

#[test]
fn an_exact_attach_lifts_the_budget_only_while_it_lasts() {
    let mut host = Host::new(5, Duration::ZERO);
    let pid = host.spawn(0, Source::Allocator, 0.5, 1);
    host.run_for(10);
    host.governor
        .set_secondary(pid, Some(Policy { budget: None, config: CaptureConfig::default() }));
    // The attachment would hold a plan back until its links have closed.
    host.programs.get_mut(&pid).unwrap().closed_at = host.now;
    host.run_for(1);
    let windows = host.programs[&pid].windows;
    host.run_for(10);
    let program = &host.programs[&pid];
    assert_eq!(
        (program.windows, program.plan),
        (windows, Some(Plan::unlimited(CaptureConfig::default())))
    );

    host.governor.set_secondary(pid, None);
    host.step();
    let before_ns = host.programs[&pid].overhead_ns;
    host.run_for(10);
    assert!(host.programs[&pid].overhead_ns - before_ns < BUDGET * 11e9 + BURST_NS);
}
