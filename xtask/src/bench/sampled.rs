//! What the shim costs a program, by the program's own clock, while `record` reads it.

use std::process::Command;

use anyhow::Result;

use super::Bench;
use super::samples::Samples;
use super::table::{Scorecard, Table, Target};
use crate::command::CommandExt;
use crate::fixtures;

const JEMALLOC: &str = "libjemalloc.so.2";

pub fn run(bench: &Bench) -> Result<()> {
    let mut scorecard = Scorecard::new();
    let pairs = pairs(bench, &mut scorecard)?;
    println!("\n## The shim, at 512 KiB\n{pairs}\n{scorecard}");
    Ok(())
}

pub fn sampled(bench: &Bench, tick_hz: u32, target: &Command) -> Command {
    let mut record = Command::new(bench.binaries.join("memprofd"));
    record.args([
        "record",
        "--sample",
        "512KiB",
        "--access-hz",
        &tick_hz.to_string(),
        "--shim-dir",
    ]);
    record.arg(bench.scratch.path()).arg("-o").arg(bench.scratch.path().join("sampled")).arg("--");
    fixtures::wrap(record, target)
}

fn pairs(bench: &Bench, scorecard: &mut Scorecard) -> Result<Table<3>> {
    let dir = bench.scratch.path();
    let (plain, instrumented) = (dir.join("plain-pairs"), dir.join("instrumented-pairs"));
    fixtures::compile("gcc", "pairs.c", &plain).run()?;
    fixtures::compile("clang-22", "pairs.c", &instrumented).arg("-fmemory-profile").run()?;
    let many: u64 = if bench.quick { 1_000_000 } else { 100_000_000 };
    let looping = |program, pairs: u64, environment: &[(&str, &str)]| {
        let mut command = Command::new(program);
        command.arg(pairs.to_string()).envs(environment.iter().copied()).current_dir(dir);
        command
    };
    let jemalloc = ("LD_PRELOAD", JEMALLOC);
    // jemalloc complains, and runs on, where it was built without its profiler.
    let own_profiler = ("MALLOC_CONF", "abort_conf:true,prof:true,lg_prof_sample:19");
    let mut contenders = [
        ("glibc alone", looping(&plain, many, &[])),
        (
            "the shim, with nobody attached",
            looping(&plain, many, &[("LD_PRELOAD", &bench.shim()?)]),
        ),
        ("the shim, profiled", sampled(bench, 0, &looping(&plain, many, &[]))),
        ("heaptrack", fixtures::heaptrack(dir, &looping(&plain, many / 20, &[]))),
        ("LLVM's instrumented build", looping(&instrumented, many / 20, &[])),
        ("jemalloc alone", looping(&plain, many, &[jemalloc])),
        ("jemalloc's own profiler", looping(&plain, many, &[jemalloc, own_profiler])),
        ("the shim on jemalloc, profiled", sampled(bench, 0, &looping(&plain, many, &[jemalloc]))),
    ];
    let mut times: [Samples; 8] = Default::default();
    for _ in 0..bench.repeats {
        for ((_, command), times) in contenders.iter_mut().zip(&mut times) {
            times.push(fixtures::figure(&command.capture()?.stdout, "ns_per_pair")?);
        }
    }

    let [native, idle, profiled, heaptrack, ..] = times.each_ref().map(Samples::median);
    let mut table = Table::new(["A malloc(64)/free pair under", "ns", "Times glibc"]);
    for ((name, _), times) in contenders.iter().zip(&times) {
        table.row([name, &times.with_spread(1), &format!("{:.2}", times.median() / native)]);
    }
    scorecard.judge("a pair, profiled: times native", profiled / native, 2, Target::AtMost(1.15));
    scorecard.judge(
        "a pair, nobody attached: times native",
        idle / native,
        2,
        Target::AtMost(1.15),
    );
    scorecard.judge(
        "a pair: times heaptrack's speed",
        heaptrack / profiled,
        1,
        Target::AtLeast(8.0),
    );
    Ok(table)
}
