//! Stacks without frame pointers: they are unwound in full where possible, and marked as
//! truncated otherwise.

use std::process::Command;

use crate::support::{Context, Lab, Ledger};

#[track_caller]
fn assert_whole(context: &Context, leaf_to_main: &[&str]) {
    let functions = context.functions();
    assert_eq!(context.cut, None, "{functions:?}");
    assert!(functions.starts_with(leaf_to_main), "{functions:?}");
    assert_eq!(functions.last(), Some(&"_start"), "{functions:?}");
}

#[test]
fn stacks_reach_their_root_through_libc() {
    let lab = Lab::new();
    let profile = lab.record(&lab.build("gcc", "deep.c")).profile;
    assert_whole(profile.context_of("site_shallow"), &["site_shallow", "main"]);
    let deep = [&["site_deep"][..], &["descend"; 50], &["main"]].concat();
    assert_whole(profile.context_of("site_deep"), &deep);
}

#[test]
fn a_truncated_stack_is_marked_and_counted_and_keeps_its_blocks() {
    let lab = Lab::new();
    let recording = lab.record(&lab.build("gcc", "deep.c"));
    recording.assert_true_to_ledger();

    let context = recording.profile.context_of("site_bottomless");
    assert!(context.cut.is_some());
    let callers = &context.functions()[1..];
    assert!(!callers.is_empty() && callers.iter().all(|&it| it == "descend"), "{callers:?}");
    assert_eq!(recording.profile.cut_stacks, context.alloc_count);
    assert!(recording.run.stderr.contains("cut"), "{}", recording.run.stderr);
}

#[test]
fn inlined_functions_are_frames() {
    let lab = Lab::new();
    let profile = lab.record(&lab.build("clang++-22", "contexts.cc")).profile;
    let context = profile.context_of("site_inlined");
    assert_whole(context, &["make_node()", "make_node_indirectly()", "site_inlined()", "main"]);
    let inline: Vec<_> = context.frames.iter().map(|frame| frame.inline).collect();
    assert_eq!(inline[..4], [true, true, false, false]);
}

#[test]
fn many_long_and_generated_stacks_stay_distinct_and_a_huge_frame_is_a_counted_truncation() {
    let lab = Lab::new();
    let recording = lab.record(&lab.build_with("gcc", "wide.c", &["-O1", "-g1"]));
    let profile = &recording.profile;
    std::fs::remove_file(format!("/tmp/perf-{}.map", profile.pid)).unwrap();
    recording.assert_true_to_ledger();

    assert_eq!(
        profile.contexts.iter().filter(|it| it.site() == Some("site_wide")).count(),
        1 << 18
    );
    let recursion = [&["site_recursive"][..], &["recurse"; 1000], &["main"]].concat();
    assert_whole(profile.context_of("site_recursive"), &recursion);
    assert_whole(profile.context_of("site_generated"), &["site_generated", "compiled script"]);
    assert_eq!(profile.context_of("site_huge_frame").cut.as_deref(), Some("stack_too_large"));
    assert_eq!(profile.cut_stacks, 1);
}

#[test]
fn a_fibers_stack_is_whole_and_a_handlers_goes_on_below_its_signal_stack() {
    let lab = Lab::new();
    let recording = lab.record(&lab.build("gcc", "own_stacks.c"));
    let profile = &recording.profile;
    profile.assert_true_to(&Ledger::printed_in(&recording.run.stdout));
    assert_eq!(profile.cut_stacks, 0, "{profile:#?}");
    let functions = |site| profile.context_of(site).functions();
    assert_eq!(functions("site_fiber"), ["site_fiber", "__start_context"]);
    assert_eq!(functions("site_bare_fiber"), ["site_bare_fiber", "never_returns"]);
    for (site, caller) in
        [("site_static", "main"), ("site_local", "main"), ("site_thread", "in_thread")]
    {
        let functions = functions(site);
        assert!(functions.windows(2).any(|it| it == ["interrupt", caller]), "{functions:?}");
    }
}

#[test]
fn a_call_that_a_handler_interrupts_from_a_higher_stack_returns_and_is_counted() {
    for (call, options, unpaired) in [
        ("free", &[][..], 0),
        ("mmap", &["--links", "session"], 0),
        ("mmap", &["--links", "multi"], 0),
        ("mmap", &["--links", "perf"], 0),
        ("malloc", &["--no-return-probes"], 0),
        ("malloc", &["--links", "session"], 1),
    ] {
        let lab = Lab::new();
        // Another process's session link on the same file would ask for a return probe.
        crate::fixtures::copy_libc(lab.dir()).unwrap();
        let mut program = Command::new(lab.build("gcc", "handler_above.c"));
        let recording =
            lab.record_with(options, program.arg(call).env("LD_LIBRARY_PATH", lab.dir()));
        let profile = recording.profile;
        let made_by = |site| profile.contexts.iter().find(|it| it.functions()[0] == site).unwrap();
        let live = ["site_early", "site_interrupted"].map(|site| made_by(site).live_bytes);
        assert_eq!((live, profile.lost_events), ([0, 100], unpaired), "{call} {options:?}");
    }
}
