//! Seeded models of a process whose windows cover 1% of its time.

use super::*;
use crate::heap::{ContextId, Moment};

const WINDOW_NS: u64 = 10_000_000;
const SIZE: u64 = 1000;
const SEEDS: Range<u64> = 0..10;
const FOREVER: f64 = f64::INFINITY;

#[derive(Clone, Copy)]
struct Site {
    /// Blocks a second at a time.
    rate: fn(f64) -> f64,
    /// In seconds, from a number that is uniform from 0 to 1.
    lifetime: fn(f64) -> f64,
    /// If not 0, its blocks all look alike and take turns at this many addresses.
    slots: u64,
    stacks: u32,
}

const LEAK: Site = Site { rate: |_| 100.0, lifetime: |_| FOREVER, slots: 0, stacks: 1 };
const CHURN: Site = Site { rate: |_| 5000.0, lifetime: |it| -0.05 * it.ln(), ..LEAK };

struct Model {
    survival: Survival,
    stacks: Stacks,
    /// By site.
    contexts: Vec<Vec<ContextId>>,
    ns: u64,
    most_blocks: usize,
    reads: usize,
}

impl Model {
    /// `memory` gives the process's bytes at a time.
    fn run(sites: &[Site], memory: fn(f64) -> f64, seconds: u64, seed: u64) -> Self {
        let (mut random, mut stacks) = (fastrand::Rng::with_seed(seed), Stacks::default());
        let contexts = Vec::from_iter(sites.iter().zip(0..).map(|(site, leaf)| {
            Vec::from_iter((0..site.stacks).map(|it| stacks.intern(&[leaf, 0, 0, 0, it], None)))
        }));
        let mut survival = Survival::default();
        let (mut deaths, mut most_blocks, mut reads) = (FxHashMap::default(), 0, 0);
        for end_ns in (1..=seconds).map(|it| it * SECOND) {
            let (now, window, mut heap) =
                (end_ns as f64 * 1e-9, end_ns - WINDOW_NS..end_ns, Heap::default());
            survival
                .note_footprint(window.start, Footprint { anonymous: memory(now) as u64, data: 0 });
            for (index, site) in sites.iter().enumerate() {
                for _ in 0..((site.rate)(now) * 0.01 + random.f64()) as u64 {
                    let slot = random.u64(..if site.slots > 0 { site.slots } else { 1 << 36 });
                    let address = (index as u64 + 1) << 48 | slot << 10;
                    let born = Moment { ns: random.u64(window.clone()), cpu: 0 };
                    let died_ns =
                        born.ns.saturating_add(((site.lifetime)(random.f64()) * 1e9) as u64);
                    survival.recapture(address, SIZE);
                    let context = contexts[index][random.usize(..site.stacks as usize)];
                    heap.allocate(address, SIZE, 1.0, context, born);
                    if died_ns < end_ns {
                        heap.free(address, Moment { ns: died_ns, cpu: 0 });
                    }
                    deaths.insert(address, if site.slots > 0 { u64::MAX } else { died_ns });
                }
            }
            let gap = Gap { length_ns: 99.0 * WINDOW_NS as f64, fill: 99.0, ..Gap::default() };
            survival.follow(&heap, window, end_ns, &gap);
            let read =
                |(address, _)| (address, BlockState::Holds((deaths[&address] > end_ns).into()));
            let readings = Vec::from_iter(survival.due_blocks(end_ns).into_iter().map(read));
            survival.take_readings(end_ns, &readings);
            (most_blocks, reads) = (most_blocks.max(survival.blocks.len()), reads + readings.len());
        }
        Self { survival, stacks, contexts, ns: seconds * SECOND, most_blocks, reads }
    }

    /// Each site's estimated bytes a second, which are 0 unless it is a candidate.
    fn rates(&self) -> Vec<f64> {
        let found = self.survival.candidates(self.ns, &self.stacks);
        let rate = |it: &ContextId| found.get(&it.index()).map_or(0.0, |it| it.bytes_per_second);
        self.contexts.iter().map(|contexts| contexts.iter().map(rate).sum()).collect()
    }
}

