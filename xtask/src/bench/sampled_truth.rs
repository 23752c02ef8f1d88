//! Checks that the shim's estimates are within their margins, and how soon they show a slow leak.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context as _, Result};
use serde_json::Value;

use super::Bench;
use super::samples::Samples;
use super::table::{Scorecard, Target};
use crate::command::CommandExt;
use crate::fixtures;
use crate::prometheus::background::Background;
use crate::prometheus::daemon::{Daemon, Reach};

const SEEDS: u32 = 100;
const LEAST_SHARE: f64 = 0.05;
const LEAK_PATIENCE: Duration = Duration::from_secs(120);

pub fn run(bench: &Bench) -> Result<()> {
    let mut scorecard = Scorecard::new();
    errors(bench, &mut scorecard)?;
    let mut seconds = Samples::default();
    for _ in 0..bench.repeats {
        seconds.push(seconds_to_find_leak(bench)?);
    }
    scorecard.judge(
        "seconds until a hidden leak is the first suspect, median",
        seconds.median(),
        0,
        Target::AtMost(60.0),
    );
    scorecard.judge("the same, slowest run", seconds.most(), 0, Target::AtMost(60.0));
    println!("\n## The shim's estimates, at 512 KiB\n{scorecard}");
    Ok(())
}

fn contexts(bench: &Bench, folder: &Path) -> Result<Vec<Value>> {
    let mut report = Command::new(bench.binaries.join("memprofd"));
    let report: Value = serde_json::from_str(
        &report.args(["report", "--format", "json"]).arg(folder).capture()?.stdout,
    )?;
    report["processes"][0]["contexts"].as_array().cloned().context("the report has no contexts")
}

fn is_at(context: &Value, site: &str) -> bool {
    context["frames"][0]["function"].as_str().is_some_and(|function| function.starts_with(site))
}

/// The true values are the fixture's own totals, which the tests show to equal an exact profile.
fn errors(bench: &Bench, scorecard: &mut Scorecard) -> Result<()> {
    let dir = bench.scratch.path();
    fixtures::compile("g++", "mixed.cc", &dir.join("mixed")).run()?;
    let (mut judged, mut within, mut sums) = (0, [0; 2], [[0.0; 2]; 2]);
    for seed in 0..if bench.quick { 3 } else { SEEDS } {
        let mut record = Command::new(bench.binaries.join("memprofd"));
        record.args([
            "record",
            "--sample",
            "512KiB",
            "--shim-dir",
            ".",
            "-o",
            "estimates",
            "--",
            "./mixed",
        ]);
        let ledger = record.arg(seed.to_string()).current_dir(dir).capture()?.stdout;
        let contexts = contexts(bench, &dir.join("estimates"))?;
        fs::remove_dir_all(dir.join("estimates"))?;

        let sites = ledger.lines().map(|line| {
            let words: Vec<&str> = line.split(' ').collect();
            Ok((words[1], [words[2].parse::<f64>()?, words[3].parse()?]))
        });
        let sites = sites.collect::<Result<Vec<_>>>()?;
        let all_bytes: f64 = sites.iter().map(|(_, truth)| truth[1]).sum();
        for (site, truth) in sites {
            let context =
                contexts.iter().find(|context| is_at(context, site)).unwrap_or(&Value::Null);
            let is_large = truth[1] >= LEAST_SHARE * all_bytes;
            judged += u32::from(is_large);
            for (index, total) in ["alloc_count", "alloc_bytes"].into_iter().enumerate() {
                let [estimate, error] = [&context[total], &context["error"][total]]
                    .map(|it| it.as_f64().unwrap_or(0.0));
                within[index] += u32::from(is_large && (estimate - truth[index]).abs() <= error);
                sums[index] = [sums[index][0] + estimate, sums[index][1] + truth[index]];
            }
        }
    }
    for ((name, within), [estimate, truth]) in ["counts", "bytes"].iter().zip(within).zip(sums) {
        let figure = format!("{name}: percent of {judged} contexts within their stated error");
        scorecard.judge(
            &figure,
            100.0 * f64::from(within) / f64::from(judged),
            1,
            Target::AtLeast(95.0),
        );
        let figure = format!("{name}: percent between all estimates and the truth");
        scorecard.judge(&figure, 100.0 * (estimate / truth - 1.0).abs(), 1, Target::AtMost(5.0));
    }
    Ok(())
}

fn seconds_to_find_leak(bench: &Bench) -> Result<f64> {
    let (memprofd, program) =
        (bench.binaries.join("memprofd"), bench.scratch.path().join("hidden_leak"));
    fixtures::compile("gcc", "hidden_leak.c", &program).run()?;
    let daemon = Daemon::start(&memprofd, Reach::Program(&program), &[])?;
    let mut leaker = Command::new(&program);
    let _leaker =
        Background::start(leaker.env("LD_PRELOAD", bench.shim()?), &program.with_extension("log"))?;
    let start = Instant::now();
    while start.elapsed() < LEAK_PATIENCE {
        thread::sleep(Duration::from_secs(2));
        Command::new(&memprofd)
            .args(["snapshot", "--runtime-dir"])
            .arg(&daemon.runtime_dir)
            .capture()?;
        let rate = |context: &Value| context["growth"]["bytes_per_second"].as_f64();
        let contexts = contexts(bench, &daemon.state_dir.join("profiles"))?;
        let suspects = contexts.iter().filter_map(|context| Some((rate(context)?, context)));
        if suspects
            .max_by(|a, b| a.0.total_cmp(&b.0))
            .is_some_and(|(_, first)| is_at(first, "site_leak"))
        {
            break;
        }
    }
    Ok(start.elapsed().as_secs_f64())
}
