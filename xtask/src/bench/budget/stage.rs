//! Two folders of private copies: one that the daemon selects, and one for the twin.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::bench::Bench;
use crate::bench::cpus::Cpus;
use crate::command::CommandExt;
use crate::fixtures;
use crate::prometheus::daemon::{Daemon, Reach};

pub struct Stage {
    pub memprofd: PathBuf,
    pub cpus: Cpus,
    pub selected: Side,
    pub twin: Side,
    _folder: TempDir,
}

impl Stage {
    pub fn new(bench: &Bench) -> Result<Self> {
        let folder = TempDir::with_prefix("memprofd-twins-")?;
        // Servers drop their privileges.
        fs::set_permissions(folder.path(), Permissions::from_mode(0o755))?;
        // Names of equal length give both copies the same layout of stack and heap.
        let [selected, twin] = ["a", "b"].map(|name| Side::new(folder.path().join(name)));
        let (memprofd, cpus) = (bench.memprofd(), Cpus::claim()?);
        Ok(Self { memprofd, cpus, selected: selected?, twin: twin?, _folder: folder })
    }

    /// The selected copy comes first, here and in every other pair.
    pub fn both<T>(&self, start: impl Fn(&Side) -> Result<T>) -> Result<[T; 2]> {
        Ok([start(&self.selected)?, start(&self.twin)?])
    }

    pub fn start_daemon(&self) -> Result<Daemon> {
        let reach = Reach::Folder(&self.selected.folder);
        self.cpus.elsewhere(|| Daemon::start(&self.memprofd, reach, &[]))
    }
}

/// A probe slows every process that maps its file, so each side has its own allocator libraries.
pub struct Side {
    pub folder: PathBuf,
}

impl Side {
    fn new(folder: PathBuf) -> Result<Self> {
        fs::create_dir(&folder)?;
        fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
        fixtures::copy_libc(&folder)?;
        let side = Self { folder };
        side.copy_from_gcc("-print-file-name=libstdc++.so.6")?;
        Ok(side)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub fn compile(&self, name: &str) -> Result<()> {
        fixtures::compile("gcc", &format!("{name}.c"), &self.path(name)).run()
    }

    pub fn copy(&self, installed: impl AsRef<Path>) -> Result<()> {
        let installed = installed.as_ref();
        let copy = self.folder.join(installed.file_name().context("it has no name")?);
        fs::copy(installed, copy).with_context(|| format!("no {}", installed.display()))?;
        Ok(())
    }

    /// Copies the file that gcc names in answer to `question`.
    pub fn copy_from_gcc(&self, question: &str) -> Result<()> {
        self.copy(Command::new("gcc").arg(question).capture()?.stdout)
    }

    /// Runs a program of this side through `launcher`, which may be empty.
    pub fn command(&self, launcher: &[&str], name: &str) -> Command {
        // Random addresses would make one copy faster than the other for its whole life.
        let mut command = Command::new("setarch");
        command.arg("--addr-no-randomize").args(launcher);
        command.arg(self.path(name)).env("LD_LIBRARY_PATH", &self.folder);
        command.current_dir(&self.folder);
        command
    }
}
