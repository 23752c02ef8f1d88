//! Benchmarks. Each section measures its contenders side by side and prints Markdown.

mod budget;
mod cpus;
mod fleet;
mod fleet_usage;
mod formats;
mod governed;
mod governed_shares;
mod governed_workloads;
mod hints;
mod history;
mod in_process;
mod isolation;
mod json_report;
mod late;
mod leaks;
pub mod machine;
mod memory;
mod memprofd;
mod page;
mod pairs;
mod peers;
mod programs;
mod python;
mod sampled;
mod sampled_truth;
pub mod samples;
mod scale;
mod sites;
mod stalls;
mod status;
pub mod table;
mod twins;
mod windows;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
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

    /// How many long-lived processes the fleet section starts
    #[arg(long, value_name = "N", default_value_t = fleet::USUAL_PROCESSES, conflicts_with = "quick")]
    processes: usize,

    #[command(flatten)]
    extent: Extent,

    /// The `--sample` with which the leaks section inserts [default: memprofd's own]
    #[arg(long, value_name = "SIZE")]
    sample: Option<String>,

    /// Measure this binary instead of building one
    #[arg(long, value_name = "PATH")]
    memprofd: Option<PathBuf>,
}

/// How much of the budget, hints or leaks section to run.
#[derive(clap::Args)]
#[group(skip)]
struct Extent {
    /// The rows of the budget section, or the programs of the hints, leaks or sites section, to run [default: all]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    only: Vec<String>,

    /// The stages of the hints, leaks or python section to run [default: all]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    stages: Vec<String>,

    /// How long each program is profiled [default: 40 for budget, 240 for hints, and by stage for leaks]
    #[arg(long, value_parser = clap::value_parser!(u64).range(2..), conflicts_with = "quick")]
    seconds: Option<u64>,
}

impl Extent {
    fn rows<T: ValueEnum>(&self) -> Result<Vec<T>> {
        chosen("--only", &self.only)
    }

    /// In the order in which they are declared.
    fn stages<T: ValueEnum + PartialEq>(&self) -> Result<Vec<T>> {
        let stages = chosen("--stages", &self.stages)?;
        Ok(T::value_variants().iter().filter(|it| stages.contains(*it)).cloned().collect())
    }

    fn length(&self, default_seconds: u64) -> Duration {
        Duration::from_secs(self.seconds.unwrap_or(default_seconds))
    }
}

/// The values that `names` stand for, or all of them if there is no name.
fn chosen<T: ValueEnum>(flag: &str, names: &[String]) -> Result<Vec<T>> {
    if names.is_empty() {
        return Ok(T::value_variants().to_vec());
    }
    let values = T::value_variants().iter().filter_map(T::to_possible_value);
    let known = Vec::from_iter(values.map(|it| it.get_name().to_owned())).join(", ");
    let parse = |name: &String| {
        let value = T::from_str(name, false).ok();
        value.with_context(|| format!("{flag} takes {known} in this section, not `{name}`"))
    };
    names.iter().map(parse).collect()
}

#[derive(Clone, Copy, ValueEnum)]
enum Section {
    /// The cost of a malloc/free pair
    Pairs,
    /// Debian's sqlite3, python3 and clang
    Programs,
    /// Whole commands under `record --in-process`, beside heaptrack
    InProcess,
    /// Busy programs under the daemon, at the default budget
    Governed,
    /// The wall time that the daemon takes from a busy loop
    Stalls,
    /// What twelve workloads lose to the daemon, each beside an unprobed twin
    Budget,
    /// A small server's latency under the daemon, beside an unprobed twin
    Latency,
    /// Whether an attach or a crowd takes the probes from another process
    Fairness,
    /// What the shim costs, beside other profilers that run inside the process
    Sampled,
    /// What the shim costs real programs in long runs, each beside a twin on the same CPU
    Twins,
    /// Whether a daemon that starts a minute late has the heap from the start
    Late,
    /// How true the shim's estimates are, and how soon they show a leak
    Estimates,
    /// How true the daemon's totals are for steady and bursty programs that it probes in windows
    Windows,
    /// How true the parts of the resident memory are, in each mode and under three allocators
    Memory,
    /// Time and memory with ten times the live blocks, contexts and processes, and past their limits
    Scale,
    /// Whether snapshots of 10 million live blocks cost other processes events, or delay their cut-off
    Isolation,
    /// The daemon among many processes and 50 execs a second
    Fleet,
    /// The size of the store after a simulated week of 500 processes, and how soon it answers
    History,
    /// How long the HTML report takes to write, and to open in Chromium
    Page,
    /// Reading and writing beside llvm-profdata, and merging 1,000 profiles
    Formats,
    /// How many of LLVM's cold bytes the daemon finds, what that costs, and what a rebuild gains
    Hints,
    /// Leaks in busy services that are not restarted: candidates, false alerts, `--insert` and its cost
    Leaks,
    /// Python's top lines beside Memray's, and what its frames add to the cost of an event
    Python,
    /// Whether the top ten sites of six real programs are their own lines
    Sites,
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
    fn memprofd(&self) -> PathBuf {
        self.binaries.join("memprofd")
    }

