//! Removing `operator new` frames, and merging the contexts whose stacks are then equal.

use profiler_profile::snapshot::{Context, Location, Snapshot, Truncation, View};

use crate::synthetic::{at, context, frame, module, symbol};

/// Each merged context's function names and allocation count.
fn merged(locations: Vec<Location>, contexts: Vec<Context>) -> Vec<(String, u64)> {
    let modules = vec![module("/app", b"id"), module("/a.so", b""), module("/b.so", b"")];
    let snapshot = Snapshot { modules, locations, contexts, ..Snapshot::default() };
    let view = View::new(&snapshot);
    let describe = |context| {
        let frames = view.stack(context).flat_map(|place| view.places[place].frames);
        let names: Vec<_> = frames.map(|frame| frame.function.as_str()).collect();
        (names.join(" "), context.stats().mib.alloc_count)
    };
    view.contexts.iter().map(describe).collect()
}

#[test]
fn real_and_inlined_operators_leave_the_same_leaf() {
    let locations = vec![
        at(1, 1, &[symbol("_Znwm")]),
        at(1, 2, &[symbol("_ZnamRKSt9nothrow_t")]),
        at(0, 3, &[frame("make", 4)]),
        at(0, 4, &[frame("helper", 1), frame("_Znwm", 2), frame("make", 4)]),
    ];
    let contexts = vec![context(&[0, 1, 2], 1, 8), context(&[3], 2, 8), context(&[0], 1, 8)];
    assert_eq!(merged(locations, contexts), [("make".into(), 3), ("".into(), 1)]);
}

#[test]
fn only_leading_global_operators_are_removed() {
    let locations = vec![at(0, 1, &[frame("_ZN4NodenwEm", 1)]), at(0, 2, &[frame("_Znwm", 2)])];
    let contexts = vec![context(&[1, 0, 1], 1, 8)];
    assert_eq!(merged(locations, contexts), [("_ZN4NodenwEm _Znwm".into(), 1)]);
}

#[test]
fn frames_without_source_are_alike_only_at_one_offset_of_one_module() {
    let f = [symbol("f")];
    let locations = vec![at(1, 1, &f), at(1, 1, &f), at(1, 2, &f), at(2, 1, &f)];
    let contexts = (0..4).map(|location| context(&[location], 1, 8)).collect();
    assert_eq!(merged(locations, contexts), [("f".into(), 2), ("f".into(), 1), ("f".into(), 1)]);
}

#[test]
fn a_truncated_stack_stays_apart_from_a_whole_one() {
    let truncation = Context { truncation: Some(Truncation::RingFull), ..context(&[0], 2, 8) };
    let contexts = vec![context(&[0], 1, 8), truncation];
    assert_eq!(
        merged(vec![at(0, 1, &[frame("f", 1)])], contexts),
        [("f".into(), 2), ("f".into(), 1)]
    );
}
