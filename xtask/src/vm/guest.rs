//! One machine under QEMU's software emulation, with no network and no lasting writes.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

use super::kernel_log;
use super::qemu::{Machine, QEMU};
use super::verdicts::Verdicts;
use crate::command::CommandExt;

/// The time limit, not counting the duration of a soak test.
const DEADLINE_SECONDS: u64 = 25 * 60;
const CONSOLE_LINES_SHOWN: usize = 40;

pub struct Guest<'a> {
    pub series: &'static str,
    pub image: &'a Path,
    pub disk: &'a Path,
    pub logs: &'a Path,
    /// 0 for the usual checks.
    pub soak_seconds: u64,
}

impl Guest<'_> {
    /// Boots, relays what the checks print, and fails unless every one of them passes.
    pub fn pass(&self, checks: &[String]) -> Result<()> {
        let mut command = self.qemu(checks);
        command.stdin(Stdio::null()).stdout(Stdio::piped());
        let mut qemu =
            command.spawn().with_context(|| format!("cannot start `{}`", command.line()))?;

        let mut verdicts = Verdicts::expecting(checks);
        for line in BufReader::new(qemu.stdout.take().context("no pipe")?).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
            println!("{:<6} | {line}", self.series);
            verdicts.read(&line);
        }
        let status = qemu.wait()?;
        let console = fs::read(self.console()).context("the guest left no kernel log")?;
        let console = String::from_utf8_lossy(&console);
        let lines = Vec::from_iter(console.lines());
        let fault = kernel_log::first_fault(&lines)?;
        if fault.is_some() || !verdicts.are_complete() {
            let first = fault.unwrap_or(lines.len().saturating_sub(CONSOLE_LINES_SHOWN));
            for line in lines[first..].iter().take(CONSOLE_LINES_SHOWN) {
                println!("{:<6} | console: {line}", self.series);
            }
        }
        if let Some(at) = fault {
            bail!("the kernel's log is not clean: {}", lines[at]);
        }
        ensure!(status.success(), "QEMU failed, or ran out of time: {status}");
        verdicts.require_all_passed()
    }

    fn qemu(&self, checks: &[String]) -> Command {
        let (online, megabytes) = if self.soak_seconds > 0 { (2, 2048) } else { (1, 1024) };
        // That check brings a second processor online.
        let processors = if checks.iter().any(|it| it.contains("late-cpu")) { 2 } else { online };
        let machine = Machine {
            image: self.image,
            series: self.series,
            disk: self.disk,
            console: &self.console(),
            processors,
            megabytes,
        };
        let mut qemu = Command::new("timeout");
        qemu.arg("--foreground").arg((DEADLINE_SECONDS + self.soak_seconds).to_string()).arg(QEMU);
        qemu.args(
            machine.arguments(&format!("maxcpus={online} guest.checks={}", checks.join(","))),
        );
        qemu
    }

    fn console(&self) -> PathBuf {
        self.logs.join(format!("console-{}.log", self.series))
    }
}
