//! Whether `attach --insert` makes the leak its first suspect, and how true the rate is.

use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::SLOW_LEAK;
use super::report::{Process, Report};
use super::service::{Programs, Service};
use crate::bench::Bench;
use crate::bench::samples::Samples;
use crate::bench::table::{Scorecard, Table, Target};
use crate::command::CommandExt;
use crate::insertion;

struct Outcome {
    seconds: f64,
    is_first: bool,
    percent_off: f64,
    true_rate: f64,
    sample_bytes: u64,
    other: Option<String>,
}

pub fn run(
    bench: &Bench,
    programs: &Programs,
    sample: Option<&str>,
    length: Duration,
) -> Result<()> {
    let mut outcomes = Vec::from_iter(programs.names.iter().map(|_| Vec::new()));
    for _ in 0..bench.repeats {
        let (_executables, mut services) = programs.start_all(SLOW_LEAK)?;
        thread::scope(|scope| {
            let start = |service| scope.spawn(move || measure(bench, service, sample, length));
            let threads = Vec::from_iter(services.iter_mut().map(start));
            for (thread, outcomes) in threads.into_iter().zip(&mut outcomes) {
                outcomes.push(thread.join().expect("it does not panic")?);
            }
            anyhow::Ok(())
        })?;
    }

    let mut table = Table::new([
        "Service",
        "First suspect",
        "True KB/s",
        "Rate off by %",
        "Interval, KiB",
        "Command took, s",
        "First other suspect",
    ]);
    let mut scorecard = Scorecard::new();
    for (name, runs) in programs.names.iter().zip(outcomes) {
        let all = |figure: fn(&Outcome) -> f64| Samples::from_iter(runs.iter().map(figure));
        let is_good =
            |it: &&Outcome| it.is_first && it.percent_off.abs() <= 25.0 && it.seconds <= 60.0;
        let errors = Vec::from_iter(runs.iter().map(|it| format!("{:+.0}", it.percent_off)));
        table.row([
            name,
            &format!("{} of {}", runs.iter().filter(|it| it.is_first).count(), runs.len()),
            &all(|it| it.true_rate / 1e3).with_spread(0),
            &errors.join(", "),
            &all(|it| it.sample_bytes as f64 / 1024.0).most(),
            &all(|it| it.seconds).with_spread(0),
            &runs.iter().find_map(|it| it.other.as_deref()).unwrap_or_default(),
        ]);
        scorecard.judge(
            &format!("{name}: runs with the leak first in a minute, and within 25%"),
            runs.iter().filter(is_good).count() as f64,
            0,
            Target::AtLeast(runs.len() as f64),
        );
    }
    println!("\n## Suspects, after {} s of `--insert`\n{table}\n{scorecard}", length.as_secs());
    Ok(())
}

fn measure(
    bench: &Bench,
    service: &mut Service,
    sample: Option<&str>,
    length: Duration,
) -> Result<Outcome> {
    let (name, folder) = (service.name, TempDir::new_in(&bench.scratch)?);
    let (before, start) = (service.progress()?, Instant::now());
    let mut attach = command(bench, service, sample, &folder);
    attach.arg("--duration").arg(format!("{}s", length.as_secs())).capture().context(name)?;
    let seconds = start.elapsed().as_secs_f64();
    let true_rate = service.progress()?.leak_rate_since(before);
    let process = profile(bench, service, &folder).context(name)?;
    let suspects = process.suspects();
    Ok(Outcome {
        seconds,
        is_first: suspects.starts_with_leak(name),
        percent_off: 100.0 * (suspects.leak_rate(name) / true_rate - 1.0),
        true_rate,
        sample_bytes: process.sample_bytes,
        other: suspects.first_other(name),
    })
}

pub fn command(
    bench: &Bench,
    service: &Service,
    sample: Option<&str>,
    folder: &TempDir,
) -> Command {
    let mut attach = insertion::command(&bench.memprofd(), service.pid(), folder.path());
    attach.args(sample.iter().flat_map(|size| ["--sample", size]));
    attach
}

/// Fails unless the profile came from the sampler.
pub fn profile(bench: &Bench, service: &Service, folder: &TempDir) -> Result<Process> {
    let report = Report::read(&bench.memprofd(), folder.path())?;
    let process = report.take(service.pid()).context("no profile")?;
    ensure!(process.source == "shim", "the profile's source is {}", process.source);
    ensure!(process.allocations_per_second() > 0.0, "the sampler saw nothing");
    Ok(process)
}
