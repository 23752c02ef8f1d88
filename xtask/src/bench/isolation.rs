//! Whether snapshots of one very large heap disturb the daemon's other processes.
//!
//! One process holds the blocks. A second allocates steadily, and must lose no event. A third turns
//! busy, and measures how long the daemon takes to cut its probes off.

use std::path::PathBuf;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;

use super::Bench;
use super::samples::Samples;
use super::table::{Scorecard, Table, Target};
use crate::command::CommandExt;
use crate::fixtures;
use crate::prometheus::background::{Background, eventually};
use crate::prometheus::daemon::{Daemon, Reach};

/// Allocations a second. Each copies 16 KiB of stack, so they fill the ring in about a quarter of
/// a second.
const STEADY_RATE: u32 = 4000;

/// A daemon that selects only the processes of `neighbours.c`.
struct Host<'a> {
    bench: &'a Bench,
    program: PathBuf,
    daemon: Daemon,
}

/// How long the calls of a process that turned busy kept trapping.
#[derive(Default)]
struct CutOffs {
    wall_ms: Samples,
    cpu_ms: Samples,
}

impl CutOffs {
    fn measure(&mut self, mut burst: Background) -> Result<()> {
        signal(&burst);
        burst.await_line("done")?;
        let printed = burst.output()?;
        self.wall_ms.push(fixtures::figure(&printed, "trapped_ms")?);
        self.cpu_ms.push(fixtures::figure(&printed, "trapped_cpu_ms")?);
        Ok(())
    }
}

pub fn run(bench: &Bench) -> Result<()> {
    let blocks: u64 = if bench.quick { 1_000_000 } else { 10_000_000 };
    let host = Host::start(bench)?;
    // An exact attach lifts a process's budget, so the daemon tracks every block.
    let mut large = host.start_probed(&["hold", &blocks.to_string()])?;
    let _large_attach = host.attach_exact(&large, "large")?;
    signal(&large);
    large.await_line("holding")?;
    let mut steady = host.start_probed(&["steady", &STEADY_RATE.to_string()])?;
    let steady_attach = host.attach_exact(&steady, "steady")?;
    signal(&steady);

    let (folder, first_time) = host.snapshot(&large)?;
    let live_blocks = number(&host.report(folder)?, "live_count")?;
    let mut snapshot_ms = Samples::default();
    let [mut alone, mut beside]: [CutOffs; 2] = Default::default();
    let rounds = 4 * bench.repeats;
    for round in 0..rounds {
        // Each burst is a new process, which has its whole budget left.
        alone.measure(host.start_probed(&["burst"])?)?;
        let burst = host.start_probed(&["burst"])?;
        let (_, time) = thread::scope(|scope| {
            let snapshot = scope.spawn(|| host.snapshot(&large));
            // The rounds spread their bursts evenly over the time that a snapshot takes.
            thread::sleep(first_time * round / rounds);
            beside.measure(burst)?;
            snapshot.join().map_err(|_| anyhow!("the snapshot's thread panicked"))?
        })?;
        snapshot_ms.push(time.as_secs_f64() * 1e3);
    }

    signal(&steady);
    steady.await_line("done")?;
    steady_attach.stop()?;
    let made: f64 = fixtures::figure(&steady.output()?, "site site_steady")?;
    let profile = host.report(bench.scratch.path().join("steady"))?;
    let (seen, lost) = (number(&profile, "alloc_count")?, number(&profile, "lost_events")?);

    let mut table =
        Table::new(["A process turns busy", "ms until its cut-off", "ms of its CPU time"]);
    for (name, it) in [("with no snapshot running", &alone), ("during a snapshot", &beside)] {
        table.row([&name, &it.wall_ms.with_spread(0), &it.cpu_ms.with_spread(0)]);
    }
    let delay = beside.wall_ms.most() - alone.wall_ms.median();
    let mut scorecard = Scorecard::new();
    for (figure, measured, target) in [
        ("live blocks in the snapshot", live_blocks, Target::AtLeast(blocks as f64)),
        ("events that the steady process lost", lost, Target::AtMost(0.0)),
        ("error in its count of allocations", (seen - made).abs(), Target::AtMost(0.0)),
        ("ms of the longest delay of a cut-off", delay, Target::AtMost(100.0)),
    ] {
        scorecard.judge(figure, measured, 0, target);
    }
    println!(
        "\n## Beside {rounds} snapshots of {blocks} live blocks\n\n\
         A snapshot took {} ms. The steady process made {made} allocations.\n{table}\n{scorecard}",
        snapshot_ms.with_spread(0)
    );
    Ok(())
}

impl<'a> Host<'a> {
    fn start(bench: &'a Bench) -> Result<Self> {
        let program = bench.scratch.path().join("neighbours");
        fixtures::compile("gcc", "neighbours.c", &program).run()?;
        // Only a process's own budget is to cut it off.
        let flags = ["--host-budget", "100%", "--interval", "1h"];
        let daemon =
            Daemon::start(&bench.binaries.join("memprofd"), Reach::Program(&program), &flags)?;
        Ok(Self { bench, program, daemon })
    }

    fn memprofd(&self) -> Command {
        Command::new(self.bench.binaries.join("memprofd"))
    }

    fn client(&self, command: &str, process: &Background) -> Command {
        let mut client = self.memprofd();
        client
            .args([command, &process.pid().to_string(), "--runtime-dir"])
            .arg(&self.daemon.runtime_dir);
        client
    }

    /// Starts the fixture in a role, and returns once the daemon probes it.
    fn start_probed(&self, role: &[&str]) -> Result<Background> {
        let log = self.bench.scratch.path().join(format!("{}.log", role[0]));
        let mut process = Background::start(Command::new(&self.program).args(role), &log)?;
        process.await_line("ready")?;
        eventually(|| {
            let status = only_process(self.client("status", &process))?;
            ensure!(status["state"] == "probed", "not probed: {status}");
            Ok(())
        })?;
        Ok(process)
    }

    /// The attach writes its profile to the scratch folder `name` when it is stopped.
    fn attach_exact(&self, process: &Background, name: &str) -> Result<Background> {
        let folder = self.bench.scratch.path().join(name);
        let mut attach = self.client("attach", process);
        attach.args(["--exact", "-o"]).arg(&folder);
        let mut attach = Background::start(&mut attach, &folder.with_extension("attach.log"))?;
        attach.await_line("through the daemon")?;
        Ok(attach)
    }

    /// Returns the snapshot's folder, and how long it took.
    fn snapshot(&self, process: &Background) -> Result<(PathBuf, Duration)> {
        let start = Instant::now();
        let folder = self.client("snapshot", process).capture()?.stdout;
        Ok((folder.into(), start.elapsed()))
    }

    fn report(&self, folder: PathBuf) -> Result<Value> {
        let mut report = self.memprofd();
        report.arg("report").arg(folder);
        only_process(report)
    }
}

/// Runs `status` or `report` for one process, and returns that process's JSON.
fn only_process(mut command: Command) -> Result<Value> {
    let json: Value = serde_json::from_str(&command.args(["--format", "json"]).capture()?.stdout)?;
    json.pointer("/processes/0").cloned().with_context(|| format!("no process in {json}"))
}

fn number(process: &Value, key: &str) -> Result<f64> {
    process[key].as_f64().with_context(|| format!("memprofd's JSON has no number `{key}`"))
}

/// Tells the fixture to go on to its next step.
fn signal(process: &Background) {
    // SAFETY: kill takes no pointer, and the pid is ours until we have waited for it.
    unsafe { libc::kill(process.pid().cast_signed(), libc::SIGUSR1) };
}
