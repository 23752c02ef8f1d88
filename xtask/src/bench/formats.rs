//! Benchmarks reading and writing profiles against `llvm-profdata`, and merging a fleet's profiles.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::Bench;
use super::samples::Samples;
use super::table::{Scorecard, Table, Target};
use crate::command::CommandExt;
use crate::fixtures;

/// The fleet's profiles are copies of this many different runs.
const RUNS: usize = 10;
const BUILD_ID: &str = "0123456789abcdef";

/// A folder with the plain and the instrumented build of the fixture.
struct Workdir<'a> {
    bench: &'a Bench,
    folder: PathBuf,
}

/// One command's runs.
#[derive(Default)]
struct Cost {
    seconds: Samples,
    megabytes: Samples,
}

#[derive(serde::Deserialize)]
struct Report {
    processes: Vec<Process>,
}

#[derive(serde::Deserialize)]
struct Process {
    alloc_count: usize,
}

pub fn run(bench: &Bench) -> Result<()> {
    let workdir = Workdir { bench, folder: bench.scratch.path().join("formats") };
    fs::create_dir(&workdir.folder)?;
    let build_id = format!("-Wl,--build-id=0x{BUILD_ID}");
    for (name, flags) in [
        ("plain", &[&*build_id][..]),
        ("instrumented", &["-fmemory-profile", "-fno-omit-frame-pointer"]),
    ] {
        let mut compile = fixtures::compile("clang++-22", "paths.cc", &workdir.folder.join(name));
        compile.arg("-Wl,--build-id").args(flags).run()?;
    }
    let mut scorecard = Scorecard::new();
    beside_llvm(&workdir, if bench.quick { 1000 } else { 50_000 }, &mut scorecard)?;
    let (profiles, contexts) = if bench.quick { (20, 100) } else { (1000, 10_000) };
    fleet(&workdir, profiles, contexts, &mut scorecard)?;
    println!("{scorecard}");
    Ok(fs::remove_dir_all(&workdir.folder)?)
}

fn beside_llvm(workdir: &Workdir, contexts: usize, scorecard: &mut Scorecard) -> Result<()> {
    workdir.write_raw("one.memprofraw", contexts, 0)?;
    let convert = "merge one.memprofraw --profiled-binary instrumented";
    workdir.command(&format!("llvm-profdata-22 {convert} -o one.profdata")).capture()?;
    let with_version = |version| format!("{convert} --memprof-version {version} -o out");
    // With a depth of 0, both tools write the same records.
    let alike = |line: &str| format!("{line} --early-inline-depth 0");
    let tasks = [
        ("raw to indexed 2", alike(&with_version(2)), with_version(2)),
        ("raw to indexed 3", alike(&with_version(3)), with_version(3)),
        ("raw to indexed 4", alike(&with_version(4)), with_version(4)),
        ("raw to indexed 3, with memprofd's extra listings", with_version(3), with_version(3)),
        (
            "indexed to YAML",
            alike("merge one.profdata --format yaml -o out"),
            "show --memory one.profdata -o out".to_owned(),
        ),
    ];

    let mut table = Table::new([
        "Task",
        "Seconds: memprofd",
        "Seconds: llvm-profdata",
        "MB: memprofd",
        "MB: llvm-profdata",
    ]);
    for (task, ours, theirs) in tasks {
        let [mut memprofd, mut llvm]: [Cost; 2] = Default::default();
        for _ in 0..workdir.bench.repeats {
            workdir.measure(&format!("memprofd {ours}"), &mut memprofd)?;
            workdir.measure(&format!("llvm-profdata-22 {theirs}"), &mut llvm)?;
        }
        table.row([
            &task,
            &memprofd.seconds.with_spread(2),
            &llvm.seconds.with_spread(2),
            &memprofd.megabytes.most().round(),
            &llvm.megabytes.most().round(),
        ]);
        let ratio = memprofd.seconds.median() / llvm.seconds.median();
        scorecard.judge(
            &format!("{task}: time over llvm-profdata's"),
            ratio,
            2,
            Target::AtMost(1.0),
        );
    }
    println!("\n## Formats\n\nOne profile of {contexts} contexts:\n{table}");
    Ok(())
}

