//! How stacks become contexts, and contexts become records.

use std::collections::BTreeMap;
use std::io::ErrorKind;

use profiler_memprof::Frame;
use profiler_memprof::indexed::{self, Format, Profile, Reader};
use profiler_memprof::raw::{self, RawProfile, Segment};

use crate::support::*;

#[test]
fn raw_stacks_with_equal_pcs_add_their_blocks_and_histograms() {
    let mut profile = RawProfile::default();
    profile.add_context([1, 2], &mib(1, 8, 0, 0), &[u64::MAX, 1]);
    profile.add_context([1, 2], &mib(2, 48, 0, 0), &[1, 2, 3]);
    profile.add_context([], &mib(1, 8, 0, 0), &[9]);

    let contexts: Vec<_> =
        profile.contexts().map(|context| (context.mib.total_size, context.histogram)).collect();
    assert_eq!(contexts, [(56, &[u64::MAX, 3, 3][..])]);
    assert_eq!(profile.dropped(), 1);
}

#[test]
fn alike_contexts_are_merged_and_empty_ones_are_counted() {
    let (stack, block) = ([inline_frame(1), frame(2), frame(3)], mib(1, 8, 0, 0));
    let profile = profile_of(&[(&stack, block), (&[], block), (&stack, block), (&[], block)]);

    let contexts: Vec<_> =
        by_frames(&profile).into_iter().map(|(frames, mib)| (frames, mib.alloc_count)).collect();
    assert_eq!(contexts, [(stack.to_vec(), 2)]);
    assert_eq!(profile.dropped(), 2);
}

#[test]
fn stacks_that_differ_only_in_inlining_are_one_context() {
    let profile = profile_of(&[
        (&[inline_frame(1), frame(2), frame(3)], mib(1, 8, 0, 0)),
        (&[frame(1), inline_frame(2), frame(3)], mib(1, 8, 0, 0)),
    ]);
    let contexts: Vec<_> =
        by_frames(&profile).into_iter().map(|(frames, mib)| (frames, mib.alloc_count)).collect();
    assert_eq!(contexts, [(vec![inline_frame(1), inline_frame(2), frame(3)], 2)]);
}

#[test]
fn a_stack_that_begins_with_the_mark_of_a_fold_is_counted_as_dropped() {
    let mut profile = Profile::default();
    let stack = [Frame { column: 3, ..Frame::FOLDED }, Frame::new("main", 1, 2, 3, false)];
    assert_eq!(profile.add_context(stack, &Default::default()), None);
    assert_eq!((profile.contexts().len(), profile.dropped()), (0, 1));
}

#[test]
fn a_call_above_its_declaration_keeps_16_bits_of_line_offset() {
    let masked = Frame::new("f", 20, 10, 1, false);
    assert_eq!(masked.line_offset, 65526);
    let profile =
        profile_of(&[(&[Frame { line_offset: -10i32 as u32, ..masked }], mib(1, 8, 0, 0))]);
    assert!(profile.contexts().flat_map(|context| context.frames()).eq([masked]));
}

#[test]
fn records_list_allocations_by_leaf_group_and_calls_by_whole_group() {
    let stack = [inline_frame(1), frame(2), inline_frame(3), frame(4), frame(5)];
    let profile = profile_of(&[(&stack, mib(1, 8, 0, 0))]);
    let listing = |allocates: bool, call: &[Frame]| Listing {
        alloc_sites: Vec::from_iter(allocates.then(|| stack.to_vec())),
        call_sites: Vec::from_iter((!call.is_empty()).then(|| call.to_vec())),
    };
    for format in formats() {
        for (early_inline_depth, listed) in [(0, 2), (1, 2), (4, 4), (99, 5)] {
            let expected = BTreeMap::from([
                (1, listing(true, &[])),
                (2, listing(true, &stack[..2])),
                (3, listing(listed >= 3, &stack[2..4])),
                (4, listing(listed >= 4, &stack[2..4])),
                (5, listing(listed >= 5, &stack[4..])),
            ]);
            assert_eq!(
                listings(&indexed_file(&profile, &Format { early_inline_depth, ..format.clone() })),
                expected
            );
        }
    }
}

#[test]
fn a_recursive_function_lists_each_stack_once() {
    let stack = [inline_frame(1), frame(1), inline_frame(1), frame(1)];
    let file = indexed_file(&profile_of(&[(&stack, mib(1, 8, 0, 0))]), &Format::default());
    let listing =
        Listing { alloc_sites: vec![stack.to_vec()], call_sites: vec![stack[..2].to_vec()] };
    assert_eq!(listings(&file), BTreeMap::from([(1, listing)]));
}

#[test]
fn stacks_share_their_tails_in_the_radix_tree() {
    let tail: Vec<_> = (1000..1100).map(frame).collect();
    let mut profile = Profile::default();
    for leaf in 0..50 {
        profile.add_context([frame(leaf)].into_iter().chain(tail.clone()), &mib(1, 8, 0, 0));
    }
    let file = indexed_file(&profile, &Format::default());
    let elements = (word_at(&file, 176) - word_at(&file, 168)) / 4;
    // The tail once; a length, a leaf and a jump for each context; two for each call site.
    assert!(elements <= 100 + 50 * 3 + 100 * 2, "{elements}");
}

#[test]
fn merging_files_adds_up_contexts_and_lists_a_binary_once() {
    let mut sum = Profile::default();
    for (format, leaf) in formats().zip([1, 1, 2]) {
        let mut profile = profile_of(&[(&[inline_frame(leaf), frame(9)], mib(1, 8, 0, 0))]);
        profile.binary_ids = vec![vec![leaf as u8; 20]];
        Reader::new(&indexed_file(&profile, &format)).unwrap().merge_into(&mut sum).unwrap();
    }
    assert!(sum.contexts().map(|context| context.mib.total_size).eq([16, 8]));
    assert_eq!(sum.binary_ids, [[1; 20], [2; 20]]);
}

#[test]
fn what_a_format_cannot_hold_is_refused_before_a_byte_is_written() {
    let mut file = Vec::new();
    let long_id = RawProfile::new(vec![Segment { build_id: vec![1; 33], ..Segment::default() }]);
    let error = raw::write(&long_id, raw::Version::V4, &mut file).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);

    let mut one_bucket = Profile::default();
    one_bucket.add_context((0..1 << 16).map(|function| frame(function << 32)), &mib(1, 8, 0, 0));
    let error = indexed::write(&one_bucket, &Format::default(), &mut file).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(file.is_empty());
}

#[test]
fn a_full_sink_is_an_error() {
    let raw = raw::write(&random::raw_profile(1), raw::Version::V4, &mut [0; 10][..]);
    let indexed = indexed::write(&random::indexed_profile(1), &Format::default(), &mut [0; 10][..]);
    assert_eq!([raw.unwrap_err().kind(), indexed.unwrap_err().kind()], [ErrorKind::WriteZero; 2]);
}
