//! The latency of a small server under the daemon, beside its twin's.

use std::io;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::in_turn::{self, Asked, Server};
use super::seen::Seen;
use super::stage::Stage;
use crate::bench::samples::Samples;
use crate::bench::table::{Scorecard, Table, Target};
use crate::bench::{Bench, status};

/// Each server gets a request after two of these.
const PAUSE: Duration = Duration::from_micros(600);
const THIS_THREAD: u32 = 0;

/// A thread that runs before all ordinary ones until this is dropped. Its children do not.
struct Urgent(u32);

impl Urgent {
    fn make(thread: u32) -> Result<Self> {
        let urgent = Self(thread);
        urgent.set(libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK, 1).map(|()| urgent)
    }

    fn set(&self, policy: i32, sched_priority: i32) -> Result<()> {
        let parameters = libc::sched_param { sched_priority };
        // SAFETY: the pointer is to a sched_param.
        let result = unsafe { libc::sched_setscheduler(self.0.cast_signed(), policy, &parameters) };
        ensure!(result == 0, "cannot set a real-time priority: {}", io::Error::last_os_error());
        Ok(())
    }
}

impl Drop for Urgent {
    fn drop(&mut self) {
        let _ = self.set(libc::SCHED_OTHER, 0);
    }
}

pub fn run(bench: &Bench) -> Result<()> {
    let [control, early, late] =
        if bench.quick { [1, 2, 1] } else { [15, 120, 60] }.map(Duration::from_secs);
    let stage = Stage::new(bench)?;
    let mut servers = stage.both(|side| Asked::fixture(side, "request"))?;
    // Otherwise the tail is the time slices of whatever else runs here, which hides that of the probes.
    let [copy, twin] = servers.each_ref().map(|it| it.process().pid());
    let _urgent = [Urgent::make(copy)?, Urgent::make(twin)?, Urgent::make(THIS_THREAD)?];
    let mut table = Table::new(["Span", "Server", "Requests", "Mean, µs", "p50", "p99", "p99.9"]);
    // Returns the p99 as a multiple of the twin's.
    let mut measure = |span: String, length| -> Result<f64> {
        let works = in_turn::alternate(&mut servers, length, PAUSE)?;
        let requests = works[0].units.len();
        let [copy, twin] = works.map(|it| Samples::from_iter(it.units.iter().map(|it| it * 1e6)));
        for (name, times) in [("selected", &copy), ("twin", &twin)] {
            let [p50, p99, p999] = [50.0, 99.0, 99.9].map(|it| times.percentile(it));
            let [mean, p50, p99, p999] =
                [times.mean(), p50, p99, p999].map(|it| format!("{it:.1}"));
            table.row([&span, &name, &requests, &mean, &p50, &p99, &p999]);
        }
        Ok(copy.percentile(99.0) / twin.percentile(99.0))
    };

    measure(format!("{control:?} with no daemon"), control)?;
    let daemon = stage.start_daemon()?;
    measure(format!("the first {early:?}"), early)?;
    let processes = status::ask(&stage.memprofd, &daemon)?;
    let early_windows: u64 = processes.iter().filter_map(|it| it.windows).sum();
    let late_ratio = measure(format!("the next {late:?}"), late)?;
    let seen = Seen::by(daemon, &stage)?;

    let mut card = Scorecard::new();
    let figure = format!("p99 after {early:?}, as a multiple of the twin's");
    card.judge(&figure, late_ratio, 2, Target::AtMost(1.5));
    // A daemon that sees nothing is cheap for the wrong reason.
    card.judge("allocations profiled", seen.allocations() as f64, 0, Target::AtLeast(1.0));
    println!("\n## A server with 200 pairs a request, and its twin\n{table}\n{card}");
    println!(
        "\nWindows: {early_windows} in the first span, {} in all. Contexts: {}. At the end: {}.",
        seen.windows().unwrap_or(0),
        seen.profile.contexts(),
        seen.states()
    );
    Ok(())
}
