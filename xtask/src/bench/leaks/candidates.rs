//! How soon the default daemon makes the leak its first candidate. One daemon has all the services.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::alerts::Alerts;
use super::report::Report;
use super::service::{Programs, Service};
use crate::bench::Bench;
use crate::bench::table::{Scorecard, Table, Target};
use crate::prometheus::daemon::{Daemon, Reach};
use crate::workspace::Workspace;

/// How often the profiles are read within the time limit.
const LOOKS: u32 = 20;
const MIN_GAP: Duration = Duration::from_secs(4);

/// When the leak came first, and at how many looks from then on it was.
#[derive(Clone, Copy, Default)]
struct History {
    first: Option<Duration>,
    looks_first: u32,
    looks_since: u32,
}

pub fn run(
    bench: &Bench,
    workspace: &Workspace,
    programs: &Programs,
    leak_rate: f64,
    limit: Duration,
    length: Duration,
) -> Result<()> {
    let (executables, mut services) = programs.start_all(leak_rate)?;
    let before = services.iter_mut().map(Service::progress).collect::<Result<Vec<_>>>()?;
    let start = Instant::now();
    let mut daemon = Daemon::start(&bench.memprofd(), Reach::Folder(executables.path()), &[])?;
    let alerts = Alerts::watch(workspace, &daemon)?;

    let mut histories = vec![History::default(); services.len()];
    let report = loop {
        thread::sleep(MIN_GAP.max(limit / LOOKS).min(length));
        let report = Report::of_daemon(&bench.memprofd(), &daemon)?;
        let elapsed = start.elapsed();
        for (service, history) in services.iter().zip(&mut histories) {
            let process = report.process(service.pid());
            let is_first = process.is_some_and(|it| it.candidates().starts_with_leak(service.name));
            history.first = history.first.or(is_first.then_some(elapsed));
            history.looks_first += u32::from(is_first);
            history.looks_since += u32::from(history.first.is_some());
        }
        if elapsed >= length {
            break report;
        }
    };

    let mut table = Table::new([
        "Service",
        "Mode",
        "Allocations a second",
        "% of a CPU",
        "First candidate after, s",
        "First since then",
        "Estimated KB/s",
        "True KB/s",
        "Candidates",
        "First other",
        "Alert pending, firing, s",
    ]);
    for ((service, history), before) in services.iter_mut().zip(&histories).zip(before) {
        let (name, after) = (service.name, service.progress()?);
        let process =
            report.process(service.pid()).with_context(|| format!("{name}: no profile"))?;
        let candidates = process.candidates();
        table.row([
            &name,
            &process.mode,
            &format!("{:.0}", process.allocations_per_second()),
            &format!("{:.1}", 100.0 * after.cpu_share_since(before)),
            &history.first.map_or("never".into(), |it| it.as_secs().to_string()),
            &format!("{} of {} looks", history.looks_first, history.looks_since),
            &format!("{:.0}", candidates.leak_rate(name) / 1e3),
            &format!("{:.0}", after.leak_rate_since(before) / 1e3),
            &candidates.len(),
            &candidates.first_other(name).unwrap_or_default(),
            &format!("{}, {}", alerts.seconds(name, "pending")?, alerts.seconds(name, "firing")?),
        ]);
    }
    let in_time = histories.iter().filter(|it| it.first.is_some_and(|it| it <= limit)).count();
    let mut scorecard = Scorecard::new();
    let figure = format!("services whose leak came first within {} s", limit.as_secs());
    let seven_in_eight = (7 * services.len()).div_ceil(8);
    scorecard.judge(&figure, in_time as f64, 0, Target::AtLeast(seven_in_eight as f64));
    println!("\n## Candidates, with a leak of {} KB/s\n{table}\n{scorecard}", leak_rate / 1e3);
    daemon.process.terminate()
}
