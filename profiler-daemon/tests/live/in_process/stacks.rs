//! The shim's unwinder gives the stacks that the probes' does, and survives bad ones.

use std::collections::BTreeMap;
use std::process::Command;

use super::{assert_true, command, record, unruly};
use crate::fixtures::Workload;
use crate::support::{Lab, Profile, run};

/// The allocations by stack. The probes' stacks begin inside `operator new`, which reports leave out.
fn by_stack(profile: &Profile) -> BTreeMap<(Vec<&str>, bool), u64> {
    let mut all = BTreeMap::new();
    for context in &profile.contexts {
        *all.entry((context.functions(), context.cut.is_some())).or_default() +=
            context.alloc_count;
    }
    all
}

#[track_caller]
fn assert_as_probed(lab: &Lab, target: &Command) -> Profile {
    let in_process = record(lab, target).profile;
    std::fs::remove_dir_all(lab.output_dir()).unwrap();
    let probed = lab.record_with(&[], target).profile;
    std::fs::remove_dir_all(lab.output_dir()).unwrap();
    let (ours, theirs) = (by_stack(&in_process), by_stack(&probed));
    let only = |one: &BTreeMap<_, u64>, other: &BTreeMap<_, u64>| {
        format!("{:?}", Vec::from_iter(one.iter().filter(|it| other.get(it.0) != Some(it.1))))
    };
    assert!(
        ours == theirs,
        "{target:?}\nin the process: {}\nprobed: {}",
        only(&ours, &theirs),
        only(&theirs, &ours)
    );
    in_process
}

#[test]
fn fibers_handlers_and_inlined_calls_are_as_the_probes_have_them() {
    let lab = Lab::new();
    for (compiler, source) in
        [("gcc", "own_stacks.c"), ("clang++-22", "contexts.cc"), ("rustc", "collections.rs")]
    {
        assert_eq!(
            assert_as_probed(&lab, &Command::new(lab.build(compiler, source))).cut_stacks,
            0
        );
    }
}

#[test]
fn sqlite_is_as_the_probes_have_it() {
    assert!(
        assert_as_probed(&Lab::new(), &Workload::sqlite3().command()).alloc_count() > 1_000_000
    );
}

#[test]
fn a_frame_that_is_where_it_was_may_have_other_callers() {
    let lab = Lab::new();
    let profile = assert_as_probed(&lab, &unruly(&lab, "callers"));
    let through =
        |caller| profile.contexts.iter().filter(move |it| it.functions().contains(&caller));
    let counts = ["by_small_frame", "by_large_frame"]
        .map(|caller| through(caller).map(|it| it.alloc_count).sum::<u64>());
    assert_eq!(counts, [10, 20]);
}

#[test]
fn a_deep_stack_is_whole_and_an_endless_one_is_cut() {
    let lab = Lab::new();
    let recording = record(&lab, &Command::new(lab.build("gcc", "deep.c")));
    assert_true(&recording);
    assert_eq!(
        recording.profile.context_of("site_bottomless").cut.as_deref(),
        Some("too_many_frames")
    );
    assert_eq!(recording.profile.context_of("site_deep").functions().last(), Some(&"_start"));
}

#[test]
fn a_bad_stack_is_cut_and_harms_nothing() {
    let lab = Lab::new();
    let recording = record(&lab, &unruly(&lab, "stacks"));
    assert_true(&recording);
    assert!(recording.profile.cut_stacks >= 40, "{:#?}", recording.profile);
    run(&mut command(&lab, &["--sample", "64B"], &unruly(&lab, "stacks")));
}

#[test]
fn a_library_that_is_loaded_later_has_its_frames() {
    let lab = Lab::new();
    let script = "import decimal, json; print(json.dumps(str(decimal.Decimal(2) ** 4000))[:3])";
    let profile = record(&lab, Command::new("/usr/bin/python3").args(["-c", script])).profile;
    profile.assert_exact();
    let mut modules =
        profile.contexts.iter().flat_map(|it| &it.frames).filter_map(|it| it.module.as_deref());
    assert!(profile.cut_stacks == 0 && modules.any(|it| it.contains("_decimal")));
}
