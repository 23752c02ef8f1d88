//! The `.profdata` file: stacks of source frames, ready for `clang -fmemory-profile-use`.

use std::collections::BTreeSet;
use std::io::{self, Write};

use profiler_memprof::indexed::{self, Format, Profile};
use profiler_memprof::{Frame, hash};

use super::accesses::mibs_for_llvm;
use crate::llvm_frames::llvm_frames;
use crate::snapshot::View;

/// Inlining expands one call into many frames. Stacks are truncated if the profile exceeds both
/// this average for a call and the total below.
const MAX_FRAMES_PER_CALL: usize = 8;
const MIN_FRAME_BUDGET: usize = 32_000_000;

/// Returns how many contexts were dropped because their stack was empty.
pub fn write(view: &View, out: impl Write) -> io::Result<u64> {
    let (profile, _) = indexed_profile(view);
    indexed::write(&profile, &Format::default(), out)?;
    Ok(profile.dropped())
}

/// Also returns the index in the profile of each of the view's contexts, or `None` if it was
/// dropped.
pub fn indexed_profile(view: &View) -> (Profile, Vec<Option<usize>>) {
    let frames: Vec<_> = view.places.iter().map(|place| llvm_frames(place.frames)).collect();
    let mut profile = Profile::default();
    profile.binary_ids = build_ids(view);
    let depth = max_depth(view, &frames);
    let stack = |context| {
        // Most places of a program without debug info have no frames, and this skips them quickly.
        let described = view.stack(context).filter(|&place| !frames[place].is_empty());
        described.flat_map(|place| &frames[place]).take(depth).copied()
    };
    let mibs = mibs_for_llvm(view, |context| hash::full_stack_id(stack(context)));
    let contexts = view.contexts.iter().zip(mibs);
    let indices =
        contexts.map(|(context, mib)| profile.add_context(stack(context), &mib)).collect();
    (profile, indices)
}

fn max_depth(view: &View, frames_at: &[Vec<Frame>]) -> usize {
    if frames_at.iter().all(|it| it.len() <= MAX_FRAMES_PER_CALL) {
        return usize::MAX;
    }
    let places = view.contexts.iter().flat_map(|context| view.stack(context));
    let (calls, frames) =
        places.fold((0, 0), |(calls, frames), at| (calls + 1, frames + frames_at[at].len()));
    let budget = MIN_FRAME_BUDGET.max(MAX_FRAMES_PER_CALL * calls);
    if frames <= budget {
        return usize::MAX;
    }
    let depth = (budget / view.contexts.len()).max(1);
    log::warn!("inlining makes {frames} frames, so the indexed profile keeps {depth} per stack");
    depth
}

/// The build ids of the binaries that contribute frames.
fn build_ids(view: &View) -> Vec<Vec<u8>> {
    let described = view.places.iter().filter(|place| place.has_source());
    // An imported indexed file lists its binaries, but does not say which frames belong to which.
    let imported = view.snapshot.modules.iter().filter(|_| view.snapshot.origin.indexed_files > 0);
    let modules = described.filter_map(|place| view.module(place)).chain(imported);
    let ids: BTreeSet<_> = modules.map(|module| &module.build_id).collect();
    ids.into_iter().filter(|id| !id.is_empty()).cloned().collect()
}