fn fleet(
    workdir: &Workdir,
    profiles: usize,
    contexts: usize,
    scorecard: &mut Scorecard,
) -> Result<()> {
    let mut table = Table::new(["Inputs", "GB read", "Seconds", "MB resident"]);
    for extension in ["evidence", "snapshot", "profdata", "memprofraw"] {
        let folder = workdir.folder.join("fleet");
        fs::create_dir(&folder)?;
        let (name, option) = match extension {
            "evidence" => (format!("/builds/{BUILD_ID}/merged.evidence"), "--build-id plain"),
            _ => (format!(".{extension}"), "--binary instrumented"),
        };
        let file = |host: usize| folder.join(format!("{host}{name}"));
        for seed in 0..RUNS {
            let copies = (seed..profiles).step_by(RUNS).map(file);
            workdir.write_copies(extension, contexts, seed, copies)?;
        }
        let mut cost = Cost::default();
        for _ in 0..workdir.bench.repeats {
            workdir.measure(&format!("memprofd merge fleet {option} -o out"), &mut cost)?;
        }
        // A merge that leaves something out is fast for the wrong reason.
        let (merged, expected) = (workdir.allocations_in("out")?, profiles * contexts);
        ensure!(merged >= expected, "the merge has {merged} allocations of {expected}");

        let sizes = (0..profiles).map(|host| Ok(file(host).metadata()?.len()));
        let gigabytes = format!("{:.1}", sizes.sum::<Result<u64>>()? as f64 / 1e9);
        table.row([
            &extension,
            &gigabytes,
            &cost.seconds.with_spread(1),
            &cost.megabytes.most().round(),
        ]);
        let figure = |unit| format!("merging *.{extension}: {unit}");
        scorecard.judge(&figure("seconds"), cost.seconds.median(), 1, Target::AtMost(30.0));
        scorecard.judge(&figure("MB resident"), cost.megabytes.most(), 0, Target::AtMost(500.0));
        fs::remove_dir_all(&folder)?;
    }
    println!("\nMerging {profiles} profiles of {contexts} contexts into an indexed file:\n{table}");
    Ok(())
}

impl Workdir<'_> {
    /// A command line that is split at its spaces, and runs in the folder.
    fn command(&self, line: &str) -> Command {
        let mut words = line.split(' ');
        let mut command = match words.next().unwrap_or_default() {
            ours @ ("memprofd" | "examples/respawn") => {
                Command::new(self.bench.binaries.join(ours))
            }
            other => Command::new(other),
        };
        command.args(words).current_dir(&self.folder);
        command
    }

    fn measure(&self, line: &str, cost: &mut Cost) -> Result<()> {
        let mut timed = fixtures::wrap(self.command("time --format %M"), &self.command(line));
        let start = Instant::now();
        let printed = timed.capture()?.stderr;
        cost.seconds.push(start.elapsed().as_secs_f64());
        let kibibytes: f64 = printed.lines().last().unwrap_or_default().parse()?;
        cost.megabytes.push(kibibytes * 1024.0 / 1e6);
        Ok(())
    }

    /// Has LLVM's runtime write a raw profile.
    fn write_raw(&self, name: &str, contexts: usize, seed: usize) -> Result<()> {
        let file = fs::File::create(self.folder.join(name))?;
        let line = format!("env MEMPROF_OPTIONS=log_path=stdout ./instrumented {contexts} {seed}");
        self.command(&line).stdout(file).run()
    }

    /// Profiles one run, and copies one of its files.
    fn write_copies(
        &self,
        extension: &str,
        contexts: usize,
        seed: usize,
        mut copies: impl Iterator<Item = PathBuf>,
    ) -> Result<()> {
        let original = if extension == "memprofraw" {
            self.write_raw("run.memprofraw", contexts, seed)?;
            self.folder.join("run.memprofraw")
        } else {
            let name = format!("{extension}-{seed}");
            self.command(&format!("memprofd record -o {name} -- ./plain {contexts} {seed}"))
                .capture()?;
            let process =
                fs::read_dir(self.folder.join(name))?.next().context("nothing was recorded")?;
            process?.path().join("heap").with_extension(extension.replace("evidence", "snapshot"))
        };
        match extension {
            "snapshot" | "evidence" => {
                self.command("examples/respawn").arg(original).args(copies).run()
            }
            _ => Ok(copies.try_for_each(|copy| fs::copy(&original, copy).map(drop))?),
        }
    }

    fn allocations_in(&self, profile: &str) -> Result<usize> {
        let report = self.command(&format!("memprofd report --format json {profile}")).capture()?;
        let report: Report = serde_json::from_str(&report.stdout)?;
        Ok(report.processes.iter().map(|process| process.alloc_count).sum())
    }
}
