use profiler_profile::snapshot::Capture;

use super::*;

const A: ContextId = ContextId(0);
const B: ContextId = ContextId(1);

fn ms(ms: u64) -> Moment {
    Moment { ns: ms * 1_000_000, cpu: 0 }
}

fn live(heap: &Heap) -> Vec<u64> {
    heap.stats(0, Confidence::Whole, Default::default()).map(|stats| stats.live_bytes).collect()
}

#[test]
fn a_live_block_counts_once_however_many_snapshots_see_it() {
    let mut heap = Heap::default();
    heap.allocate(0x100, 40, 1.0, A, ms(10));
    assert_eq!(
        heap.stats(ms(30).ns, Confidence::Whole, Default::default())
            .next()
            .unwrap()
            .mib
            .total_lifetime,
        20
    );
    heap.free(0x100, ms(50));
    let stats = &heap.stats(ms(90).ns, Confidence::Whole, Default::default()).next().unwrap();
    assert_eq!(
        (stats.mib.alloc_count, stats.mib.total_size, stats.mib.total_lifetime),
        (1, 40, 40)
    );
    assert_eq!((stats.live_count, stats.total_lifetime_us), (0, 40_000));
}

#[test]
fn an_address_that_realloc_gave_up_can_be_reused_before_it_returns() {
    let mut heap = Heap::default();
    heap.allocate(0x100, 10, 1.0, A, ms(0));
    heap.begin_resize(1, 0x100, ms(1));
    heap.allocate(0x100, 7, 1.0, B, ms(2));
    heap.commit_resize(1, ms(3));
    heap.allocate(0x200, 20, 1.0, A, ms(3));
    assert_eq!(live(&heap), [20, 7]);
    assert_eq!(heap.counts, AnomalyCounters::default());
}

#[test]
fn a_failed_realloc_keeps_the_block_and_its_age() {
    let mut heap = Heap::default();
    heap.allocate(0x100, 10, 1.0, A, ms(0));
    heap.begin_resize(1, 0x100, ms(1));
    assert_eq!(
        heap.stats(0, Confidence::Whole, Default::default()).next().unwrap().mib.alloc_count,
        1
    );
    heap.abort_resize(1, ms(2));
    heap.free(0x100, ms(9));
    assert_eq!(
        heap.stats(0, Confidence::Whole, Default::default()).next().unwrap().mib.total_lifetime,
        9
    );
    assert_eq!(heap.counts, AnomalyCounters::default());
}

#[test]
fn blocks_from_before_the_attach_are_counted_apart() {
    let mut heap = Heap::default();
    heap.free(0x100, ms(0));
    heap.begin_resize(1, 0x200, ms(0));
    heap.commit_resize(1, ms(0));
    assert_eq!(heap.counts.unknown_frees, 2);
    assert_eq!(heap.stats(0, Confidence::Whole, Default::default()).len(), 0);
}

#[test]
fn the_model_equals_a_naive_one() {
    for seed in 0..50 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut heap = Heap::default();
        let mut blocks: Vec<(u64, u64, usize)> = Vec::new();
        let (mut totals, mut at_peak) = ([(0, 0); 4], [0; 4]);
        let held = |blocks: &[(u64, u64, usize)]| -> [u64; 4] {
            std::array::from_fn(|of| blocks.iter().filter(|b| b.2 == of).map(|b| b.1).sum())
        };
        for step in 0..400 {
            let address = random.u64(1..40) << 12;
            if let Some(at) = blocks.iter().position(|block| block.0 == address) {
                blocks.swap_remove(at);
                heap.free(address, ms(step));
                continue;
            }
            let (size, context) = (random.u64(0..4096), random.usize(0..4));
            heap.allocate(address, size, 1.0, ContextId(context as u32), ms(step));
            blocks.push((address, size, context));
            totals[context] = (totals[context].0 + 1, totals[context].1 + size);
            if held(&blocks).iter().sum::<u64>() > at_peak.iter().sum() {
                at_peak = held(&blocks);
            }
        }
        for (context, stats) in
            heap.stats(ms(400).ns, Confidence::Whole, Default::default()).enumerate()
        {
            assert_eq!(
                (stats.mib.alloc_count, stats.mib.total_size),
                totals[context],
                "seed {seed}"
            );
            assert_eq!(stats.live_bytes, held(&blocks)[context], "seed {seed}");
            assert_eq!(stats.peak_bytes, at_peak[context], "seed {seed}");
        }
    }
}

