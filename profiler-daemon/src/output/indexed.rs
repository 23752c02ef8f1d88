//! The `.profdata` file: stacks of source frames, ready for `clang -fmemory-profile-use`.

use std::collections::BTreeSet;
use std::io::{self, Write};

use profiler_memprof::indexed::{self, Format, Profile};
use profiler_memprof::{Frame, hash};

use super::accesses::mibs_for_llvm;
use super::clang_name::clang_name;
use crate::snapshot::{Place, View};

/// Returns how many contexts were dropped for an empty stack.
pub fn write(view: &View, out: impl Write) -> io::Result<u64> {
    let frames: Vec<_> = view.places.iter().map(source_frames).collect();
    let mut profile = Profile::default();
    profile.binary_ids = build_ids(view);
    let stack = |context| view.stack(context).flat_map(|place| &frames[place]).copied();
    let mibs = mibs_for_llvm(view, |context| hash::full_stack_id(stack(context)));
    for (context, mib) in view.contexts.iter().zip(mibs) {
        profile.add_context(stack(context), &mib);
    }
    indexed::write(&profile, &Format::default(), out)?;
    Ok(profile.dropped())
}

/// Empty for a place without DWARF, which `llvm-profdata` leaves out as well.
fn source_frames(place: &Place) -> Vec<Frame> {
    let frames = place.frames.iter().enumerate().map(|(index, frame)| {
        let at = frame.source.as_ref()?;
        // clang ignores a function's columns when all are 0.
        let column = if at.from_gcc { 0 } else { at.column };
        let name = clang_name(&frame.function, at.from_gcc);
        Some(Frame::new(&name, at.decl_line, at.line, column, place.is_inline(index)))
    });
    frames.collect::<Option<_>>().unwrap_or_default()
}

/// Of the binaries that contribute frames.
fn build_ids(view: &View) -> Vec<Vec<u8>> {
    let described = view.places.iter().filter(|place| place.has_source());
    let ids: BTreeSet<_> =
        described.filter_map(|place| Some(&view.module(place)?.build_id)).collect();
    ids.into_iter().filter(|id| !id.is_empty()).cloned().collect()
}
