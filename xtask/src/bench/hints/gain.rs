//! What the rebuilt programs gain, with LLVM's profile and with ours.

use std::thread;
use std::time::Duration;

use anyhow::Result;

use super::program::{Build, Name, Program};
use super::service::{Memory, Pace, Service};
use crate::bench::Bench;
use crate::bench::cpus::Cpus;
use crate::bench::samples::Samples;
use crate::bench::table::{Scorecard, Table, Target};

const BUILDS: [(Build, &str); 4] = [
    (Build::Plain, "plain"),
    (Build::Unhinted, "ThinLTO, no hints"),
    (Build::Llvm, "LLVM's profile"),
    (Build::Ours, "our profile"),
];
const SETTLING: Duration = Duration::from_secs(3);
const TOUCHING: Duration = Duration::from_secs(10);
/// Long enough to fill the caches again, and short enough that all builds meet the same noise.
const TURN: Duration = Duration::from_millis(200);
const TURNS: usize = 8;
/// A smaller gain is within the noise, so a share of it would mean nothing.
const LEAST_GAIN: f64 = 0.03;
const TARGET_PERCENT: f64 = 90.0;

pub fn run(bench: &Bench, programs: &[Program]) -> Result<()> {
    let mut builds_table = Table::new([
        "Program",
        "Build",
        "MB resident",
        "In the cold heap",
        "Touched in 10 s",
        "Requests a CPU-second",
        "Times those without hints",
    ]);
    let mut shares_table =
        Table::new(["Program", "Our % of LLVM's gain in memory touched", "In throughput"]);
    let mut matching_programs = 0.0;
    for program in programs {
        let has_ours = program.merged_profile().exists();
        let builds = &BUILDS[..if has_ours { 4 } else { 3 }];
        builds.iter().try_for_each(|(build, _)| program.make(*build))?;
        let memory = memory(program, builds)?;
        let rates = (0..bench.repeats).map(|_| throughput(program, builds));
        let rates = rates.collect::<Result<Vec<_>>>()?;
        let speedup = |index: usize| Samples::from_iter(rates.iter().map(|it| it[index] / it[1]));
        for (index, (_, name)) in builds.iter().enumerate() {
            builds_table.row([
                &program.name,
                name,
                &format!("{:.1}", memory[index].resident),
                &format!("{:.1}", memory[index].cold_heap),
                &format!("{:.1}", memory[index].touched),
                &Samples::from_iter(rates.iter().map(|it| it[index])).with_spread(0),
                &speedup(index).with_spread(2),
            ]);
        }
        if !has_ours {
            shares_table.row([&program.name, &"the score stage has not run", &""]);
            continue;
        }
        let shares = [
            share([2, 3].map(|index| 1.0 - memory[index].touched / memory[1].touched)),
            share([2, 3].map(|index| speedup(index).median() - 1.0)),
        ];
        let [touched, speed] =
            shares.map(|it| it.map_or("LLVM's gains nothing".into(), |it| format!("{it:.0}")));
        shares_table.row([&program.name, &touched, &speed]);
        if program.name != Name::Orders && shares.iter().all(|it| *it >= Some(TARGET_PERCENT)) {
            matching_programs += 1.0;
        }
    }
    let mut scorecard = Scorecard::new();
    let figure = format!("real programs with {TARGET_PERCENT}% of both gains");
    scorecard.judge(&figure, matching_programs, 0, Target::AtLeast(2.0));
    println!("\n## The rebuilt programs\n{builds_table}\n{shares_table}\n{scorecard}");
    Ok(())
}

fn share([llvm, ours]: [f64; 2]) -> Option<f64> {
    (llvm >= LEAST_GAIN).then(|| 100.0 * ours / llvm)
}

/// Under the paced load.
fn memory(program: &Program, builds: &[(Build, &str)]) -> Result<Vec<Memory>> {
    let start =
        |&(build, _): &_| Service::start(program, &program.binary(build)?, Pace::Paced, &[]);
    let mut services = builds.iter().map(start).collect::<Result<Vec<_>>>()?;
    services.iter_mut().try_for_each(Service::await_serving)?;
    thread::sleep(SETTLING);
    services.iter().try_for_each(Service::forget_touches)?;
    thread::sleep(TOUCHING);
    services.iter_mut().map(Service::memory).collect()
}

/// Requests a CPU-second. The builds take turns on one CPU, so that each has the caches to itself.
fn throughput(program: &Program, builds: &[(Build, &str)]) -> Result<Vec<f64>> {
    let _cpus = Cpus::claim()?;
    let mut services = Vec::new();
    for &(build, _) in builds {
        let mut service = Service::start(program, &program.binary(build)?, Pace::Flat, &[])?;
        service.await_serving()?;
        service.signal(libc::SIGSTOP)?;
        services.push(service);
    }
    let mut take_turns = |turns| {
        for _ in 0..turns {
            for service in &mut services {
                service.signal(libc::SIGCONT)?;
                thread::sleep(TURN);
                service.signal(libc::SIGSTOP)?;
            }
        }
        services.iter_mut().map(Service::progress).collect::<Result<Vec<_>>>()
    };
    let (warm, end) = (take_turns(1)?, take_turns(TURNS)?);
    Ok(end.iter().zip(warm).map(|(end, warm)| end.requests_per_cpu_second_since(warm)).collect())
}
