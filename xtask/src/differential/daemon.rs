//! `memprofd daemon` beside the copies, in their PID namespace.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::cell::Cell;
use super::evidence::{self, Log};
use super::mode::{Links, Profiler};
use crate::command::CommandExt;
use crate::prometheus::background::Background;

const READY: &str = "ready, serving";

#[derive(Deserialize)]
struct Status {
    links: String,
    processes: Vec<Process>,
}

#[derive(Deserialize)]
struct Process {
    pid: u32,
    exe: PathBuf,
    comm: String,
    state: String,
    reason: Option<String>,
    windows: Option<u64>,
}

impl Process {
    fn was_probed(&self) -> bool {
        self.state == "probed" || self.windows.is_some_and(|windows| windows > 0)
    }
}

pub struct Daemon {
    process: Background,
    log: PathBuf,
    status: Command,
    links: Links,
    executable: PathBuf,
    /// The latest status of each of the program's processes.
    seen: BTreeMap<u32, Process>,
    has_probed_all_at_once: bool,
}

impl Daemon {
    pub fn start(cell: &Cell, links: Links) -> Result<Self> {
        let (runtime_dir, log) = (cell.folder().join("run"), cell.folder().join("daemon.log"));
        let executable = cell.program.executable.clone();
        let mut daemon = Command::new(&cell.memprofd);
        daemon.env_clear().args(["daemon", "--config", "/dev/null", "--links", &links.to_string()]);
        // The clients and the scripts would spend the host's budget.
        daemon.arg("--exe").arg(&executable);
        daemon.arg("--state-dir").arg(cell.folder()).arg("--runtime-dir").arg(&runtime_dir);
        let mut process = Background::start(&mut daemon, &log)?;
        process.await_line(READY).context("memprofd daemon")?;

        let mut status = Command::new(&cell.memprofd);
        status.args(["status", "--format", "json", "--runtime-dir"]).arg(runtime_dir);
        let seen = BTreeMap::new();
        Ok(Self { process, log, status, links, executable, seen, has_probed_all_at_once: false })
    }
}

impl Profiler for Daemon {
    fn observe(&mut self) -> Result<()> {
        let status: Status = serde_json::from_str(&self.status.capture()?.stdout)?;
        ensure!(status.links == self.links.to_string(), "the daemon has {} links", status.links);
        let own = status.processes.into_iter().filter(|it| it.exe == self.executable);
        self.seen.extend(own.map(|process| (process.pid, process)));
        Ok(())
    }

    /// Busy processes are probed in windows that rarely overlap, so only one gate waits for an
    /// overlap.
    fn has_probed(&mut self, watched: &[Vec<u32>]) -> Result<bool> {
        let is_probed = |pid| self.seen.get(pid).is_some_and(|it| it.state == "probed");
        self.has_probed_all_at_once |= watched.iter().flatten().all(is_probed);
        let was_probed = |pid| self.seen.get(pid).is_some_and(Process::was_probed);
        Ok(self.has_probed_all_at_once && watched.iter().flatten().all(was_probed))
    }

    fn finish(self: Box<Self>) -> Result<Log> {
        self.process.stop().context("memprofd daemon")?;
        let log = String::from_utf8_lossy(&fs::read(&self.log)?).into_owned();
        let said = evidence::own_words(&log).filter(|line| !line.starts_with(READY));
        let unprobed = self.seen.values().filter(|it| !it.was_probed()).map(|it| {
            format!("{} was not probed: {}", it.comm, it.reason.as_ref().unwrap_or(&it.state))
        });
        Ok(Log { remarks: said.map(str::to_owned).chain(unprobed).collect(), ..Log::default() })
    }
}
