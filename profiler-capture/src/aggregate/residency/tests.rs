use profiler_profile::snapshot::Source;

use super::*;
use crate::heap::{Moment, Stacks};

const MIB: u64 = 1 << 20;

/// A made-up process, whose addresses are in MiB.
struct Process {
    residency: Residency,
    heap: Heap,
    mappings: Mappings,
    window: Option<Window>,
    losses: Losses,
    reading: ResidentReading,
    seconds: u64,
}

impl Process {
    fn new(is_from_start: bool, sample_bytes: u64) -> Self {
        let sees_mappings = sample_bytes == 0;
        let window =
            Window { source: Source::Allocator, sample_bytes, sees_mappings, ..Window::default() };
        let (heap, mappings, losses, reading) = Default::default();
        let residency = Residency::new(is_from_start);
        Self { residency, heap, mappings, window: Some(window), losses, reading, seconds: 0 }
    }

    fn area(&mut self, kind: AreaKind, mib: Range<u64>) {
        self.reading.areas.push(Area { range: mib.start * MIB..mib.end * MIB, kind });
    }

    fn touch(&mut self, mib: Range<u64>) {
        self.reading.pages.get_or_insert_default().push(mib.start * MIB..mib.end * MIB);
    }

    fn allocate(&mut self, mib: Range<u64>, weight: f32) {
        let (address, size) = (mib.start * MIB, (mib.end - mib.start) * MIB);
        let context = Stacks::default().intern(&[], None);
        self.residency.note_block(address, size);
        self.heap.allocate(address, size, weight, context, Moment::default());
    }

    /// The live heap, the allocator's part, the own mappings, and what is unattributed.
    fn read(&mut self) -> [Option<u64>; 4] {
        let Self { heap, mappings, window, losses, .. } = self;
        let (time_ns, images) = (self.seconds * 1_000_000_000, &Images::default());
        let (window, losses, has_earlier_samples) = (*window, *losses, false);
        let known =
            Knowledge { time_ns, heap, mappings, images, window, losses, has_earlier_samples };
        self.residency.take_reading(&self.reading, &known);
        let it = self.residency.history.last().unwrap();
        let pages = Ranges::from_iter(self.reading.pages.iter().flatten().cloned());
        assert_eq!(it.resident(), pages.bytes().max(self.reading.anonymous));
        [it.live_heap, it.allocator_held, it.own_mappings, Some(it.unattributed)]
            .map(|it| Some(it? / MIB))
    }
}

#[test]
fn one_area_of_the_kernel_is_divided_among_its_owners_by_the_pages_that_they_touched() {
    let mut process = Process::new(true, 0);
    process.area(AreaKind::Guarded, 100..400);
    process.reading.stack_tops.push(108 * MIB - 2000);
    process.allocate(110..210, 1.0);
    let context = Some(Stacks::default().intern(&[], None));
    process.mappings.map(300 * MIB, 100 * MIB, context, Moment::default());
    [105..120, 220..240, 290..330].into_iter().for_each(|it| process.touch(it));
    assert_eq!(process.read(), [10, 32, 30, 0].map(Some));
    assert_eq!(process.residency.history.last().unwrap().stacks, 3 * MIB);
}

#[test]
fn the_heap_from_before_an_attach_is_not_the_allocators_free_memory() {
    let mut process = Process::new(false, 0);
    process.area(AreaKind::Break, 100..300);
    process.touch(100..150);
    assert_eq!(process.read(), [0, 0, 0, 50].map(Some));
    process.allocate(146..160, 1.0);
    process.allocate(160..180, 1.0);
    process.heap.free(160 * MIB, Moment::default());
    // The last of these may be in an earlier block that had not been touched.
    [150..180, 250..260].into_iter().for_each(|it| process.touch(it));
    assert_eq!(process.read(), [14, 20, 0, 56].map(Some));
}

#[test]
fn after_a_gap_the_heap_is_unknown_until_a_window_has_lasted() {
    let mut process = Process::new(true, 0);
    process.area(AreaKind::Break, 100..300);
    process.touch(100..150);
    process.residency.note_gap();
    assert_eq!(process.read(), [None, None, None, Some(50)]);
    assert_eq!(process.residency.history.last().unwrap().unattributed_in_heap, 50 * MIB);
    process.allocate(150..160, 1.0);
    process.touch(150..160);
    process.seconds = 11;
    assert_eq!(process.read(), [10, 0, 0, 50].map(Some));
}

#[test]
fn blocks_that_were_not_seen_do_not_pass_for_free_memory() {
    for losses in [
        Losses { late_probes: 1, ..Losses::default() },
        Losses { uncounted_growth: 1, ..Losses::default() },
        Losses { ring_full_allocations: 1, ..Losses::default() },
    ] {
        let mut process = Process { losses, ..Process::new(true, 0) };
        process.area(AreaKind::Break, 100..300);
        process.touch(100..150);
        assert!(matches!(process.read(), [_, None, _, Some(50)]));
    }
}

#[test]
fn a_break_without_blocks_is_not_the_allocators() {
    let mut process = Process::new(true, 0);
    process.area(AreaKind::Break, 100..300);
    process.touch(100..150);
    assert_eq!(process.read(), [0, 0, 0, 50].map(Some));
}

#[test]
fn samples_claim_only_the_pages_near_them_and_never_more_than_is_resident() {
    let mut process = Process::new(true, MIB / 2);
    process.area(AreaKind::Anonymous, 100..200);
    process.area(AreaKind::Anonymous, 200..250);
    process.touch(100..250);
    process.allocate(190..200, 1.5);
    assert_eq!(process.read(), [12, 0, 50, 88].map(Some));
}

#[test]
fn without_a_list_of_pages_all_anonymous_memory_is_unattributed() {
    let mut process = Process::new(true, 0);
    process.reading.anonymous = 70 * MIB;
    assert_eq!(process.read(), [None, None, None, Some(70)]);
}

#[test]
fn the_written_pages_of_a_private_mapping_of_a_file_are_the_programs_own() {
    for sample_bytes in [0, MIB] {
        let mut process = Process::new(true, sample_bytes);
        process.area(AreaKind::File, 10..11);
        process.area(AreaKind::CopyOnWrite, 100..300);
        [10..11, 100..160].into_iter().for_each(|it| process.touch(it));
        assert_eq!(process.read(), [0, 0, 60, 0].map(Some));
        let parts = process.residency.history.last().unwrap();
        assert_eq!((parts.files, parts.copied_from_files), (MIB, 60 * MIB));
    }
}
