//! Every function of an allocator is seen, and no other function is taken for one.

use std::process::Command;

use crate::fixtures;
use crate::support::{Lab, Ledger, Profile, Recording};

/// The flags that link a library of `scripts/fetch-allocators`.
fn current(library: &str) -> [String; 3] {
    let [include, lib] = ["include", "lib"].map(fixtures::current_allocators);
    [format!("-I{include}"), format!("{lib}/{library}"), format!("-Wl,-rpath,{lib}")]
}

fn record(compiler: &str, source: &str, flags: &[&str], arguments: &[&str]) -> Recording {
    let lab = Lab::new();
    lab.record_with(&[], Command::new(lab.build_with(compiler, source, flags)).args(arguments))
}

#[track_caller]
fn assert_true(recording: &Recording) {
    recording.profile.assert_true_to(&Ledger::printed_in(&recording.run.stdout));
}

#[test]
fn every_function_of_mimalloc_2_and_3_is_counted() {
    for flags in [&["-lmimalloc"][..], &current("libmimalloc.so.3").each_ref().map(|it| &**it)] {
        let recording = record("gcc", "mimalloc_calls.c", flags, &[]);
        assert_true(&recording);
        assert_eq!(recording.profile.failed_allocations, 4, "{flags:?}");
    }
}

#[test]
fn current_jemalloc_and_gperftools_are_true_to_the_programs_own_count() {
    for (library, names) in
        [("libjemalloc.so.2", "-DMALLOCX"), ("libtcmalloc.so.4", "-DPREFIX=tc_")]
    {
        let [include, library, search_path] = current(library);
        assert_true(&record("gcc", "family.c", &[names, &include, &library, &search_path], &[]));
        assert_true(&record("g++", "operators.cc", &[&library, &search_path], &[]));
    }
}

#[test]
fn the_calls_that_clang_gives_tokens_and_those_that_return_a_size_are_counted() {
    for abi in ["-fno-sanitize-alloc-token-fast-abi", "-fsanitize-alloc-token-fast-abi"] {
        let flags = ["-fsanitize=alloc-token", "-falloc-token-max=1", abi];
        let recording = record("clang++-22", "tokens.cc", &flags, &[]);
        recording.assert_true_to_ledger();
        recording.profile.assert_sites_are_leaves();
    }
}

#[test]
fn a_namesake_is_not_probed() {
    for (compiler, flags) in [("gcc", "-rdynamic"), ("gcc", "-static"), ("musl-gcc", "-static")] {
        record(compiler, "namesakes.c", &[flags], &[]).assert_true_to_ledger();
    }
}

#[test]
fn the_free_inside_a_wrappers_free_does_not_count_again() {
    for flags in [&[][..], &["-DCOUNTS"]] {
        record("gcc", "wrapper.c", flags, &[]).assert_true_to_ledger();
    }
}

#[track_caller]
fn assert_is_censored(profile: &Profile, site: &str) {
    let context = profile.context_of(site);
    assert_eq!((context.alloc_count, context.live_count, context.censored_count), (100, 0, 100));
    assert_eq!(
        (profile.exact, profile.losses["bulk_releases"], profile.lost_events),
        (false, 1, 1)
    );
}

#[test]
fn the_blocks_of_a_destroyed_heap_are_not_live() {
    for flags in [&["-lmimalloc"][..], &current("libmimalloc.so.3").each_ref().map(|it| &**it)] {
        let Recording { run, profile } = record("gcc", "mimalloc_calls.c", flags, &["destroy"]);
        assert_is_censored(&profile, "site_destroyed");
        assert_eq!(profile.context_of("site_seed").live_count, 1);
        assert!(run.stderr.contains("it freed a whole heap or arena at once"), "{run}");
    }
}

#[test]
fn the_blocks_of_an_arena_that_is_reset_are_not_live() {
    for (way, request) in
        [("name", "reset"), ("name", "destroy"), ("mib", "reset"), ("mib", "destroy")]
    {
        let recording = record("gcc", "arena_reset.c", &["-ljemalloc"], &[way, request]);
        assert_is_censored(&recording.profile, "site_in_arena");
    }
    let profile = record("gcc", "arena_reset.c", &["-ljemalloc"], &["mib", "purge"]).profile;
    profile.assert_exact();
    assert_eq!(profile.context_of("site_in_arena").live_count, 100);
}
