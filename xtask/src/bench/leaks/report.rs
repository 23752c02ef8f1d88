//! What memprofd's JSON report says of a service's leak.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::service::Name;
use crate::command::CommandExt;
use crate::prometheus::daemon::Daemon;

#[derive(Deserialize)]
pub struct Report {
    processes: Vec<Process>,
}

#[derive(Deserialize)]
pub struct Process {
    pid: u32,
    pub mode: String,
    pub source: String,
    pub sample_bytes: u64,
    alloc_count: u64,
    duration_ms: f64,
    contexts: Vec<Stack>,
}

#[derive(Deserialize)]
struct Stack {
    frames: Vec<Frame>,
    leak_candidate: Option<Candidate>,
    growth: Option<Growth>,
}

#[derive(Deserialize)]
struct Frame {
    function: Option<String>,
}

#[derive(Deserialize)]
struct Candidate {
    rank: u32,
    bytes_per_second: f64,
}

#[derive(Deserialize)]
struct Growth {
    bytes_per_second: f64,
}

/// Candidates or suspects with their rates, the first one first.
#[derive(Default)]
pub struct Ranking(Vec<(Vec<String>, f64)>);

impl Report {
    pub fn read(memprofd: &Path, path: impl AsRef<OsStr>) -> Result<Self> {
        let mut report = Command::new(memprofd);
        let printed = report.args(["report", "--format", "json"]).arg(path).capture()?;
        serde_json::from_str(&printed.stdout).context("memprofd's JSON report")
    }

    /// Has the daemon write its profiles now.
    pub fn of_daemon(memprofd: &Path, daemon: &Daemon) -> Result<Self> {
        let mut snapshot = Command::new(memprofd);
        snapshot.args(["snapshot", "--runtime-dir"]).arg(&daemon.runtime_dir);
        let mut processes = Vec::new();
        for folder in snapshot.capture()?.stdout.lines() {
            processes.extend(Self::read(memprofd, folder)?.processes);
        }
        Ok(Self { processes })
    }

    pub fn take(self, pid: u32) -> Option<Process> {
        self.processes.into_iter().find(|it| it.pid == pid)
    }

    pub fn process(&self, pid: u32) -> Option<&Process> {
        self.processes.iter().find(|it| it.pid == pid)
    }
}

impl Process {
    pub fn allocations_per_second(&self) -> f64 {
        1e3 * self.alloc_count as f64 / self.duration_ms
    }

    pub fn candidates(&self) -> Ranking {
        self.ranked(|it| it.leak_candidate.as_ref().map(|it| (it.rank.into(), it.bytes_per_second)))
    }

    pub fn suspects(&self) -> Ranking {
        self.ranked(|it| it.growth.as_ref().map(|it| (-it.bytes_per_second, it.bytes_per_second)))
    }

    fn ranked(&self, key_and_rate: impl Fn(&Stack) -> Option<(f64, f64)>) -> Ranking {
        let found = self.contexts.iter().filter_map(|it| Some((it, key_and_rate(it)?)));
        let mut found = Vec::from_iter(found);
        found.sort_by(|(_, (a, _)), (_, (b, _))| a.total_cmp(b));
        let functions =
            |it: &Stack| it.frames.iter().filter_map(|it| it.function.clone()).collect();
        Ranking(found.into_iter().map(|(stack, (_, rate))| (functions(stack), rate)).collect())
    }
}

impl Ranking {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn starts_with_leak(&self, name: Name) -> bool {
        self.0.first().is_some_and(|(functions, _)| is_leak(functions, name))
    }

    /// The leak may be reached by several stacks.
    pub fn leak_rate(&self, name: Name) -> f64 {
        self.0.iter().filter(|(it, _)| is_leak(it, name)).fold(0.0, |sum, (_, rate)| sum + rate)
    }

    /// The innermost functions of the first entry that is not the leak.
    pub fn first_other(&self, name: Name) -> Option<String> {
        let (functions, rate) = self.0.iter().find(|(it, _)| !is_leak(it, name))?;
        let short = functions.iter().take(3).map(|it| String::from_iter(it.chars().take(32)));
        Some(format!("`{}`, {:.0} KB/s", Vec::from_iter(short).join(" < "), rate / 1e3))
    }
}

fn is_leak(functions: &[String], name: Name) -> bool {
    functions.iter().any(|it| it.contains(name.leaking_function()))
}
