//! The `.memprofraw` file: stacks of addresses, which `llvm-profdata` symbolizes for one binary.

use profiler_memprof::raw::{self, RawProfile};
use rustc_hash::FxHashSet;

use super::accesses::mibs_for_llvm;
use crate::snapshot::{MergedContext, Module, Place, Segment, View};

const MAX_BUILD_ID_BYTES: usize = 32;

/// The format stores a counter for every granule, even an unused one, so the total is capped. The
/// largest contexts get their histograms first.
const MAX_COUNTERS: usize = 8 << 20;

pub fn raw_profile(view: &View) -> RawProfile {
    let mut profile = RawProfile::new(segments(&view.snapshot.modules));
    let pcs = view.places.iter().map(|place| Some(profile.intern(address(view, place)?)));
    let (pcs, mut stack) = (Vec::from_iter(pcs), Vec::new());
    // `llvm-profdata` keeps one binary's frames, and only the leaf's binary can get a hint.
    let identity = |context: &MergedContext| {
        let binary = view.stack(context).next().map(|leaf| view.places[leaf].module);
        let kept = |&place: &usize| {
            Some(view.places[place].module) == binary && view.places[place].has_source()
        };
        view.stack(context).filter(kept).collect::<Vec<_>>()
    };
    let mut counters = 0;
    for (context, mib) in view.contexts.iter().zip(mibs_for_llvm(view, identity)) {
        stack.clear();
        view.stack(context).filter_map(|place| pcs[place]).for_each(|pc| stack.push(pc));
        // Most contexts have no sampled access, and their zeros would fill most of the file.
        let histogram = (counters < MAX_COUNTERS).then(|| context.stats().histogram_if_hit());
        let histogram = histogram.flatten().unwrap_or_default();
        counters += histogram.len();
        profile.add_interned(&stack, &mib, &histogram);
    }
    if counters >= MAX_COUNTERS {
        log::warn!(
            "the raw profile has histograms for its largest contexts only; the snapshot has all"
        );
    }
    profile
}

/// The load address that the file claims for a module.
///
/// LLVM does not relocate addresses outside the profiled binary's segment, but still looks them up
/// in that binary. Each module is therefore placed far above any address that a binary can have.
fn load_bias(module: u32) -> u64 {
    (1 << 62) + (u64::from(module) << 40) % (1 << 62)
}

fn address(view: &View, place: &Place) -> Option<u64> {
    let vaddr = Segment::vaddr_of(&view.module(place)?.segments, place.offset)?;
    Some(load_bias(place.module?).wrapping_add(vaddr))
}

fn segments(modules: &[Module]) -> Vec<raw::Segment> {
    // LLVM wants a build id on exactly one segment. The view puts all places in the first module
    // that has it.
    let mut ids_given = FxHashSet::default();
    let mut entries = Vec::new();
    for (index, module) in (0..).zip(modules) {
        for segment in &module.segments {
            let id = &module.build_id;
            let carries_id = id.len() <= MAX_BUILD_ID_BYTES && ids_given.insert(id);
            let start = load_bias(index).wrapping_add(segment.vaddr);
            entries.push(raw::Segment {
                start,
                end: start.saturating_add(segment.size),
                offset: load_bias(index),
                build_id: if carries_id { id.clone() } else { vec![] },
            });
        }
    }
    entries
}
