//! Damaged files give an error that names the fault, at a bounded cost.

use fastrand::Rng;
use profiler_memprof::indexed::{self, Format, Profile};
use profiler_memprof::raw::{self, RawProfile, Segment};
use profiler_memprof::{Cause, ReadError};

use crate::support::memory::peak_of;
use crate::support::*;

/// Files of every version.
fn samples(seed: u64) -> Vec<Vec<u8>> {
    let raw = raw::Version::ALL.map(|version| raw_file(&random::raw_profile(seed), version));
    let indexed = formats().take(3).map(|format| {
        indexed_file(
            &random::indexed_profile(seed),
            &Format { schema: Default::default(), ..format },
        )
    });
    indexed.chain(raw).collect()
}

fn error_of(file: &[u8]) -> Option<ReadError> {
    if file.starts_with(&raw::MAGIC.to_le_bytes()) {
        raw::read(file).err()
    } else {
        indexed::read(file).err()
    }
}

#[track_caller]
fn assert_fault(file: &[u8], offset: usize, cause: Cause) {
    assert_eq!(error_of(file), Some(ReadError { offset, cause }));
}

fn with_word(file: &[u8], offset: usize, word: u64) -> Vec<u8> {
    patched(file, offset, &word.to_le_bytes())
}

#[test]
fn every_truncation_is_an_error() {
    for file in (0..3).flat_map(samples) {
        for length in 0..file.len() {
            assert!(error_of(&file[..length]).is_some(), "{length} of {} bytes", file.len());
        }
    }
}

#[test]
fn mutations_cause_no_panic_and_no_large_allocation() {
    let mut rng = Rng::with_seed(7);
    for original in (0..20).flat_map(samples) {
        for _ in 0..400 {
            let mut file = original.clone();
            for _ in 0..rng.usize(1..4) {
                let near_an_end = rng.u64(..16).wrapping_sub(8);
                let words =
                    [near_an_end, rng.u64(..file.len() as u64), 1 << rng.u32(..64), rng.u64(..)];
                let bytes = &words[rng.usize(..4)].to_le_bytes()[..1 << rng.u32(..4)];
                file = patched(&file, rng.usize(..=file.len() - bytes.len()), bytes);
            }
            let (error, peak) = peak_of(|| error_of(&file));
            assert!(peak <= 64 * file.len(), "{peak} bytes for a file of {}", file.len());
            assert!(error.is_none_or(|error| error.offset <= file.len()));
        }
    }
}

#[test]
fn the_other_format_is_named_by_its_magic() {
    let error = raw::read(&indexed_file(&Profile::default(), &Format::default())).unwrap_err();
    assert_eq!(
        error.to_string(),
        "at byte 0: not a raw profile: the magic number is 0x8169666f72706cff"
    );
    let error = indexed::read(&two_raw_contexts()).unwrap_err();
    assert_eq!(error.cause, Cause::BadMagic { expected: "an indexed", found: raw::MAGIC });
}

/// One segment, then records at 128 and 288, then stacks at 456 and 480.
fn two_raw_contexts() -> Vec<u8> {
    let mut profile = RawProfile::new(vec![Segment::default()]);
    profile.add_context([1], &mib(1, 8, 0, 0), &[5]);
    profile.add_context([2], &mib(1, 16, 0, 0), &[6]);
    raw_file(&profile, raw::Version::V4)
}

#[test]
fn raw_faults_are_named_where_they_are() {
    let file = two_raw_contexts();
    let (first_id, huge) = (word_at(&file, 128) as u64, u64::MAX);
    for (offset, word, cause) in [
        (8, 6, Cause::UnsupportedVersion { part: "raw", found: 6, supported: "3, 4 and 5" }),
        (32, huge, Cause::BadOffset { part: "MIB section", start: huge }),
        (48, huge, Cause::CountTooLarge { part: "segment section", count: huge }),
        (80, 33, Cause::BuildIdTooLong(33)),
        (120, 3, Cause::CountTooLarge { part: "MIB section", count: 3 }),
        (128, 42, Cause::UnknownStack(42)),
        (480, first_id, Cause::AmbiguousStack(first_id)),
    ] {
        assert_fault(&with_word(&file, offset, word), offset, cause);
    }
    assert_fault(
        &with_word(&file, 120, 1),
        288,
        Cause::TrailingBytes { part: "MIB section", extra: 160 },
    );
    assert_fault(
        &with_word(&file, 464, huge),
        472,
        Cause::Truncated { part: "stack section", needed: huge, available: 32 },
    );
}