fn growing(seconds: f64) -> f64 {
    1e5 * seconds
}

#[test]
fn a_leak_is_found_with_its_rate_alone_among_frees_and_through_many_stacks() {
    let among_frees = Site { lifetime: |it| if it < 0.02 { FOREVER } else { 1e-5 }, ..CHURN };
    let among_garbage =
        Site { rate: |_| 1000.0, lifetime: |it| if it < 0.1 { FOREVER } else { 9.0 * it }, ..LEAK };
    let late = Site { rate: |now| if now > 60.0 { 100.0 } else { 0.0 }, ..LEAK };
    let leaks = [LEAK, among_frees, among_garbage, late, Site { stacks: 500, ..LEAK }];
    for (index, leak) in leaks.into_iter().enumerate() {
        for seed in SEEDS {
            let rates = Model::run(&[leak, CHURN], growing, 150, seed).rates();
            assert!(
                (6e4..15e4).contains(&rates[0]) && rates[1] == 0.0,
                "{index} {seed}: {rates:?}"
            );
        }
    }
}

#[test]
fn pools_and_level_caches_are_no_candidates_beside_a_leak() {
    let queue = Site { lifetime: |_| 40.0, ..LEAK };
    let cache = Site { lifetime: |it| -60.0 * it.ln(), ..LEAK };
    let filled = Site { rate: |now| if now < 60.0 { 100.0 } else { 0.0 }, ..LEAK };
    let alike = Site { slots: 1500, ..LEAK };
    // It shows no death yet, but would need far more memory than the process has gained.
    let large = Site { rate: |_| 1000.0, lifetime: |_| 1000.0, ..LEAK };
    for seed in SEEDS {
        let sites = [LEAK, queue, cache, filled, alike, large];
        let rates = Model::run(&sites, growing, 180, seed).rates();
        assert!(rates[0] > 0.0 && rates[1..] == [0.0; 5], "{seed}: {rates:?}");
    }
}

#[test]
fn nothing_is_read_or_kept_unless_the_memory_grows() {
    let level = Model::run(&[LEAK], |now| 1e8 + now % 3.0 * 1e5, 100, 1);
    assert_eq!((level.reads, level.rates()), (0, vec![0.0]));
    let levelled = Model::run(&[LEAK], |now| growing(now.min(60.0)), 200, 1);
    assert!(levelled.reads > 0 && levelled.survival.blocks.is_empty());
}

#[test]
fn a_flood_of_survivors_is_thinned_out_and_keeps_its_rate() {
    let [flood, stream] = [Site { rate: |_| 3e5, ..LEAK }, Site { rate: |_| 2e4, ..LEAK }];
    let model = Model::run(&[flood, stream, LEAK], |now| 3e8 * now, 60, 1);
    assert!(model.most_blocks <= MAX_BLOCKS && model.survival.blocks.len() < 1000);
    let rates = model.rates();
    assert!((2.2e8..3.8e8).contains(&rates[0]) && (1.4e7..2.6e7).contains(&rates[1]), "{rates:?}");
    assert_eq!(rates[2], 0.0, "it is too small a share of the flood");
}

#[test]
fn a_block_in_swap_stays_and_one_that_a_call_overlaps_goes() {
    let Model { mut survival, ns, .. } = Model::run(&[LEAK], growing, 30, 1);
    let all = Vec::from_iter(survival.blocks.keys().map(|&it| (it, BlockState::Unread)));
    survival.take_readings(ns, &all);
    survival.recapture(all[0].0 + SIZE, 16);
    survival.recapture(all[0].0 - 16, 16);
    assert_eq!(survival.blocks.len(), all.len());
    survival.recapture(all[0].0 + SIZE - 1, 16);
    survival.hit(Body::Free(all[1].0));
    assert!(survival.blocks.keys().eq(all[2..].iter().map(|it| &it.0)));
    survival.hit(Body::FreeAll);
    assert!(survival.blocks.is_empty());
}
