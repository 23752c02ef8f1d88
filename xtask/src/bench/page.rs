//! The HTML report of a large, real profile: how long it takes to write, to open and to search.

use std::fs;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};

use super::Bench;
use super::samples::Samples;
use super::table::{Scorecard, Table, Target};
use crate::browser::Browser;
use crate::command::CommandExt;
use crate::fixtures::{self, Workload};

const COUNT: &str =
    "Number(document.getElementById('context-count').textContent.replace(/,/g, ''))";
const SEARCH: &str = "new Promise(drawn => {
    const search = document.getElementById('search');
    search.value = 'a';
    search.dispatchEvent(new Event('input'));
    requestAnimationFrame(() => setTimeout(drawn));
})";

pub fn run(bench: &Bench) -> Result<()> {
    let memprofd = || Command::new(bench.binaries.join("memprofd"));
    let [profiles, page] = ["page-profiles", "page.html"].map(|it| bench.scratch.path().join(it));
    let mut record = memprofd();
    record.args(["record", "-o"]).arg(&profiles).arg("--");
    fixtures::wrap(record, &Workload::clang().command()).capture()?;

    let mut report = memprofd();
    report
        .args(["report", "--format", "html", "--sort", "allocated", "-o"])
        .arg(&page)
        .arg(&profiles);
    let [mut writing, mut opening, mut searching]: [Samples; 3] = Default::default();
    let mut contexts = 0.0;
    for _ in 0..bench.repeats {
        writing.push(seconds(|| report.run())?);
        // A new one each time, so that nothing is cached.
        let mut browser = Browser::start()?;
        opening.push(seconds(|| browser.open(&page, ""))?);
        contexts = browser.evaluate(COUNT)?.as_f64().context("the page counts no contexts")?;
        searching.push(seconds(|| browser.evaluate(SEARCH).map(drop))?);
    }

    let mut table =
        Table::new(["Profile", "Contexts", "MB", "Seconds to write", "To open", "To search"]);
    let megabytes = format!("{:.1}", fs::metadata(&page)?.len() as f64 / 1e6);
    let [write, open, search] = [&writing, &opening, &searching].map(|it| it.with_spread(2));
    table.row([&"clang", &contexts, &megabytes, &write, &open, &search]);
    let mut scorecard = Scorecard::new();
    scorecard.judge("contexts", contexts, 0, Target::AtLeast(50_000.0));
    scorecard.judge("seconds until the page is drawn", opening.median(), 2, Target::AtMost(2.0));
    println!("\n## The HTML report\n{table}\n{scorecard}");
    Ok(())
}

fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}
