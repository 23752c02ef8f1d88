//! Runs seeded models of steady, periodic and bursty programs under the real governor, and compares
//! the profiles with the truth. `--nocapture` prints the coverage of the margins.

use std::time::Duration;

use bytemuck::Zeroable;
use profiler_common::event::{Allocation, Header};
use profiler_common::mib::MemInfoBlock;
use profiler_profile::report::Margins;
use profiler_profile::snapshot::{Context, Snapshot, Source};

use super::recording::Recording;
use crate::event::{Body, Call, CaptureConfig, Hit, Lost, Role, SOURCES, Window};
use crate::governor::{Action, Governor, HostLimits, HostUsage, Phase, Plan, Policy, Usage};
use crate::heap::Stacks;

const RUNS: u64 = 100;
const STEP_NS: u64 = 500_000;
const CHARGED_NS: f64 = 5000.0;
/// The block sizes of the steady site and of the site that bursts.
const SIZES: [u64; 2] = [64, 200];

#[derive(Clone, Copy, Debug, Default)]
struct Load {
    /// Calls a second that arrive whatever the probes do.
    rate: f64,
    /// If not 0, the steady site runs flat out instead, with this much work between its calls.
    work_ns: f64,
    /// The calls of a burst, the mean seconds between bursts, and the seconds that one lasts.
    burst: (f64, f64, f64),
    is_periodic: bool,
}

struct Program {
    load: Load,
    random: fastrand::Rng,
    trap_ns: f64,
    cpu_ns: f64,
    next_burst_s: f64,
    /// The calls of the current burst that have yet to arrive, and those of each site that wait.
    coming: f64,
    waiting: [f64; 2],
    made: [u64; 2],
}

impl Program {
    /// Runs for one step, and gives the number of calls of each site with the time of each.
    fn run(&mut self, now_s: f64, is_probed: bool) -> [(u64, f64); 2] {
        let (step_s, (calls, period_s, length_s)) = (STEP_NS as f64 * 1e-9, self.load.burst);
        if calls > 0.0 && now_s >= self.next_burst_s {
            let periods = if self.load.is_periodic { 1.0 } else { -self.random.f64().ln() };
            self.next_burst_s += periods * period_s;
            self.coming += calls;
        }
        let arriving = self.coming.min(calls * step_s / length_s.max(step_s));
        self.coming -= arriving;
        self.waiting[1] += arriving;
        self.waiting[0] += match self.load.work_ns {
            0.0 => self.load.rate * step_s * 2.0 * self.random.f64(),
            _ => 1e9,
        };
        // Waking up takes some CPU time too.
        let mut left_ns = STEP_NS as f64 * (1.0 - 0.004 * (0.5 + self.random.f64()));
        let mut made = [(0, 0.0); 2];
        for (site, work_ns) in [(1, 0.0), (0, self.load.work_ns)] {
            let call_ns = 12.0 + work_ns + if is_probed { self.trap_ns } else { 0.0 };
            let count = self.waiting[site].min(left_ns / call_ns + self.random.f64()).floor();
            self.waiting[site] -= count;
            self.made[site] += count as u64;
            left_ns = (left_ns - count * call_ns).max(0.0);
            made[site] = (count as u64, call_ns);
        }
        self.cpu_ns += STEP_NS as f64 - left_ns;
        made
    }
}

