//! Debian's own stripped programs, beside heaptrack.

use crate::fixtures::{self, Workload};
use crate::support::{Lab, Recording, run};

fn assert_agrees_with_heaptrack(workload: &Workload) {
    let lab = Lab::new();
    let name = workload.name;
    let heaptrack = run(&mut fixtures::heaptrack(lab.dir(), &workload.command()));
    let theirs: u64 = fixtures::figure(&heaptrack.stderr, "allocations:").unwrap();

    // With clang's stacks, the default ring outlasts only a tenth of a second without its reader.
    let mut record = lab.record_command(&["--ring-size", "128MiB"], &workload.command());
    let Recording { profile, .. } = lab.run_recording(&mut record);
    let (ours, cut) = (profile.alloc_count(), profile.cut_stacks);
    println!("{name}: {ours} allocations, {cut} with a cut stack; heaptrack saw {theirs}");

    profile.assert_exact();
    assert!(ours.abs_diff(theirs) * 100 < theirs, "not within 1% of heaptrack");
    assert!(cut * 100 <= ours, "under 99% of the stacks are whole");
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
