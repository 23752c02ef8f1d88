//! The committed BPF objects: building them, and checking that they are current.

mod rust_src;
mod stamp;
mod toolchain;

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};

pub use self::stamp::check;
pub use self::toolchain::Toolchain;
use crate::command::CommandExt;
use crate::workspace::Workspace;

pub const CRATE: &str = "profiler-ebpf";
/// Each binary of that crate, and where its object is committed.
const OBJECTS: [(&str, &str); 2] = [
    ("memprofd-bpf", "profiler-capture/bpf/memprofd.bpf.o"),
    ("seccomp-bpf", "profiler-capture/bpf/seccomp.bpf.o"),
];

pub fn build(workspace: &Workspace) -> Result<()> {
    let toolchain = Toolchain::find(workspace)?;
    toolchain.cargo("build").arg("--bins").run()?;
    for (binary, file) in OBJECTS {
        store(workspace, &toolchain, binary, file)?;
    }
    stamp::write(workspace)
}

fn store(workspace: &Workspace, toolchain: &Toolchain, binary: &str, file: &str) -> Result<()> {
    // BTF is not debug info to objcopy, so it stays.
    let built = toolchain.output_dir().join(binary);
    let stripped = built.with_extension("o");
    Command::new("llvm-objcopy-22").arg("--strip-debug").arg(&built).arg(&stripped).run()?;
    let object = fs::read(&stripped)?;
    toolchain.ensure_no_local_path_in(&object)?;

    // Leaving an unchanged file alone keeps cargo from rebuilding the crate that embeds it.
    let path = workspace.root.join(file);
    if !fs::read(&path).is_ok_and(|old| old == object) {
        fs::create_dir_all(path.parent().context("the object's path has no folder")?)?;
        fs::write(&path, &object).with_context(|| format!("cannot write {file}"))?;
    }
    eprintln!("xtask: {file} has {} bytes", object.len());
    Ok(())
}
