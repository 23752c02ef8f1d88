//! Clang matches, classifies and hints the contexts of our indexed files.

use std::collections::{BTreeMap, BTreeSet};

use profiler_memprof::class::Thresholds;
use profiler_memprof::indexed::{Format, Profile};

use super::program::{COMPILE, Trace, size, symbolize};
use super::tools::Llvm;
use crate::support::{formats, frame, indexed_file, mib};

const USE: &str = "-fmemory-profile-use=ours";
const COLD_HINT: u64 = 1;

/// A run in which every block is cold but the busy one.
fn profile_of_build(llvm: &Llvm, flags: &str) -> Profile {
    let lifetime = |size| if size == size::BUSY { 1 } else { 300_000 };
    symbolize(
        llvm,
        &Trace::of_build(llvm, flags).profile(|size| (mib(1, size, lifetime(size), 0), vec![])),
    )
}

/// The class, FullStackId and size of each context that clang reports as matched.
fn matches(llvm: &Llvm, flags: &str) -> BTreeSet<(String, u64, u64)> {
    let report = llvm.run(&format!("{COMPILE} -c {USE} -mllvm -memprof-print-match-info {flags}"));
    let parse = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [
            "MemProf",
            class,
            "context",
            "with",
            "id",
            id,
            _,
            _,
            _,
            "size",
            size,
            "is",
            "matched",
            ..,
        ] => Some((class.to_owned(), id.parse().unwrap(), size.parse().unwrap())),
        _ => None,
    };
    report.lines().filter_map(parse).collect()
}

fn predicted_matches(profile: &Profile, thresholds: Thresholds) -> BTreeSet<(String, u64, u64)> {
    (profile.contexts())
        .map(|context| {
            (
                thresholds.classify(context.mib).name().to_owned(),
                context.full_stack_id(),
                context.mib.total_size,
            )
        })
        .collect()
}

#[test]
fn every_context_matches_in_each_format_that_the_release_knows() {
    for llvm in Llvm::releases() {
        let profile = profile_of_build(&llvm, "");
        assert_eq!(profile.contexts().len(), 6);
        for format in formats() {
            llvm.write("ours", &indexed_file(&profile, &format));
            if llvm.reads(&format) {
                assert_eq!(
                    matches(&llvm, ""),
                    predicted_matches(&profile, Thresholds::default()),
                    "{format:?}"
                );
            } else {
                assert!(
                    !llvm.attempt(&format!("{COMPILE} -c {USE}")).status.success(),
                    "{format:?}"
                );
            }
        }
    }
}

#[test]
fn a_profile_without_contexts_is_accepted() {
    for llvm in Llvm::releases() {
        llvm.write("ours", &indexed_file(&Profile::default(), &Format::default()));
        assert_eq!(matches(&llvm, ""), BTreeSet::new());
    }
}

#[test]
fn its_classes_are_ours_at_the_edges() {
    let many = 1 << 40;
    let edges = [
        (1, 200_000, 4),
        (1, 199_999, 4),
        (1, 200_000, 5),
        (0, 200_000, 0),
        (1, 0, 100_000),
        (1, 0, 100_001),
        // These differ from the thresholds by less than single precision can represent.
        (1000, 199_999_999, 0),
        (100_000_000, 30_000_000_000_000, 499_999_999),
        // AllocCount saturates.
        (many, 1000 * many, 0),
        (many, 200_000 * many, 4 * many),
        (many, 200_000 * many, 5 * many),
    ];
    for llvm in Llvm::releases() {
        let leaf = profile_of_build(&llvm, "").contexts().next().unwrap().frames().next().unwrap();
        let mut profile = Profile::default();
        for (caller, (count, lifetime, density)) in (1..).zip(edges) {
            profile.add_context([leaf, frame(caller)], &mib(count, caller, lifetime, density));
        }
        llvm.write("ours", &indexed_file(&profile, &Format::default()));

        let thresholds = Thresholds { use_hot_hints: llvm.release == 19, ..Thresholds::default() };
        assert_eq!(
            matches(&llvm, ""),
            predicted_matches(&profile, thresholds),
            "LLVM {}",
            llvm.release
        );
        if llvm.release >= 22 {
            let thresholds = Thresholds { use_hot_hints: true, ..thresholds };
            assert_eq!(
                matches(&llvm, "-mllvm -memprof-use-hot-hints"),
                predicted_matches(&profile, thresholds)
            );
        }
    }
}

#[test]
fn an_early_inlined_allocation_matches_only_when_listed_under_its_caller() {
    for llvm in Llvm::releases() {
        let profile = profile_of_build(&llvm, "-fno-inline");
        let is_matched = |format| {
            llvm.write("ours", &indexed_file(&profile, &format));
            matches(&llvm, "").iter().any(|&(_, _, size)| size == size::EARLY_INLINED)
        };
        assert!(!is_matched(Format { early_inline_depth: 0, ..Format::default() }));
        assert!(is_matched(Format::default()));
    }
}

#[test]
fn the_rebuilt_program_gets_the_cold_hint_for_cold_contexts_only() {
    let linker_options =
        ["optimize-hot-cold-new", "supports-hot-cold-new", "enable-memprof-context-disambiguation"];
    let linker_flags = linker_options.map(|option| format!("-Wl,-mllvm,-{option}")).join(" ");
    for llvm in Llvm::all_releases() {
        llvm.write("ours", &indexed_file(&profile_of_build(&llvm, ""), &Format::default()));
        let rebuilt = Trace::of_build(&llvm, &format!("{USE} -flto=thin {linker_flags}"));

        let is_cold: BTreeMap<_, _> =
            rebuilt.blocks.iter().map(|block| (block.size, block.hint == COLD_HINT)).collect();
        let cold = [size::INLINED, size::UNROLLED, size::EARLY_INLINED, size::TOUCHED, size::COLD];
        assert_eq!(
            is_cold,
            cold.map(|size| (size, true)).into_iter().chain([(size::BUSY, false)]).collect()
        );

        // Its clones of `make` are named `.memprof.N`, and must still profile as `make`.
        let again = symbolize(&llvm, &rebuilt.profile(|size| (mib(1, size, 0, 0), vec![])));
        llvm.write("ours", &indexed_file(&again, &Format::default()));
        assert_eq!(matches(&llvm, ""), predicted_matches(&again, Thresholds::default()));
    }
}
