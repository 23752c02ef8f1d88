//! Runs a command under three empty, well-placed probes: the entry and return of `malloc`, and
//! `free`. No uprobe profiler can cost less, so benchmarks compare with this.

use std::fs::File;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use memprofd::commands::record::launch::spawn_paused;
use profiler_capture::allocators::{AllocatorRegistry, ProbeSite};
use profiler_capture::probes::{Kernel, Linker};
use profiler_capture::process::MappedFile;

fn main() -> Result<ExitCode> {
    let usage = "usage: floor LIBC COMMAND...";
    let mut words = std::env::args_os().skip(1);
    let libc = MappedFile::read(File::open(words.next().context(usage)?)?)?;
    let mut command = Command::new(words.next().context(usage)?);
    command.args(words);

    let mut sites = AllocatorRegistry::default().search(&libc).sites.clone();
    sites.retain(ProbeSite::is_busiest);
    ensure!(sites.len() == 2, "these are not just malloc and free: {sites:?}");

    let (kernel, _output) = Kernel::load(1 << 16)?;
    let linker = Linker::empty(&kernel)?;
    let mut links = Vec::new();
    let status = spawn_paused(command, |pid| {
        links = linker.link(None, &libc, &sites, pid, 0)?;
        Ok(())
    })?
    .wait()?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
