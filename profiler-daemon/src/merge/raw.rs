//! The sum as a raw profile.

use anyhow::{Context, Result, bail, ensure};
use profiler_memprof::raw::{self, RawProfile};

use super::{Inputs, to_snapshot};
use crate::input::{self, Kind};
use crate::output;
use crate::snapshot::View;

const NO_ADDRESSES: &str = "a raw profile holds addresses, which an indexed file no longer has";

/// Raw files alone are added up by their build ids, and need no binary.
pub fn to_raw(inputs: Inputs) -> Result<RawProfile> {
    if let Some(indexed) = inputs.sources.iter().find(|source| source.kind == Kind::Indexed) {
        bail!("cannot convert {:?}: {NO_ADDRESSES}", indexed.path);
    }
    if inputs.sources.iter().any(|source| source.kind == Kind::Snapshot) {
        let sum = to_snapshot(inputs)?;
        ensure!(sum.origin.indexed_files == 0, "{NO_ADDRESSES}, and one is in these snapshots");
        return Ok(output::raw_profile(&View::new(&sum)));
    }

    let (mut sum, binaries) = (RawProfile::default(), inputs.reader.binaries());
    for source in inputs.sources {
        let profile = raw::read(&source.bytes()?).with_context(|| source.cannot_read())?;
        if !binaries.is_empty() {
            input::profiled_binary(&profile, binaries).with_context(|| source.cannot_read())?;
        }
        sum.merge(&profile);
    }
    Ok(sum)
}
