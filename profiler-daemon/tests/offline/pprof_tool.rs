//! The real `pprof`, as Go ships it, reads our files.

use std::path::Path;
use std::process::Command;

use profiler_profile::export::{RawVersion, write_profile};

use crate::profile_dir::{ProfileDir, assert_has};
use crate::synthetic;

fn pprof(file: &Path, flags: &str) -> String {
    let mut go = Command::new("go");
    go.args(["tool", "pprof", "-nodefraction=0"]).args(flags.split(' ')).arg(file);
    let output =
        go.output().expect("this test needs Go, which scripts/install-test-tools installs");
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// A function's own value, and that with its callees.
fn flat_and_cumulative<'a>(top: &'a str, function: &str) -> [&'a str; 2] {
    let rows = top.lines().map(|line| Vec::from_iter(line.split_whitespace()));
    let mut rows = rows.filter(|row| row.get(5) == Some(&function));
    let row = rows.next().unwrap_or_else(|| panic!("no {function} in:\n{top}"));
    [row[0], row[3]]
}

#[test]
fn it_shows_each_measure_with_our_numbers_and_lines() {
    let dir = tempfile::tempdir().unwrap();
    let file = write_profile(dir.path(), &synthetic::app(41), RawVersion::V4).unwrap().pprof;
    for (flags, value) in [
        ("-unit=B", "40960B"),
        ("-unit=B -inuse_space", "4096B"),
        ("-alloc_objects", "10"),
        ("-inuse_objects", "1"),
    ] {
        let top = pprof(&file, &format!("-top {flags}"));
        assert_eq!(flat_and_cumulative(&top, "make(int)"), [value, value]);
        assert_eq!(flat_and_cumulative(&top, "main"), ["0", value]);
    }
    let lines = pprof(&file, "-top -lines");
    assert_has(
        &lines,
        &["File: app", &"ab".repeat(20), "make(int) app.cc:4 (inline)", "grow() app.cc:9"],
    );
}

#[test]
fn it_tells_processes_apart_by_label_and_shows_that_one_is_not_exact() {
    let mut lossy = synthetic::app(42);
    lossy.losses.ring_full_frees = 9;
    let dir = ProfileDir::of(&[("a", &synthetic::app(41)), ("b", &lossy)]);
    dir.text("report . --format pprof -o both.pb.gz");
    let top = |flags| pprof(&dir.path("both.pb.gz"), &format!("-top -alloc_objects {flags}"));

    assert_eq!(flat_and_cumulative(&top("-cum"), "main")[1], "20");
    assert_eq!(flat_and_cumulative(&top("-tagfocus=pid=^42$"), "main")[1], "10");
    assert_has(&top("-cum"), &["pid 42 is not exact: 9 events were lost"]);
}
