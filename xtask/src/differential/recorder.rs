//! `memprofd record` around all copies.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::cell::Cell;
use super::evidence::{self, Log};
use super::mode::{Links, Profiler};
use crate::fixtures;

#[derive(serde::Deserialize)]
struct Stats {
    events: u64,
}

pub struct Recorder {
    record: Command,
    log: PathBuf,
    hold: Duration,
    held_since: Option<Instant>,
}

impl Recorder {
    pub fn new(cell: &Cell, links: Links, flags: &[&str]) -> Self {
        let mut record = Command::new(&cell.memprofd);
        record.args(["record", "--stats", "--links", &links.to_string()]).args(flags);
        record.arg("--shim-dir").arg(cell.folder().join("shim"));
        record.arg("--output").arg(cell.profiles()).arg("--");
        Self { record, log: cell.log(), hold: Duration::ZERO, held_since: None }
    }

    /// Keeps the copies at their first gate for this long.
    pub fn holding(self, hold: Duration) -> Self {
        Self { hold, ..self }
    }
}

impl Profiler for Recorder {
    fn wrap(&self, copies: Command) -> Command {
        let mut outer = Command::new(self.record.get_program());
        outer.args(self.record.get_args()).env_clear();
        fixtures::wrap(outer, &copies)
    }

    /// `record` probes a process before it runs. The profiles show whether it did.
    fn has_probed(&mut self, _: &[Vec<u32>]) -> Result<bool> {
        Ok(self.held_since.get_or_insert_with(Instant::now).elapsed() >= self.hold)
    }

    fn finish(self: Box<Self>) -> Result<Log> {
        let log = String::from_utf8_lossy(&fs::read(&self.log)?).into_owned();
        let stats: Stats = serde_json::from_str(log.lines().last().unwrap_or_default())
            .with_context(|| format!("no statistics at the end of:\n{log}"))?;
        let is_summary = |line: &&str| line.contains(" allocations; ");
        let remarks = evidence::own_words(&log).filter(|line| !is_summary(line));
        let remarks = remarks.map(str::to_owned).collect();
        Ok(Log { events: Some(stats.events), remarks, gaps: Vec::new() })
    }
}
