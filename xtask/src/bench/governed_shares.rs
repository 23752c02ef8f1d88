//! Each context's share of a profile's bytes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde::Deserialize;

use crate::command::CommandExt;
use crate::prometheus::daemon::{Daemon, Reach};

#[derive(Deserialize)]
struct Report {
    processes: Vec<Process>,
}

#[derive(Deserialize)]
struct Process {
    contexts: Vec<Context>,
}

#[derive(Deserialize)]
struct Context {
    frames: Vec<Frame>,
    alloc_count: u64,
    alloc_bytes: u64,
}

#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
struct Frame {
    function: Option<String>,
    line: Option<u32>,
}

#[derive(Default)]
pub struct Profile {
    bytes: BTreeMap<Vec<Frame>, u64>,
    alloc_count: u64,
}

impl Profile {
    /// Does `work` while a daemon watches `program`, and reads what the daemon wrote.
    pub fn under_daemon<T>(
        memprofd: &Path,
        program: &Path,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<(T, Self)> {
        let daemon = Daemon::start(memprofd, Reach::Program(program), &[])?;
        let outcome = work()?;
        daemon.process.stop()?;
        Ok((outcome, Self::read(memprofd, &daemon.state_dir.join("profiles"))?))
    }

    /// Sums all processes under `folder`. The result is empty if nothing was written there.
    pub fn read(memprofd: &Path, folder: &Path) -> Result<Self> {
        let mut profile = Self::default();
        if !folder.exists() || fs::read_dir(folder)?.next().is_none() {
            return Ok(profile);
        }
        let printed =
            Command::new(memprofd).args(["report", "--format", "json"]).arg(folder).capture()?;
        let report: Report = serde_json::from_str(&printed.stdout)?;
        for context in report.processes.into_iter().flat_map(|process| process.contexts) {
            *profile.bytes.entry(context.frames).or_default() += context.alloc_bytes;
            profile.alloc_count += context.alloc_count;
        }
        Ok(profile)
    }

    pub fn alloc_count(&self) -> u64 {
        self.alloc_count
    }

    pub fn contexts(&self) -> usize {
        self.bytes.len()
    }

    /// The contexts that name a caller, and so more than the allocator's function.
    pub fn named_contexts(&self) -> usize {
        let names = |stack: &[Frame]| stack.iter().filter(|it| it.function.is_some()).count();
        self.bytes.keys().filter(|stack| names(stack) >= 2).count()
    }

    /// The widest gap, in percentage points, over the `top` largest contexts of `exact`.
    pub fn worst_share_error(&self, exact: &Self, top: usize) -> f64 {
        let mut stacks: Vec<_> = exact.bytes.keys().collect();
        stacks.sort_by_key(|&stack| Reverse(exact.bytes[stack]));
        let gaps = stacks[..top].iter().map(|it| (self.percent(it) - exact.percent(it)).abs());
        gaps.fold(0.0, f64::max)
    }

    fn percent(&self, stack: &[Frame]) -> f64 {
        let total: u64 = self.bytes.values().sum();
        self.bytes.get(stack).map_or(0.0, |&bytes| 100.0 * bytes as f64 / total as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn profile(bytes_by_line: &[(u32, u64)]) -> Profile {
        let stack = |line| vec![Frame { function: None, line: Some(line) }];
        let bytes = bytes_by_line.iter().map(|&(line, bytes)| (stack(line), bytes)).collect();
        Profile { bytes, alloc_count: 0 }
    }

    #[test]
    fn shares_ignore_scale_and_a_missing_context_has_none() {
        let exact = profile(&[(1, 25), (2, 75)]);
        assert_eq!(profile(&[(1, 1), (2, 3)]).worst_share_error(&exact, 2), 0.0);
        assert_eq!(profile(&[(2, 3), (9, 1)]).worst_share_error(&exact, 1), 0.0);
        assert_eq!(profile(&[(2, 3), (9, 1)]).worst_share_error(&exact, 2), 25.0);
        assert_eq!(profile(&[]).worst_share_error(&exact, 2), 75.0);
    }
}
