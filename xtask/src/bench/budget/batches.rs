//! Runs `batches.c`, and reads its account of its time.

use std::ops::Range;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};

use super::loss::{Control, Work};
use super::stage::Side;
use crate::prometheus::background::Background;

/// All times are seconds.
pub struct Batch {
    pub end: f64,
    pub cpu: f64,
    pub usable: f64,
}

pub fn start(side: &Side, launcher: &[&str], arguments: &[&str]) -> Result<Background> {
    side.compile("batches")?;
    let mut command = side.command(launcher, "batches");
    let mut process = Background::start(command.args(arguments), &side.path("log"))?;
    process.await_line("ready").map(|_| process)
}

/// Ends both copies.
pub fn finish([copy, twin]: [Background; 2]) -> Result<[Vec<Batch>; 2]> {
    let read = |mut process: Background| {
        process.terminate()?;
        let output = process.output()?;
        output.lines().filter_map(|line| line.strip_prefix("batch ")).map(parse).collect()
    };
    let (copy, twin): (Result<_>, Result<_>) = (read(copy), read(twin));
    Ok([copy?, twin?])
}

fn parse(line: &str) -> Result<Batch> {
    let seconds = line.split(' ').map(|ns| ns.parse::<f64>().map(|ns| ns / 1e9));
    match seconds.collect::<Result<Vec<_>, _>>()?[..] {
        [end, cpu, usable] => Ok(Batch { end, cpu, usable }),
        _ => bail!("a batch has three figures, unlike `{line}`"),
    }
}

/// The work of the batches that ended in `span`.
pub fn within(batches: &[Vec<Batch>; 2], span: &Range<f64>) -> [Work; 2] {
    batches.each_ref().map(|batches| {
        let mut work = Work::default();
        for batch in batches.iter().filter(|it| span.contains(&it.end)) {
            work.units.push(batch.usable);
            work.cpu += batch.cpu;
            work.usable += batch.usable;
        }
        work
    })
}

pub fn control(batches: &[Vec<Batch>; 2], span: &Range<f64>) -> Result<Control> {
    let middle = span.start.midpoint(span.end);
    Control::of(within(batches, &(span.start..middle)), within(batches, &(middle..span.end)))
}

/// Sleeps, and returns the span on the fixture's clock.
pub fn let_pass(length: Duration) -> Range<f64> {
    let start = now();
    thread::sleep(length);
    start..now()
}

pub fn now() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a timespec.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}
