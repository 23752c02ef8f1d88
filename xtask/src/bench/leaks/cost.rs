//! What `attach --insert` costs. Two copies run flat out at once on one CPU, so that both meet the
//! same noise. Their layouts make one faster for life, so they are compared before the insertion too.

use std::time::Duration;
use std::{mem, thread};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::insert;
use super::service::{Name, Programs, Service};
use crate::bench::Bench;
use crate::bench::cpus::Cpus;
use crate::bench::samples::Samples;
use crate::bench::table::{Scorecard, Table, Target};
use crate::insertion;
use crate::prometheus::background::Background;

/// Lets the sampling interval adapt.
const SETTLING: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Cost {
    percent_attached: Samples,
    percent_asleep: Samples,
    /// The same figure for two periods without memprofd.
    percent_noise: Samples,
    million_allocations_per_second: Samples,
    interval_kib: Samples,
}

pub fn run(
    bench: &Bench,
    programs: &Programs,
    sample: Option<&str>,
    length: Duration,
) -> Result<()> {
    let mut table = Table::new([
        "Service",
        "Million allocations a second",
        "Interval, KiB",
        "% slower",
        "After memprofd has left",
        "Before it came",
    ]);
    let mut scorecard = Scorecard::new();
    for &name in &programs.names {
        let mut cost = Cost::default();
        for _ in 0..bench.repeats {
            cost.measure(bench, programs, name, sample, length).context(name)?;
        }
        table.row([
            &name,
            &format!("{:.1}", cost.million_allocations_per_second.median()),
            &cost.interval_kib.most(),
            &cost.percent_attached.with_spread(1),
            &cost.percent_asleep.with_spread(1),
            &cost.percent_noise.with_spread(1),
        ]);
        let slower = cost.percent_attached.median();
        scorecard.judge(&format!("{name}: percent slower"), slower, 1, Target::AtMost(2.0));
    }
    println!("\n## `--insert`, beside a twin\n{table}\n{scorecard}");
    Ok(())
}

impl Cost {
    fn measure(
        &mut self,
        bench: &Bench,
        programs: &Programs,
        name: Name,
        sample: Option<&str>,
        length: Duration,
    ) -> Result<()> {
        let (cpus, folder) = (Cpus::claim()?, TempDir::new_in(&bench.scratch)?);
        cpus.elsewhere(|| {
            let mut twin = programs.start_flat_out(name, cpus.work)?;
            let mut ours = programs.start_flat_out(name, cpus.work)?;
            // The older copy warms up sooner, so the two change places from run to run.
            if self.percent_attached.count() % 2 == 1 {
                mem::swap(&mut twin, &mut ours);
            }
            thread::sleep(length / 4);
            let early = ratio(&mut twin, &mut ours, length / 4)?;
            let late = ratio(&mut twin, &mut ours, length / 4)?;
            let percent = |ratio: f64| 100.0 * (ratio / early.midpoint(late) - 1.0);
            self.percent_noise.push(100.0 * (late / early - 1.0));

            let mut command = insert::command(bench, &ours, sample, &folder);
            let mut attach = Background::start(&mut command, &bench.scratch.path().join("log"))?;
            attach.await_line(insertion::ATTACHED)?;
            thread::sleep(SETTLING);
            self.percent_attached.push(percent(ratio(&mut twin, &mut ours, length)?));
            ensure!(attach.is_running()?, "memprofd left early:\n{}", attach.output()?);
            attach.terminate()?;
            self.percent_asleep.push(percent(ratio(&mut twin, &mut ours, length / 4)?));

            let profile = insert::profile(bench, &ours, &folder)?;
            self.million_allocations_per_second.push(profile.allocations_per_second() / 1e6);
            self.interval_kib.push(profile.sample_bytes as f64 / 1024.0);
            Ok(())
        })
    }
}

/// The CPU time that `ours` takes for an order, over that of `twin`.
fn ratio(twin: &mut Service, ours: &mut Service, length: Duration) -> Result<f64> {
    let start = [twin.progress()?, ours.progress()?];
    thread::sleep(length);
    let twin = twin.progress()?.orders_per_cpu_second_since(start[0]);
    Ok(twin / ours.progress()?.orders_per_cpu_second_since(start[1]))
}
