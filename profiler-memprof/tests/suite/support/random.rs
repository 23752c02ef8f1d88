//! Seeded profiles whose values all fit the files.

use fastrand::Rng;
use profiler_memprof::indexed::Profile;
use profiler_memprof::raw::{RawProfile, Segment};
use profiler_memprof::{Field, Frame, MemInfoBlock};

/// Small enough that sums of many stay within each field.
pub fn mib(rng: &mut Rng) -> MemInfoBlock {
    let mut mib = MemInfoBlock::default();
    for &field in Field::ALL {
        mib.set(field, rng.u64(..field.width().max() >> 6));
    }
    mib
}

/// Uses few distinct elements and often extends an earlier stack, to get recursion, repeats and
/// shared tails.
fn stacks<T: Clone>(rng: &mut Rng, mut element: impl FnMut(&mut Rng) -> T) -> Vec<Vec<T>> {
    let mut stacks: Vec<Vec<T>> = Vec::new();
    for _ in 0..rng.usize(..24) {
        let mut stack: Vec<_> = (0..rng.usize(1..5)).map(|_| element(rng)).collect();
        if let Some(earlier) = rng.choice(&stacks) {
            stack.extend_from_slice(&earlier[rng.usize(..=earlier.len())..]);
        }
        stacks.push(stack);
    }
    stacks
}

fn build_id(rng: &mut Rng) -> Vec<u8> {
    (0..rng.usize(1..=32)).map(|_| rng.u8(..)).collect()
}

pub fn indexed_profile(seed: u64) -> Profile {
    let rng = &mut Rng::with_seed(seed);
    let mut profile = Profile::default();
    profile.binary_ids = (0..rng.usize(..3)).map(|_| build_id(rng)).collect();
    let functions: [u64; 6] = std::array::from_fn(|_| rng.u64(..));
    let frame = |rng: &mut Rng| Frame {
        guid: functions[rng.usize(..functions.len())],
        line_offset: rng.u32(..2) * 0xffff,
        column: rng.u32(..2) * u32::MAX,
        is_inline: rng.u8(..3) == 0,
    };
    for stack in stacks(rng, frame) {
        profile.add_context(stack, &mib(rng));
    }
    profile
}

pub fn raw_profile(seed: u64) -> RawProfile {
    let rng = &mut Rng::with_seed(seed);
    let segments = (0..rng.usize(..3)).map(|_| Segment {
        start: rng.u64(..),
        end: rng.u64(..),
        offset: rng.u64(..),
        build_id: build_id(rng),
    });
    let mut profile = RawProfile::new(segments.collect());
    for stack in stacks(rng, |rng| u64::MAX / rng.u64(1..8)) {
        let histogram: Vec<_> = (0..rng.usize(..6)).map(|_| rng.u64(..150)).collect();
        profile.add_context(stack, &mib(rng), &histogram);
    }
    profile
}
