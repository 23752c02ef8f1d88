//! `verify` passes what the writers make, and names the first record that was altered.

use profiler_memprof::indexed::{self, Format, Reader, Version};
use profiler_memprof::raw::{self, RawProfile};
use profiler_memprof::verify::{Fault, Ids};
use profiler_memprof::{Field, MemInfoBlock};

use crate::support::*;

fn raw_contexts(stacks: &[u64], histogram: &[u64]) -> Vec<u8> {
    let mut profile = RawProfile::default();
    stacks.iter().for_each(|&pc| profile.add_context([pc], &mib(1, 8, 0, 0), histogram));
    raw_file(&profile, raw::Version::V4)
}

fn indexed_contexts(version: Version) -> Vec<u8> {
    let contexts: [(&[_], _); 2] =
        [(&[frame(1), frame(3)], mib(1, 777, 0, 0)), (&[frame(2), frame(3)], mib(1, 888, 0, 0))];
    indexed_file(&profile_of(&contexts), &Format { version, ..Format::default() })
}

/// Replaces the first `count` places that hold the word `old`.
fn replaced(file: &[u8], old: u64, new: u64, count: usize) -> Vec<u8> {
    let places = (0..file.len()).filter(|&at| file[at..].starts_with(&old.to_le_bytes()));
    places.take(count).fold(file.to_vec(), |file, at| patched(&file, at, &new.to_le_bytes()))
}

#[track_caller]
fn assert_names(fault: Fault, start: &str, problem: &str) {
    let said = fault.to_string();
    assert!(said.starts_with(start) && said.contains(problem), "{said}");
}

#[test]
fn what_the_writers_make_is_sound() {
    let sound = raw::verify(&raw_contexts(&[1, 2], &[])).unwrap();
    assert_eq!((sound.ids, sound.records, sound.cautions.len()), (Ids::Hashes, 2, 0));
    for (version, ids) in
        Version::ALL.into_iter().zip([Ids::Hashes, Ids::Positions, Ids::Positions])
    {
        let sound = indexed::verify(&indexed_contexts(version)).unwrap();
        assert_eq!((sound.ids, sound.records, sound.contexts), (ids, 3, 2));
        assert!(sound.cautions.is_empty());
    }
}

#[test]
fn an_altered_pc_is_found_by_its_hash() {
    let file = replaced(&raw_contexts(&[0x1111, 0x2222, 0x3333], &[]), 0x2222, 0x2223, 1);
    assert_names(raw::verify(&file).unwrap_err(), "record 2, at byte 216", "is not the hash");
}

#[test]
fn opaque_raw_ids_must_each_name_one_stack_and_not_be_reserved() {
    let with_id = |pc, id| {
        let file = raw_contexts(&[pc], &[]);
        replaced(&file, word_at(&file, 64) as u64, id, 2)
    };
    assert_eq!(raw::verify(&with_id(0x1111, 5)).unwrap().ids, Ids::Opaque);
    let ambiguous = [with_id(0x1111, 5), with_id(0x2222, 5)].concat();
    assert_names(raw::verify(&ambiguous).unwrap_err(), "record 2,", "named another stack");
    assert_names(raw::verify(&with_id(1, u64::MAX)).unwrap_err(), "record 1,", "reserves");
}

#[test]
fn what_aborts_llvm_is_a_caution() {
    let sound = raw::verify(&raw_contexts(&[1], &[4]).repeat(2)).unwrap();
    assert!(sound.cautions[0].contains("aborts"), "{sound:?}");
}

#[test]
fn an_altered_frame_or_stack_of_version_2_is_found_by_its_hash() {
    let file = indexed_contexts(Version::V2);
    let id = |guid| profiler_memprof::hash::frame_id(&frame(guid));
    let frame_at =
        file.windows(17).position(|it| it[..16] == *b"\x02\0\0\0\0\0\0\0\x01\0\0\0\x02\0\0\0");
    let other_line = patched(&file, frame_at.unwrap() + 8, &[9]);
    assert_names(
        indexed::verify(&other_line).unwrap_err(),
        "record 2 (function 0x0000000000000002)",
        "FrameId",
    );

    // The first two places are the frame's own hash and key.
    let other_leaf = replaced(&file, id(2), id(1), 3);
    let frame_table_end = word_at(&file, 160 + 32);
    let other_leaf = [&file[..frame_table_end], &other_leaf[frame_table_end..]].concat();
    assert_names(indexed::verify(&other_leaf).unwrap_err(), "record 2 ", "CallStackId");
}

#[test]
fn records_must_agree_and_list_only_their_own_stacks() {
    let file = indexed_contexts(Version::V3);
    let fault = indexed::verify(&replaced(&file, 888, 889, 1)).unwrap_err();
    assert_names(fault, "record 3 ", "other statistics under function 0x0000000000000002");

    let records: Vec<_> = Reader::new(&file).unwrap().records().map(Result::unwrap).collect();
    let [first, second] = [0, 1].map(|index| records[index].alloc_sites[0].stack);
    let crossed = patched(&file, second.offset, &(first.stored as u32).to_le_bytes());
    assert_names(indexed::verify(&crossed).unwrap_err(), "record 2 ", "its function is not in");
    let nowhere = patched(&file, second.offset, &[0xff; 4]);
    assert_names(indexed::verify(&nowhere).unwrap_err(), "record 2 ", "there is no stack");
}

#[test]
fn a_summary_must_count_the_contexts() {
    let file = patched(&indexed_contexts(Version::V4), 160 + 44, &[7]);
    assert_eq!(indexed::verify(&file), Err(Fault::Summary { stated: 7, found: 2 }));
}

#[test]
fn impossible_statistics_are_faults_and_a_missing_field_is_a_caution() {
    let verify = |mib: MemInfoBlock, schema| {
        let format = Format { schema, ..Format::default() };
        indexed::verify(&indexed_file(&profile_of(&[(&[frame(1)], mib)]), &format))
    };
    let backward = MemInfoBlock { min_size: 9, max_size: 8, ..mib(2, 17, 0, 0) };
    assert_names(verify(backward, indexed::Schema::full()).unwrap_err(), "record 1 ", "MinSize 9");
    let sound = verify(backward, indexed::Schema::of(&[Field::AllocCount])).unwrap();
    assert_eq!(sound.cautions.len(), 3);
}
