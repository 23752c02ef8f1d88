//! Classes, and values too large for their fields.

use fastrand::Rng;
use profiler_memprof::class::{Class, Thresholds};
use profiler_memprof::indexed::{self, Summary};
use profiler_memprof::raw::{self, RawProfile};
use profiler_memprof::{Field, MemInfoBlock};

use crate::support::{by_frames, by_pcs, formats, frame, indexed_file, mib, profile_of, raw_file};

#[test]
fn cold_needs_both_a_long_life_and_a_low_density() {
    let class = |count, lifetime, density| {
        Thresholds::default().classify(&mib(count, 8, lifetime, density))
    };
    assert_eq!(class(1, 200_000, 4), Class::Cold);
    assert_eq!(class(1, 199_999, 4), Class::NotCold);
    assert_eq!(class(1, 200_000, 5), Class::NotCold);
    assert_eq!(class(10, 2_000_000, 49), Class::Cold);
    assert_eq!(class(0, 200_000, 0), Class::NotCold);
    assert_eq!(class(1, 0, u64::MAX), Class::NotCold);
}

#[test]
fn thresholds_move_the_edges() {
    let thresholds = Thresholds {
        cold_density: 1.0,
        cold_lifetime_secs: 0,
        hot_density: 10,
        use_hot_hints: true,
    };
    let classes = [99, 100, 1000, 1001].map(|density| thresholds.classify(&mib(1, 8, 0, density)));
    assert_eq!(classes, [Class::Cold, Class::NotCold, Class::NotCold, Class::Hot]);
}

#[test]
fn the_summary_counts_each_class_and_its_largest_context() {
    let profile = profile_of(&[
        (&[frame(1)], mib(1, 20, 200_000, 0)),
        (&[frame(2)], mib(1, 10, 200_000, 0)),
        (&[frame(3)], mib(1, 30, 0, 0)),
        (&[frame(4)], mib(1, 40, 0, 200_000)),
    ]);
    assert_eq!(
        Summary::of(&profile, &Thresholds { use_hot_hints: true, ..Thresholds::default() }),
        Summary {
            contexts: 4,
            cold_contexts: 2,
            hot_contexts: 1,
            max_cold_size: 20,
            max_warm_size: 30,
            max_hot_size: 40
        }
    );
}

#[test]
fn both_writers_saturate_narrow_fields() {
    let (mut wide, mut expected) = (MemInfoBlock::default(), MemInfoBlock::default());
    for &field in &Field::ALL[1..] {
        wide.set(field, 1 << 40);
        expected.set(field, field.width().max().min(1 << 40));
    }
    let mut profile = RawProfile::default();
    profile.add_context([1], &wide, &[]);
    for version in raw::Version::ALL {
        assert_eq!(by_pcs(&raw::read(&raw_file(&profile, version)).unwrap())[&vec![1]].0, expected);
    }
    for format in formats() {
        let file = indexed_file(&profile_of(&[(&[frame(1)], wide)]), &format);
        assert_eq!(by_frames(&indexed::read(&file).unwrap())[&vec![frame(1)]], expected);
    }
}

/// The values that come back from a file.
fn as_stored(mib: &MemInfoBlock) -> MemInfoBlock {
    let mut profile = raw::RawProfile::default();
    profile.add_context([1], mib, &[]);
    let read = raw::read(&raw_file(&profile, raw::Version::default())).unwrap();
    *read.contexts().next().unwrap().mib
}

#[test]
fn a_saturated_count_keeps_the_averages_and_the_total_size() {
    let (count, kept) = (1 << 40, u64::from(u32::MAX));
    assert_eq!(
        as_stored(&mib(count, 8 * count, 1000 * count, 5 * count)),
        mib(kept, 8 * count, 1000 * kept, 5 * kept)
    );
}

#[test]
fn a_saturated_count_never_moves_an_average_toward_cold() {
    let mut rng = Rng::with_seed(1);
    let product = |a: u64, b: u64| u128::from(a) * u128::from(b);
    for _ in 0..10_000 {
        let mut total = || rng.u64(..) >> rng.u32(..64);
        let exact = mib(total().max(1 << 32), 8, total(), total());
        let stored = as_stored(&exact);
        assert!(
            product(stored.total_lifetime, exact.alloc_count)
                <= product(exact.total_lifetime, stored.alloc_count)
        );
        assert!(
            product(stored.total_lifetime_access_density, exact.alloc_count)
                >= product(exact.total_lifetime_access_density, stored.alloc_count)
        );
    }
}