/// Gives the profile, and the true count of each site.
fn profile(load: Load, seed: u64) -> (Snapshot, [u64; 2]) {
    let mut random = fastrand::Rng::with_seed(seed);
    let end_ns = random.u64(15_000..25_000) * 1_000_000;
    let (trap_ns, next_burst_s) =
        (CHARGED_NS * (0.6 + 0.6 * random.f64()), load.burst.1 * random.f64());
    let (coming, waiting, made) = Default::default();
    let mut program = Program {
        load,
        random: random.fork(),
        trap_ns,
        cpu_ns: 1.0,
        next_burst_s,
        coming,
        waiting,
        made,
    };
    let mut governor = Governor::new(HostLimits::NONE, 2, 1e4, seed);
    let policy = Policy { budget: Some(0.01), config: CaptureConfig::default() };
    governor.add(1, policy, Duration::ZERO, Duration::ZERO);
    let (mut recording, mut stacks) = (Recording::new(Role::Primary, 0, 0, 0), Stacks::default());
    let contexts = [0, 1].map(|site| stacks.intern(&[site], None));
    let (source, header, lost) =
        (Source::Allocator, Header::zeroed(), [Lost::default(); SOURCES.len()]);
    let (mut usage, mut next_step, mut before_ns) = (Usage::default(), Duration::ZERO, 0.0);
    let mut plan: Option<Plan> = None;

    for ns in (0..end_ns).step_by(STEP_NS as usize) {
        let (now, cpu_ns) = (Duration::from_nanos(ns), program.cpu_ns as u64);
        let budget = plan.as_mut().and_then(|it| it.budget.as_mut());
        if budget.is_some_and(|it| it.update(usage.overhead.probes_ns, now) <= 0.0) {
            recording.close(source, ns, (usage.overhead.probes_ns - before_ns) as u64, cpu_ns, &[]);
            (plan, usage.phase) = (None, Phase::Off);
            usage.last_window = recording.summary(ns, &lost).last_window;
        }
        if now >= next_step {
            next_step = now + governor.pause();
            for (_, action) in governor.step(now, HostUsage::default(), |_| usage, |_| &[0][..]) {
                let Action::Attach(new) = action else { unreachable!("it has no rival") };
                if plan.replace(new).is_none() {
                    (usage.phase, usage.windows, before_ns) =
                        (Phase::On, usage.windows + 1, usage.overhead.probes_ns);
                }
                let sample_bytes = new.config.sample_bytes;
                recording.open(ns, Window { source, sample_bytes, cpu_ns, ..Window::default() });
            }
        }
        let made = program.run(now.as_secs_f64(), plan.is_some());
        let (Some(plan), mut at_ns) = (plan, ns as f64) else { continue };
        for site in [1, 0] {
            let (size, (count, call_ns)) = (SIZES[site], made[site]);
            usage.overhead.probes_ns += count as f64 * CHARGED_NS;
            let weight = (plan.config.sample_bytes / size).max(1);
            let block = Allocation { address: 0x1000, size, weight, ..Allocation::zeroed() };
            for _ in 0..count {
                at_ns += call_ns;
                if random.u64(..weight) == 0 {
                    for body in [Body::Returned(Call::Allocate, &block, &[]), Body::Free(0x1000)] {
                        let hit = Hit { header: &header, source, body, bytes: &[] };
                        recording.hit(at_ns as u64, &hit, Some(contexts[site]), &[]);
                    }
                }
            }
        }
    }
    let mut snapshot = Snapshot::default();
    recording.fill(&mut snapshot, &stacks, end_ns, &lost);
    (snapshot, program.made)
}

/// What the runs of one load gave.
#[derive(Debug, Default)]
struct Tally {
    totals_that_hold: u64,
    /// The margin of each run that is an estimate, as a share of its count, smallest first.
    margins: Vec<f64>,
    contexts: u64,
    contexts_that_hold: u64,
}

fn tally(load: Load) -> Tally {
    let mut tally = Tally::default();
    for seed in 1000..1000 + RUNS {
        let (snapshot, made) = profile(load, seed);
        let sum = |of: fn(&MemInfoBlock) -> u64| {
            snapshot.contexts.iter().map(|it| of(&it.stats.mib)).sum::<u64>()
        };
        let (count, bytes) = (sum(|it| it.alloc_count), sum(|it| it.total_size));
        let (true_count, true_bytes) = (made[0] + made[1], made[0] * SIZES[0] + made[1] * SIZES[1]);
        if snapshot.basis() != "estimate" {
            tally.totals_that_hold += u64::from(count <= true_count && bytes <= true_bytes);
            assert!(!snapshot.is_exact() || count == true_count);
            continue;
        }
        let total = Margins::of_totals(&snapshot).unwrap();
        tally.margins.push(total.alloc_count as f64 / count as f64);
        tally.totals_that_hold += u64::from(
            count.abs_diff(true_count) <= total.alloc_count
                && bytes.abs_diff(true_bytes) <= total.alloc_bytes,
        );
        for Context { stack, stats, .. } in &snapshot.contexts {
            let margin = Margins::of(stats, &snapshot.capture).unwrap().alloc_count;
            let error = stats.mib.alloc_count.abs_diff(made[stack[0] as usize]);
            tally.contexts += 1;
            tally.contexts_that_hold += u64::from(error <= margin);
        }
    }
    tally.margins.sort_by(f64::total_cmp);
    tally
}

