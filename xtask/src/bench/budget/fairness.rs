//! Whether one process keeps its share of the probes when others ask for many.

use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::rated;
use super::stage::Stage;
use crate::bench::Bench;
use crate::bench::status::{self, Process};
use crate::bench::table::{Scorecard, Table, Target};
use crate::command::CommandExt;
use crate::prometheus::background::{Background, eventually};
use crate::prometheus::daemon::{Daemon, Reach};

const BUSY_PAIRS_A_SECOND: u32 = 200_000;
const LEAKS_A_SECOND: u32 = 20;
const ATTACHED: usize = 4;
const SPANS: u32 = 3;
const POLL: Duration = Duration::from_millis(500);

pub fn run(bench: &Bench) -> Result<()> {
    let mut card = Scorecard::new();
    leaker_through_attach(bench, &mut card)?;
    let table = busy_among_quiet(bench, &mut card)?;
    println!("\n## Fairness: one busy process among quiet ones, and a leaker\n{table}\n{card}");
    Ok(())
}

fn leaker_through_attach(bench: &Bench, card: &mut Scorecard) -> Result<()> {
    let (attach_seconds, after_seconds) = if bench.quick { (2, 1) } else { (25, 20) };
    let stage = unpinned_stage(bench)?;
    let leaker = rated::start(&stage.selected, 1, "leaks", LEAKS_A_SECOND)?.remove(0);
    let busy = rated::start(&stage.selected, ATTACHED, "pairs", BUSY_PAIRS_A_SECOND)?;
    let daemon = Daemon::start(&stage.memprofd, Reach::Folder(&stage.selected.folder), &[])?;
    let look = || status_of(&stage, &daemon, &leaker)?.context("the leaker is not in the status");
    eventually(|| {
        ensure!(look()?.is_profiled(), "the leaker has no profile");
        Ok(())
    })?;

    let mut attach = Command::new(&stage.memprofd);
    attach.arg("attach").args(busy.iter().map(|it| it.pid().to_string()));
    attach.args(["--duration", &format!("{attach_seconds}s"), "-o"]);
    attach.arg(stage.selected.path("out")).arg("--runtime-dir").arg(&daemon.runtime_dir);
    let mut looks = Vec::new();
    let mut watch_while = |goes_on: &dyn Fn() -> bool| -> Result<()> {
        while goes_on() {
            thread::sleep(POLL);
            looks.push(look()?.is_probed());
        }
        Ok(())
    };
    thread::scope(|scope| {
        let attach = scope.spawn(|| attach.capture());
        watch_while(&|| !attach.is_finished())?;
        attach.join().expect("running attach does not panic")
    })?;
    let ended = Instant::now();
    watch_while(&|| ended.elapsed().as_secs() < after_seconds)?;

    let span = format!("an attach of {attach_seconds} s and {after_seconds} s more");
    let probed = 100.0 * looks.iter().filter(|&&it| it).count() as f64 / looks.len() as f64;
    let figure = format!("the leaker: percent of the time probed, through {span}");
    card.judge(&figure, probed, 0, Target::AtLeast(100.0));
    let windows = look()?.windows.context("the leaker is skipped")?;
    card.judge("the leaker: windows", windows as f64, 0, Target::AtMost(1.0));
    daemon.process.stop()
}

fn busy_among_quiet(bench: &Bench, card: &mut Scorecard) -> Result<Table<5>> {
    let (quiet, seconds) = if bench.quick { (40, 1) } else { (400, 30) };
    let stage = unpinned_stage(bench)?;
    let _quiet = rated::start(&stage.selected, quiet, "pairs", 1)?;
    let mut busy = rated::start(&stage.selected, 1, "pairs", BUSY_PAIRS_A_SECOND)?.remove(0);
    busy.await_line("made")?;
    let daemon = Daemon::start(&stage.memprofd, Reach::Folder(&stage.selected.folder), &[])?;

    let mut table = Table::new(["Until second", "Windows", "Counted", "Made", "Percent counted"]);
    let mut before = [0.0, 0.0, rated::made(&busy)? as f64];
    let mut fewest_windows = f64::INFINITY;
    for span in 1..=SPANS {
        thread::sleep(Duration::from_secs(seconds.into()));
        let process = status_of(&stage, &daemon, &busy)?;
        let (windows, counted) = process.map_or((None, None), |it| (it.windows, it.alloc_count));
        let now = [windows.unwrap_or(0), counted.unwrap_or(0), rated::made(&busy)?];
        let now = now.map(|it| it as f64);
        let [windows, counted, made] = [0, 1, 2].map(|it| now[it] - before[it]);
        let percent = format!("{:.0}", 100.0 * counted / made);
        table.row([&(span * seconds), &windows, &counted, &made, &percent]);
        (before, fewest_windows) = (now, fewest_windows.min(windows));
    }
    let figure = format!("busy among {quiet} quiet: fewest windows in {seconds} s");
    card.judge(&figure, fewest_windows, 0, Target::AtLeast(1.0));
    daemon.process.stop()?;
    Ok(table)
}

/// Nothing here is timed, and a process that waits for a CPU would earn less budget.
fn unpinned_stage(bench: &Bench) -> Result<Stage> {
    let stage = Stage::new(bench)?;
    stage.cpus.release()?;
    stage.selected.compile("rated").map(|()| stage)
}

fn status_of(stage: &Stage, daemon: &Daemon, process: &Background) -> Result<Option<Process>> {
    Ok(status::ask(&stage.memprofd, daemon)?.into_iter().find(|it| it.pid == process.pid()))
}
