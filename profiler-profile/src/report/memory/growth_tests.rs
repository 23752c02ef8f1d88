use super::MemoryGrowth;
use super::growth::Cause;
use crate::snapshot::{Context, Ending, LeakCandidate, MemoryParts, Snapshot};

const MIB: u64 = 1 << 20;

fn heap(seconds: u64, live_mib: u64, held_mib: u64) -> MemoryParts {
    MemoryParts {
        time_ns: seconds * 1_000_000_000,
        live_heap: Some(live_mib * MIB),
        allocator_held: Some(held_mib * MIB),
        own_mappings: Some(0),
        files: 2 * MIB,
        ..MemoryParts::default()
    }
}

fn judge(ending: Ending, later: &[MemoryParts]) -> MemoryGrowth {
    let mut snapshot = Snapshot::default();
    snapshot.capture.ending = ending;
    snapshot.capture.memory.allocator = "jemalloc".into();
    snapshot.capture.memory.readings = [&[heap(0, 0, 0)], later].concat();
    MemoryGrowth::of(&snapshot).unwrap()
}

fn cause(later: &[MemoryParts]) -> Cause {
    judge(Ending::Running, later).cause
}

#[test]
fn the_part_that_grew_most_is_the_cause() {
    assert_eq!(cause(&[heap(5, 1, 1)]), Cause::None);
    assert_eq!(cause(&[heap(5, 90, 10)]), Cause::Leak);
    assert_eq!(
        cause(&[MemoryParts { own_mappings: Some(99 * MIB), ..heap(5, 9, 9) }]),
        Cause::Mappings
    );
    assert_eq!(cause(&[MemoryParts { stacks: 50 * MIB, ..heap(5, 9, 9) }]), Cause::Stacks);
    assert_eq!(cause(&[MemoryParts { swap: 50 * MIB, ..heap(5, 9, 9) }]), Cause::Swap);
    let holes = judge(Ending::Running, &[heap(5, 10, 90)]);
    assert!(holes.cause == Cause::Fragmentation && holes.sentence.contains("MALLOC_CONF"));
}

#[test]
fn the_headers_of_leaked_blocks_are_no_fragmentation() {
    assert_eq!(
        cause(&[MemoryParts { held_as_overhead: 75 * MIB, ..heap(5, 25, 76) }]),
        Cause::Leak
    );
}

#[test]
fn a_long_recording_is_judged_by_its_later_half() {
    assert_eq!(cause(&[heap(10, 900, 10), heap(600, 900, 200)]), Cause::Fragmentation);
    assert_eq!(cause(&[heap(10, 900, 10), heap(600, 901, 10)]), Cause::None);
    assert_eq!(cause(&[heap(10, 10, 900), heap(600, 90, 900)]), Cause::Leak);
}

#[test]
fn a_program_that_cleans_up_before_its_exit_is_not_blamed() {
    let freed =
        [heap(1, 100, 1), MemoryParts { held_far_from_blocks: 95 * MIB, ..heap(2, 0, 100) }];
    let growth = judge(Ending::Exited, &freed);
    assert!(growth.cause == Cause::None && growth.sentence.contains("peaked at 103.0 MiB"));
    assert_eq!(cause(&freed), Cause::Fragmentation);
    let libraries = MemoryParts { files: 9 * MIB, ..heap(2, 0, 1) };
    assert_eq!(judge(Ending::Exited, &[heap(1, 100, 1), libraries]).cause, Cause::None);
    assert_eq!(judge(Ending::Exited, &[heap(1, 100, 1), heap(2, 20, 1)]).cause, Cause::Leak);
    assert_eq!(
        judge(Ending::Exited, &[heap(1, 100, 1), heap(2, 5, 96)]).cause,
        Cause::Fragmentation
    );
}

#[test]
fn what_the_samples_or_windows_cannot_tell_is_not_told() {
    let sampled = |margin| MemoryParts { margin: Some(margin * MIB), ..heap(5, 12, 6) };
    assert_eq!((cause(&[sampled(1)]), cause(&[sampled(4)])), (Cause::Leak, Cause::Heap));
    let unknown = MemoryParts { time_ns: 5, unattributed: 90 * MIB, ..MemoryParts::default() };
    assert_eq!(cause(&[unknown]), Cause::Unattributed);
    assert_eq!(cause(&[MemoryParts { unattributed_in_heap: 80 * MIB, ..unknown }]), Cause::Heap);
}

#[test]
fn mappings_that_a_gap_has_made_unknown_have_not_grown() {
    let before = MemoryParts { own_mappings: Some(500 * MIB), ..heap(100, 0, 0) };
    let after = MemoryParts { unattributed: 500 * MIB, ..heap(200, 50, 0) };
    assert_eq!(cause(&[before, after]), Cause::Leak);
}

#[test]
fn between_windows_the_leak_candidates_tell_of_a_leak_if_they_are_large_enough() {
    let cause_with = |bytes_per_second| {
        let (mut snapshot, mut context) = (Snapshot::default(), Context::default());
        context.stats.leak_candidate =
            Some(LeakCandidate { bytes_per_second, ..Default::default() }.into());
        snapshot.contexts.push(context);
        let grown = MemoryParts {
            unattributed: 50 * MIB,
            unattributed_in_heap: 50 * MIB,
            ..heap(50, 0, 0)
        };
        snapshot.capture.memory.readings = vec![heap(0, 0, 0), grown];
        MemoryGrowth::of(&snapshot).unwrap().cause
    };
    assert_eq!([cause_with(8e5), cause_with(1e5)], [Cause::Leak, Cause::Heap]);
}

#[test]
fn no_stored_number_overflows() {
    let most =
        MemoryParts { files: u64::MAX, swap: u64::MAX, ..heap(u64::MAX >> 30, 1 << 43, 1 << 43) };
    judge(Ending::Exited, &[most, heap(1, 0, 0), most]);
}
