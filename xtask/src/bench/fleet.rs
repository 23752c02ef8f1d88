//! The daemon, with its defaults, on a crowded host: many processes, and a stream of short ones.

use std::collections::HashSet;
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::Bench;
use super::fleet_usage::{self, Usage};
use super::samples::Samples;
use super::status::{self, Process};
use super::table::{Scorecard, Table, Target};
use crate::command::CommandExt;
use crate::fixtures;
use crate::prometheus::background::Background;
use crate::prometheus::daemon::{Daemon, Reach};

pub const USUAL_PROCESSES: usize = 500;
const EXECS_PER_SECOND: u32 = 50;
/// Twice the target, so that a run which misses the target still gives a figure.
const DISCOVERY_PATIENCE: Duration = Duration::from_secs(120);
const SCRAPE_PERIOD: Duration = Duration::from_secs(5);
const QUICK_SCRAPE_PERIOD: Duration = Duration::from_secs(1);
/// Two scrapes for each quarter of the run.
const FEWEST_SCRAPES: u32 = 8;

pub fn run(bench: &Bench, processes: usize, churn: Duration) -> Result<()> {
    let (residents, period, churn) = match bench.quick {
        true => (50, QUICK_SCRAPE_PERIOD, Duration::ZERO),
        false => (processes, SCRAPE_PERIOD, churn),
    };
    // A link costs the kernel a visit of every process, so in a larger crowd turns come slowly.
    let is_large = residents > USUAL_PROCESSES;
    let (goal, arrived, most_percent, most_mb): (_, fn(&Process) -> bool, _, _) = match is_large {
        true => ("admitted", Process::is_admitted, 5.0, 200.0),
        false => ("profiled", Process::is_profiled, 1.5, 100.0),
    };
    let memprofd = bench.memprofd();
    let daemon = Daemon::start(&memprofd, Reach::OwnNamespace, &[])?;
    let pid = *fleet_usage::children(daemon.process.pid()).first().context("the daemon is gone")?;

    let mut fleet = start_fleet(bench, pid, residents)?;
    let start = Instant::now();
    fleet.await_line("ready").context("the fleet")?;
    let arrivals = await_residents(&memprofd, &daemon, residents, arrived)?;
    let discovery = start.elapsed().as_secs_f64();

    // Asking for the status costs the daemon CPU, so its own cost is measured from here on.
    let (start, before, execs_before) = (Instant::now(), Usage::of(pid)?, execs(&fleet)?);
    let mut scrape_ms = Samples::default();
    let mut history = Vec::new();
    for _ in 0..FEWEST_SCRAPES.max(churn.div_duration_f64(period) as u32) {
        thread::sleep(period);
        let asked = Instant::now();
        daemon.scrape()?;
        scrape_ms.push(asked.elapsed().as_secs_f64() * 1e3);
        history.push(Usage::of(pid)?);
    }
    let seconds = start.elapsed().as_secs_f64();
    let cpu_percent = 100.0 * (Usage::of(pid)?.cpu_seconds - before.cpu_seconds) / seconds;
    let exec_rate = (execs(&fleet)? - execs_before) / seconds;
    let profiled = listed_residents(&memprofd, &daemon)?.filter(Process::is_profiled).count();

    let megabytes = quarters(&history, |usage| usage.resident_mb);
    let descriptors = quarters(&history, |usage| usage.descriptors);
    let mut table = Table::new(["Quarter of the run", "MB resident", "Descriptors"]);
    for (index, (megabytes, descriptors)) in megabytes.iter().zip(&descriptors).enumerate() {
        table.row([&(index + 1), &megabytes.with_spread(0), &descriptors.with_spread(0)]);
    }

    let mut card = Scorecard::new();
    card.judge(
        &format!("long-lived processes {goal}"),
        arrivals as f64,
        0,
        Target::AtLeast(residents as f64),
    );
    card.judge("seconds until then", discovery, 1, Target::AtMost(60.0));
    card.judge("execs a second", exec_rate, 0, Target::AtLeast(f64::from(EXECS_PER_SECOND - 1)));
    card.judge(
        "percent of a core, with its children",
        cpu_percent,
        2,
        Target::AtMost(most_percent),
    );
    let peak_mb = megabytes.iter().map(Samples::most).fold(0.0, f64::max);
    card.judge("most MB resident, with its children", peak_mb, 0, Target::AtMost(most_mb));
    card.judge("ms for the slowest scrape", scrape_ms.most(), 1, Target::AtMost(50.0));
    for (name, quarters) in [("memory", &megabytes), ("descriptors", &descriptors)] {
        // The first quarter is the warm-up.
        let growth = 100.0 * (quarters[3].median() / quarters[1].median() - 1.0);
        let figure = format!("{name}: percent gained from the second quarter to the last");
        card.judge(&figure, growth, 1, Target::AtMost(5.0));
    }
    println!(
        "\n## {residents} processes and a stream of execs, for {seconds:.0} s\n{table}\n{card}"
    );
    println!("\nBy the end, {profiled} of the {residents} had allocations in their profile.");
    Ok(())
}

/// Starts the fleet in the daemon's namespace, so that it ends with the daemon.
fn start_fleet(bench: &Bench, daemon_pid: u32, residents: usize) -> Result<Background> {
    let program = bench.scratch.path().join("fleet");
    fixtures::compile("gcc", "fleet.c", &program).run()?;
    let mut nsenter = Command::new("nsenter");
    nsenter.args(["--pid", "--mount", "--target", &daemon_pid.to_string()]).arg(&program);
    nsenter.args([residents.to_string(), EXECS_PER_SECOND.to_string()]);
    Background::start(&mut nsenter, &program.with_extension("log"))
}

/// Waits until every long-lived process has `arrived`, and returns how many have.
fn await_residents(
    memprofd: &Path,
    daemon: &Daemon,
    residents: usize,
    arrived: fn(&Process) -> bool,
) -> Result<usize> {
    let start = Instant::now();
    let mut pids = HashSet::new();
    while pids.len() < residents && start.elapsed() < DISCOVERY_PATIENCE {
        thread::sleep(Duration::from_millis(500));
        pids.extend(listed_residents(memprofd, daemon)?.filter(arrived).map(|it| it.pid));
    }
    Ok(pids.len())
}

fn listed_residents(memprofd: &Path, daemon: &Daemon) -> Result<impl Iterator<Item = Process>> {
    Ok(status::ask(memprofd, daemon)?.into_iter().filter(|it| it.comm == "resident"))
}

fn execs(fleet: &Background) -> Result<f64> {
    Ok(fleet.output()?.matches("exec\n").count() as f64)
}

fn quarters(history: &[Usage], figure: fn(&Usage) -> f64) -> [Samples; 4] {
    let mut quarters: [Samples; 4] = Default::default();
    for (index, usage) in history.iter().enumerate() {
        quarters[4 * index / history.len()].push(figure(usage));
    }
    quarters
}

/// Reads `90s` or `20m`.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let with_unit = |unit, seconds: u64| {
        Some(seconds * u64::from(text.strip_suffix(unit)?.parse::<u32>().ok()?))
    };
    let seconds = with_unit('s', 1).or_else(|| with_unit('m', 60));
    seconds.map(Duration::from_secs).context("write it like 90s or 20m")
}
