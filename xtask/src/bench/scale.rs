//! Checks that time and memory grow no faster than the workload, and what is counted past a limit.

use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::Bench;
use super::fleet_usage::Usage;
use super::table::{Scorecard, Table, Target};
use crate::command::CommandExt;
use crate::fixtures;
use crate::prometheus::background::eventually;
use crate::prometheus::daemon::{Daemon, Reach};

/// The kernel kills a run that exceeds these limits.
const CAPS: [&str; 2] = ["--data=4000000000", "--cpu=300"];

struct Run {
    seconds: f64,
    megabytes: f64,
    /// How many items memprofd reports as over the limit.
    counted: u64,
}

pub fn run(bench: &Bench) -> Result<()> {
    fixtures::compile("gcc", "excess.c", &bench.scratch.path().join("excess")).run()?;
    let mut table = Table::new(["Of", "How many", "Seconds", "MB resident", "Counted as too many"]);
    let mut scorecard = Scorecard::new();
    for (what, usual, too_many) in [
        ("blocks", 1_000_000, 17_000_000),
        ("contexts", 49_000, 1_000_000),
        ("processes", 400, 4200),
    ] {
        let mut measure = |count: u64| {
            let run = match what {
                "processes" => under_daemon(bench, count)?,
                _ => recorded(bench, what, count)?,
            };
            let seconds = format!("{:.1}", run.seconds);
            table.row([&what, &count, &seconds, &run.megabytes.round(), &run.counted]);
            anyhow::Ok(run)
        };
        let usual = if bench.quick { usual / 100 } else { usual };
        let (few, many) = (measure(usual)?, measure(10 * usual)?);
        for (name, ratio) in
            [("time", many.seconds / few.seconds), ("memory", many.megabytes / few.megabytes)]
        {
            let figure = format!("{name}: times as much for ten times the {what}");
            scorecard.judge(&figure, ratio, 1, Target::AtMost(11.0));
        }
        if !bench.quick {
            let (figure, counted) =
                (format!("{what} counted as too many"), measure(too_many)?.counted);
            scorecard.judge(&figure, counted as f64, 0, Target::AtLeast(1.0));
        }
    }
    println!("\n## Scale, one run each\n{table}\n{scorecard}");
    Ok(())
}

fn excess(bench: &Bench, what: &str, count: u64) -> Command {
    let mut program = Command::new(bench.scratch.path().join("excess"));
    program.arg(what).arg(count.to_string());
    program
}

fn recorded(bench: &Bench, what: &str, count: u64) -> Result<Run> {
    let profiles = tempfile::tempdir_in(&bench.scratch)?;
    let mut record = Command::new("prlimit");
    record.args(CAPS).arg(bench.binaries.join("memprofd"));
    record.args(["record", "--stats", "-o"]).arg(profiles.path()).arg("--");
    let start = Instant::now();
    let summary = fixtures::wrap(record, &excess(bench, what, count)).capture()?.stderr;
    let seconds = start.elapsed().as_secs_f64();

    let stats: Value = serde_json::from_str(summary.lines().last().unwrap_or_default())?;
    let after_cause = summary.split_once(&format!("too_many_{what} ")).map_or("0", |it| it.1);
    let digits = after_cause.chars().filter(|&c| c != ',').take_while(char::is_ascii_digit);
    Ok(Run {
        seconds,
        megabytes: stats["peak_rss_bytes"].as_f64().context("no peak_rss_bytes")? / 1e6,
        counted: String::from_iter(digits).parse()?,
    })
}

/// Measures the time until the daemon has accepted or refused every process.
fn under_daemon(bench: &Bench, count: u64) -> Result<Run> {
    let memprofd = bench.binaries.join("memprofd");
    let daemon =
        Daemon::start(&memprofd, Reach::Program(&bench.scratch.path().join("excess")), &[])?;
    Command::new("prlimit").args(CAPS).arg(format!("--pid={}", daemon.process.pid())).run()?;
    let start = Instant::now();
    let mut crowd = excess(bench, "processes", count - 1);
    let mut crowd = crowd.stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?;
    let counted = eventually(|| {
        let mut status = Command::new(&memprofd);
        status.args(["status", "--format", "json", "--runtime-dir"]).arg(&daemon.runtime_dir);
        let status: Value = serde_json::from_str(&status.capture()?.stdout)?;
        let all = status["processes"].as_array().context("no processes")?;
        let ours = Vec::from_iter(all.iter().filter(|it| it["comm"] == "excess"));
        ensure!(ours.len() as u64 == count, "the daemon knows {} of {count}", ours.len());
        let is_refused = |reason: &str| reason.contains("processes are probed already");
        Ok(ours.iter().filter(|it| it["reason"].as_str().is_some_and(is_refused)).count() as u64)
    });
    let (seconds, usage) = (start.elapsed().as_secs_f64(), Usage::of(daemon.process.pid()));
    // Closing its input makes its children exit too.
    ensure!(crowd.wait()?.success(), "a profiled process failed");
    daemon.process.stop()?;
    Ok(Run { seconds, megabytes: usage?.resident_mb, counted: counted? })
}
