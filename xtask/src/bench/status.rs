//! What a daemon says of its processes.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde::Deserialize;

use crate::command::CommandExt;
use crate::prometheus::daemon::Daemon;

#[derive(Deserialize)]
struct Status {
    processes: Vec<Process>,
}

#[derive(Deserialize)]
pub struct Process {
    pub pid: u32,
    pub exe: PathBuf,
    pub comm: String,
    pub state: String,
    pub reason: Option<String>,
    pub overhead: Option<f64>,
    pub windows: Option<u64>,
    pub alloc_count: Option<u64>,
}

impl Process {
    pub fn is_admitted(&self) -> bool {
        self.state != "skipped"
    }

    pub fn is_probed(&self) -> bool {
        self.state == "probed"
    }

    pub fn is_profiled(&self) -> bool {
        self.alloc_count > Some(0)
    }
}

pub fn ask(memprofd: &Path, daemon: &Daemon) -> Result<Vec<Process>> {
    let mut ask = Command::new(memprofd);
    ask.args(["status", "--format", "json", "--runtime-dir"]).arg(&daemon.runtime_dir);
    Ok(serde_json::from_str::<Status>(&ask.capture()?.stdout)?.processes)
}