#[test]
fn concatenated_profiles_must_agree_on_segments_and_ids() {
    let file = two_raw_contexts();
    let followed_by_change = |offset| [file.clone(), with_word(&file, offset, 9)].concat();
    assert_fault(&followed_by_change(56), file.len(), Cause::SegmentsDiffer);
    assert_fault(
        &followed_by_change(472),
        file.len() + 128,
        Cause::AmbiguousStack(word_at(&file, 128) as u64),
    );
}

#[test]
fn a_raw_record_with_an_empty_stack_is_dropped_with_its_histogram() {
    let mut file = with_word(&two_raw_contexts(), 488, 0);
    file.truncate(496);
    let profile = raw::read(&with_word(&file, 16, 496)).unwrap();
    assert_eq!(Vec::from_iter(by_pcs(&profile)), [(vec![1], (mib(1, 8, 0, 0), vec![5]))]);
    assert_eq!(profile.dropped(), 1);
}

/// The schema at 192, the call-stack array at 249, the record's item at 259, its table at 344.
fn one_indexed_context() -> Vec<u8> {
    indexed_file(&profile_of(&[(&[frame(2)], mib(1, 8, 0, 0))]), &Format::default())
}

#[test]
fn indexed_faults_are_named_where_they_are() {
    let file = one_indexed_context();
    let bad_table = |fault| Cause::BadTable { part: "record table", fault };
    for (offset, word, cause) in [
        (8, 12, Cause::NoMemProf),
        (
            8,
            15,
            Cause::UnsupportedVersion { part: "container", found: 15, supported: "12, 13 and 14" },
        ),
        (40, 999, Cause::BadOffset { part: "MemProf header", start: 999 }),
        (160, 5, Cause::UnsupportedVersion { part: "MemProf", found: 5, supported: "2, 3 and 4" }),
        (200, 28, Cause::BadSchemaTag(28)),
        (208, 1, Cause::BadSchemaTag(1)),
        (259, 4, bad_table("a hash differs from its key")),
        (291, u64::MAX, Cause::CountTooLarge { part: "record", count: u64::MAX }),
        (299, 2, Cause::UnknownStack(2)),
        (344, 3, bad_table("the bucket count is not a power of two")),
    ] {
        assert_fault(&with_word(&file, offset, word), offset, cause);
    }
    assert_fault(&with_word(&file, 360, 0), 259, bad_table("an item is not in its key's bucket"));
    assert_fault(&with_word(&file, 368, 257), 344, bad_table("a bucket points to no items"));
}

#[test]
fn the_radix_tree_cannot_be_left() {
    let with_element =
        |offset, value: i32| patched(&one_indexed_context(), offset, &value.to_le_bytes());
    assert_fault(
        &with_element(249, -1),
        249,
        Cause::CountTooLarge { part: "call-stack array", count: u32::MAX.into() },
    );
    assert_fault(&with_element(253, 1), 253, Cause::UnknownFrame(1));
    assert_fault(&with_element(253, -1), 253, Cause::BadJump);
    assert_fault(&with_element(253, i32::MIN), 253, Cause::BadJump);
}

#[test]
fn an_indexed_site_with_an_empty_stack_is_dropped() {
    let profile = indexed::read(&patched(&one_indexed_context(), 249, &[0])).unwrap();
    assert_eq!((profile.is_empty(), profile.dropped()), (true, 1));
}

#[test]
fn a_small_file_cannot_expand_to_a_huge_profile() {
    let mut profile = Profile::default();
    for line_offset in 0..1000 {
        let leaf = profiler_memprof::Frame { line_offset, ..frame(1) };
        profile.add_context(
            [leaf].into_iter().chain(std::iter::repeat_n(frame(1), 5000)),
            &mib(1, 8, 0, 0),
        );
    }
    let file = indexed_file(&profile, &Format::default());
    assert!(file.len() < 100_000);
    let (error, peak) = peak_of(|| error_of(&file));
    assert_eq!(error.unwrap().cause, Cause::TooManyFrames { limit: 1 << 22 });
    assert!(peak < 20 << 20, "{peak}");
}