fn operand(address: u64) -> SampledAddress {
    SampledAddress { address, source: AddressSource::Operand, accesses: 10, busy_s: 0.001 }
}

#[test]
fn counters_are_added_by_index_and_cleared_on_reuse() {
    let mut heap = Heap::new(1000);
    heap.allocate(0x1000, 32, 1.0, A, ms(0));
    heap.allocate(0x2000, 16, 1.0, A, ms(0));
    heap.tick(&[operand(0x1008), operand(0x200f), operand(0x1018), operand(0x1020)]);
    heap.free(0x1000, ms(1));
    heap.tick(&[operand(0x1008)]);
    heap.allocate(0x1000, 32, 1.0, B, ms(2));
    for _ in 0..2 {
        let stats: Vec<_> = heap.stats(ms(3).ns, Confidence::Whole, Default::default()).collect();
        assert_eq!(stats[0].histogram(), Some(vec![0, 20, 0, 10]));
        assert_eq!(stats[1].histogram(), Some(vec![0; 4]));
        assert_eq!((stats[0].mib.total_access_count, stats[1].evidence.ticks), (30, 0));
    }
}

#[test]
fn blocks_four_gibibytes_apart_share_no_counter() {
    let mut heap = Heap::new(1000);
    heap.allocate(0x1000, 8, 1.0, A, ms(0));
    heap.allocate(0x1_0000_1000, 8, 1.0, B, ms(0));
    heap.tick(&[operand(0x1_0000_1000)]);
    let counts: Vec<_> = heap
        .stats(0, Confidence::Whole, Default::default())
        .map(|stats| stats.histogram().unwrap())
        .collect();
    assert_eq!(counts, [[0], [10]]);
}

#[test]
fn counters_saturate_and_a_large_block_gets_a_coarse_histogram() {
    let mut heap = Heap::new(1000);
    heap.allocate(0, 1 << 40, 1.0, A, ms(0));
    for _ in 0..2 {
        heap.tick(&[SampledAddress { accesses: u64::MAX, ..operand((1 << 40) - 1) }]);
    }
    let stats = heap.stats(0, Confidence::Whole, Default::default()).next().unwrap();
    assert_eq!(stats.histogram(), None);
    assert_eq!(stats.coarse_histogram().unwrap().last(), Some(&u64::MAX));
}

#[test]
fn a_register_counts_once_and_only_where_no_operand_does() {
    let mut heap = Heap::new(1000);
    heap.allocate(0x1000, 32, 1.0, A, ms(0));
    heap.allocate(0x2000, 32, 1.0, B, ms(0));
    let held = |address| SampledAddress {
        address,
        source: AddressSource::Register,
        accesses: 0,
        busy_s: 0.5,
    };
    heap.tick(&[operand(0x1000), held(0x1000), held(0x2020), held(0x2008)]);
    let busy: Vec<_> = heap
        .stats(0, Confidence::Whole, Default::default())
        .map(|stats| stats.evidence.busy_s)
        .collect();
    assert_eq!(busy, [0.001, 0.5]);
}

#[test]
fn neither_the_end_of_an_array_nor_a_guess_counts_for_the_next_block() {
    let ticks_after = |source, address| {
        let mut heap = Heap::new(1000);
        heap.allocate(0x1000, 32, 1.0, A, ms(0));
        heap.allocate(0x1020, 32, 1.0, B, ms(0));
        heap.tick(&[operand(0x1008), SampledAddress { source, ..operand(address) }]);
        Vec::from_iter(
            heap.stats(0, Confidence::Whole, Default::default()).map(|stats| stats.evidence.ticks),
        )
    };
    assert_eq!(ticks_after(AddressSource::Register, 0x1020), [1, 0]);
    assert_eq!(ticks_after(AddressSource::Register, 0x1028), [1, 1]);
    assert_eq!(ticks_after(AddressSource::NextNode(0x1000), 0x1028), [1, 0]);
    assert_eq!(ticks_after(AddressSource::NextNode(0x1020), 0x1028), [1, 1]);
}

