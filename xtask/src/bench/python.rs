//! Python's lines beside Memray's, and what the frames add to the cost of an event.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::json_report::{Frame, Process, Report};
use super::samples::Samples;
use super::table::{Scorecard, Table, Target};
use super::{Bench, Extent};
use crate::command::CommandExt;
use crate::fixtures;
use crate::workspace::Workspace;

const PACKAGES: [&str; 4] = ["flask==3.1.3", "memray==1.21.1", "numpy==2.*", "waitress==3.0.2"];
const TOP: usize = 10;

/// Each is a workload, its count and a mode. A count of 0 measures the imports, whose stacks are deep.
const COST_RUNS: [(&str, u32, &str); 5] = [
    ("web_service.py call", 200, "--exact"),
    ("kmeans.py", 1000, "--exact"),
    ("web_service.py call", 0, "--exact"),
    ("web_service.py call", 1500, "--in-process"),
    ("web_service.py call", 0, "--in-process"),
];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Stage {
    Lines,
    Cost,
}

/// An interpreter with the packages, and a copy of it whose frames memprofd does not read.
struct Python {
    name: &'static str,
    program: PathBuf,
    without_frames: PathBuf,
    home: PathBuf,
    packages: PathBuf,
}

impl Python {
    fn prepare(
        bench: &Bench,
        workspace: &Workspace,
        name: &'static str,
        home: PathBuf,
    ) -> Result<Self> {
        let version = name.rsplit(' ').next().unwrap_or(name);
        let packages = workspace.target_dir.join("python-packages").join(version);
        if !packages.exists() {
            let mut pip = Command::new("/usr/bin/python3");
            pip.args([
                "-m",
                "pip",
                "install",
                "--quiet",
                "--only-binary=:all:",
                "--python-version",
                version,
            ]);
            pip.arg("--target").arg(&packages).args(PACKAGES).capture()?;
        }
        let (program, without_frames) =
            (home.join("bin/python3"), bench.scratch.path().join(format!("python{version}")));
        fixtures::copy_python_of_unknown_version(&program, &without_frames)?;
        Ok(Self { name, program, without_frames, home, packages })
    }

    fn command(&self, program: &Path, before: &[&str], workload: &str) -> Command {
        let (mut command, mut words) = (Command::new(program), workload.split(' '));
        command
            .args(before)
            .args(words.next().map(|it| fixtures::path("workloads").join(it)))
            .args(words);
        command.env("PYTHONHOME", &self.home).env("PYTHONPATH", &self.packages);
        // The copy does not find the libraries beside the original.
        command.env("LD_LIBRARY_PATH", self.home.join("lib"));
        command.env("PYTHONHASHSEED", "0").env("OPENBLAS_NUM_THREADS", "1");
        command
    }
}

pub fn run(bench: &Bench, workspace: &Workspace, extent: &Extent) -> Result<()> {
    let pythons = [
        Python::prepare(bench, workspace, "Debian's 3.11", "/usr".into())?,
        Python::prepare(bench, workspace, "conda-forge's 3.14", fixtures::python_prefix("3.14"))?,
    ];
    let (mut scorecard, stages) = (Scorecard::new(), extent.stages()?);
    println!("\n## Python frames");
    for python in pythons.iter().filter(|_| stages.contains(&Stage::Lines)) {
        for workload in ["web_service.py serve 500", "kmeans.py 200"] {
            compare_lines(bench, python, workload, &mut scorecard)?;
        }
    }
    if stages.contains(&Stage::Cost) {
        let head = [
            "Python",
            "Workload",
            "Mode",
            "Allocations",
            "ns without frames",
            "With frames",
            "Ratio",
        ];
        let mut table = Table::new(head);
        for python in &pythons {
            for (workload, count, mode) in COST_RUNS {
                let ratio = measure_cost(bench, python, (workload, count), mode, &mut table)?;
                let figure =
                    format!("{}, {workload} {count}, {mode}: cost with frames", python.name);
                scorecard.judge(&figure, ratio, 2, Target::AtMost(1.25));
            }
        }
        println!("{table}");
    }
    println!("{scorecard}");
    Ok(())
}

/// Gives what the program has printed, and its profile. Removes the files.
fn record(
    bench: &Bench,
    mode: &str,
    target: &Command,
    report_options: &[&str],
) -> Result<(String, Process)> {
    let (mut record, profiles) =
        (Command::new(bench.memprofd()), bench.scratch.path().join("python-profiles"));
    record.args(["record", mode, "--access-hz", "0", "--shim-dir"]).arg(bench.scratch.path());
    record.arg("-o").arg(&profiles).arg("--");
    let printed = fixtures::wrap(record, target).capture()?.stdout;
    let mut report = Command::new(bench.memprofd());
    let json = report
        .args(["report", "--format", "json"])
        .arg(&profiles)
        .args(report_options)
        .capture()?
        .stdout;
    fs::remove_dir_all(profiles)?;
    let Report { processes } = serde_json::from_str(&json)?;
    let python = processes
        .into_iter()
        .filter(|it| it.comm.starts_with("python"))
        .max_by_key(|it| it.alloc_count);
    let python = python.context("Python was not recorded")?;
    ensure!(python.lost_events == 0, "a recording has lost events");
    Ok((printed, python))
}

