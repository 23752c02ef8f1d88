//! Downloads debug files with elfutils' client, which brings TLS, proxies and the shared cache.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;

/// Defaults for what the user has not set, so that a slow server cannot use up the worker's time.
const TIME_LIMITS: [(&str, &str); 3] =
    [("DEBUGINFOD_TIMEOUT", "10"), ("DEBUGINFOD_MAXTIME", "50"), ("DEBUGINFOD_RETRY_LIMIT", "0")];

/// Returns the path of the file in the client's cache.
pub fn fetch(urls: &str, build_id: &[u8]) -> Option<PathBuf> {
    let mut client = Command::new("debuginfod-find");
    client.args(["debuginfo", &hex::encode(build_id)]).env("DEBUGINFOD_URLS", urls);
    client.envs(TIME_LIMITS.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()));
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe { client.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
    let output = client.output().inspect_err(|error| {
        log::warn!("DEBUGINFOD_URLS needs elfutils' debuginfod-find, which does not run: {error}");
    });
    let output = output.ok().filter(|output| output.status.success())?;
    std::path::absolute(OsStr::from_bytes(output.stdout.trim_ascii_end())).ok()
}
