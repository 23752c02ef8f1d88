//! Leaks in busy services that start before memprofd: candidates from the default daemon, and
//! suspects from `attach --insert`.

mod alerts;
mod candidates;
mod client;
mod cost;
mod insert;
mod orders;
mod quiet;
mod report;
mod service;

use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;

use self::service::{Name, Programs};
use super::{Bench, Extent};
use crate::workspace::Workspace;

/// In bytes a second.
const SLOW_LEAK: f64 = 100e3;
const FAST_LEAK: f64 = 1e6;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Stage {
    /// A leak of 100 KB a second under the default daemon
    Candidates,
    /// The same with 1 MB a second
    CandidatesFast,
    /// No leak, under the default daemon and the shipped alerts
    Quiet,
    /// A leak of 100 KB a second under `attach --insert`
    Insert,
    /// The slowdown under `attach --insert`, beside a twin
    Cost,
}

pub fn run(
    bench: &Bench,
    workspace: &Workspace,
    extent: &Extent,
    sample: Option<&str>,
) -> Result<()> {
    let stages = extent.stages::<Stage>()?;
    let programs = Programs::build(workspace, extent.rows::<Name>()?)?;
    let length = |seconds| extent.length(if bench.quick { 5 } else { seconds });
    let candidates = |rate, limit, seconds| {
        let limit = Duration::from_secs(limit);
        candidates::run(bench, workspace, &programs, rate, limit, length(seconds))
    };
    for stage in stages {
        match stage {
            Stage::Candidates => candidates(SLOW_LEAK, 300, 360)?,
            Stage::CandidatesFast => candidates(FAST_LEAK, 40, 90)?,
            Stage::Quiet => quiet::run(bench, workspace, &programs, length(1200))?,
            // The rest of the minute is for inserting, and for writing the profile.
            Stage::Insert => insert::run(bench, &programs, sample, length(50))?,
            Stage::Cost => cost::run(bench, &programs, sample, length(8))?,
        }
    }
    Ok(())
}
