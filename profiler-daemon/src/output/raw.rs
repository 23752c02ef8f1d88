//! The `.memprofraw` file: stacks of addresses, which `llvm-profdata` symbolizes for one binary.

use std::io::{self, Write};

use profiler_memprof::raw::{self, RawProfile};
use rustc_hash::FxHashSet;

use super::accesses::mib_for_llvm;
use crate::snapshot::{Module, Place, Segment, View};

const MAX_BUILD_ID_BYTES: usize = 32;

/// Returns how many contexts were dropped for an empty stack.
pub fn write(view: &View, out: impl Write) -> io::Result<u64> {
    let addresses: Vec<_> = view.places.iter().map(|place| address(view, place)).collect();
    let mut profile = RawProfile::new(segments(&view.snapshot.modules));
    for context in &view.contexts {
        let stack = view.stack(context).filter_map(|place| addresses[place]);
        profile.add_context(stack, &mib_for_llvm(context.stats()), &[]);
    }
    raw::write(&profile, raw::Version::V4, out)?;
    Ok(profile.dropped())
}

/// Where a module is said to be loaded.
///
/// LLVM looks up, unchanged, every address outside the profiled binary's segment. So each module
/// goes far above any file's own addresses, even an executable that is not position-independent.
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
