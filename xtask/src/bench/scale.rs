//! Whether time and memory grow no faster than the number of live blocks.

use std::process::Command;

use anyhow::Result;

use super::Bench;
use super::memprofd::Recorder;
use super::table::{Scorecard, Table, Target};
use crate::command::CommandExt;
use crate::fixtures;

pub fn run(bench: &Bench) -> Result<()> {
    let program = bench.scratch.path().join("hoard");
    fixtures::compile("gcc", "hoard.c", &program).run()?;
    let usual: u64 = if bench.quick { 10_000 } else { 1_000_000 };
    let mut table = Table::new(["Live blocks", "Seconds", "MB resident"]);
    let mut measure = |blocks: u64| {
        let mut recorder = Recorder::default();
        let (_, time) = recorder.record(bench, Command::new(&program).arg(blocks.to_string()))?;
        let figures = [time.as_secs_f64(), recorder.peak_resident_mb.most()];
        table.row([&blocks, &format!("{:.1}", figures[0]), &figures[1].round()]);
        anyhow::Ok(figures)
    };
    let (few, many) = (measure(usual)?, measure(10 * usual)?);
    let mut scorecard = Scorecard::new();
    for (index, name) in ["time", "memory"].into_iter().enumerate() {
        let figure = format!("{name}: times as much for ten times the blocks");
        scorecard.judge(&figure, many[index] / few[index], 1, Target::AtMost(11.0));
    }
    println!("\n## Live blocks, one run each\n{table}\n{scorecard}");
    Ok(())
}
