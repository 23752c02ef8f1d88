//! Whether a daemon that starts a minute after a program reports the heap from that program's start.

use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;

use super::Bench;
use super::table::{Scorecard, Table, Target};
use crate::command::CommandExt;
use crate::fixtures;
use crate::prometheus::background::{Background, eventually};

const SITES: [&str; 3] = ["site_small", "site_large", "site_grown"];
const COPIES: usize = 20;

pub fn run(bench: &Bench) -> Result<()> {
    let (scratch, shim) = (bench.scratch.path(), bench.shim()?);
    let program = scratch.join("early_heap");
    fixtures::compile("gcc", "early_heap.c", &program).run()?;
    let start = |index| {
        let (mut command, log) =
            (Command::new(&program), scratch.join(format!("early-{index}.log")));
        let mut copy =
            Background::start_with_input(command.env("LD_PRELOAD", &shim), Stdio::piped(), &log)?;
        copy.await_line("ready").map(|_| copy)
    };
    let copies = (0..COPIES).map(start).collect::<Result<Vec<_>>>()?;
    std::thread::sleep(Duration::from_secs(if bench.quick { 1 } else { 60 }));

    let memprofd = |words: &[&str]| {
        let mut command = Command::new(bench.memprofd());
        command.args(words).arg("--runtime-dir").arg(scratch.join("late-run"));
        command
    };
    let mut daemon = memprofd(&["daemon", "--listen", "127.0.0.1:0"]);
    daemon.arg("--exe").arg(&program).arg("--state-dir").arg(scratch.join("late-state"));
    let daemon = Background::start(&mut daemon, &scratch.join("late.log"))?;
    let mut by_site = SITES.map(|_| Vec::new());
    for copy in &copies {
        let folder =
            eventually(|| memprofd(&["snapshot", &copy.pid().to_string()]).capture())?.stdout;
        let json = Command::new(bench.memprofd())
            .args(["report", "--format", "json", &folder])
            .capture()?;
        let report: Value = serde_json::from_str(&json.stdout)?;
        for (site, all) in SITES.iter().zip(&mut by_site) {
            let ledger = copy.output()?;
            let truth: f64 = ledger
                .lines()
                .find(|it| it.contains(site))
                .and_then(|it| it.rsplit(' ').next())
                .context("no ledger")?
                .parse()?;
            let contexts = report["processes"][0]["contexts"].as_array().context("no contexts")?;
            let context =
                contexts.iter().find(|it| it["frames"][0]["function"] == *site).context(*site)?;
            let figures = [&context["live_bytes"], &context["error"]["live_bytes"]];
            all.push(figures.map(|it| it.as_f64().unwrap_or(0.0) / truth));
        }
    }
    daemon.stop()?;

    let mut table = Table::new([
        "Site",
        "Mean share of its true live bytes",
        "Mean margin, %",
        "Within the margin",
    ]);
    let holds = |it: &&[f64; 2]| (it[0] - 1.0).abs() <= it[1];
    for (site, all) in SITES.iter().zip(&by_site) {
        let [share, margin] =
            [0, 1].map(|index| all.iter().map(|it| it[index]).sum::<f64>() / COPIES as f64);
        table.row([
            site,
            &format!("{share:.3}"),
            &format!("{:.1}", 100.0 * margin),
            &format!("{} of {COPIES}", all.iter().filter(holds).count()),
        ]);
    }
    let (mut scorecard, held) = (Scorecard::new(), by_site.iter().flatten().filter(holds).count());
    // Margins of 95% fall below this share in one run of a hundred.
    scorecard.judge(
        "percent of the sites within their margin",
        100.0 * held as f64 / (COPIES * SITES.len()) as f64,
        0,
        Target::AtLeast(88.0),
    );
    println!("\n## A daemon that starts a minute late\n{table}\n{scorecard}");
    Ok(())
}
