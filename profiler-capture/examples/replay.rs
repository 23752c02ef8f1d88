//! Usage: replay EVENTS SNAPSHOT. Writes the last snapshot of a run whose events were saved.

use std::fs::File;
use std::io::BufReader;

use anyhow::{Context, Result, bail};

fn main() -> Result<()> {
    let [_, events, output] = &Vec::from_iter(std::env::args_os())[..] else {
        bail!("usage: replay EVENTS SNAPSHOT");
    };
    let replayed = File::open(events)
        .map_err(Into::into)
        .and_then(|file| profiler_capture::replay(BufReader::new(file)));
    let mut snapshots = replayed.with_context(|| format!("cannot replay {events:?}"))?;
    Ok(snapshots.pop().context("the run took no snapshot")?.write_to(File::create(output)?)?)
}
