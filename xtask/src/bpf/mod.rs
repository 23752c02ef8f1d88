//! The committed BPF object: building it, and checking that it is current.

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
const BINARY: &str = "memprofd-bpf";
const OBJECT: &str = "profiler-capture/bpf/memprofd.bpf.o";

pub fn build(workspace: &Workspace) -> Result<()> {
    let toolchain = Toolchain::find(workspace)?;
    toolchain.cargo("build").args(["--bin", BINARY]).run()?;

    // BTF is not debug info to objcopy, so it stays.
    let built = toolchain.output_dir().join(BINARY);
    let stripped = built.with_extension("o");
    Command::new("llvm-objcopy-22").arg("--strip-debug").arg(&built).arg(&stripped).run()?;
    let object = fs::read(&stripped)?;
    toolchain.ensure_no_local_path_in(&object)?;

    // Leaving an unchanged file alone keeps cargo from rebuilding the crate that embeds it.
    let path = workspace.root.join(OBJECT);
    if !fs::read(&path).is_ok_and(|old| old == object) {
        fs::create_dir_all(path.parent().context("the object's path has no folder")?)?;
        fs::write(&path, &object).with_context(|| format!("cannot write {OBJECT}"))?;
    }
    stamp::write(workspace)?;
    eprintln!("xtask: {OBJECT} has {} bytes", object.len());
    Ok(())
}
