//! Running `memprofd attach --insert`, and seeing from outside how far it has come.

mod round;
pub mod stress;
mod writes;

use std::fs;
use std::path::Path;
use std::process::Command;

/// memprofd prints these when the insertion is complete, and when it reads the samples.
pub const INSERTED: &str = "has the sampler";
pub const ATTACHED: &str = "memprofd: attached";
/// The name of the memfd that holds the sampler's code.
const SAMPLER: &str = "memprofd-sampler";

/// It writes its profile into `folder`.
pub fn command(memprofd: &Path, pid: u32, folder: &Path) -> Command {
    let mut attach = Command::new(memprofd);
    attach.args(["attach", &pid.to_string(), "--insert", "--output"]).arg(folder);
    // No daemon listens there, so one that runs on this machine is not asked.
    attach.arg("--runtime-dir").arg(folder.join("no-daemon"));
    attach
}

pub fn has_sampler(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/maps")).is_ok_and(|maps| maps.contains(SAMPLER))
}
