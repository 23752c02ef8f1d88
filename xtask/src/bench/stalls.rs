//! What the daemon costs a busy loop in wall time, by the loop's own clock.
//!
//! Comparing CPU time with a twin hides anything that slows both equally, and any time in which the
//! program does not run. Here such time shows as a stall, and a lasting slowdown shows in the
//! fastest batches.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use super::Bench;
use super::governed_shares::Profile;
use super::samples::Samples;
use super::table::{Scorecard, Table, Target};
use crate::command::CommandExt;
use crate::fixtures;

#[derive(Default)]
struct Runs {
    percent_stalled: Samples,
    fast_ns: Samples,
}

impl Runs {
    fn add(&mut self, program: &Path, seconds: u32) -> Result<()> {
        let printed = Command::new(program).arg(seconds.to_string()).capture()?.stdout;
        self.percent_stalled.push(fixtures::figure(&printed, "percent_stalled")?);
        self.fast_ns.push(fixtures::figure(&printed, "fast_ns_per_pair")?);
        Ok(())
    }
}

pub fn run(bench: &Bench) -> Result<()> {
    let (memprofd, program) =
        (bench.binaries.join("memprofd"), bench.scratch.path().join("stalls"));
    fixtures::compile("gcc", "stalls.c", &program).run()?;
    let seconds = if bench.quick { 2 } else { 30 };
    let [mut alone, mut governed]: [Runs; 2] = Default::default();
    for _ in 0..bench.repeats {
        alone.add(&program, seconds)?;
        let ((), profile) =
            Profile::under_daemon(&memprofd, &program, || governed.add(&program, seconds))?;
        ensure!(profile.alloc_count() > 0, "the daemon saw nothing of the loop");
    }

    let mut table = Table::new(["The loop", "Percent of wall time in stalls", "ns a fast pair"]);
    for (name, runs) in [("alone", &alone), ("under the daemon", &governed)] {
        table.row([&name, &runs.percent_stalled.with_spread(2), &runs.fast_ns.with_spread(2)]);
    }
    let stalled = governed.percent_stalled.median() - alone.percent_stalled.median();
    let slower = 100.0 * (governed.fast_ns.median() / alone.fast_ns.median() - 1.0);
    let mut scorecard = Scorecard::new();
    scorecard.judge(
        "percent lost to stalls and slower batches",
        stalled + slower,
        1,
        Target::AtMost(2.0),
    );
    println!("\n## A busy loop by its own clock, for {seconds} s\n{table}\n{scorecard}");
    Ok(())
}
