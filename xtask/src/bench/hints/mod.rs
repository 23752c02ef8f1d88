//! Cold hints from the daemon's profile, beside those from LLVM's instrumented build.
//!
//! Each stage leaves its results in `target/hints/PROGRAM`, so that a later one can run alone.

mod cost;
mod found;
mod gain;
mod ninja_project;
mod profile;
mod program;
mod score;
mod service;
mod truth;

use std::process::Command;
use std::time::Instant;

use anyhow::Result;
use clap::ValueEnum;

use self::program::{Build, Name, Program};
use super::{Bench, Extent};
use crate::command::CommandExt;
use crate::workspace::Workspace;

/// Long enough for a block from the start to pass the default lifetime threshold of 200 s.
const USUAL_SECONDS: u64 = 240;
const QUICK_SECONDS: u64 = 3;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Stage {
    /// Fetch the sources, and build each program plain and instrumented
    Build,
    /// Run the instrumented builds, and rebuild with their profiles
    Truth,
    /// Run the plain builds under the daemon, and keep its stores
    Found,
    /// Compare the stores with the truth
    Score,
    /// Measure the slowdown and the extra memory beside a twin
    Cost,
    /// Rebuild with our profiles, and measure the rebuilt programs
    Gain,
}

pub fn run(bench: &Bench, workspace: &Workspace, extent: &Extent) -> Result<()> {
    let kept = workspace.target_dir.join("hints");
    // A quick run must not replace real results.
    let results = if bench.quick { bench.scratch.path().join("hints") } else { kept.clone() };
    let program = |name| Program::new(name, &kept.join("sources"), &results);
    let programs = Vec::from_iter(extent.rows::<Name>()?.into_iter().map(program));
    let length = extent.length(if bench.quick { QUICK_SECONDS } else { USUAL_SECONDS });

    for stage in extent.stages::<Stage>()? {
        let start = Instant::now();
        match stage {
            Stage::Build => build(workspace, &programs)?,
            Stage::Truth => truth::run(&programs, length)?,
            Stage::Found => found::run(bench, &programs, length)?,
            Stage::Score => score::run(bench, &programs)?,
            Stage::Cost => cost::run(bench, &programs)?,
            Stage::Gain => gain::run(bench, &programs)?,
        }
        eprintln!("{stage:?} took {} s", start.elapsed().as_secs());
    }
    Ok(())
}

fn build(workspace: &Workspace, programs: &[Program]) -> Result<()> {
    let mut fetch = Command::new(workspace.root.join("scripts/fetch-hint-sources"));
    fetch.env("CARGO_TARGET_DIR", &workspace.target_dir).run()?;
    for program in programs {
        program.make(Build::Plain)?;
        program.make(Build::Instrumented)?;
        if program.name.reads_ninja_project() {
            ninja_project::write(&program.path("project"))?;
        }
    }
    Ok(())
}

/// Stores the library that watches pages in the scratch folder, and returns its path.
fn watching_shim(bench: &Bench) -> Result<String> {
    let mut store = Command::new(bench.memprofd());
    store.args(["shim", "--watch-pages", "--shim-dir"]).arg(bench.scratch.path());
    Ok(store.capture()?.stdout)
}
