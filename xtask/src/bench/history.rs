//! A simulated week of 500 processes in the daemon's store, and what it then answers.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::Value;

use super::Bench;
use super::samples::Samples;
use super::table::{Scorecard, Table, Target};
use crate::command::CommandExt;
use crate::fixtures::{self, Workload};

/// The daemon's default.
const MAX_BYTES: u64 = 1 << 30;
const LAST_NIGHT_HOURS: u32 = 12;

#[derive(serde::Deserialize)]
struct Week {
    processes: u64,
    writes: u64,
    most_bytes: u64,
    last_bytes: u64,
    leak_bytes_per_minute: f64,
}

pub fn run(bench: &Bench) -> Result<()> {
    let bash = ["/usr/bin/bash", "-c", "for i in {1..1000}; do x[$i]=$i; done"];
    let bash = Workload::new("bash", bash.map(Into::into).into());
    let (models, max_bytes) = match bench.quick {
        true => (vec![(bash, 5)], MAX_BYTES / 256),
        false => {
            (vec![(bash, 350), (Workload::sqlite3(), 140), (Workload::python3(), 10)], MAX_BYTES)
        }
    };
    let state = bench.scratch.path().join("week");
    let mut simulate = Command::new(bench.binaries.join("examples/week"));
    simulate.arg(&state).arg(max_bytes.to_string());
    let mut mix = Table::new(["Processes", "Like", "kB in a snapshot"]);
    for (workload, count) in models {
        let snapshot = record(bench, &workload)?;
        mix.row([&count, &workload.name, &(snapshot.metadata()?.len() / 1000)]);
        simulate.arg(format!("{count}:{}", snapshot.display()));
    }
    let week: Week = serde_json::from_str(&simulate.capture()?.stdout)?;

    let (mut card, mut table) =
        (Scorecard::new(), Table::new(["Command", "Seconds", "MB of output"]));
    let mebibytes = |bytes| bytes as f64 / f64::from(1 << 20);
    let most = Target::AtMost(mebibytes(max_bytes));
    card.judge("most MiB on the disk, before any expiry", mebibytes(week.most_bytes), 1, most);
    for line in [
        "diff --since 6h",
        "diff --since 6d",
        "diff --since 6h --pid 1",
        "report --at 6h",
        "report",
        "report --format html",
        "report --format html --pid 1",
    ] {
        let (mut seconds, mut bytes) = (Samples::default(), 0);
        for _ in 0..bench.repeats {
            let start = Instant::now();
            bytes = output_of(bench, line, &state)?.len();
            seconds.push(start.elapsed().as_secs_f64());
        }
        table.row([
            &format!("`{line}`"),
            &seconds.with_spread(2),
            &format!("{:.2}", bytes as f64 / 1e6),
        ]);
        if line.starts_with("diff") {
            card.judge(&format!("seconds for `{line}`"), seconds.median(), 2, Target::AtMost(2.0));
        }
    }
    judge_last_night(bench, &state, &week, &mut card)?;
    let Week { processes, writes, last_bytes, .. } = week;
    println!("\n## A week of {processes} processes\n{mix}\n{table}\n{card}");
    println!("\nAfter {writes} writes, the store takes {:.0} MiB.", mebibytes(last_bytes));
    Ok(())
}

fn judge_last_night(bench: &Bench, state: &Path, week: &Week, card: &mut Scorecard) -> Result<()> {
    let number = |value: &Value| value.as_f64().context("the diff lacks a number");
    let diff = |filter| {
        let line = format!("diff --since {LAST_NIGHT_HOURS}h --format json -n 1{filter}");
        anyhow::Ok(serde_json::from_str::<Value>(&output_of(bench, &line, state)?)?)
    };
    let (all, leaker) = (diff("")?, diff(" --pid 1")?);
    let found = number(&all["old"]["processes"])? - number(&all["since"]["partial"])?;
    card.judge(
        "processes with a snapshot of last night",
        found,
        0,
        Target::AtLeast(week.processes as f64 - 1.0),
    );
    let early = number(&all["since"]["unix_ms"])? - number(&all["old"]["taken_unix_ms"][0])?;
    card.judge(
        "hours by which the oldest of those is too early",
        early / 3600e3,
        1,
        Target::AtMost(3.0),
    );
    let [old, new] = ["old", "new"].map(|side| number(&leaker[side]["taken_unix_ms"][0]));
    let leaked = (new? - old?) / 60e3 * week.leak_bytes_per_minute;
    let error = (number(&all["contexts"][0]["growth"])? / leaked - 1.0).abs();
    card.judge(
        "percent by which the top growth misses the leak",
        100.0 * error,
        2,
        Target::AtMost(1.0),
    );
    Ok(())
}

fn output_of(bench: &Bench, line: &str, state: &Path) -> Result<String> {
    Ok(Command::new(bench.memprofd()).args(line.split(' ')).arg(state).capture()?.stdout)
}

/// Returns the snapshot's file.
fn record(bench: &Bench, workload: &Workload) -> Result<PathBuf> {
    let folder = bench.scratch.path().join(format!("history-{}", workload.name));
    let mut record = Command::new(bench.memprofd());
    record.args(["record", "--in-process", "--shim-dir"]).arg(bench.scratch.path());
    record.arg("-o").arg(&folder).arg("--");
    fixtures::wrap(record, &workload.command()).capture()?;
    let profile = fs::read_dir(folder)?.next().context("nothing was recorded")??;
    Ok(profile.path().join("heap.snapshot"))
}
