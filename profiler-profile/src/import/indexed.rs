//! Imports an indexed MemProf file, whose frames are hashes and offsets in functions.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail};
use profiler_memprof::indexed::{self, Profile, Schema};
use profiler_memprof::{Field, Frame as LlvmFrame, MemInfoBlock};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Binary, stats};
use crate::llvm_frames::{llvm_frames, unsymbolized_frame};
use crate::snapshot::{Context, Frame, Location, Module, Provenance, Snapshot};
use crate::symbolize::Symbolizer;

pub fn import(path: &Path, binaries: &[Binary], symbolizer: &mut Symbolizer) -> Result<Snapshot> {
    let mut profile = Profile::default();
    let schema = add_indexed(&fs::read(path)?, &mut profile, |_, _| {})?.header().schema.clone();
    let lacks_size_range = !schema.has(Field::MinSize) || !schema.has(Field::MaxSize);
    let origin = Provenance { indexed_files: 1, lacks_size_range, ..Provenance::default() };
    let mut snapshot = super::imported(path, binaries.first(), origin);
    let module = |id: &Vec<u8>| match binaries.iter().find(|binary| binary.has_id(id)) {
        Some(binary) => binary.module.clone(),
        None => Module { build_id: id.clone(), ..Module::default() },
    };
    snapshot.modules = profile.binary_ids.iter().map(module).collect();
    let is_profiled = |binary: &Binary| profile.binary_ids.iter().any(|id| binary.has_id(id));
    if !binaries.is_empty() && !profile.binary_ids.is_empty() && !binaries.iter().any(is_profiled) {
        log::warn!("{path:?} and --binary differ in build id, so frames may not be symbolized");
    }

    let names = names(&profile, binaries, symbolizer)?;
    let name = |&frame: &LlvmFrame| {
        names.get(&frame.position()).cloned().unwrap_or_else(|| unsymbolized_frame(frame))
    };
    let mut indices = FxHashMap::<Vec<LlvmFrame>, u32>::default();
    for context in profile.contexts() {
        let frames: Vec<_> = context.frames().collect();
        let stack = frames.split_inclusive(|frame| !frame.is_inline).map(|call| {
            indices.get(call).copied().unwrap_or_else(|| {
                let frames = call.iter().map(name).collect();
                snapshot.locations.push(Location { module: None, offset: 0, frames, flow: None });
                *indices.entry(call.to_vec()).or_insert(snapshot.locations.len() as u32 - 1)
            })
        });
        let stats = stats::imported(context.mib, &[], schema.has(Field::TotalAccessCount));
        snapshot.contexts.push(Context { stack: stack.collect(), truncation: None, stats });
    }
    Ok(snapshot)
}

/// Adds a file's contexts to `profile`. Fails if its schema lacks a field that would be read as 0.
pub fn add_indexed<'a>(
    file: &'a [u8],
    profile: &mut Profile,
    observe: impl FnMut(usize, &MemInfoBlock),
) -> Result<indexed::Reader<'a>> {
    let reader = indexed::Reader::new(file)?;
    if let Some(field) = Schema::default().fields().find(|&it| !reader.header().schema.has(it)) {
        bail!("its schema lacks {}, which would be taken for 0", field.name());
    }
    reader.merge_observed(profile, observe)?;
    Ok(reader)
}

/// Maps the positions of the profile's frames to source frames, by symbolizing every call in the
/// profile's functions.
fn names(
    profile: &Profile,
    binaries: &[Binary],
    symbolizer: &mut Symbolizer,
) -> Result<FxHashMap<(u64, u32, u32), Frame>> {
    let mut names = FxHashMap::default();
    for binary in binaries {
        let frames = profile.contexts().flat_map(|context| context.frames());
        let functions: FxHashSet<u64> = frames.map(|frame| frame.guid).collect();
        for call in binary.calls(&functions, symbolizer)?.calls {
            names
                .extend(llvm_frames(&call.frames).iter().map(LlvmFrame::position).zip(call.frames));
        }
    }
    Ok(names)
}
