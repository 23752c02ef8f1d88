//! Imports a raw MemProf file, whose stacks are the addresses of one process.

use std::iter::zip;
use std::path::Path;

use anyhow::{Context as _, Result};
use profiler_memprof::raw::{self, RawProfile};

use super::{Binary, ProfileFile, stats};
use crate::IndexSet;
use crate::snapshot::{Context, Frame, Location, Module, Provenance, Segment, Snapshot};
use crate::symbolize::Symbolizer;

/// The sources of LLVM's runtime, whose frames `llvm-profdata` leaves out.
const RUNTIME_FILES: [&str; 3] =
    ["memprof_new_delete.cpp", "memprof_malloc_linux.cpp", "memprof_interceptors.cpp"];

/// The functions that the runtime intercepts. They identify its frames when it has no debug info.
const ALLOCATORS: [&str; 9] = [
    "malloc",
    "calloc",
    "realloc",
    "reallocarray",
    "posix_memalign",
    "aligned_alloc",
    "memalign",
    "valloc",
    "pvalloc",
];

/// Adds up raw files. If `binaries` are given, each file must be a profile of one of them.
pub fn sum_of_raw(sources: &[&ProfileFile], binaries: Option<&[Binary]>) -> Result<RawProfile> {
    let mut sum: Option<RawProfile> = None;
    for source in sources {
        let profile = raw::read(&source.bytes()?).with_context(|| source.cannot_read())?;
        if let Some(binaries) = binaries {
            profiled_binary(&profile, binaries).with_context(|| source.cannot_read())?;
        }
        match &mut sum {
            Some(sum) => sum.merge(&profile),
            None => sum = Some(profile),
        }
    }
    Ok(sum.unwrap_or_default())
}

/// `for_llvm` spares the analysis of the calls, for which LLVM's formats have no use.
pub fn import(
    sources: &[&ProfileFile],
    binaries: &[Binary],
    for_llvm: bool,
    symbolizer: &mut Symbolizer,
) -> Result<Snapshot> {
    let profile = sum_of_raw(sources, Some(binaries))?;
    let binary = profiled_binary(&profile, binaries)?;
    let path = if let [only] = sources { &only.path } else { &binary.module.path };
    let origin = Provenance { raw_files: sources.len() as u64, ..Provenance::default() };
    let mut snapshot = super::imported(path, Some(binary), origin);
    snapshot.modules = profile.segments.iter().map(|it| module(it, binaries)).collect();
    add_contexts(&mut snapshot, &profile);
    symbolize(&mut snapshot, binaries, for_llvm, symbolizer);
    if profile.dropped() > 0 {
        log::warn!("{path:?}: records left out because they have no stack: {}", profile.dropped());
    }
    Ok(snapshot)
}

/// The snapshot has a module for each of the profile's segments.
fn add_contexts(snapshot: &mut Snapshot, profile: &RawProfile) {
    let mut by_start: Vec<_> = (0..).zip(&profile.segments).collect();
    by_start.sort_by_key(|(_, segment)| segment.start);
    // As in LLVM, a segment includes its end address and excludes its start.
    let location = |pc: u64| {
        let below = by_start[..by_start.partition_point(|(_, it)| it.start < pc)].last();
        match below.filter(|(_, segment)| pc <= segment.end) {
            Some(&(module, segment)) => {
                let texts = &snapshot.modules[module as usize].segments;
                let vaddr = segment.start.wrapping_sub(segment.offset);
                let text = texts.iter().find(|text| text.vaddr == vaddr).unwrap_or(&texts[0]);
                let offset = text.file_offset.wrapping_add(pc - segment.start);
                Location { module: Some(module), offset, ..Location::default() }
            }
            None => Location { module: None, offset: pc, ..Location::default() },
        }
    };

    let mut pcs = IndexSet::default();
    for context in profile.contexts() {
        let stack = context.pcs().map(|pc| pcs.insert_full(pc).0 as u32);
        let stats = stats::imported(context.mib, context.histogram, true);
        snapshot.contexts.push(Context { stack: stack.collect(), truncation: None, stats });
    }
    snapshot.locations = pcs.into_iter().map(location).collect();
}

/// Symbolizes the frames in `binaries`, and removes the frames of LLVM's runtime.
fn symbolize(
    snapshot: &mut Snapshot,
    binaries: &[Binary],
    for_llvm: bool,
    symbolizer: &mut Symbolizer,
) {
    for binary in binaries {
        let modules = &snapshot.modules;
        let is_inside = |at: &&mut Location| {
            at.module.is_some_and(|it| binary.has_id(&modules[it as usize].build_id))
        };
        let inside: Vec<_> = snapshot.locations.iter_mut().filter(is_inside).collect();
        let offsets = inside.iter().map(|at| at.offset);
        if for_llvm {
            let found = binary.frames_at(offsets, symbolizer);
            zip(inside, found).for_each(|(at, frames)| at.frames = frames);
        } else {
            let found = binary.locations_at(offsets, symbolizer);
            zip(inside, found)
                .for_each(|(at, found)| *at = Location { module: at.module, ..found });
        }
    }

    let is_runtime: Vec<bool> =
        snapshot.locations.iter().map(|at| at.frames.iter().any(is_of_runtime)).collect();
    for context in &mut snapshot.contexts {
        if context.stack.iter().any(|&at| is_runtime[at as usize]) {
            let kept = context.stack.iter().filter(|&&at| !is_runtime[at as usize]);
            context.stack = kept.copied().collect();
        }
    }
}

fn is_of_runtime(frame: &Frame) -> bool {
    match &frame.source {
        Some(source) => RUNTIME_FILES.iter().any(|name| Path::new(&source.file).ends_with(name)),
        None => {
            let name = frame.function.trim_start_matches('_');
            name.starts_with("interceptor_") || ALLOCATORS.contains(&name)
        }
    }
}

/// The first of `binaries` that the process had mapped.
fn profiled_binary<'a>(profile: &RawProfile, binaries: &'a [Binary]) -> Result<&'a Binary> {
    let ids: Vec<_> = profile.segments.iter().map(|segment| segment.build_id.clone()).collect();
    Binary::among(binaries, &ids)
}

fn module(segment: &raw::Segment, binaries: &[Binary]) -> Module {
    let binary = binaries.iter().find(|binary| binary.has_id(&segment.build_id));
    if let Some(binary) = binary {
        return binary.module.clone();
    }
    // Without the file, its addresses cannot be converted to file offsets. The build id goes into
    // the path only, so that these locations are never merged with those of a recording.
    let vaddr = segment.start.wrapping_sub(segment.offset);
    let size = segment.end.saturating_sub(segment.start);
    let name = match &segment.build_id[..] {
        [] => format!("[{size} bytes of code]"),
        id => format!("[build id {}]", hex::encode(id)),
    };
    let segments = vec![Segment { file_offset: vaddr, vaddr, size }];
    Module { path: name.into(), segments, ..Module::default() }
}