/// The totals of each load, and the contexts of all, must hold 95 times in 100.
fn check(loads: &[Load]) -> Vec<Tally> {
    let tallies = Vec::from_iter(loads.iter().copied().map(tally));
    for (load, Tally { totals_that_hold, margins, contexts, contexts_that_hold }) in
        loads.iter().zip(&tallies)
    {
        let (estimates, median) = (margins.len(), margins.get(margins.len() / 2));
        println!("{load:?}: {estimates} estimates, with a median margin of {median:.2?}");
        println!(
            "  {totals_that_hold} of {RUNS} totals hold, and {contexts_that_hold} of {contexts} contexts"
        );
    }
    assert!(tallies.iter().all(|it| 100 * it.totals_that_hold >= 95 * RUNS));
    let sum = |of: fn(&Tally) -> u64| tallies.iter().map(of).sum::<u64>();
    assert!(100 * sum(|it| it.contexts_that_hold) >= 95 * sum(|it| it.contexts));
    tallies
}

#[test]
fn a_steady_load_is_an_estimate_with_a_useful_margin() {
    let paced = [3000.0, 20_000.0, 60_000.0].map(|rate| Load { rate, ..Load::default() });
    let flat_out = [200_000.0, 15_000.0].map(|work_ns| Load { work_ns, ..Load::default() });
    let requests =
        [(50.0, 0.005, 0.0), (300.0, 0.05, 0.0)].map(|burst| Load { burst, ..Load::default() });
    for Tally { margins, .. } in check(&[&paced[..], &flat_out, &requests].concat()) {
        assert!(margins.len() >= 95 && margins[50] < 0.7);
    }
}

#[test]
fn a_periodic_load_is_within_its_margin_or_a_lower_bound() {
    let bursts = [
        (1000.0, 0.1, 0.0),
        (3000.0, 0.2, 0.0),
        (1600.0, 0.7, 0.08),
        (6000.0, 3.0, 0.3),
        (12_000.0, 3.0, 0.6),
        (20_000.0, 2.0, 1.0),
        (250_000.0, 10.0, 5.0),
    ];
    check(&bursts.map(|burst| Load { burst, is_periodic: true, ..Load::default() }));
}

#[test]
fn a_bursty_load_is_within_its_margin_or_a_lower_bound() {
    let loads = [
        (100.0, 1e6, 4.0),
        (100.0, 12_000.0, 4.0),
        (5000.0, 1e6, 4.0),
        (5000.0, 1e5, 4.0),
        (5000.0, 2000.0, 2.0),
        (50_000.0, 1e6, 4.0),
    ];
    check(&loads.map(|(rate, calls, period_s)| Load {
        rate,
        burst: (calls, period_s, 0.0),
        ..Load::default()
    }));
}

#[test]
fn a_loop_that_only_allocates_is_a_lower_bound() {
    assert!(check(&[Load { work_ns: 1.0, ..Load::default() }])[0].margins.is_empty());
}

#[test]
fn blocks_that_merely_outlive_each_of_many_windows_are_no_suspect() {
    let is_suspect = |windows: u64| {
        let (mut recording, mut stacks) =
            (Recording::new(Role::Primary, 0, 0, 0), Stacks::default());
        let (context, source, header) =
            (stacks.intern(&[0], None), Source::Allocator, Header::zeroed());
        let mut ns = 0;
        for start_ns in (0..windows).map(|it| it * 30_000_000_000) {
            recording.open(start_ns, Window { source, ..Window::default() });
            for step in 1..=500 {
                ns = start_ns + step * 10_000_000;
                let event = Allocation {
                    address: step << 12,
                    size: 1000,
                    weight: 1,
                    ..Allocation::zeroed()
                };
                let body = Body::Returned(Call::Allocate, &event, &[]);
                recording.hit(
                    ns,
                    &Hit { header: &header, source, body, bytes: &[] },
                    Some(context),
                    &[],
                );
            }
            recording.close(source, ns, 0, 0, &[]);
        }
        let mut snapshot = Snapshot::default();
        recording.fill(&mut snapshot, &stacks, ns, &[Lost::default(); SOURCES.len()]);
        snapshot.contexts[0].stats.growth(&snapshot.capture).is_some()
    };
    assert_eq!([1, 5].map(is_suspect), [true, false]);
}
