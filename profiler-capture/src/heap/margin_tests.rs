//! The margins that reports give must hold for what the heap model measures.

use std::ops::RangeInclusive;

use super::{Heap, Moment, Stacks};
use profiler_profile::report::Margins;
use profiler_profile::snapshot::Capture;

const INTERVAL: u64 = 4096;

/// Counts the runs, out of 400, in which the true count is within the reported margin.
fn runs_within_margin(blocks: u64, sizes: RangeInclusive<u64>) -> usize {
    let mut capture = Capture::default();
    capture.coverage.sample_bytes = INTERVAL;
    let context = Stacks::default().intern(&[], None);
    let is_within = |&seed: &u64| {
        let (mut random, mut heap) = (fastrand::Rng::with_seed(seed), Heap::default());
        for address in (1..=blocks).map(|block| block << 20) {
            let size = random.u64(sizes.clone());
            let chance = -(-(size as f64) / INTERVAL as f64).exp_m1();
            if random.f64() < chance {
                let at = Moment { ns: random.u64(..1 << 40), cpu: 0 };
                heap.allocate(address, size, chance.recip() as f32, context, at);
            }
        }
        let stats = heap.stats(1 << 40).next().unwrap();
        stats.mib.alloc_count.abs_diff(blocks) <= Margins::of(&stats, &capture).unwrap().alloc_count
    };
    (0..400).filter(is_within).count()
}

#[test]
fn the_margin_of_a_count_holds_where_sizes_differ() {
    for (blocks, sizes) in [(5000, 64..=64), (5000, 1..=64), (100, 1..=8000), (20, 1..=40_000)] {
        let within = runs_within_margin(blocks, sizes.clone());
        assert!(within >= 380, "{blocks} blocks of {sizes:?}: {within} of 400");
    }
}

#[test]
fn blocks_that_are_always_sampled_have_no_margin() {
    let (mut heap, mut capture) = (Heap::default(), Capture::default());
    capture.coverage.sample_bytes = INTERVAL;
    let context = Stacks::default().intern(&[], None);
    heap.allocate(0x1000, 100 * INTERVAL, 1.0, context, Moment { ns: 0, cpu: 0 });
    let margins = Margins::of(&heap.stats(0).next().unwrap(), &capture).unwrap();
    assert_eq!((margins.alloc_count, margins.alloc_bytes), (0, 0));
}
