//! Real programs from start to end, with each profiler's start-up and output included.

use std::process::Command;
use std::time::Instant;

use anyhow::Result;

use super::Bench;
use super::memprofd::Recorder;
use super::samples::Samples;
use super::table::{Scorecard, Table};
use crate::command::CommandExt;
use crate::fixtures::{self, Workload};

pub fn run(bench: &Bench) -> Result<()> {
    let mut table = Table::new([
        "Program",
        "Native seconds",
        "Times slower: memprofd",
        "Times slower: heaptrack",
        "Events",
        "Million events per CPU-second",
        "MB resident",
    ]);
    let mut scorecard = Scorecard::new();

    for workload in [Workload::sqlite3(), Workload::python3(), Workload::clang()] {
        let [mut native, mut memprofd, mut heaptrack]: [Samples; 3] = Default::default();
        let mut recorder = Recorder::default();
        let command = workload.command();
        // Otherwise the first native run alone would read the program from disk.
        seconds(workload.command())?;
        for _ in 0..bench.repeats {
            let alone = seconds(workload.command())?;
            native.push(alone);
            memprofd.push(recorder.record(bench, &command)?.1.as_secs_f64() / alone);
            heaptrack.push(seconds(fixtures::heaptrack(bench.scratch.path(), &command))? / alone);
        }
        table.row([
            &workload.name,
            &native.with_spread(2),
            &memprofd.with_spread(1),
            &heaptrack.with_spread(1),
            &recorder.events.median().round(),
            &recorder.million_events_per_cpu_second.with_spread(2),
            &recorder.peak_resident_mb.with_spread(0),
        ]);
        recorder.judge(workload.name, &mut scorecard);
    }
    println!("\n## Real programs\n{table}\n{scorecard}");
    Ok(())
}

fn seconds(mut command: Command) -> Result<f64> {
    let start = Instant::now();
    command.capture()?;
    Ok(start.elapsed().as_secs_f64())
}
