//! The ways to profile a program.

use std::fmt;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::cell::Cell;
use super::daemon::Daemon;
use super::evidence::Log;
use super::inserter::Inserter;
use super::recorder::Recorder;

/// Far below the default, so that a process with a small heap is sampled too.
pub const SAMPLE: &str = "512B";

/// Pages are scanned once a second, and a quick program would end before that.
const TWO_PAGE_SCANS: Duration = Duration::from_millis(2500);

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Mode {
    /// `memprofd record`
    Exact,
    /// `memprofd daemon`, with its default budget
    Governed,
    /// `memprofd record --sample`
    Shim,
    /// `memprofd record --in-process`
    InProcess,
    /// `memprofd record --sample --watch-pages`
    Pages,
    /// `memprofd attach --insert`, at random times
    Insert,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Links {
    Session,
    Multi,
    Perf,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Profiling {
    pub mode: Mode,
    pub links: Links,
}

/// One memprofd, which profiles all copies of a program.
pub trait Profiler {
    /// The command that runs the copies in this mode.
    fn wrap(&self, copies: Command) -> Command {
        copies
    }

    /// Called many times a second while the copies run.
    fn observe(&mut self) -> Result<()> {
        Ok(())
    }

    /// Whether the copies may pass their gates. Each has a list of pids, its first process first.
    fn has_probed(&mut self, watched: &[Vec<u32>]) -> Result<bool>;

    /// Called when the copies have ended. After it, all profiles are written.
    fn finish(self: Box<Self>) -> Result<Log>;
}

impl Profiling {
    pub fn start(self, cell: &Cell) -> Result<Box<dyn Profiler>> {
        Ok(match self.mode {
            Mode::Exact => Box::new(Recorder::new(cell, self.links, &["--exact"])),
            Mode::Governed => Box::new(Daemon::start(cell, self.links)?),
            Mode::Shim => Box::new(Recorder::new(cell, self.links, &["--sample", SAMPLE])),
            Mode::InProcess => Box::new(Recorder::new(cell, self.links, &["--in-process"])),
            Mode::Pages => {
                let flags = ["--sample", SAMPLE, "--watch-pages"];
                Box::new(Recorder::new(cell, self.links, &flags).holding(TWO_PAGE_SCANS))
            }
            Mode::Insert => Box::new(Inserter::new(cell)?),
        })
    }
}

impl Mode {
    /// The in-process mode sets probes only in programs that the shim cannot reach. Page evidence
    /// and insertion have the probes of the shim's mode, and do not depend on their links.
    pub fn is_run_with(self, links: Links) -> bool {
        !matches!(self, Self::InProcess | Self::Pages | Self::Insert) || links == Links::Session
    }

    /// The `source` of a profile that was really taken in this mode.
    pub fn source(self) -> &'static str {
        match self {
            Self::Exact | Self::Governed => "allocator",
            Self::Shim | Self::Pages | Self::Insert => "shim",
            Self::InProcess => "in_process",
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

impl fmt::Display for Links {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}
