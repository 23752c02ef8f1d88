//! Folding contexts into shorter ones.

use fastrand::Rng;
use profiler_memprof::class::{Class, Thresholds};
use profiler_memprof::indexed::{self, Format, Limits, Profile, Promoted};
use profiler_memprof::{Frame, MemInfoBlock};

use crate::support::*;

const ANY_DEPTH: usize = usize::MAX;

fn cold(count: u64, size: u64) -> MemInfoBlock {
    mib(count, size, count * 900_000, 0)
}

fn is_cold(mib: &MemInfoBlock) -> bool {
    Thresholds::default().classify(mib) == Class::Cold
}

fn promote(profile: &Profile, max_depth: usize, min_bytes: u64) -> Promoted<'_> {
    let mut promoted = Promoted::new(profile);
    for fold in (Limits { max_depth, min_bytes }).folds(profile) {
        promoted.add(&fold, &fold.sum(profile, &Thresholds::default()));
    }
    promoted
}

/// Each digit is a function.
fn stack(digits: &str) -> Vec<Frame> {
    digits.bytes().map(|digit| frame((digit - b'0').into())).collect()
}

fn profile(contexts: &[(&str, u64)]) -> Profile {
    let mut profile = Profile::default();
    for &(digits, bytes) in contexts {
        profile.add_context(stack(digits), &cold(1, bytes));
    }
    profile
}

/// Prints `DIGITS=BYTES` for each context. A star marks a derived context.
fn shown(promoted: &Promoted) -> String {
    let digit =
        |frame: Frame| if frame == Frame::FOLDED { "*".into() } else { frame.guid.to_string() };
    let mut contexts: Vec<_> = (promoted.contexts())
        .map(|it| format!("{}={}", it.frames().map(digit).collect::<String>(), it.mib.total_size))
        .collect();
    contexts.sort();
    contexts.join(" ")
}

#[test]
fn deep_contexts_are_cut_and_the_others_stay() {
    let measured = profile(&[("123", 1), ("124", 2), ("12", 4), ("156", 8), ("7", 16)]);
    assert_eq!(shown(&promote(&measured, 2, 0)), "12*=3 12=4 15*=8 7=16");
}

#[test]
fn rare_contexts_are_pooled_until_they_are_large_or_meet_one_that_stays() {
    let measured =
        profile(&[("1234", 60), ("1235", 60), ("1267", 1), ("18", 500), ("945", 1), ("96", 2)]);
    assert_eq!(shown(&promote(&measured, ANY_DEPTH, 100)), "12*=1 123*=120 18=500 9*=3");
}

#[test]
fn the_inline_chain_of_the_allocating_call_is_never_cut() {
    let measured =
        profile_of(&[(&[inline_frame(1), inline_frame(2), frame(3), frame(4)], cold(1, 8))]);
    assert_eq!(shown(&promote(&measured, 1, 0)), "123*=8");
}

#[test]
fn look_ups_try_the_measured_contexts_first() {
    let measured = profile(&[("123", 1), ("124", 2)]);
    let promoted = promote(&measured, 2, 0);
    let found =
        |digits| promoted.find(&stack(digits)).map(|it| (it.is_derived(), it.mib.total_size));
    assert_eq!(
        ["123", "12", "1299", "1"].map(found),
        [Some((false, 1)), Some((true, 3)), Some((true, 3)), None]
    );
}

#[test]
fn a_derived_context_stays_valid_while_thousands_are_added() {
    let mut measured = Profile::default();
    for leaf in 1..5000 {
        measured.add_context([frame(leaf), frame(0)], &cold(1, leaf));
    }
    let mut promoted = Promoted::new(&measured);
    let folds = (Limits { max_depth: 1, min_bytes: 0 }).folds(&measured);
    let sum = |fold: &indexed::Fold| fold.sum(&measured, &Thresholds::default());
    let ids: Vec<_> = folds.iter().map(|fold| promoted.add(fold, &sum(fold))).collect();

    assert_eq!(ids.len(), 4999);
    for (id, leaf) in ids.into_iter().zip(1..) {
        assert!(promoted.get(id).frames().eq([frame(leaf), Frame::FOLDED]));
        assert_eq!(promoted.get(id).mib.total_size, leaf);
    }
}

fn totals(profile: &Profile) -> [u64; 3] {
    let total = |field: fn(&MemInfoBlock) -> u64| profile.contexts().map(|it| field(it.mib)).sum();
    [total(|it| it.alloc_count), total(|it| it.total_size), total(|it| it.total_lifetime)]
}

fn shared_frames(a: &indexed::Context, b: &indexed::Context) -> usize {
    let position = |frame| Frame { is_inline: false, ..frame };
    a.frames().zip(b.frames()).take_while(|&(a, b)| position(a) == position(b)).count()
}

#[test]
fn totals_are_conserved_and_no_byte_turns_cold_or_comes_closest_to_a_cold_context() {
    let mut folded = 0;
    for seed in 0..500 {
        let rng = &mut Rng::with_seed(seed);
        let mut measured = Profile::default();
        for _ in 0..rng.usize(1..40) {
            let frames: Vec<_> = (0..rng.usize(1..7))
                .map(|_| Frame { is_inline: rng.u8(..5) == 0, ..frame(rng.u64(..3)) })
                .chain([frame(9)])
                .collect();
            let bytes = 1 << rng.u32(..10);
            measured.add_context(
                frames,
                &if rng.bool() { cold(1000, bytes) } else { mib(1, bytes, 1, 0) },
            );
        }
        let (max_depth, min_bytes) = (rng.usize(1..9), rng.u64(..3) * 200);
        let written = promote(&measured, max_depth, min_bytes).to_profile();
        let read = indexed::read(&indexed_file(&written, &Format::default())).unwrap();

        assert_eq!(totals(&read), totals(&measured), "seed {seed}");
        for context in measured.contexts().filter(|context| !is_cold(context.mib)) {
            // The compiler uses only the longest match.
            let closest = |cold| {
                let alike = read.contexts().filter(|it| is_cold(it.mib) == cold);
                alike.map(|it| shared_frames(&it, &context)).max()
            };
            assert!(closest(false) >= closest(true), "seed {seed}");
        }
        let cold_bytes = |profile: &Profile| -> u64 {
            profile.contexts().filter(|it| is_cold(it.mib)).map(|it| it.mib.total_size).sum()
        };
        assert!(cold_bytes(&read) <= cold_bytes(&measured), "seed {seed}");
        folded += read.contexts().filter(|context| context.is_derived()).count();
        assert_eq!(totals(&promote(&read, max_depth, min_bytes).to_profile()), totals(&read));
    }
    assert!(folded > 1000, "{folded}");
}