#[test]
fn a_window_is_scaled_and_its_survivors_are_censored() {
    let mut heap = Heap::new(1000);
    heap.allocate(0x100, 10, 1.0, A, ms(0));
    heap.allocate(0x200, 10, 1.0, A, ms(0));
    heap.free(0x100, ms(1));
    heap.end_window(ms(2).ns, &Gap { fill: 49.0, ..Gap::default() }, Default::default());
    heap.allocate(0x200, 7, 1.0, A, ms(100));

    let stats = heap.stats(ms(101).ns, Confidence::Whole, Default::default()).next().unwrap();
    assert_eq!((stats.mib.alloc_count, stats.mib.total_size), (101, 1007));
    assert_eq!(
        (stats.live_bytes, stats.uncertainty().censored_bytes, stats.peak_bytes),
        (7, 500, 20)
    );
    assert_eq!((stats.evidence.watched_blocks, stats.evidence.unwatched_blocks), (3, 0));
    assert_eq!((heap.totals().sizes.sum, heap.totals().lifetimes.count()), (1007, 50));
    assert_eq!(heap.counts, AnomalyCounters::default());
}

#[test]
fn a_sampled_block_stands_for_its_weight_and_brings_its_variance() {
    let mut heap = Heap::default();
    heap.allocate(0x100, 10, 4.0, A, ms(0));
    let stats = heap.stats(ms(5).ns, Confidence::Whole, Default::default()).next().unwrap();
    assert_eq!((stats.mib.alloc_count, stats.live_bytes, stats.mib.total_lifetime), (4, 40, 20));
    assert_eq!(
        (stats.uncertainty().count_variance, stats.uncertainty().live_bytes_variance),
        (12.0, 1200.0)
    );
}

#[test]
fn readings_keep_an_even_step_in_bounded_room() {
    let mut heap = Heap::default();
    for second in 0..20_000 {
        heap.advance(ms(1000 * second).ns);
        heap.allocate(second << 8, 100, 1.0, A, ms(1000 * second));
    }
    let history = heap.stats(0, Confidence::Whole, Default::default()).next().unwrap().history;
    assert_eq!((history.len(), heap.history.step_ns), (32, 256_000_000_000));
    assert!(history.windows(2).all(|pair| pair[1] - pair[0] == 25_600), "{history:?}");
    let timeline = heap.history.timeline();
    assert!((128..=256).contains(&timeline.live_bytes.len()) && timeline.live_bytes.is_sorted());
    assert_eq!(timeline.live_bytes.last(), Some(&2_000_000));
}

#[test]
fn past_the_cap_a_block_is_counted_but_not_followed() {
    let mut heap = Heap::new(0);
    for block in 0..MAX_BLOCKS as u64 + 5 {
        heap.allocate(block << 4, 8, 1.0, A, ms(0));
    }
    let stats = heap.stats(0, Confidence::Whole, Default::default()).next().unwrap();
    assert_eq!((heap.blocks(), heap.counts.too_many_blocks), (MAX_BLOCKS, 5));
    assert_eq!(
        (stats.mib.alloc_count - stats.live_count, stats.uncertainty().censored_count),
        (5, 5)
    );
}

#[test]
fn a_leak_suspect_outlasts_a_gap_until_it_has_been_level_for_as_long_as_it_grew() {
    let (mut heap, context) = (Heap::default(), Stacks::default().intern(&[], None));
    let leak = |heap: &mut Heap, times: std::ops::Range<u64>| {
        for at in times.step_by(100).map(ms) {
            heap.advance(at.ns);
            heap.allocate(at.ns + 1, 1000, 1.0, context, at);
        }
    };
    let seconds = |heap: &mut Heap, now_ms| {
        heap.advance(ms(now_ms).ns);
        let capture = Capture { history_step_ns: heap.history.step_ns, ..Capture::default() };
        let growth = heap
            .stats(ms(now_ms).ns, Confidence::Whole, Default::default())
            .next()?
            .growth(&capture)?;
        assert!((8500.0..11_500.0).contains(&growth.bytes_per_second), "{growth:?}");
        Some(
            [growth.age_seconds, growth.unconfirmed_seconds]
                .map(|it| (it / 2.0).round() as u64 * 2),
        )
    };
    leak(&mut heap, 0..10_000);
    heap.end_window(ms(10_000).ns, &Gap::default(), Default::default());
    assert_eq!(seconds(&mut heap, 100_000), Some([10, 90]));
    heap.begin_window(ms(100_000).ns);
    leak(&mut heap, 100_000..110_000);
    heap.censor(ms(110_000).ns);
    assert_eq!(seconds(&mut heap, 118_000), Some([20, 8]));
    assert_eq!(seconds(&mut heap, 121_000), None);
}

