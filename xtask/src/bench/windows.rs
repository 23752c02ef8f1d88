//! Checks the daemon's totals for programs that it probes in windows, against their own counts.

use std::path::Path;
use std::process::Command;
use std::thread;

use anyhow::{Context, Result};
use serde_json::Value;

use super::Bench;
use super::samples::Samples;
use super::table::{Scorecard, Table, Target};
use crate::command::CommandExt;
use crate::fixtures;
use crate::prometheus::daemon::{Daemon, Reach};

/// Each load's name, whether it is steady, and its arguments for `paced.c`.
const LOADS: [(&str, bool, &str); 10] = [
    ("5,000 calls a second", true, "5000 0 0"),
    ("20,000 calls a second", true, "20000 0 0"),
    ("40,000 calls a second", true, "40000 0 0"),
    ("a loop with 100 µs of work between calls", true, "-100000 0 0"),
    ("300 calls every 30 ms", true, "0 300 30"),
    ("3,000 calls every 200 ms", false, "0 3000 200"),
    ("12,000 calls every 3 s", false, "100 12000 3000"),
    ("a million calls every 4 s", false, "100 1000000 4000"),
    ("5,000 a second, and 100,000 every 2 s", false, "5000 100000 2000"),
    ("20,000 a second, and a million every 4 s", false, "20000 1000000 4000"),
];

/// With the host's usual budget, ten busy processes would make each other wait.
const FLAGS: [&str; 2] = ["--host-budget", "50%"];

struct Outcome {
    count: f64,
    truth: f64,
    /// `None` for a lower bound.
    margin: Option<f64>,
}

impl Outcome {
    fn holds(&self) -> bool {
        self.margin.map_or(self.count <= self.truth, |it| (self.count - self.truth).abs() <= it)
    }
}

pub fn run(bench: &Bench) -> Result<()> {
    let program = bench.scratch.path().join("paced");
    fixtures::compile("gcc", "paced.c", &program).run()?;
    let seconds = if bench.quick { "6" } else { "20" };
    let rounds = (0..bench.repeats).map(|_| round(bench, &program, seconds));
    let rounds = rounds.collect::<Result<Vec<_>>>()?;

    let mut table =
        Table::new(["Load", "Estimates", "Count, of the truth", "Margin, of the count", "Hold"]);
    let (mut held, mut steady, mut steady_estimates) = (0, 0, 0);
    for (index, (name, is_steady, _)) in LOADS.into_iter().enumerate() {
        let outcomes = Vec::from_iter(rounds.iter().map(|round| &round[index]));
        let [mut ratios, mut margins]: [Samples; 2] = Default::default();
        for outcome in &outcomes {
            ratios.push(outcome.count / outcome.truth);
            outcome.margin.inspect(|margin| margins.push(margin / outcome.count));
        }
        let estimates = outcomes.iter().filter(|it| it.margin.is_some()).count();
        let holding = outcomes.iter().filter(|it| it.holds()).count();
        let margins = if estimates > 0 { margins.with_spread(2) } else { "-".into() };
        table.row([&name, &estimates, &ratios.with_spread(2), &margins, &holding]);
        held += holding;
        if is_steady {
            (steady, steady_estimates) = (steady + outcomes.len(), steady_estimates + estimates);
        }
    }
    let mut scorecard = Scorecard::new();
    for (figure, part, all) in [
        (
            "percent of totals within their margin, or below the truth if a lower bound",
            held,
            rounds.len() * LOADS.len(),
        ),
        ("percent of steady loads that are estimates", steady_estimates, steady),
    ] {
        scorecard.judge(figure, 100.0 * part as f64 / all as f64, 0, Target::AtLeast(95.0));
    }
    println!("\n## Totals from windows, at the default budget\n{table}\n{scorecard}");
    Ok(())
}

/// Runs all the loads at once.
fn round(bench: &Bench, program: &Path, seconds: &str) -> Result<Vec<Outcome>> {
    let memprofd = bench.binaries.join("memprofd");
    let daemon = Daemon::start(&memprofd, Reach::Program(program), &FLAGS)?;
    let run = |arguments: &str| {
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"echo pid $$ && exec "$@""#, "sh"]).arg(program).arg(seconds);
        let printed = shell.args(arguments.split(' ')).capture()?.stdout;
        anyhow::Ok([
            fixtures::figure::<f64>(&printed, "pid")?,
            fixtures::figure(&printed, "calls")?,
        ])
    };
    let truths = thread::scope(|scope| {
        let runs = LOADS.map(|(_, _, arguments)| scope.spawn(move || run(arguments)));
        runs.into_iter()
            .map(|it| it.join().expect("a run does not panic"))
            .collect::<Result<Vec<_>>>()
    })?;
    daemon.process.stop()?;

    let mut report = Command::new(memprofd);
    report.args(["report", "--format", "json"]).arg(daemon.state_dir.join("profiles"));
    let report: Value = serde_json::from_str(&report.capture()?.stdout)?;
    let processes = report["processes"].as_array().context("the report has no processes")?;
    let outcome = |[pid, truth]: [f64; 2]| {
        let process = processes.iter().find(|it| it["pid"].as_f64() == Some(pid))?;
        let margin =
            process["error"]["alloc_count"].as_f64().filter(|_| process["basis"] == "estimate");
        Some(Outcome { count: process["alloc_count"].as_f64()?, truth, margin })
    };
    truths.into_iter().map(|it| outcome(it).context("a load has no profile")).collect()
}
