//! What a `malloc(64)`/`free` pair costs the program, which times its own loop.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::memprofd::Recorder;
use super::samples::Samples;
use super::table::{Scorecard, Table, Target};
use super::{Bench, peers};
use crate::command::CommandExt;
use crate::fixtures;

/// A trap's cost drifts by a fifth within seconds, so each run is compared with its neighbour.
const RUNS_FOR_EACH_REPEAT: u32 = 7;

/// `fixtures/programs/pairs.c`, linked to a private copy of libc.
struct Loop {
    program: PathBuf,
    libc: PathBuf,
}

impl Loop {
    fn build(bench: &Bench) -> Result<Self> {
        let dir = bench.scratch.path();
        let program = dir.join("pairs");
        // Unlike LD_LIBRARY_PATH, a run path does not reach the tools that start the program.
        let run_path = format!("-Wl,-rpath,{}", dir.display());
        fixtures::compile("gcc", "pairs.c", &program).arg(run_path).run()?;
        Ok(Self { program, libc: fixtures::copy_libc(dir)? })
    }

    fn of(&self, pairs: u64) -> Command {
        let mut command = Command::new(&self.program);
        command.arg(pairs.to_string());
        command
    }
}

pub fn run(bench: &Bench) -> Result<()> {
    let pairs = Loop::build(bench)?;
    // The others get a multiple of this, so that each runs for about as long.
    let traced = if bench.quick { 10_000 } else { 200_000 };
    let [mut native, mut floor, mut memprofd, mut bpftrace, mut heaptrack] = Default::default();
    let mut memleak: Result<_> = Ok(Samples::default());
    let (mut recorder, mut times_floor) = (Recorder::default(), Samples::default());

    for _ in 0..bench.repeats {
        note(&mut native, &pairs.of(100 * traced).capture()?.stdout)?;
        let mut empty_probes = Command::new(bench.binaries.join("examples/floor"));
        empty_probes.arg(&pairs.libc);
        let mut empty_probes = fixtures::wrap(empty_probes, &pairs.of(traced));
        for _ in 0..RUNS_FOR_EACH_REPEAT {
            let least = note(&mut floor, &empty_probes.capture()?.stdout)?;
            let ours = note(&mut memprofd, &recorder.record(bench, &pairs.of(traced))?.0)?;
            times_floor.push(ours / least);
        }
        note(&mut bpftrace, &peers::bpftrace(&pairs.libc, &pairs.of(traced / 4), traced / 4)?)?;
        let mut preloaded = fixtures::heaptrack(bench.scratch.path(), &pairs.of(10 * traced));
        note(&mut heaptrack, &preloaded.capture()?.stdout)?;
        memleak = memleak.and_then(|mut samples| {
            note(&mut samples, &peers::memleak(&pairs.libc, &mut pairs.of(traced / 4))?)?;
            Ok(samples)
        });
    }

    let mut table = Table::new(["Under", "ns for one pair"]);
    table.row([&"nothing", &native.with_spread(1)]);
    table.row([&"heaptrack (preloaded)", &heaptrack.with_spread(0)]);
    table.row([&"three empty, well-placed probes: the floor", &floor.with_spread(0)]);
    table.row([&"memprofd record", &memprofd.with_spread(0)]);
    table.row([&"a bpftrace leak script", &bpftrace.with_spread(0)]);
    let memleak = match memleak {
        Ok(samples) => samples.with_spread(0),
        Err(error) => format!("does not run on this machine: {error:#}"),
    };
    table.row([&"bcc's memleak", &memleak]);

    let mut scorecard = Scorecard::new();
    let ours = memprofd.median();
    scorecard.judge("times the floor's cost", times_floor.median(), 2, Target::AtMost(1.4));
    scorecard.judge("times bpftrace's speed", bpftrace.median() / ours, 2, Target::AtLeast(2.0));
    recorder.judge("user space", &mut scorecard);
    println!("\n## A malloc(64)/free pair\n{table}\n{scorecard}");
    Ok(())
}

fn note(samples: &mut Samples, stdout: &str) -> Result<f64> {
    let ns = fixtures::figure(stdout, "ns_per_pair")?;
    samples.push(ns);
    Ok(ns)
}
