//! Debian's own stripped programs, compared with heaptrack.

use crate::fixtures::{self, Workload};
use crate::support::{Lab, Recording, run};

fn assert_agrees_with_heaptrack(workload: &Workload) {
    let lab = Lab::new();
    let name = workload.name;
    let heaptrack = run(&mut fixtures::heaptrack(lab.dir(), &workload.command()));
    let theirs: u64 = fixtures::figure(&heaptrack.stderr, "allocations:").unwrap();

    // clang's stacks would fill the default ring if its reader paused for a tenth of a second.
    let mut record = lab.record_command(&["--ring-size", "128MiB"], &workload.command());
    let Recording { profile, .. } = lab.run_recording(&mut record);
    let (ours, truncated) = (profile.alloc_count(), profile.cut_stacks);
    println!(
        "{name}: {ours} allocations, {truncated} with a truncated stack; heaptrack saw {theirs}"
    );

    profile.assert_exact();
    assert!(ours.abs_diff(theirs) * 100 < theirs, "not within 1% of heaptrack");
    assert!(truncated * 100 <= ours, "under 99% of the stacks are whole");
}

#[test]
fn sqlite3_agrees_with_heaptrack() {
    assert_agrees_with_heaptrack(&Workload::sqlite3());
}

#[test]
fn python3_agrees_with_heaptrack() {
    assert_agrees_with_heaptrack(&Workload::python3());
}

#[test]
fn clang_agrees_with_heaptrack() {
    assert_agrees_with_heaptrack(&Workload::clang());
}