fn compare_lines(
    bench: &Bench,
    python: &Python,
    workload: &str,
    scorecard: &mut Scorecard,
) -> Result<()> {
    let launcher = fixtures::path("peers/memray_run.py").display().to_string();
    let target = |capture: &str| python.command(&python.program, &[&launcher, capture], workload);
    // The first run writes the compiled modules.
    target("-").capture()?;
    let mut ours = BTreeMap::<String, u64>::new();
    for context in record(bench, "--exact", &target("-"), &[])?.1.contexts {
        // Memray sees nothing from before the script.
        let mut files = context.frames.iter().filter_map(|it| it.file.as_deref());
        let is_of_script = files.any(|it| it == "<frozen runpy>" || it.ends_with("/threading.py"));
        let site = context
            .site
            .and_then(|it| context.frames.get(it))
            .filter(|_| is_of_script && context.kind == "heap");
        if let Some(Frame { file: Some(file), line: Some(line), .. }) =
            site.filter(|it| it.language == "python")
        {
            *ours.entry(format!("{file}:{line}")).or_default() += context.alloc_bytes;
        }
    }
    let capture = bench.scratch.path().join("memray.bin").display().to_string();
    target(&capture).capture()?;
    let mut read = python.command(&python.program, &[], "../peers/memray_lines.py");
    let printed = read.arg(&capture).capture()?.stdout;
    fs::remove_file(capture)?;
    let parse = |row: &str| {
        row.split_once(' ').and_then(|(size, name)| Some((name.to_owned(), size.parse().ok()?)))
    };
    let theirs = BTreeMap::from_iter(printed.lines().filter_map(parse));

    let ranked = |lines: &BTreeMap<String, u64>| {
        let mut names = Vec::from_iter(lines.keys().cloned());
        names.sort_by_key(|it| Reverse(lines[it]));
        names.truncate(TOP);
        names
    };
    let (our_top, their_top) = (ranked(&ours), ranked(&theirs));
    let (mut table, mut worst) =
        (Table::new(["Line", "Bytes by Memray", "By memprofd", "Rank by memprofd"]), 0.0f64);
    for name in &their_top {
        let (bytes, rank) =
            (ours.get(name).copied().unwrap_or(0), our_top.iter().position(|it| it == name));
        worst = worst.max(100.0 * bytes.abs_diff(theirs[name]) as f64 / theirs[name] as f64);
        let short = name.rsplit('/').next().unwrap_or(name);
        table.row([
            &short,
            &theirs[name],
            &bytes,
            &rank.map_or("none".into(), |it| (it + 1).to_string()),
        ]);
    }
    println!("\n{}, {workload}:\n{table}", python.name);
    let shared = their_top.iter().filter(|it| our_top.contains(it)).count();
    let figure = format!("{}, {workload}: Memray's top lines among ours", python.name);
    let measured = format!("{shared}, with bytes within {worst:.1}%");
    scorecard.record(&figure, &measured, &TOP.to_string(), shared == TOP);
    Ok(())
}

/// The cost of an event is the processor time that the program uses more, for each allocation.
fn measure_cost(
    bench: &Bench,
    python: &Python,
    (workload, count): (&str, u32),
    mode: &str,
    table: &mut Table<7>,
) -> Result<f64> {
    let command = |program, count| {
        let mut command = python.command(program, &[], &format!("{workload} {count}"));
        command.env("PYTHONMALLOC", "malloc");
        command
    };
    let allocations_of = |count| {
        let run =
            record(bench, "--in-process", &command(&python.without_frames, count), &["-n", "1"]);
        run.map(|it| it.1.alloc_count)
    };
    let allocations = allocations_of(count)? - if count == 0 { 0 } else { allocations_of(0)? };
    let cpu_ns = |printed: &str| fixtures::figure::<f64>(printed, "cpu_ns");
    let mut runs = Vec::new();
    for _ in 0..bench.repeats {
        let alone = cpu_ns(&command(&python.program, count).capture()?.stdout)?;
        let cost = |program| {
            let (printed, _) = record(bench, mode, &command(program, count), &["-n", "1"])?;
            anyhow::Ok((cpu_ns(&printed)? - alone) / allocations as f64)
        };
        runs.push([cost(&python.without_frames)?, cost(&python.program)?]);
    }
    let workload = format!("{workload} {count}");
    let column = |of: fn(&[f64; 2]) -> f64| Samples::from_iter(runs.iter().map(of));
    let (ratio, [without, with]) =
        (column(|it| it[1] / it[0]), [column(|it| it[0]), column(|it| it[1])]);
    table.row([
        &python.name,
        &workload,
        &mode,
        &allocations,
        &without.with_spread(0),
        &with.with_spread(0),
        &ratio.with_spread(2),
    ]);
    Ok(ratio.median())
}
