//! Counts, bytes and live bytes equal what each fixture knows of itself.

use std::process::Command;

use crate::fixtures;
use crate::support::{Lab, Ledger, Recording};

/// Records and checks a C fixture that has no threads and allocates only at its sites.
fn record_c(source: &str, options: &[&str]) -> Recording {
    let lab = Lab::new();
    let program = Command::new(lab.build("gcc", source));
    let recording = lab.run_recording(&mut lab.record_command(options, &program));
    recording.assert_true_to_ledger();
    recording.profile.assert_sites_are_leaves();
    let truth = Ledger::printed_in(&recording.run.stdout);
    assert_eq!(recording.profile.alloc_count(), truth.alloc_count(), "allocations at no site");
    recording
}

fn record_operators(compiler: &str) {
    let lab = Lab::new();
    let recording = lab.record(&lab.build(compiler, "operators.cc"));
    recording.assert_true_to_ledger();
    recording.profile.assert_sites_are_leaves();
}

#[test]
fn all_ten_glibc_functions_are_counted() {
    record_c("functions.c", &[]);
}

#[test]
fn nested_calls_are_counted_once() {
    let recording = record_c("nested.c", &[]);
    assert_eq!(recording.profile.failed_allocations, 0, "realloc(p, 0) is no failure");
}

#[test]
fn a_failed_call_makes_no_block_and_ends_none() {
    let Recording { run, profile } = record_c("failures.c", &[]);
    assert_eq!(profile.failed_allocations, fixtures::figure::<u64>(&run.stdout, "failed").unwrap());
}

#[test]
fn constructors_and_destructors_are_seen() {
    record_c("outside_main.c", &[]);
}

fn record_every_kind_of_call(links: &str) {
    for source in ["functions.c", "nested.c", "failures.c"] {
        record_c(source, &["--links", links]);
    }
}

#[test]
fn multi_links_count_the_same() {
    record_every_kind_of_call("multi");
}

#[test]
fn perf_links_count_the_same() {
    record_every_kind_of_call("perf");
}

#[test]
fn the_caller_of_new_is_the_leaf_with_gcc() {
    record_operators("g++");
}

#[test]
fn the_caller_of_new_is_the_leaf_with_clang() {
    record_operators("clang++-22");
}

#[test]
fn rust_collections_are_counted() {
    let lab = Lab::new();
    lab.record(&lab.build("rustc", "collections.rs")).assert_true_to_ledger();
}

#[test]
fn sixteen_threads_that_trade_addresses_are_not_confused() {
    let lab = Lab::new();
    let Recording { run, profile } = lab.record(&lab.build("gcc", "threads.c"));
    // Some frees are unknown: glibc empties an ending thread's cache through `free`.
    profile.assert_true_to(&Ledger::printed_in(&run.stdout));
}
