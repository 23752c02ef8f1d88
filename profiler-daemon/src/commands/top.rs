//! `memprofd top`

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use profiler_capture::Policy;
use profiler_profile::report::Measure;
use profiler_profile::snapshot::WrapperNames;
use profiler_profile::symbolize::Symbolizer;

use super::options::{AccessOptions, CaptureOptions, DaemonAddress};
use crate::top::{self, Feed, OwnSession};
use crate::units;

const MIN_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Arguments {
    /// Show only these processes; top probes them itself unless the daemon does [default: the daemon's processes]
    #[arg(value_name = "PID", value_parser = clap::value_parser!(u32).range(1..))]
    pids: Vec<u32>,
    /// The measure to sort by at the start
    #[arg(long, value_name = "MEASURE", default_value = "live")]
    sort: Measure,
    /// The time between readings; a large heap is read less often
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = units::duration)]
    interval: Duration,
    /// The share of its usable time that a process may lose to top's own probes
    #[arg(long, value_name = "PERCENT", default_value = "10%", value_parser = units::share)]
    budget: f64,
    /// Look for debug files here too
    #[arg(long, value_name = "DIR")]
    debug_dir: Vec<PathBuf>,
    #[command(flatten)]
    wrappers: WrapperNames,
    #[command(flatten)]
    daemon: DaemonAddress,
    #[command(flatten)]
    access: AccessOptions,
    #[command(flatten)]
    capture: CaptureOptions,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments {
        mut pids,
        sort,
        interval,
        budget,
        debug_dir,
        wrappers,
        daemon,
        access,
        capture,
    } = arguments;
    top::check_terminal()?;
    ensure!(interval >= MIN_INTERVAL, "--interval must be at least {MIN_INTERVAL:?}");
    ensure!(!pids.contains(&std::process::id()), "memprofd cannot profile itself");
    pids.sort_unstable();
    pids.dedup();
    let only = (pids.len() == 1).then(|| pids[0]);
    match Feed::daemon(&daemon.runtime_dir, &pids) {
        Ok(feed) => top::run(feed, only, sort, interval, wrappers),
        Err(error) if pids.is_empty() => Err(error).context("without a PID, top shows the daemon"),
        Err(_) => {
            let policy = Policy { budget: Some(budget), config: access.config() };
            let session = OwnSession::start(&pids, policy, capture.get(&debug_dir))?;
            let feed = Feed::own(session.requests.clone(), Symbolizer::new(debug_dir));
            top::run(feed, only, sort, interval, wrappers)
        }
    }
}