#[test]
fn a_level_context_is_no_suspect_after_a_gap_until_it_has_outgrown_its_level() {
    let (mut heap, context) = (Heap::default(), Stacks::default().intern(&[], None));
    let mut is_suspect_after = |times: std::ops::Range<u64>, end_ms| {
        heap.begin_window(ms(times.start).ns);
        for at in times.step_by(100).map(ms) {
            heap.advance(at.ns);
            heap.allocate(at.ns + 1, 1000, 1.0, context, at);
        }
        let end_ns = ms(end_ms).ns;
        heap.advance(end_ns);
        let capture = Capture { history_step_ns: heap.history.step_ns, ..Capture::default() };
        let growth = heap
            .stats(end_ns, Confidence::Whole, Default::default())
            .next()
            .unwrap()
            .growth(&capture);
        heap.end_window(end_ns, &Gap::default(), Default::default());
        growth.is_some()
    };
    assert!(!is_suspect_after(0..8000, 30_000));
    assert!(!is_suspect_after(31_000..36_000, 36_000));
    assert!(!is_suspect_after(37_000..45_000, 45_000));
    assert!(is_suspect_after(46_000..58_000, 58_000));
}

#[test]
fn a_burst_that_ends_the_window_does_not_erase_cold() {
    let class_after = |quiet_ms: u64| {
        let mut heap = Heap::new(100);
        (0..20_000).for_each(|index| heap.allocate(index << 13, 4096, 1.0, A, ms(0)));
        heap.end_window(ms(quiet_ms).ns, &Gap::default(), Default::default());
        heap.allocate(0, 4096, 1.0, A, ms(quiet_ms + 1000));
        let gap = Gap { fill: 1e5, ..Gap::default() };
        heap.end_window(ms(quiet_ms + 1001).ns, &gap, Default::default());
        let mut all = heap.stats(ms(quiet_ms + 9000).ns, Confidence::Whole, Default::default());
        all.next().unwrap().class(&Default::default()).name()
    };
    assert_eq!([230_000, 190_000].map(class_after), ["cold", "unknown"]);
}

#[test]
fn blocks_that_were_freed_before_the_recording_count_even_if_the_rest_is_freed_at_exit() {
    use crate::event::{PageReading, PlacedBlock, Touch};
    let class_with = |freed_earlier: u64| {
        let (mut heap, addresses) = (Heap::new(0), (1..=100).map(|it| it << 12));
        addresses.clone().for_each(|it| _ = heap.adopt(it, 256, 256.0, A, 0, 1));
        let reading = |address| PageReading {
            block: PlacedBlock { address, size: 256, born_ns: 0, samples: 1 },
            touch: Some(Touch::Untouched),
            totals: [freed_earlier, 0, 0],
            was_watched: false,
        };
        let readings = addresses.clone().map(reading).collect();
        let scan = PageScan { seconds: 1.0, readings, ..PageScan::default() };
        (1..=240).for_each(|second| heap.take_scan(ms(1000 * second).ns, &scan));
        addresses.for_each(|it| heap.free(it, ms(240_500)));
        let mut all = heap.stats(ms(241_000).ns, Confidence::Whole, Default::default());
        all.next().unwrap().class(&Default::default()).name()
    };
    assert_eq!([0, 20_000].map(class_with), ["cold", "not_cold"]);
}

#[test]
fn a_leak_is_found_under_a_collectors_swings_and_the_swings_alone_are_none() {
    let rate_after = |seconds: u64, begins: u64, leaks_until: u64| {
        let (mut heap, mut garbage) = (Heap::default(), Vec::new());
        for now in (begins * 1000..seconds * 1000).step_by(10) {
            heap.advance(ms(now).ns);
            if now % 4300 == 0 {
                garbage.drain(..).for_each(|address| heap.free(address, ms(now)));
            }
            garbage.push(1 << 40 | now << 20);
            heap.allocate(1 << 40 | now << 20, 100_000, 1.0, A, ms(now));
            if now < leaks_until * 1000 {
                heap.allocate(now << 12, 1000, 1.0, A, ms(now));
            }
        }
        let capture = Capture { history_step_ns: heap.history.step_ns, ..Capture::default() };
        let mut stats = heap.stats(ms(seconds * 1000).ns, Confidence::Whole, Default::default());
        stats.next().unwrap().growth(&capture).map(|it| (it.bytes_per_second / 1e4).round())
    };
    for seconds in 30..70 {
        assert_eq!(
            [0, 12].map(|begins| rate_after(seconds, begins, u64::MAX / 1000)),
            [Some(10.0); 2],
            "{seconds}"
        );
        assert_eq!([0, 10].map(|until| rate_after(seconds, 0, until)), [None; 2], "{seconds}");
    }
}
