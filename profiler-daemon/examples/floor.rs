//! Runs a command under three empty, well-placed probes: the entry and return of `malloc`, and
//! `free`. No uprobe profiler can cost less, so benchmarks compare with this.

use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use memprofd::commands::record::launch::spawn_held;
use memprofd::probes::{self, Kernel, Linker};
use memprofd::process::{self, Files, Image};

fn main() -> Result<ExitCode> {
    let mut words = std::env::args_os().skip(1).skip_while(|word| word == "--");
    let mut command = Command::new(words.next().context("usage: floor COMMAND...")?);
    command.args(words);

    // The command is taken to use the same libc as we do. A link stays through its exec.
    let own_pid = std::process::id();
    let (root, files) = (Image::read(own_pid, 0)?.root, Files::default());
    let libc = (process::executable_mappings(own_pid)?.iter())
        .filter_map(|mapping| files.open(own_pid, &root, mapping).ok())
        .find(|file| !probes::sites(file).is_empty())
        .context("found no libc")?;
    let mut sites = probes::sites(&libc).to_vec();
    sites.retain(|site| matches!(site.function, "malloc" | "free"));

    let (kernel, _output) = Kernel::load(1 << 16)?;
    let linker = Linker::empty(&kernel)?;
    let mut links = Vec::new();
    let status = spawn_held(command, |pid| {
        links = linker.link(&libc, &sites, pid, 0)?;
        Ok(())
    })?
    .wait()?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
