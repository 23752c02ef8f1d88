//! A cell of the test matrix: one run of a program's copies, in new namespaces and with a deadline.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::evidence::Evidence;
use super::mode::Profiling;
use super::program::{Program, Workload};
use super::results::Results;

const DEADLINE: Duration = Duration::from_secs(300);

#[derive(Serialize, Deserialize)]
pub struct Cell {
    pub program: Program,
    pub workload: Workload,
    /// `None` for the run without memprofd.
    pub profiling: Option<Profiling>,
    pub memprofd: PathBuf,
    lab: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub results: Results,
    pub evidence: Evidence,
}

impl Cell {
    pub fn name(&self) -> String {
        match self.profiling {
            Some(Profiling { mode, links }) => format!("{}-{mode}-{links}", self.program.name),
            None => format!("{}-alone-{}", self.program.name, self.workload.name()),
        }
    }

    pub fn folder(&self) -> PathBuf {
        self.lab.join(self.name())
    }

    /// The directory has the same name as in the daemon's state directory.
    pub fn profiles(&self) -> PathBuf {
        self.folder().join("profiles")
    }

    /// What the command that runs the copies has printed. The copies have files of their own.
    pub fn log(&self) -> PathBuf {
        self.folder().join("copies.log")
    }
}

/// The directory that holds the files of all cells.
pub struct Lab {
    folder: PathBuf,
    keeps_all: bool,
    binaries: TempDir,
}

impl Lab {
    pub fn new(memprofd: &Path, keeps_all: bool) -> Result<Self> {
        // Copy the binaries, so that a build during the run does not change what is tested.
        let binaries = TempDir::with_prefix("memprofd-binaries-")?;
        fs::copy(memprofd, binaries.path().join("memprofd"))
            .with_context(|| format!("cannot copy {}", memprofd.display()))?;
        fs::copy("/proc/self/exe", binaries.path().join("xtask"))?;
        let folder = TempDir::with_prefix("memprofd-differential-")?.keep().canonicalize()?;
        // Servers run as other users.
        fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
        Ok(Self { folder, keeps_all, binaries })
    }

    pub fn cell(&self, program: &Program, workload: Workload, how: Option<Profiling>) -> Cell {
        Cell {
            program: program.clone(),
            workload,
            profiling: how,
            memprofd: self.binaries.path().join("memprofd"),
            lab: self.folder.clone(),
        }
    }

    pub fn run(&self, cell: &Cell) -> Result<Outcome> {
        let mut command = Command::new("timeout");
        command.args(["--foreground", "--signal=KILL", &DEADLINE.as_secs().to_string()]);
        command.args(["unshare", "--pid", "--net", "--ipc", "--fork", "--kill-child"]);
        // The shell stays as the first process, to reap orphans.
        let init = r#"umask 022 && ip link set lo up && "$@"; exit"#;
        command.args(["--mount-proc", "bash", "-c", init, "init"]);
        command.arg(self.binaries.path().join("xtask")).arg("differential-cell");
        let start = Instant::now();
        let output = command.arg(serde_json::to_string(cell)?).output()?;
        if output.status.success() {
            Ok(serde_json::from_slice(&output.stdout)?)
        } else if start.elapsed() >= DEADLINE {
            bail!("it did not end within {DEADLINE:?}")
        } else {
            bail!("{}: {}", output.status, String::from_utf8_lossy(&output.stderr).trim_end())
        }
    }

    /// Discards the files of a cell that has passed.
    pub fn discard(&self, cell: &Cell) -> Result<()> {
        if !self.keeps_all {
            fs::remove_dir_all(cell.folder())?;
        }
        Ok(())
    }

    /// Returns the directory, if anything was kept in it.
    pub fn finish(self) -> Result<Option<PathBuf>> {
        if fs::read_dir(&self.folder)?.next().is_some() {
            return Ok(Some(self.folder));
        }
        fs::remove_dir(&self.folder)?;
        Ok(None)
    }
}
