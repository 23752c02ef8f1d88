use super::MemoryGrowth;
use super::growth::Cause;
use crate::snapshot::{Context, Ending, LeakCandidate, MemoryParts, Python, Snapshot};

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

fn snapshot(ending: Ending, later: &[MemoryParts]) -> Snapshot {
    let mut snapshot = Snapshot::default();
    snapshot.capture.ending = ending;
    snapshot.capture.memory.allocator = "jemalloc".into();
    snapshot.capture.memory.readings = [&[heap(0, 0, 0)], later].concat();
    snapshot
}

fn judge(ending: Ending, later: &[MemoryParts]) -> MemoryGrowth {
    MemoryGrowth::of(&snapshot(ending, later)).unwrap()
}

/// A reading for each second.
fn run(seconds: u64, reading: impl Fn(u64) -> MemoryParts) -> Vec<MemoryParts> {
    (1..=seconds).map(reading).collect()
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

#[test]
fn growth_until_a_cleanup_at_the_exit_is_a_leak_whatever_the_allocator_keeps() {
    for held in [0, 40] {
        let freed_at =
            |end| run(20, |t| if t < end { heap(t, 3 * t, 0) } else { heap(t, 1, held) });
        let growth = judge(Ending::Exited, &freed_at(20));
        assert_eq!((growth.cause, growth.bytes), (Cause::Leak, 57 << 20));
        assert!(growth.sentence.contains("at its exit") && growth.sentence.contains("--sort peak"));
        assert_ne!(cause(&freed_at(20)), Cause::Leak);
        let level = run(20, |t| if t < 20 { heap(t, 57, 0) } else { heap(t, 1, held) });
        assert_eq!(judge(Ending::Exited, &level).cause, Cause::None);
    }
    let mid_life = run(20, |t| heap(t, if t < 13 { 3 * t } else { 1 }, 0));
    assert_eq!(judge(Ending::Exited, &mid_life).cause, Cause::None);
}

#[test]
fn a_steady_leak_is_hidden_neither_by_free_memory_nor_by_the_start_up() {
    assert_eq!(cause(&run(64, |t| heap(t, t, 70 - t))), Cause::Leak);
    let mapped = |it| MemoryParts { own_mappings: Some(900 * MIB), ..it };
    assert_eq!(cause(&run(64, |t| mapped(heap(t, t / 4, 0)))), Cause::Leak);
    assert_eq!(cause(&run(20, |t| mapped(heap(t, t, 0)))), Cause::Leak);
    assert_eq!(cause(&run(64, |t| mapped(heap(t, t / 60 * 9, 0)))), Cause::Mappings);
}

#[test]
fn swings_noise_and_the_turnover_of_an_earlier_heap_are_no_steady_leak() {
    assert_ne!(cause(&run(66, |t| heap(t, t % 10 * 3, 70 - t % 10 * 3))), Cause::Leak);
    let noisy = |t| MemoryParts { margin: Some(30 * MIB), ..heap(t, t, 70 - t) };
    assert_ne!(cause(&run(64, noisy)), Cause::Leak);
    let replaced = |t| {
        let earlier = (70 - t) * MIB;
        MemoryParts { unattributed: earlier, unattributed_in_heap: earlier, ..heap(t, t, 0) }
    };
    let mut attached = Snapshot::default();
    attached.capture.memory.readings = (0..64).map(replaced).collect();
    assert_eq!(MemoryGrowth::of(&attached).unwrap().cause, Cause::None);
}

#[test]
fn growing_mappings_are_pythons_objects_only_if_it_has_pools_and_they_are_anonymous() {
    let sentence = |uses_malloc, copied_from_files, last_mib: u64| {
        let mapped = |t| {
            let own_mappings = Some(if t < 20 { 3 * t } else { last_mib } * MIB);
            MemoryParts { own_mappings, copied_from_files, ..heap(t, 0, 0) }
        };
        let mut snapshot = snapshot(Ending::Exited, &run(20, mapped));
        snapshot.capture.python = Some(Python { uses_malloc, ..Python::default() });
        MemoryGrowth::of(&snapshot).unwrap().sentence
    };
    assert!(sentence(false, 0, 60).contains("probably a leak of Python's small objects"));
    assert!(sentence(false, 0, 1).contains("Python's small objects for 19"));
    assert!(sentence(true, 0, 60).contains("--sort mapped"));
    assert!(sentence(false, 50 * MIB, 60).contains("private mappings of files"));
}

#[test]
fn a_recording_of_every_call_is_not_told_to_record() {
    let sentence = |from_start, sample_bytes, unattributed_in_heap| {
        let grown = MemoryParts { unattributed: 60 * MIB, unattributed_in_heap, ..heap(5, 0, 0) };
        let mut snapshot = snapshot(Ending::Exited, &[grown]);
        snapshot.capture.from_start = from_start;
        snapshot.capture.coverage.sample_bytes = sample_bytes;
        MemoryGrowth::of(&snapshot).unwrap().sentence
    };
    assert!(sentence(true, 0, 60 * MIB).contains("sbrk"));
    assert!(sentence(false, 0, 60 * MIB).contains("before the fork"));
    assert!(sentence(true, 0, 0).contains("raw system calls"));
    assert!(sentence(true, MIB, 60 * MIB).contains("`record` without `--sample`"));
}

#[test]
fn a_cleanup_is_no_fragmentation_even_if_no_reading_saw_the_peak() {
    let freed_at = |end| run(20, |t| if t < end { heap(t, 1, 0) } else { heap(t, 0, 16) });
    assert_eq!(judge(Ending::Exited, &freed_at(20)).cause, Cause::None);
    assert_eq!(judge(Ending::Exited, &freed_at(10)).cause, Cause::Fragmentation);
}

#[test]
fn a_forked_childs_inherited_heap_is_neither_growth_nor_its_own_break() {
    let judge_child = |live_mib, unattributed| {
        let grown = MemoryParts {
            unattributed,
            unattributed_in_heap: unattributed,
            ..heap(5, live_mib, 0)
        };
        let mut child = snapshot(Ending::Exited, &[grown]);
        child.capture.from_start = true;
        child.capture.memory.readings[0].unattributed = 50 * MIB;
        MemoryGrowth::of(&child).unwrap()
    };
    assert_eq!(judge_child(9, 50 * MIB).cause, Cause::Leak);
    assert!(judge_child(0, 90 * MIB).sentence.contains("before the fork"));
}
