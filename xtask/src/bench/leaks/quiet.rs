//! Whether the services raise an alert without their leak.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::alerts::Alerts;
use super::report::Report;
use super::service::Programs;
use crate::bench::Bench;
use crate::bench::table::{Scorecard, Table, Target};
use crate::prometheus::daemon::{Daemon, Reach};
use crate::workspace::Workspace;

const GAP: Duration = Duration::from_secs(30);

/// At how many looks a service had a candidate or a suspect, and the last one.
#[derive(Clone, Default)]
struct Mistakes {
    with_candidate: u32,
    with_suspect: u32,
    last: Option<String>,
}

pub fn run(
    bench: &Bench,
    workspace: &Workspace,
    programs: &Programs,
    length: Duration,
) -> Result<()> {
    let (executables, mut services) = programs.start_all(0.0)?;
    let mut daemon = Daemon::start(&bench.memprofd(), Reach::Folder(executables.path()), &[])?;
    let alerts = Alerts::watch(workspace, &daemon)?;
    alerts.ensure_armed()?;

    let (start, mut looks) = (Instant::now(), 0);
    let mut mistakes = vec![Mistakes::default(); services.len()];
    while start.elapsed() < length {
        thread::sleep(GAP.min(length));
        let report = Report::of_daemon(&bench.memprofd(), &daemon)?;
        looks += 1;
        for (service, mistakes) in services.iter_mut().zip(&mut mistakes) {
            // A service that is idle or unprofiled is quiet for the wrong reason.
            service.progress()?;
            let name = service.name;
            let process = report.process(service.pid());
            let process = process.with_context(|| format!("{name}: no profile"))?;
            let (candidates, suspects) = (process.candidates(), process.suspects());
            mistakes.with_candidate += u32::from(candidates.len() > 0);
            mistakes.with_suspect += u32::from(suspects.len() > 0);
            let first = candidates.first_other(name).or_else(|| suspects.first_other(name));
            mistakes.last = first.or(mistakes.last.take());
        }
    }

    let mut table = Table::new([
        "Service",
        "Looks with a candidate",
        "With a suspect",
        "The last one",
        "Alert pending, s",
        "Firing, s",
    ]);
    let mut alerted = 0;
    for (service, mistakes) in services.iter().zip(mistakes) {
        let firing = alerts.seconds(service.name, "firing")?;
        alerted += u32::from(firing > 0.0);
        table.row([
            &service.name,
            &format!("{} of {looks}", mistakes.with_candidate),
            &mistakes.with_suspect,
            &mistakes.last.unwrap_or_default(),
            &alerts.seconds(service.name, "pending")?,
            &firing,
        ]);
    }
    let mut scorecard = Scorecard::new();
    scorecard.judge("services that raised an alert", alerted.into(), 0, Target::AtMost(0.0));
    println!("\n## No leak, for {} s\n{table}\n{scorecard}", length.as_secs());
    daemon.process.terminate()
}
