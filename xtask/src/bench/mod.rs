//! Benchmarks. Each section measures its contenders side by side and prints Markdown.

mod fleet;
mod fleet_usage;
mod formats;
mod governed;
mod governed_shares;
mod governed_workloads;
mod isolation;
pub mod machine;
mod memprofd;
mod page;
mod pairs;
mod peers;
mod programs;
mod sampled;
mod sampled_truth;
pub mod samples;
mod scale;
mod stalls;
pub mod table;
mod windows;

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use tempfile::TempDir;

use crate::command::CommandExt;
use crate::workspace::Workspace;

#[derive(clap::Args)]
pub struct Options {
    /// The sections to run [default: all]
    sections: Vec<Section>,

    /// How many times each contender runs
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,

    /// Only check that the benchmarks work: the dev build, short loops, one run
    #[arg(long, conflicts_with = "repeats")]
    quick: bool,

    /// How long the fleet section watches the daemon
    #[arg(long, default_value = "2m", value_parser = fleet::parse_duration, conflicts_with = "quick")]
    churn: Duration,
}

#[derive(Clone, Copy, ValueEnum)]
enum Section {
    /// The cost of a malloc/free pair
    Pairs,
    /// Debian's sqlite3, python3 and clang
    Programs,
    /// Busy programs under the daemon, at the default budget
    Governed,
    /// The wall time that the daemon takes from a busy loop
    Stalls,
    /// What the shim costs, beside other profilers that run inside the process
    Sampled,
    /// How true the shim's estimates are, and how soon they show a leak
    Estimates,
    /// How true the daemon's totals are for steady and bursty programs that it probes in windows
    Windows,
    /// Time and memory with ten times the live blocks, contexts and processes, and past their limits
    Scale,
    /// Whether snapshots of 10 million live blocks cost other processes events, or delay their cut-off
    Isolation,
    /// The daemon among 500 processes and 50 execs a second
    Fleet,
    /// How long the HTML report takes to write, and to open in Chromium
    Page,
    /// Reading and writing beside llvm-profdata, and merging 1,000 profiles
    Formats,
}

/// What every section works with.
struct Bench {
    /// Holds `memprofd` and `examples/`.
    binaries: PathBuf,
    scratch: TempDir,
    repeats: u32,
    quick: bool,
}

impl Bench {
    /// Stores the shim in the scratch folder, and returns its path.
    fn shim(&self) -> Result<String> {
        let mut store = Command::new(self.binaries.join("memprofd"));
        store.args(["shim", "--shim-dir"]).arg(self.scratch.path());
        Ok(store.capture()?.stdout.trim().to_owned())
    }
}

pub fn run(workspace: &Workspace, options: &Options) -> Result<()> {
    // SAFETY: geteuid takes nothing and cannot fail.
    let is_root = unsafe { libc::geteuid() } == 0;
    ensure!(is_root, "the benchmarks load BPF programs, so run them as root");

    let (profile, folder) = if options.quick { ("dev", "debug") } else { ("release", "release") };
    let mut build = workspace.cargo("build");
    build.args(["--package", "memprofd", "--bins", "--examples", "--profile", profile]);
    build.run()?;
    let bench = Bench {
        binaries: workspace.target_dir.join(folder),
        scratch: TempDir::with_prefix("memprofd-bench-")?,
        repeats: if options.quick { 1 } else { options.repeats },
        quick: options.quick,
    };

    println!("Machine: {}.", machine::describe()?);
    if options.quick {
        println!("A quick run of the dev build: these figures are not results.");
    } else {
        println!("Medians of {} interleaved runs, with the least and the most.", bench.repeats);
    }
    let all = Section::value_variants();
    for section in if options.sections.is_empty() { all } else { &options.sections } {
        match section {
            Section::Pairs => pairs::run(&bench)?,
            Section::Programs => programs::run(&bench)?,
            Section::Governed => governed::run(&bench)?,
            Section::Stalls => stalls::run(&bench)?,
            Section::Sampled => sampled::run(&bench)?,
            Section::Estimates => sampled_truth::run(&bench)?,
            Section::Windows => windows::run(&bench)?,
            Section::Page => page::run(&bench)?,
            Section::Scale => scale::run(&bench)?,
            Section::Isolation => isolation::run(&bench)?,
            Section::Formats => formats::run(&bench)?,
            Section::Fleet => fleet::run(&bench, options.churn)?,
        }
    }
    Ok(())
}
