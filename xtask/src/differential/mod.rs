//! Runs third-party programs alone and under memprofd, and compares their results.

mod cell;
mod daemon;
mod evidence;
mod gate;
mod inserter;
pub mod inside;
mod mode;
mod plan;
mod program;
mod recorder;
mod results;
mod summary;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use self::cell::Lab;
use self::plan::{Plan, Selection};
use self::program::Program;
use self::results::Results;
use self::summary::Summary;
use crate::vm::binary::Binary;
use crate::workspace::Workspace;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    binary: Binary,
    /// Keep every run's outputs and profiles, and not only those of failed runs
    #[arg(long)]
    keep: bool,
}

pub fn run(workspace: &Workspace, options: &Options) -> Result<()> {
    // SAFETY: geteuid takes nothing and cannot fail.
    ensure!(unsafe { libc::geteuid() } == 0, "memprofd loads BPF programs, so run this as root");
    let plans = options.selection.plans(&Program::names(workspace)?)?;
    let lab = Lab::new(&options.binary.path(workspace)?, options.keep)?;
    let mut summary = Summary::new();
    for plan in &plans {
        if let Err(error) = run_program(workspace, &lab, plan, &mut summary) {
            summary.add_broken(&plan.program, &error);
        }
    }
    println!("{summary}");
    let kept = lab.finish()?.map(|folder| format!("The runs are kept in {}", folder.display()));
    kept.inspect(|line| eprintln!("{line}"));
    ensure!(summary.failures() == 0, "{} of the table's rows failed", summary.failures());
    Ok(())
}

/// An error means that the program fails without memprofd.
fn run_program(workspace: &Workspace, lab: &Lab, plan: &Plan, summary: &mut Summary) -> Result<()> {
    let program = Program::build(workspace, &plan.program)?;
    let mut alone = HashMap::new();
    for &(profiling, workload) in &plan.cells {
        let expected: &Results = match alone.entry(workload) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let cell = lab.cell(&program, workload, None);
                let results = timed(&cell.name(), || lab.run(&cell))?.results;
                results.ensure_sound().context("alone")?;
                lab.discard(&cell)?;
                entry.insert(results)
            }
        };
        let cell = lab.cell(&program, workload, Some(profiling));
        let outcome = timed(&cell.name(), || lab.run(&cell));
        if summary.add(&program.name, profiling, expected, outcome) {
            lab.discard(&cell)?;
        }
    }
    Ok(())
}

fn timed<T>(name: &str, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    eprintln!("{name}: {:.0} s", start.elapsed().as_secs_f64());
    result
}
