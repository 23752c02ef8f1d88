//! The margins that reports give must hold for what the heap model measures.

use super::{Confidence, Heap, Moment, Stacks};
use profiler_profile::report::Margins;
use profiler_profile::snapshot::Capture;

const INTERVAL: u64 = 512 << 10;

/// Counts the runs, out of 400 with a sample, in which the true count is within the reported margin.
fn runs_within_margin(blocks: u64, draw_size: impl Fn(&mut fastrand::Rng) -> u64) -> usize {
    let mut capture = Capture::default();
    capture.coverage.sample_bytes = INTERVAL;
    let context = Stacks::default().intern(&[], None);
    let is_within = |seed| {
        let (mut random, mut heap) = (fastrand::Rng::with_seed(seed), Heap::default());
        for address in (1..=blocks).map(|block| block << 20) {
            let size = draw_size(&mut random);
            let chance = -(-(size as f64) / INTERVAL as f64).exp_m1();
            if random.f64() < chance {
                let at = Moment { ns: random.u64(..1 << 40), cpu: 0 };
                heap.allocate(address, size, chance.recip() as f32, context, at);
            }
        }
        let stats = heap.stats(1 << 40, Confidence::Whole, Default::default()).next()?;
        let margin = Margins::of(&stats, &capture).unwrap().alloc_count;
        Some(stats.mib.alloc_count.abs_diff(blocks) <= margin)
    };
    (0..).filter_map(is_within).take(400).filter(|&it| it).count()
}

#[test]
fn the_margin_of_a_count_holds_where_sizes_differ() {
    type Draw = fn(&mut fastrand::Rng) -> u64;
    let mixes: [(&str, &[u64], Draw); 7] = [
        ("one size", &[100, 5000], |_| 8192),
        ("small", &[5000], |it| it.u64(128..=8192)),
        ("uniform", &[20, 1000], |it| it.u64(8..=1 << 20)),
        ("log-uniform", &[5, 30, 300, 5000], |it| (3.0 + 17.0 * it.f64()).exp2() as u64),
        ("powers of two", &[30, 1000], |it| 8 << it.u32(..=17)),
        ("mostly tiny", &[300, 5000], |it| (3.0 + 17.0 * it.f64().powi(4)).exp2() as u64),
        ("five sizes", &[100, 5000], |it| [8, 64, 4096, 65_536, 1 << 20][it.usize(..5)]),
    ];
    for (name, counts, draw_size) in mixes {
        for &blocks in counts {
            let within = runs_within_margin(blocks, draw_size);
            println!("{blocks} blocks, {name}: {within} of 400");
            assert!(within >= 380);
        }
    }
}

#[test]
fn blocks_that_are_always_sampled_have_no_margin() {
    let (mut heap, mut capture) = (Heap::default(), Capture::default());
    capture.coverage.sample_bytes = INTERVAL;
    let context = Stacks::default().intern(&[], None);
    heap.allocate(0x1000, 100 * INTERVAL, 1.0, context, Moment { ns: 0, cpu: 0 });
    let margins = Margins::of(
        &heap.stats(0, Confidence::Whole, Default::default()).next().unwrap(),
        &capture,
    )
    .unwrap();
    assert_eq!((margins.alloc_count, margins.alloc_bytes), (0, 0));
}
