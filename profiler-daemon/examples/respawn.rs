//! Usage: respawn SNAPSHOT COPY... Copies a snapshot as if each copy came from another host.

use std::fs::File;

use anyhow::{Context, Result};
use profiler_profile::snapshot::Snapshot;

fn main() -> Result<()> {
    let mut paths = std::env::args().skip(1);
    let mut snapshot = Snapshot::read(paths.next().context("no snapshot is named")?.as_ref())?;
    for copy in paths {
        let file = File::create(&copy)?;
        snapshot.process.boot_id = copy;
        snapshot.write_to(file)?;
    }
    Ok(())
}
