//! Snapshots as people and scripts read them.

mod accesses;
mod json;
mod latest;
mod overview;
mod sites;
mod summary;
mod suspects;
mod text;
mod totals;
mod wording;

use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::Context;
pub use latest::files_under as snapshot_files_under;
pub use sites::{SiteTotals, top_sites};
pub use summary::{Digest, summary};
pub use suspects::{Suspect, suspects};
pub use wording::{bytes, escaped, number};

use crate::output::PprofWriter;
use crate::snapshot::{ColdRule, Snapshot, View};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Totals and the largest contexts, for reading
    #[default]
    Text,
    /// Every context with every frame, for scripts
    Json,
    /// One gzipped pprof profile of all the processes
    Pprof,
}

/// Reports the latest snapshot of each process image at or under `path`, largest first.
pub fn run(
    path: &Path,
    format: Format,
    cold_rule: &dyn Fn(ColdRule) -> ColdRule,
    out: &mut dyn Write,
) -> anyhow::Result<()> {
    let files = latest::snapshots(path)?;
    // One snapshot is in memory at a time.
    let for_each_view = |report: &mut dyn FnMut(&View) -> std::io::Result<()>| {
        files.iter().try_for_each(|file| {
            let mut snapshot = read(file)?;
            snapshot.capture.cold_rule = cold_rule(snapshot.capture.cold_rule);
            anyhow::Ok(report(&View::new(&snapshot))?)
        })
    };
    let mut out = BufWriter::with_capacity(64 << 10, out);
    match format {
        Format::Text => for_each_view(&mut |view| text::write(view, &mut out))?,
        Format::Json => {
            let mut writer = json::JsonWriter::new(&mut out)?;
            for_each_view(&mut |view| writer.add(view))?;
            writer.finish()?;
        }
        Format::Pprof => {
            let mut writer = PprofWriter::new(&mut out);
            for_each_view(&mut |view| writer.add(view))?;
            writer.finish()?;
        }
    }
    Ok(out.flush()?)
}

fn read(file: &Path) -> anyhow::Result<Snapshot> {
    Snapshot::read(file).with_context(|| format!("cannot read {}", wording::path(file)))
}
