//! Runs `memprofd record` for a benchmark, and collects the statistics that it reports on itself.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::Value;

use super::Bench;
use super::samples::Samples;
use super::table::{Scorecard, Target};
use crate::command::CommandExt;
use crate::fixtures;

#[derive(serde::Deserialize)]
struct Report {
    processes: Vec<Process>,
}

#[derive(serde::Deserialize)]
struct Process {
    lost_events: u64,
}

/// Gathers memprofd's own figures over the runs of one target.
#[derive(Default)]
pub struct Recorder {
    pub events: Samples,
    pub million_events_per_cpu_second: Samples,
    pub peak_resident_mb: Samples,
    lost_events: u64,
}

impl Recorder {
    /// Returns the target's output, and the time until memprofd had written its files.
    pub fn record(&mut self, bench: &Bench, target: &Command) -> Result<(String, Duration)> {
        let memprofd = || Command::new(bench.binaries.join("memprofd"));
        let profiles = bench.scratch.path().join("profiles");
        let mut record = memprofd();
        // The other profilers do not sample accesses. `cargo xtask accuracy` measures that cost.
        record.args(["record", "--stats", "--access-hz", "0", "-o"]).arg(&profiles).arg("--");
        let start = Instant::now();
        let printed = fixtures::wrap(record, target).capture()?;
        let elapsed = start.elapsed();

        let stats: Value = serde_json::from_str(printed.stderr.lines().last().unwrap_or_default())
            .with_context(|| format!("no statistics at the end of:\n{}", printed.stderr))?;
        let events = number(&stats, "events")? as f64;
        let cpu_microseconds = number(&stats, "event_thread_cpu_ns")? as f64 / 1e3;
        self.events.push(events);
        self.million_events_per_cpu_second.push(events / cpu_microseconds);
        self.peak_resident_mb.push(number(&stats, "peak_rss_bytes")? as f64 / 1e6);

        // A run that drops events is fast for the wrong reason.
        let report = memprofd().args(["report", "--format", "json"]).arg(&profiles).capture()?;
        let report: Report = serde_json::from_str(&report.stdout)?;
        self.lost_events += report.processes.iter().map(|it| it.lost_events).sum::<u64>();
        fs::remove_dir_all(&profiles)?;
        Ok((printed.stdout, elapsed))
    }

    pub fn judge(&self, name: &str, scorecard: &mut Scorecard) {
        let mut judge = |figure, measured, decimals, target| {
            scorecard.judge(&format!("{name}: {figure}"), measured, decimals, target);
        };
        let rate = self.million_events_per_cpu_second.median();
        judge("million events per CPU-second", rate, 2, Target::AtLeast(1.0));
        judge(
            "most MB resident in any run",
            self.peak_resident_mb.most(),
            0,
            Target::AtMost(150.0),
        );
        judge("events lost in all runs", self.lost_events as f64, 0, Target::AtMost(0.0));
    }
}

fn number(object: &Value, key: &str) -> Result<u64> {
    object[key].as_u64().with_context(|| format!("memprofd's JSON has no number `{key}`"))
}
