//! Describes the machine on which the figures were measured.

use std::process::Command;
use std::{fs, thread};

use anyhow::Result;

use crate::command::CommandExt;

pub fn describe() -> Result<String> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
    let field = |name: &str| {
        let line = cpuinfo.lines().find(|line| line.starts_with(name))?;
        Some(line.split_once(':')?.1.trim())
    };
    let model = field("model name").unwrap_or("an unknown processor");
    // A hypervisor makes each trap more expensive.
    let is_virtual = field("flags").is_some_and(|flags| flags.contains("hypervisor"));
    let cores = if is_virtual { "virtual cores" } else { "cores" };
    let count = thread::available_parallelism()?;
    let kernel = Command::new("uname").arg("-sr").capture()?.stdout;
    let libc = Command::new("getconf").arg("GNU_LIBC_VERSION").capture()?.stdout;
    Ok(format!("{count} {cores} of {model}, {kernel}, {libc}"))
}
