//! How near each part of the resident memory is to the truth, and whether the sentence is right.

use anyhow::{Context, Result};

use super::Bench;
use super::table::{Scorecard, Table, Target};
use crate::command::CommandExt;
use crate::fixtures;
use crate::resident::{Case, Mode};

const MODES: [(&str, Mode); 10] = [
    ("record", Mode::Record),
    ("record, a forked child", Mode::RecordChild),
    ("record --in-process", Mode::InProcess),
    ("record --sample 32KiB", Mode::Sample("32KiB")),
    ("record --sample 512KiB", Mode::Sample("512KiB")),
    ("attach --exact", Mode::Attach),
    ("attach --insert", Mode::Insert),
    ("daemon with the shim, --sample 128KiB", Mode::Shim("128KiB")),
    ("daemon with the shim, --sample 512KiB", Mode::Shim("512KiB")),
    ("daemon in windows", Mode::Windows),
];

const ALLOCATORS: [&str; 3] = ["glibc", "jemalloc", "mimalloc"];
const GROWTHS: [&str; 3] = ["leak", "holes", "mappings"];

pub fn run(bench: &Bench) -> Result<()> {
    let program = bench.scratch.path().join("resident");
    fixtures::compile("gcc", "resident.c", &program).run()?;
    let (allocators, mib) =
        if bench.quick { (&ALLOCATORS[..1], 48) } else { (&ALLOCATORS[..], 256) };
    let mut table = Table::new([
        "Mode",
        "Allocator",
        "Growth",
        "MiB resident",
        "Worst part",
        "Its error, %",
        "Cause",
    ]);
    let mut scorecard = Scorecard::new();
    for (name, mode) in MODES {
        let (mut worst, mut wrong, mut untold) = (0.0f64, 0, 0);
        for (&allocator, growth) in
            allocators.iter().flat_map(|it| GROWTHS.map(|growth| (it, growth)))
        {
            let case = Case { mode, allocator, growth, mib };
            let outcome = case.run(&bench.memprofd(), &program, bench.scratch.path());
            let outcome = outcome.with_context(|| format!("{case:?}"))?;
            let ((part, error), cause) = (outcome.worst(), outcome.cause());
            let resident = outcome.memory["resident"].as_u64().unwrap_or(0) >> 20;
            table.row([
                &name,
                &allocator,
                &growth,
                &resident,
                &part,
                &format!("{error:+.2}"),
                &cause,
            ]);
            worst = worst.max(error.abs());
            match cause {
                _ if cause == case.cause() => {}
                "unattributed" => untold += 1,
                "heap" if growth != "mappings" => untold += 1,
                _ => wrong += 1,
            }
        }
        scorecard.judge(
            &format!("{name}: worst error, % of resident"),
            worst,
            2,
            Target::AtMost(5.0),
        );
        scorecard.judge(&format!("{name}: wrong causes"), wrong.into(), 0, Target::AtMost(0.0));
        scorecard.judge(&format!("{name}: causes not told"), untold.into(), 0, Target::AtMost(0.0));
    }
    println!("\n## Resident memory by part, in one run of each case\n{table}\n{scorecard}");
    Ok(())
}
