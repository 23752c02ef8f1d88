//! The standard library's sources, from which `core` is built for the BPF target.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::command::CommandExt;

/// This variable names a prefix that holds rust-src, or in which to install it.
const PREFIX_VARIABLE: &str = "MEMPROFD_RUST_SRC";

/// The `library` folder for the compiler in use, installed if need be.
pub fn library() -> Result<PathBuf> {
    if let Some(prefix) = env::var_os(PREFIX_VARIABLE) {
        let prefix = std::path::absolute(prefix)?;
        return library_in(&prefix).map_or_else(|| install_from_conda_forge(&prefix), Ok);
    }
    let sysroot =
        PathBuf::from(Command::new("rustc").args(["--print", "sysroot"]).capture()?.stdout);
    let cache = cache_dir()?.join(format!("memprofd/rust-src-{}", rustc_version()?));
    library_in(&sysroot)
        .or_else(|| library_in(&cache))
        .or_else(|| install_with_rustup(&sysroot))
        .map_or_else(|| install_from_conda_forge(&cache), Ok)
}

fn library_in(prefix: &Path) -> Option<PathBuf> {
    let library = prefix.join("lib/rustlib/src/rust/library");
    library.join("core/Cargo.toml").is_file().then_some(library)
}

fn install_with_rustup(sysroot: &Path) -> Option<PathBuf> {
    let mut rustup = Command::new("rustup");
    rustup.args(["component", "add", "rust-src"]).capture().ok()?;
    library_in(sysroot)
}

fn install_from_conda_forge(prefix: &Path) -> Result<PathBuf> {
    Command::new("micromamba")
        .args(["create", "--yes", "--quiet", "--no-deps", "--channel", "conda-forge", "--prefix"])
        .arg(prefix)
        .arg(format!("rust-src={}", rustc_version()?))
        .run()
        .with_context(|| {
            format!("no rust-src: run `rustup component add rust-src`, or set {PREFIX_VARIABLE}")
        })?;
    library_in(prefix).with_context(|| format!("{} holds no rust-src", prefix.display()))
}

fn rustc_version() -> Result<String> {
    let line = Command::new("rustc").arg("--version").capture()?.stdout;
    Ok(line.split(' ').nth(1).context("rustc gave no version")?.to_owned())
}

fn cache_dir() -> Result<PathBuf> {
    env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("neither XDG_CACHE_HOME nor HOME is set")
}
