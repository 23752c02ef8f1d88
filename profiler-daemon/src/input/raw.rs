//! Imports a raw MemProf file, whose stacks are the addresses of one process.

use std::fs;
use std::path::Path;

use anyhow::Result;
use profiler_memprof::raw::{self, RawProfile};
use rustc_hash::FxHashMap;

use super::{Binary, stats};
use crate::snapshot::{Context, Frame, Location, Module, Origin, Segment, Snapshot};
use crate::symbolize::Symbolizer;

/// The sources of LLVM's runtime, whose frames `llvm-profdata` leaves out.
const RUNTIME_FILES: [&str; 3] =
    ["memprof_new_delete.cpp", "memprof_malloc_linux.cpp", "memprof_interceptors.cpp"];

/// The functions that the runtime replaces, for where it has no debug info.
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

/// The locations have no names yet.
pub fn import(path: &Path, binaries: &[Binary]) -> Result<Snapshot> {
    let profile = raw::read(&fs::read(path)?)?;
    let binary = profiled_binary(&profile, binaries)?;
    let mut snapshot =
        super::imported(path, Some(binary), Origin { raw_files: 1, ..Origin::default() });
    snapshot.modules = profile.segments.iter().map(|it| module(it, binaries)).collect();

    let mut by_start: Vec<_> = (0..).zip(&profile.segments).collect();
    by_start.sort_by_key(|(_, segment)| segment.start);
    // As in LLVM, a segment holds its end and not its start.
    let location = |pc: u64| {
        let below = by_start[..by_start.partition_point(|(_, it)| it.start < pc)].last();
        match below.filter(|(_, segment)| pc <= segment.end) {
            Some(&(module, segment)) => {
                let text = snapshot.modules[module as usize].segments[0];
                let offset = text.file_offset.wrapping_add(pc - segment.start);
                Location { module: Some(module), offset, frames: vec![] }
            }
            None => Location { module: None, offset: pc, frames: vec![] },
        }
    };

    let mut indices = FxHashMap::default();
    for context in profile.contexts() {
        let stack = context.pcs().map(|pc| {
            *indices.entry(pc).or_insert_with(|| {
                snapshot.locations.push(location(pc));
                snapshot.locations.len() as u32 - 1
            })
        });
        let stats = stats::imported(context.mib, context.histogram, true);
        snapshot.contexts.push(Context { stack: stack.collect(), cut: None, stats });
    }
    if profile.dropped() > 0 {
        log::warn!("{path:?}: {} records have no stack, and are left out", profile.dropped());
    }
    Ok(snapshot)
}

/// Names the frames in `binaries`, and cuts those of LLVM's runtime.
pub fn name(snapshot: &mut Snapshot, binaries: &[Binary], symbolizer: &mut Symbolizer) {
    for binary in binaries {
        let modules = &snapshot.modules;
        let is_inside = |at: &&mut Location| {
            at.module.is_some_and(|it| binary.has_id(&modules[it as usize].build_id))
        };
        let inside: Vec<_> = snapshot.locations.iter_mut().filter(is_inside).collect();
        let names = binary.frames_at(inside.iter().map(|at| at.offset), symbolizer);
        inside.into_iter().zip(names).for_each(|(at, frames)| at.frames = frames);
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
pub fn profiled_binary<'a>(profile: &RawProfile, binaries: &'a [Binary]) -> Result<&'a Binary> {
    let ids: Vec<_> = profile.segments.iter().map(|segment| segment.build_id.clone()).collect();
    Binary::among(binaries, &ids)
}

fn module(segment: &raw::Segment, binaries: &[Binary]) -> Module {
    let binary = binaries.iter().find(|binary| binary.has_id(&segment.build_id));
    if let Some(binary) = binary {
        return binary.module.clone();
    }
    // Without the file, an address in it cannot become a file offset. So the build id is only a
    // name, which keeps these locations apart from a recording's.
    let vaddr = segment.start.wrapping_sub(segment.offset);
    let size = segment.end.saturating_sub(segment.start);
    let name = match &segment.build_id[..] {
        [] => format!("[{size} bytes of code]"),
        id => format!("[build id {}]", hex::encode(id)),
    };
    let segments = vec![Segment { file_offset: vaddr, vaddr, size }];
    Module { path: name.into(), segments, ..Module::default() }
}
