//! Whole commands under `record --in-process` and under heaptrack, up to their written files.

use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::Bench;
use super::samples::Samples;
use super::table::{Scorecard, Table, Target};
use crate::command::CommandExt;
use crate::fixtures::{self, Workload};

#[derive(Deserialize)]
struct Report {
    processes: Vec<Process>,
}

#[derive(Deserialize)]
struct Process {
    alloc_count: u64,
    exact: bool,
    comm: String,
    source: String,
    losses: serde_json::Value,
}

pub fn run(bench: &Bench) -> Result<()> {
    let mut scorecard = Scorecard::new();
    let (programs, pairs) = (programs(bench, &mut scorecard)?, pairs(bench, &mut scorecard)?);
    println!("\n## Recording inside the process\n{programs}\n{pairs}\n{scorecard}");
    Ok(())
}

/// heaptrack does not sample accesses.
fn recorded(bench: &Bench, mode: &str, target: &Command) -> Command {
    let (mut record, scratch) = (Command::new(bench.memprofd()), bench.scratch.path());
    record.args(["record", mode, "--access-hz", "0", "--shim-dir"]).arg(scratch);
    // Uprobes only give the true count here, so no pause of the reader may cost them an event.
    record.args((mode == "--exact").then_some("--ring-size=256MiB"));
    record.arg("-o").arg(scratch.join("recorded")).arg("--");
    fixtures::wrap(record, target)
}

/// The allocations of the largest profile, which must be exact. Removes the profiles.
fn take_count(bench: &Bench) -> Result<u64> {
    let profiles = bench.scratch.path().join("recorded");
    let json = Command::new(bench.memprofd())
        .args(["report", "--format", "json"])
        .arg(&profiles)
        .capture()?;
    fs::remove_dir_all(profiles)?;
    let Report { processes } = serde_json::from_str(&json.stdout)?;
    for Process { exact, comm, source, losses, .. } in &processes {
        ensure!(exact, "the recording of {comm} from {source} is not exact: {losses}");
    }
    processes.iter().map(|it| it.alloc_count).max().context("nothing was recorded")
}

fn seconds(command: &mut Command) -> Result<f64> {
    let start = Instant::now();
    command.capture()?;
    Ok(start.elapsed().as_secs_f64())
}

/// The seconds alone, under memprofd and under heaptrack, in each of the runs.
fn times(bench: &Bench, target: impl Fn() -> Command) -> Result<Vec<[f64; 3]>> {
    // Otherwise the first run would read the program from disk.
    seconds(&mut target())?;
    let run = |_| {
        let (alone, ours) =
            (seconds(&mut target())?, seconds(&mut recorded(bench, "--in-process", &target()))?);
        let theirs = seconds(&mut fixtures::heaptrack(bench.scratch.path(), &target()))?;
        take_count(bench).map(|_| [alone, ours, theirs])
    };
    (0..bench.repeats).map(run).collect()
}

fn column(runs: &[[f64; 3]], of: impl Fn([f64; 3]) -> f64) -> Samples {
    runs.iter().copied().map(of).collect()
}

