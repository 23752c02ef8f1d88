//! Predicts which of a profile's contexts clang would match to a build's calls to `operator new`.

mod build;
mod hints;
mod mismatch;
mod records;
mod summary;

use std::io::Write;

use anyhow::Result;
pub use records::RecordIndex;
use rustc_hash::FxHashSet;

pub use self::build::{Build, CallSite};
use crate::import::Reader;

/// Writes each match, then the hints in the reader's binaries, then a summary.
///
/// Returns the share of the bytes that matched. `dropped_bytes` were left out of the profile, and
/// count as unmatched.
pub fn run(
    index: &RecordIndex,
    dropped_bytes: u64,
    reader: &mut Reader,
    out: &mut impl Write,
) -> Result<f64> {
    let build = Build::read(reader, &index.allocating_functions())?;
    let mut printed = FxHashSet::default();
    for site in build.matchable_news() {
        let (frames, matches) = index.matches(&site.chain);
        for found in matches.filter(|found| printed.insert((found.id, frames))) {
            writeln!(
                out,
                "MemProf {} context with id {} has total profiled size {} is matched with {frames} frames",
                found.class.name(),
                found.id,
                found.bytes,
            )?;
        }
    }
    hints::write(&build, out)?;
    let matched = printed.into_iter().map(|(id, _)| id).collect();
    Ok(summary::write(index, &matched, dropped_bytes, &build, out)?)
}
