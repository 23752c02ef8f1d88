//! Other BPF leak finders. Each probes a copy of libc that only the target maps, because bpftrace
//! 0.17 does not restrict its uprobes to one process, even with `-c`.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

use crate::command::CommandExt;
use crate::fixtures;

/// Returns the target's output mixed with bpftrace's.
pub fn bpftrace(libc: &Path, target: &Command, allocations: u64) -> Result<String> {
    let script = fs::read_to_string(fixtures::path("peers/leaks.bt"))?;
    let script = script.replace("LIBC", &libc.to_string_lossy());
    let stdout =
        Command::new("bpftrace").args(["-e", &script, "-c", &target.line()]).capture()?.stdout;
    let seen: u64 = fixtures::figure(&stdout, "@calls:")?;
    ensure!(seen >= allocations, "bpftrace saw {seen} of {allocations} allocations");
    Ok(stdout)
}

/// Runs bcc's memleak on a target that prints a line and then waits for the end of its input.
/// Returns the rest of the target's output.
pub fn memleak(libc: &Path, target: &mut Command) -> Result<String> {
    let mut target = target.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut output = BufReader::new(target.stdout.take().context("no pipe")?);
    output.read_line(&mut String::new())?;

    let mut stdout = String::new();
    let result = while_memleak_watches(libc, target.id(), || {
        target.stdin = None;
        Ok(output.read_to_string(&mut stdout).map(drop)?)
    });
    // It has printed its figure, or will never be asked to.
    target.kill()?;
    target.wait()?;
    result.map(|()| stdout)
}

fn while_memleak_watches(libc: &Path, pid: u32, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let mut memleak = Command::new("memleak-bpfcc")
        .args(["--pid", &pid.to_string(), "--obj"])
        .arg(libc)
        .arg("1")
        .env("PYTHONUNBUFFERED", "1")
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .context("cannot start memleak-bpfcc")?;
    // Its first report, after the one second asked for, is the only sign that all probes are live.
    let mut reports = BufReader::new(memleak.stdout.take().context("no pipe")?).lines();
    if !reports.by_ref().map_while(Result::ok).any(|line| line.contains("outstanding allocations"))
    {
        let stderr = String::from_utf8_lossy(&memleak.wait_with_output()?.stderr).into_owned();
        if stderr.contains("Unable to find kernel headers") {
            bail!("it needs the running kernel's headers");
        }
        bail!("{}", stderr.lines().last().unwrap_or("it exited without any output"));
    }
    let result = work();
    memleak.kill()?;
    memleak.wait()?;
    result
}