fn programs(bench: &Bench, scorecard: &mut Scorecard) -> Result<Table<9>> {
    let mut table = Table::new([
        "Program",
        "Seconds alone",
        "memprofd",
        "heaptrack",
        "Share of heaptrack's added time",
        "MB: memprofd",
        "MB: heaptrack",
        "Allocations",
        "By uprobes",
    ]);
    let indexer = bench.scratch.path().join("indexer");
    fixtures::compile("g++", "indexer.cc", &indexer).run()?;
    let threads = Workload::new("C++, 8 threads", vec![indexer.into(), "4000".into()]);
    for workload in [Workload::sqlite3(), Workload::python3(), Workload::clang(), threads] {
        let (name, runs) = (workload.name, times(bench, || workload.command())?);
        let share = column(&runs, |[alone, ours, theirs]| (ours - alone) / (theirs - alone));
        let our_mb = peak_mb(recorded(bench, "--in-process", &workload.command()))?;
        take_count(bench)?;
        let their_mb = peak_mb(fixtures::heaptrack(bench.scratch.path(), &workload.command()))?;
        // A program may copy its environment, so it gets the same variables. The shim stays idle.
        let mut alike = Command::new("env");
        alike.arg(format!("LD_PRELOAD={}", bench.shim()?)).arg("MEMPROFD_RECORDER=0:/nowhere");
        let alike = fixtures::wrap(alike, &workload.command());
        let counts = |mode, target: &Command| {
            let count = |_| {
                recorded(bench, mode, target).capture().and_then(|_| Ok(take_count(bench)? as f64))
            };
            (0..bench.repeats).map(count).collect::<Result<Samples>>()
        };
        let (count, probed) =
            (counts("--in-process", &workload.command())?, counts("--exact", &alike)?);
        // clang hashes addresses, so its count varies from run to run.
        let spread = |it: &Samples| it.most() - it.percentile(0.0);
        let variation = spread(&count).max(spread(&probed));

        let [alone, ours, theirs] =
            [0, 1, 2].map(|index| column(&runs, |it| it[index]).with_spread(2));
        table.row([
            &name,
            &alone,
            &ours,
            &theirs,
            &share.with_spread(2),
            &our_mb.round(),
            &their_mb.round(),
            &count.with_spread(0),
            &probed.with_spread(0),
        ]);
        scorecard.judge(
            &format!("{name}: share of heaptrack's added time"),
            share.median(),
            2,
            Target::AtMost(0.5),
        );
        scorecard.judge(
            &format!("{name}: share of heaptrack's memory"),
            our_mb / their_mb,
            2,
            Target::AtMost(1.0),
        );
        scorecard.judge(
            &format!("{name}: allocations that differ"),
            (count.median() - probed.median()).abs(),
            0,
            Target::AtMost(variation),
        );
    }
    Ok(table)
}

fn pairs(bench: &Bench, scorecard: &mut Scorecard) -> Result<Table<6>> {
    let mut table = Table::new([
        "Frames",
        "Threads",
        "ns for a pair alone",
        "memprofd",
        "heaptrack",
        "Share of heaptrack's time",
    ]);
    let (program, count) =
        (bench.scratch.path().join("deep_pairs"), if bench.quick { 200_000 } else { 10_000_000 });
    fixtures::compile("gcc", "deep_pairs.c", &program).run()?;
    for (frames, threads) in [(10, 1), (10, 8), (100, 1), (100, 8)] {
        let words = [count, frames, threads].map(|it: u32| it.to_string().into());
        let workload =
            Workload::new("pairs", [program.clone().into()].into_iter().chain(words).collect());
        let runs = times(bench, || workload.command())?;
        let [alone, ours, theirs] = [0, 1, 2]
            .map(|index| column(&runs, |it| it[index] * 1e9 / f64::from(count)).with_spread(0));
        let share = column(&runs, |[_, ours, theirs]| ours / theirs);
        table.row([&frames, &threads, &alone, &ours, &theirs, &share.with_spread(2)]);
        let figure =
            format!("a pair, {frames} frames, {threads} threads: share of heaptrack's time");
        scorecard.judge(&figure, share.median(), 2, Target::AtMost(0.333));
    }
    Ok(table)
}

/// The most memory that all of a command's processes have had at once. Shared pages count once.
fn peak_mb(mut command: Command) -> Result<f64> {
    let mut child =
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    let mut most = 0;
    while child.try_wait()?.is_none() {
        most = most.max(tree_kib(&child.id().to_string()));
        std::thread::sleep(Duration::from_millis(5));
    }
    ensure!(child.wait()?.success(), "`{}` failed", command.line());
    Ok(most as f64 * 1024e-6)
}

fn tree_kib(pid: &str) -> u64 {
    let own = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap_or_default();
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let children = String::from_iter(
        threads.filter_map(|it| fs::read_to_string(it.path().join("children")).ok()),
    );
    fixtures::figure(&own, "Pss:").unwrap_or(0)
        + children.split_whitespace().map(tree_kib).sum::<u64>()
}
