//! `memprofd top`

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::options::{AccessOptions, DaemonAddress, EngineOptions};
use crate::top::{self, Probing, Source};
use crate::units;
use profiler_capture::governor::Policy;
use profiler_profile::report::Measure;
use profiler_profile::symbolize::Symbolizer;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Arguments {
    /// Only these processes, which are probed here unless the daemon has them [default: the daemon's]
    #[arg(value_name = "PID", value_parser = clap::value_parser!(u32).range(1..))]
    pids: Vec<u32>,
    /// The order at the start
    #[arg(long, value_name = "MEASURE", default_value = "live")]
    sort: Measure,
    /// The time between readings; a large heap is read less often
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = units::duration)]
    interval: Duration,
    /// The share of its wall time that a process may lose to probes that top sets
    #[arg(long, value_name = "PERCENT", default_value = "10%", value_parser = units::share)]
    budget: f64,
    /// Look for debug files here too
    #[arg(long, value_name = "DIR")]
    debug_dir: Vec<PathBuf>,
    #[command(flatten)]
    daemon: DaemonAddress,
    #[command(flatten)]
    access: AccessOptions,
    #[command(flatten)]
    engine: EngineOptions,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments { mut pids, sort, interval, budget, debug_dir, daemon, access, engine } =
        arguments;
    top::check_terminal()?;
    ensure!(interval >= SHORTEST_INTERVAL, "--interval must be at least {SHORTEST_INTERVAL:?}");
    ensure!(!pids.contains(&std::process::id()), "memprofd cannot profile itself");
    pids.sort_unstable();
    pids.dedup();
    let only = (pids.len() == 1).then(|| pids[0]);
    match Source::daemon(&daemon.runtime_dir, &pids) {
        Ok(source) => top::run(source, only, sort, interval),
        Err(error) if pids.is_empty() => Err(error).context("without a PID, top shows the daemon"),
        Err(_) => {
            let policy = Policy { budget: Some(budget), method: access.method() };
            let probing = Probing::start(&pids, policy, engine.get(&debug_dir))?;
            top::run(
                Source::own(probing.reader(), Symbolizer::new(debug_dir)),
                only,
                sort,
                interval,
            )
        }
    }
}
