//! One machine under QEMU's software emulation, with no network and no lasting writes.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::verdicts::Verdicts;
use crate::command::CommandExt;

const DEADLINE: &str = "20m";
/// The checks own the first serial port, so that no message of the kernel cuts into a verdict.
const KERNEL_ARGUMENTS: &str =
    "root=/dev/nvme0n1 rootwait rw console=ttyS1 quiet panic=-1 oops=panic";
const CONSOLE_LINES_SHOWN: usize = 40;

pub struct Guest<'a> {
    pub series: &'static str,
    pub image: &'a Path,
    pub disk: &'a Path,
    pub logs: &'a Path,
}

impl Guest<'_> {
    /// Boots, relays what the checks print, and fails unless every one of them passes.
    pub fn pass(&self, checks: &[String]) -> Result<()> {
        let mut command = self.qemu();
        command.stdin(Stdio::null()).stdout(Stdio::piped());
        let mut qemu =
            command.spawn().with_context(|| format!("cannot start `{}`", command.line()))?;

        let mut verdicts = Verdicts::expecting(checks);
        for line in BufReader::new(qemu.stdout.take().context("no pipe")?).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
            println!("{:<4} | {line}", self.series);
            verdicts.read(&line);
        }
        let status = qemu.wait()?;
        if !verdicts.are_complete() {
            self.show_console();
        }
        ensure!(status.success(), "QEMU failed, or ran for more than {DEADLINE}: {status}");
        verdicts.require_all_passed()
    }

    fn qemu(&self) -> Command {
        let mut qemu = Command::new("timeout");
        qemu.args(["--foreground", DEADLINE, "qemu-system-x86_64", "-accel", "tcg", "-m", "1024"]);
        qemu.args(["-nodefaults", "-display", "none", "-no-reboot"]);
        qemu.args(["-serial", "stdio", "-serial", &format!("file:{}", self.console().display())]);
        qemu.arg("-kernel").arg(self.image.join(format!("vmlinuz-{}", self.series)));
        qemu.args(["-append", KERNEL_ARGUMENTS, "-device", "nvme,serial=root,drive=root"]);
        let file = self.disk.display().to_string().replace(',', ",,");
        qemu.args(["-drive", &format!("id=root,file={file},format=raw,if=none,snapshot=on")]);
        qemu
    }

    fn console(&self) -> PathBuf {
        self.logs.join(format!("console-{}.log", self.series))
    }

    fn show_console(&self) {
        let console = fs::read(self.console()).unwrap_or_default();
        let console = String::from_utf8_lossy(&console);
        let earlier = console.lines().count().saturating_sub(CONSOLE_LINES_SHOWN);
        for line in console.lines().skip(earlier) {
            println!("{:<4} | console: {line}", self.series);
        }
    }
}
