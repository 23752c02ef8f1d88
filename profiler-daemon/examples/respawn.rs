//! Usage: respawn SNAPSHOT COPY... Copies a snapshot as if each copy came from another host.
//!
//! A copy that is named `merged.evidence` lists as many recordings as the daemon would ever keep.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};
use profiler_profile::snapshot::{ImageId, RecordingId, Snapshot};

const LISTED_RECORDINGS: u32 = 10_000;

fn main() -> Result<()> {
    let mut paths = std::env::args().skip(1);
    let mut snapshot = Snapshot::read(paths.next().context("no snapshot is named")?.as_ref())?;
    let own = snapshot.recordings().remove(0);
    for copy in paths {
        let boot_id = &blake3::hash(copy.as_bytes()).to_hex()[..36];
        snapshot.process.boot_id = boot_id.into();
        if copy.ends_with("/merged.evidence") {
            fs::create_dir_all(Path::new(&copy).with_file_name(""))?;
            let image = |pid| ImageId { pid, boot_id: boot_id.into(), ..own.image };
            let recording = |pid| RecordingId { image: image(pid), ..own };
            snapshot.origin.recordings = (0..LISTED_RECORDINGS).map(recording).collect();
        }
        snapshot.write_to(File::create(&copy)?)?;
    }
    Ok(())
}
