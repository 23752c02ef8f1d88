//! What watching pages costs. Two copies run flat out at once on one CPU, so that both meet the same
//! noise. One has the preloaded library, and the daemon reads it from the other CPU.

use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use super::program::{Name, Program};
use super::service::{Pace, Progress, Service};
use super::watching_shim;
use crate::bench::cpus::Cpus;
use crate::bench::samples::Samples;
use crate::bench::table::{Scorecard, Table, Target};
use crate::bench::{Bench, status};
use crate::command::CommandExt;
use crate::fixtures;
use crate::prometheus::background::eventually;
use crate::prometheus::daemon::{Daemon, Reach};

const SECONDS: u64 = 10;

#[derive(Default)]
struct Cost {
    percent_serving: Samples,
    percent_with_loading: Samples,
    extra_mb: Samples,
}

pub fn run(bench: &Bench, programs: &[Program]) -> Result<()> {
    let shim = watching_shim(bench)?;
    let mut table =
        Table::new(["Program", "% slower while serving", "With the loading", "Extra MB resident"]);
    let mut scorecard = Scorecard::new();
    let mut rows = Vec::new();
    for program in programs {
        rows.push((program.name.to_string(), program, shim.clone()));
        if program.name == Name::Ninja {
            let preload = format!("{shim} {}", build_unset_preload(bench)?);
            rows.push(("ninja, children not preloaded".into(), program, preload));
        }
    }
    for (name, program, preload) in rows {
        let mut cost = Cost::default();
        for _ in 0..bench.repeats {
            cost.measure(bench, program, &preload)?;
        }
        table.row([
            &name,
            &cost.percent_serving.with_spread(1),
            &cost.percent_with_loading.with_spread(1),
            &cost.extra_mb.with_spread(1),
        ]);
        let figure = |text| format!("{name}: {text}");
        let slower = cost.percent_serving.median();
        scorecard.judge(&figure("percent slower"), slower, 1, Target::AtMost(2.0));
        scorecard.judge(&figure("MB larger"), cost.extra_mb.median(), 1, Target::AtMost(16.0));
    }
    println!("\n## Watching pages, beside a twin\n{table}\n{scorecard}");
    Ok(())
}

/// Returns the library's path.
fn build_unset_preload(bench: &Bench) -> Result<String> {
    let library = bench.scratch.path().join("unset_preload.so");
    let mut compile = Command::new("clang++-22");
    compile.args(["-shared", "-fPIC", "-nostdlib++"]).arg(fixtures::path("hints/unset_preload.cc"));
    compile.arg("-o").arg(&library).run()?;
    Ok(library.display().to_string())
}

impl Cost {
    fn measure(&mut self, bench: &Bench, program: &Program, preload: &str) -> Result<()> {
        let cpus = Cpus::claim()?;
        let folders = [TempDir::new_in(&bench.scratch)?, TempDir::new_in(&bench.scratch)?];
        let (twin, ours) =
            (program.copy_into(folders[0].path())?, program.copy_into(folders[1].path())?);
        let mut daemon =
            cpus.elsewhere(|| Daemon::start(&bench.memprofd(), Reach::Program(&ours), &[]))?;
        let mut twin = Service::start(program, &twin, Pace::Flat, &[])?;
        let mut ours = Service::start(program, &ours, Pace::Flat, &[("LD_PRELOAD", preload)])?;

        cpus.elsewhere(|| {
            twin.await_serving()?;
            ours.await_serving()?;
            // A daemon that sees nothing is cheap for the wrong reason.
            eventually(|| {
                let processes = status::ask(&bench.memprofd(), &daemon)?;
                // Flat out, ninja may fork so often that the daemon leaves it alone.
                let is_enough = |it: &status::Process| {
                    it.is_profiled() || (program.name == Name::Ninja && it.is_admitted())
                };
                let is_profiled = processes.iter().any(|it| it.pid == ours.pid() && is_enough(it));
                ensure!(is_profiled, "the daemon does not profile {}", program.name);
                Ok(())
            })?;
            let start = [twin.progress()?, ours.progress()?];
            thread::sleep(Duration::from_secs(if bench.quick { 1 } else { SECONDS }));
            let end = [twin.progress()?, ours.progress()?];
            let percent_since = |start: [Progress; 2]| {
                let [twin, ours] =
                    [0, 1].map(|it| end[it].requests_per_cpu_second_since(start[it]));
                100.0 * (twin / ours - 1.0)
            };
            self.percent_serving.push(percent_since(start));
            self.percent_with_loading.push(percent_since(Default::default()));
            self.extra_mb.push(ours.memory()?.resident - twin.memory()?.resident);
            Ok(())
        })?;
        twin.finish()?;
        ours.finish()?;
        daemon.process.terminate()
    }
}
