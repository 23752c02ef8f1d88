//! Runs the governor against a seeded model of a host. The model plays the kernel and the enforcer.

mod fairness;
mod limits;
mod spending;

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

#[derive(Default)]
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
    opened: Duration,
    last_window_ns: u64,
    probed_time: Duration,
    /// The share of its time that perf events would cost it, and what they have cost.
    sheddable_load: f64,
    sheddable_ns: f64,
    /// Whether its load is that of its children.
    forks: bool,
    /// What the model passes on as it is.
    usage: Usage,
}

impl Program {
    fn usage(&self, now: Duration) -> Usage {
        let &Self { source, windows, overhead_ns, anonymous_bytes, last_window, .. } = self;
        let phase = match self.plan {
            Some(_) => Phase::On,
            None if now < self.closed_at => Phase::Closing,
            None => Phase::Off,
        };
        let (probes_ns, children_ns) =
            if self.forks { (0.0, overhead_ns) } else { (overhead_ns, 0.0) };
        let overhead = Overhead {
            probes_ns,
            children_ns,
            sheddable_ns: self.sheddable_ns,
            ..self.usage.overhead
        };
        let last_window_ns = self.last_window_ns;
        Usage {
            source,
            phase,
            windows,
            overhead,
            anonymous_bytes,
            last_window,
            last_window_ns,
            ..self.usage
        }
    }

    fn detach(&mut self, closed_at: Duration) {
        if self.plan.take().is_some() {
            let calls = ((self.overhead_ns - self.overhead_before_window_ns) / TRAP_NS) as u64;
            (self.closed_at, self.last_window) = (closed_at, (calls, 100 * calls));
        }
    }

    fn run(&mut self, time: Duration, now: Duration, closing_time: Duration) {
        let Some(Plan { budget, config, sheds_perf_events, .. }) = &mut self.plan else { return };
        if !*sheds_perf_events {
            self.sheddable_ns += self.sheddable_load * time.as_nanos() as f64;
        }
        let thinning = match self.source {
            Source::Shim => DEFAULT_INTERVAL as f64 / config.sample_bytes as f64,
            _ => 1.0,
        };
        let (load, wanted_ns) =
            (self.load * thinning, self.load * thinning * time.as_nanos() as f64);
        let left_ns = budget.as_mut().map_or(f64::INFINITY, |it| it.update(self.overhead_ns, now));
        let spent_ns = wanted_ns.min(left_ns.max(0.0) + load * ENFORCER_NS);
        let probed_time =
            if spent_ns < wanted_ns { time.mul_f64(spent_ns / wanted_ns) } else { time };
        self.overhead_ns += spent_ns;
        self.probed_time += probed_time;
        self.last_window_ns = (now - time + probed_time - self.opened).as_nanos() as u64;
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
    attach_ns: f64,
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
            attach_ns: LINKING_NS,
            linking_ns: 0.0,
            random,
            next_pid: 1,
        }
    }

    fn spawn(&mut self, file: u32, source: Source, load: f64, anonymous_bytes: u64) -> u32 {
        let (pid, now) = (self.next_pid, self.now);
        self.next_pid += 1;
        let usage = Usage { cpu_share: load, ..Usage::default() };
        let (files, started) = ([file], now);
        let program =
            Program { files, source, load, anonymous_bytes, started, usage, ..Program::default() };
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
                program.opened = now;
                self.linking_ns += self.attach_ns;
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

    fn program(&mut self, pid: u32) -> &mut Program {
        self.programs.get_mut(&pid).unwrap()
    }

    /// Runs for that long, and gives a process's windows and the shares of the time that it has
    /// lost and was probed.
    fn measure(&mut self, pid: u32, seconds: u64) -> (u64, f64, f64) {
        let totals = |it: &Program| (it.windows, it.overhead_ns + it.sheddable_ns, it.probed_time);
        let before = totals(self.program(pid));
        self.run_for(seconds);
        let (after, seconds) = (totals(self.program(pid)), seconds as f64);
        (
            after.0 - before.0,
            (after.1 - before.1) / 1e9 / seconds,
            (after.2 - before.2).as_secs_f64() / seconds,
        )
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
