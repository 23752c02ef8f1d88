//! How memprofd's access estimates and classes compare with counts from LLVM's instrumentation.

mod cache;
mod compare;
mod compile;
mod dump;
mod json;
mod libraries;
mod profile;
mod programs;
mod ranks;
mod slowdown;
mod stack;
mod tables;
mod truth;

use std::path::{self, PathBuf};
use std::thread;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use self::cache::Cache;
use self::compare::Comparison;
use self::compile::{Build, Compiler};
use self::profile::{Clock, EMULATED_SECONDS, Memprofd};
use self::programs::{Half, PROGRAMS, Program};
use self::truth::Truth;
use crate::bench::table::Scorecard;
use crate::bench::{machine, samples, table};
use crate::command::CommandExt;
use crate::workspace::Workspace;

/// The tick rate at which the targets for classes, ranks and histograms apply.
const TARGET_HZ: u32 = 5000;

#[derive(clap::Args)]
pub struct Options {
    /// Run one half of the programs [default: both]
    #[arg(long, value_name = "HALF")]
    only: Option<Half>,

    /// Run all programs in parallel, each sleeping for a total of SECONDS between its rounds, and
    /// use LLVM's thresholds unscaled (250 if SECONDS is omitted)
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, default_missing_value = "250")]
    true_run: Option<u32>,

    /// The rate of ticks in the runs that are compared with the truth
    #[arg(long, value_name = "N", default_value_t = TARGET_HZ)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    access_hz: u32,

    /// How many pairs of runs measure each program's slowdown; 0 leaves that out
    #[arg(long, default_value_t = 5, conflicts_with = "true_run")]
    repeats: u32,

    /// Write every context's truth and evidence to FILE, as JSON lines
    #[arg(long, value_name = "FILE")]
    contexts: Option<PathBuf>,

    /// The binary to measure [default: a fresh release build]
    #[arg(long, value_name = "PATH")]
    memprofd: Option<PathBuf>,
}

/// A program that is ready to be profiled.
struct Subject {
    program: &'static Program,
    /// The build without instrumentation.
    binary: PathBuf,
    truth: Truth,
}

pub fn run(workspace: &Workspace, options: &Options) -> Result<()> {
    // SAFETY: geteuid takes nothing and cannot fail.
    let is_root = unsafe { libc::geteuid() } == 0;
    ensure!(is_root, "memprofd loads BPF programs, so run this as root");

    let memprofd = Memprofd::new(memprofd_binary(workspace, options)?);
    let clock = options.true_run.map_or(Clock::Stretched, |sleep| Clock::True { sleep });
    let subjects = prepare(workspace, options.only, clock)?;
    let comparisons = compare_all(&memprofd, &subjects, clock, options.access_hz)?;
    if let Some(file) = &options.contexts {
        dump::write(file, &comparisons)
            .with_context(|| format!("cannot write {}", file.display()))?;
    }

    print_method(clock, options.access_hz)?;
    for &half in Half::value_variants() {
        let comparisons: Vec<_> = comparisons.iter().filter(|c| c.program.half == half).collect();
        if comparisons.is_empty() {
            continue;
        }
        println!("\n## The {} half", half.name());
        let mut scorecard = Scorecard::new();
        tables::print(&comparisons, &mut scorecard)?;
        if options.true_run.is_some() || options.repeats == 0 {
            println!("\nThe slowdown was not measured.");
        } else {
            let subjects = subjects.iter().filter(|subject| subject.program.half == half);
            slowdown::print(&memprofd, subjects, options.repeats, &mut scorecard)?;
        }
        println!("\n### Targets\n{scorecard}");
    }
    Ok(())
}

fn memprofd_binary(workspace: &Workspace, options: &Options) -> Result<PathBuf> {
    if let Some(binary) = &options.memprofd {
        ensure!(binary.is_file(), "{} is not a file", binary.display());
        return Ok(path::absolute(binary)?);
    }
    workspace.cargo("build").args(["--package", "memprofd", "--release"]).run()?;
    Ok(workspace.target_dir.join("release/memprofd"))
}

fn prepare(workspace: &Workspace, only: Option<Half>, clock: Clock) -> Result<Vec<Subject>> {
    let cache = Cache::open(workspace.target_dir.join("accuracy"))?;
    let compiler = Compiler::new(workspace, &cache)?;
    let chosen = PROGRAMS.iter().filter(|program| only.is_none_or(|half| half == program.half));
    let prepare = |program| {
        let binary = compiler.build(program, Build::Plain)?;
        let instrumented = compiler.build(program, Build::Instrumented)?;
        Ok(Subject { program, binary, truth: Truth::of(&instrumented, clock.sleep(), &cache)? })
    };
    chosen.map(prepare).collect()
}

fn compare_all(
    memprofd: &Memprofd,
    subjects: &[Subject],
    clock: Clock,
    hz: u32,
) -> Result<Vec<Comparison>> {
    let compare = |subject: &Subject| {
        let name = subject.program.name;
        eprintln!("profiling {name}");
        memprofd
            .profile(&subject.binary, clock, hz)
            .and_then(|profile| Comparison::new(subject.program, &subject.truth, profile))
            .with_context(|| format!("in {name}"))
    };
    match clock {
        Clock::Stretched => subjects.iter().map(compare).collect(),
        Clock::True { .. } => thread::scope(|scope| {
            let runs: Vec<_> = subjects.iter().map(|s| scope.spawn(|| compare(s))).collect();
            runs.into_iter().map(|run| run.join().expect("a run panicked")).collect()
        }),
    }
}

fn print_method(clock: Clock, hz: u32) -> Result<()> {
    println!("Machine: {}.", machine::describe()?);
    match clock {
        Clock::Stretched => println!(
            "An emulated run of {EMULATED_SECONDS} s, with ticks at {hz} Hz: each program ran for \
             a few seconds, and LLVM's thresholds were scaled to match (lifetime / stretch, \
             density x stretch)."
        ),
        Clock::True { sleep } => println!(
            "A true run, with ticks at {hz} Hz: the programs ran side by side, each sleeping \
             {sleep} s between its rounds in all. The thresholds are LLVM's defaults."
        ),
    }
    if hz != TARGET_HZ {
        println!("The targets are set for {TARGET_HZ} Hz.");
    }
    Ok(())
}