    /// Stores the shim in the scratch folder, and returns its path.
    fn shim(&self) -> Result<String> {
        let mut store = Command::new(self.binaries.join("memprofd"));
        store.args(["shim", "--shim-dir"]).arg(self.scratch.path());
        Ok(store.capture()?.stdout.trim().to_owned())
    }
}

/// Builds what the sections need, and returns the folder that holds it.
fn binaries(
    workspace: &Workspace,
    options: &Options,
    sections: &[Section],
    scratch: &Path,
) -> Result<PathBuf> {
    let (profile, folder) = if options.quick { ("dev", "debug") } else { ("release", "release") };
    let built = workspace.target_dir.join(folder);
    let mut build = workspace.cargo("build");
    build.args(["--package", "memprofd", "--examples", "--profile", profile]);
    let Some(given) = &options.memprofd else {
        return build.arg("--bins").run().map(|()| built);
    };

    let folder = scratch.join("binaries");
    fs::create_dir(&folder)?;
    fs::copy(given, folder.join("memprofd"))
        .with_context(|| format!("cannot copy {}", given.display()))?;
    if sections.iter().any(|it| matches!(it, Section::Pairs | Section::Formats | Section::History))
    {
        build.run()?;
        symlink(built.join("examples"), folder.join("examples"))?;
    }
    Ok(folder)
}

pub fn run(workspace: &Workspace, options: &Options) -> Result<()> {
    // SAFETY: geteuid takes nothing and cannot fail.
    let is_root = unsafe { libc::geteuid() } == 0;
    ensure!(is_root, "the benchmarks load BPF programs, so run them as root");

    let all = Section::value_variants();
    let sections = if options.sections.is_empty() { all } else { &options.sections };
    let scratch = TempDir::with_prefix("memprofd-bench-")?;
    let bench = Bench {
        binaries: binaries(workspace, options, sections, scratch.path())?,
        scratch,
        repeats: if options.quick { 1 } else { options.repeats },
        quick: options.quick,
    };

    println!("Machine: {}.", machine::describe()?);
    if options.quick {
        println!("A quick run: these figures are not results.");
    } else {
        println!("Medians of {} interleaved runs, with the least and the most.", bench.repeats);
    }
    for section in sections {
        match section {
            Section::Pairs => pairs::run(&bench)?,
            Section::Programs => programs::run(&bench)?,
            Section::InProcess => in_process::run(&bench)?,
            Section::Twins => twins::run(&bench)?,
            Section::Late => late::run(&bench)?,
            Section::Governed => governed::run(&bench)?,
            Section::Stalls => stalls::run(&bench)?,
            Section::Budget => budget::run(&bench, &options.extent)?,
            Section::Latency => budget::latency::run(&bench)?,
            Section::Fairness => budget::fairness::run(&bench)?,
            Section::Sampled => sampled::run(&bench)?,
            Section::Estimates => sampled_truth::run(&bench)?,
            Section::Windows => windows::run(&bench)?,
            Section::Memory => memory::run(&bench)?,
            Section::History => history::run(&bench)?,
            Section::Page => page::run(&bench)?,
            Section::Scale => scale::run(&bench)?,
            Section::Isolation => isolation::run(&bench)?,
            Section::Formats => formats::run(&bench)?,
            Section::Hints => hints::run(&bench, workspace, &options.extent)?,
            Section::Leaks => {
                leaks::run(&bench, workspace, &options.extent, options.sample.as_deref())?;
            }
            Section::Python => python::run(&bench, workspace, &options.extent)?,
            Section::Sites => sites::run(&bench, workspace, &options.extent)?,
            Section::Fleet => fleet::run(&bench, options.processes, options.churn)?,
        }
    }
    Ok(())
}
