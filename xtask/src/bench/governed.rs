//! The daemon's overhead on busy programs at the default budget, and the accuracy of its profile.
//!
//! A machine's speed drifts by more than the budget from one run to the next. The program therefore
//! shares a CPU with an unprofiled twin, and the overhead is the extra CPU time that it needs.

use std::path::Path;
use std::process::Command;
use std::thread;

use anyhow::Result;

use super::Bench;
use super::governed_shares::Profile;
use super::governed_workloads::{Kind, Seconds, Workload};
use super::samples::Samples;
use super::table::{Scorecard, Table, Target};
use crate::command::CommandExt;
use crate::fixtures;

/// The overhead target applies to runs of 30 s or more, and calibration is rough, so leave a
/// margin.
const RUN_SECONDS: f64 = 38.0;
const QUICK_RUN_SECONDS: f64 = 2.0;
const TOP_CONTEXTS: usize = 10;

pub fn run(bench: &Bench) -> Result<()> {
    let mut table =
        Table::new(["Program", "Seconds", "Percent of that lost", "Allocations profiled"]);
    let mut scorecard = Scorecard::new();
    let seconds = if bench.quick { QUICK_RUN_SECONDS } else { RUN_SECONDS };

    for kind in [Kind::TightLoop, Kind::Sqlite, Kind::Redis, Kind::Steady] {
        let build = |folder| Workload::build(kind, &bench.scratch.path().join(folder));
        let (workload, twin) = (build("governed")?, build("twin")?);
        let units = workload.units_for(seconds / 2.0)?;
        let [mut wall, mut slowdown, mut allocations]: [Samples; 3] = Default::default();
        let mut profiles = Vec::new();
        for _ in 0..bench.repeats {
            let ([governed, unprobed], profile) = under_daemon(bench, &workload, &twin, units)?;
            wall.push(governed.wall);
            slowdown.push(100.0 * (governed.cpu - unprobed.cpu) / governed.wall);
            allocations.push(profile.alloc_count() as f64);
            profiles.push(profile);
        }

        let name = kind.name();
        table.row([
            &name,
            &wall.with_spread(1),
            &slowdown.with_spread(1),
            &allocations.with_spread(0),
        ]);
        let mut judge = |figure, measured, decimals, target| {
            scorecard.judge(&format!("{name}: {figure}"), measured, decimals, target);
        };
        judge("percent of wall time lost", slowdown.median(), 1, Target::AtMost(2.0));
        judge("seconds a run", wall.median(), 0, Target::AtLeast(30.0));
        // A daemon that sees nothing is cheap for the wrong reason.
        judge("allocations profiled", allocations.median(), 0, Target::AtLeast(1.0));
        if kind == Kind::Steady {
            let exact = exact_profile(bench, &workload.program)?;
            let errors = profiles.iter().map(|it| it.worst_share_error(&exact, TOP_CONTEXTS));
            let figure = "most points between a top-ten share of bytes and the exact run's";
            judge(figure, errors.fold(0.0, f64::max), 1, Target::AtMost(5.0));
        }
    }
    println!("\n## Under the daemon, at the default budget\n{table}\n{scorecard}");
    Ok(())
}

fn under_daemon(
    bench: &Bench,
    workload: &Workload,
    twin: &Workload,
    units: u64,
) -> Result<([Seconds; 2], Profile)> {
    Profile::under_daemon(&bench.binaries.join("memprofd"), &workload.program, || {
        thread::scope(|scope| {
            let unprobed = scope.spawn(|| twin.run(units));
            Ok([workload.run(units)?, unprobed.join().expect("the twin does not panic")?])
        })
    })
}

fn exact_profile(bench: &Bench, steady: &Path) -> Result<Profile> {
    let memprofd = bench.binaries.join("memprofd");
    let folder = bench.scratch.path().join("steady-exact");
    let mut record = Command::new(&memprofd);
    record.args(["record", "--exact", "-o"]).arg(&folder).arg("--");
    let allocations = if bench.quick { "50000" } else { "1000000" };
    fixtures::wrap(record, Command::new(steady).arg(allocations)).capture()?;
    Profile::read(&memprofd, &folder)
}
