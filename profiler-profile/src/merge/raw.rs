//! Merges profiles into a raw profile.

use anyhow::{Result, bail, ensure};
use profiler_memprof::raw::RawProfile;

use super::Inputs;
use super::snapshot::sum_for_llvm;
use crate::export;
use crate::import::{self, FileKind};
use crate::snapshot::View;

const NO_ADDRESSES: &str = "a raw profile holds addresses, which an indexed file no longer has";

/// If all inputs are raw files, they are matched by build id and no binary is needed.
pub fn to_raw(inputs: Inputs) -> Result<RawProfile> {
    if let Some(indexed) = inputs.sources.iter().find(|source| source.kind == FileKind::Indexed) {
        bail!("cannot convert {:?}: {NO_ADDRESSES}", indexed.path);
    }
    if inputs.sources.iter().any(|source| source.kind == FileKind::Snapshot) {
        let sum = sum_for_llvm(inputs)?;
        ensure!(sum.origin.indexed_files == 0, "{NO_ADDRESSES}, and one is in these snapshots");
        return Ok(export::raw_profile(&View::new(&sum)));
    }

    let binaries = Some(inputs.reader.binaries()).filter(|binaries| !binaries.is_empty());
    import::sum_of_raw(&Vec::from_iter(inputs.sources), binaries)
}
