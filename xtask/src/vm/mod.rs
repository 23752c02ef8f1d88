//! Runs `fixtures/guest/checks` under real systemd, on Debian's kernels, in emulated machines.

pub mod binary;
mod guest;
pub mod kernel_log;
mod payload;
pub mod qemu;
mod verdicts;

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use tempfile::TempDir;

use self::binary::Binary;
use self::guest::Guest;
use crate::command::CommandExt;
use crate::fixtures;
use crate::workspace::Workspace;

#[derive(clap::Args)]
pub struct Options {
    /// Run only the checks whose names contain one of these words [default: all]
    checks: Vec<String>,

    /// The kernels to boot, side by side [default: all]
    #[arg(long)]
    kernel: Vec<Kernel>,

    /// Run each check that does not depend on the kernel on only one of them
    #[arg(long, conflicts_with = "soak")]
    spread: bool,

    /// Instead of the checks, run a busy workload on the newest kernel and kill the daemon at
    /// random
    #[arg(long, value_name = "MINUTES", conflicts_with = "checks")]
    soak: Option<NonZeroU64>,

    #[command(flatten)]
    binary: Binary,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Kernel {
    /// Has only perf links
    #[value(name = "6.1")]
    Linux6_1,
    /// Has multi links, but no sessions
    #[value(name = "6.12")]
    Linux6_12,
    /// The kernel of Debian's unstable suite, which has session links and boots with full
    /// preemption
    Newest,
}

impl Kernel {
    pub fn series(self) -> &'static str {
        match self {
            Self::Linux6_1 => "6.1",
            Self::Linux6_12 => "6.12",
            Self::Newest => "newest",
        }
    }
}

pub fn run(workspace: &Workspace, options: &Options) -> Result<()> {
    let soak_seconds = options.soak.map_or(0, |minutes| 60 * minutes.get());
    let checks = match options.soak {
        Some(_) => vec![payload::SOAK.to_owned()],
        None => workspace.file_stems(payload::CHECKS, &options.checks)?,
    };
    let scratch = TempDir::with_prefix("memprofd-vm-")?;
    let memprofd = options.binary.path(workspace)?;
    let image = build_image(workspace)?;
    let root = image.join("root.img");
    let disk =
        payload::make_disk(workspace, &root, &memprofd, &checks, soak_seconds, scratch.path())?;

    let kernels = match (&options.kernel[..], options.soak) {
        ([], None) => Kernel::value_variants(),
        ([], Some(_)) => &[Kernel::Newest],
        (chosen, _) => chosen,
    };
    let spread = if options.spread { payload::for_any_kernel(workspace, &checks)? } else { vec![] };
    // The newest kernel is the slowest to emulate, so the first two share those checks.
    let sharing = kernels.len().min(2);
    let failures: Vec<String> = thread::scope(|scope| {
        let boot = |(index, kernel): (usize, &Kernel)| {
            let series = kernel.series();
            let guest =
                Guest { series, image: &image, disk: &disk, logs: scratch.path(), soak_seconds };
            let is_elsewhere = |check: &String| {
                spread.iter().position(|it| it == check).is_some_and(|at| at % sharing != index)
            };
            let checks = Vec::from_iter(checks.iter().filter(|it| !is_elsewhere(it)).cloned());
            scope.spawn(move || guest.pass(&checks).map_err(|it| format!("Linux {series}: {it:#}")))
        };
        let guests: Vec<_> = kernels.iter().enumerate().map(boot).collect();
        guests.into_iter().filter_map(|guest| guest.join().unwrap().err()).collect()
    });
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    println!("All {} checks passed.", checks.len());
    Ok(())
}

fn build_image(workspace: &Workspace) -> Result<PathBuf> {
    let mut script = Command::new(fixtures::path("guest/build-image"));
    script.env("CARGO_TARGET_DIR", &workspace.target_dir).stderr(Stdio::inherit());
    Ok(script.capture()?.stdout.into())
}
