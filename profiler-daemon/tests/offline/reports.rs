//! The text report, the JSON report and the summary.

use std::fs;
use std::path::Path;

use profiler_profile::export::{RawVersion, write_profile};
use profiler_profile::report::{self, Format, Options, Selection};
use profiler_profile::snapshot::Snapshot;
use serde_json::{Value, json};

use crate::profile_dir::assert_has;
use crate::synthetic;

fn report(path: &Path, format: Format) -> String {
    let mut out = Vec::new();
    report::run(path, &Selection::default(), &Options { format, ..Options::default() }, &mut out)
        .unwrap();
    String::from_utf8(out).unwrap()
}

fn report_of(snapshot: &Snapshot, format: Format) -> String {
    let dir = tempfile::tempdir().unwrap();
    report(&write_profile(dir.path(), snapshot, RawVersion::V4).unwrap().snapshot, format)
}

/// The summary, with `DIR` for the temporary directory.
fn summary_of(snapshots: &[Snapshot]) -> String {
    let dir = tempfile::tempdir().unwrap();
    let digest = |it| synthetic::digest(&dir.path().join("a b"), it);
    let mut out = Vec::new();
    report::summary(&Vec::from_iter(snapshots.iter().map(digest)), &mut out).unwrap();
    String::from_utf8(out).unwrap().replace(dir.path().to_str().unwrap(), "DIR")
}

#[track_caller]
fn assert_members(object: &Value, wanted: Value) {
    for (name, value) in wanted.as_object().unwrap() {
        assert_eq!(object.get(name), Some(value), "{name}");
    }
}

#[test]
fn json_keeps_its_contract() {
    let report: Value =
        serde_json::from_str(&report_of(&synthetic::app(41), Format::Json)).unwrap();

    assert_eq!(report["version"], 1);
    let process = &report["processes"][0];
    assert_members(process, json!({"pid": 41, "exe": "/usr/bin/app", "exact": true}));
    assert_members(process, json!({"lost_events": 0, "cuts": {"no_unwind_info": 2}}));
    let [largest, nameless] = &process["contexts"].as_array().unwrap()[..] else { panic!() };
    assert_members(largest, json!({"alloc_count": 10, "alloc_bytes": 40960, "live_count": 1}));
    assert_members(
        largest,
        json!({"live_bytes": 4096, "mean_lifetime_ms": 300_000.0, "cut": null}),
    );
    assert_members(largest, json!({"accesses": null, "histogram": null, "class": "unknown"}));
    assert_members(largest, json!({"sizes": [{"min": 4096, "max": 8191, "count": 10}]}));
    let frames = &largest["frames"];
    assert_members(&frames[0], json!({"function": "make(int)", "file": "app.cc", "line": 4}));
    assert_eq!([0, 1, 2].map(|depth| frames[depth]["inline"] == true), [true, false, false]);
    let frame = &nameless["frames"][0];
    assert_members(frame, json!({"function": null, "file": null, "line": null, "inline": false}));
    assert_members(frame, json!({"module": "/lib/libstdc++.so.6", "offset": 0x1abc}));
}

#[test]
fn a_folder_gives_the_latest_snapshot_of_each_image_largest_first() {
    let dir = tempfile::tempdir().unwrap();
    let snapshot = |pid, exec_count, duration_ns, size| {
        let mut snapshot = synthetic::app(pid);
        (snapshot.process.exec_count, snapshot.capture.duration_ns) = (exec_count, duration_ns);
        snapshot.contexts = vec![synthetic::context(&[2], 1, size)];
        snapshot
    };
    for (folder, snapshot) in [
        ("a", snapshot(41, 0, 1, 999)),
        ("b/deeper", snapshot(41, 0, 3, 10)),
        ("c", snapshot(41, 0, 2, 999)),
        ("c", snapshot(41, 1, 1, 20)),
        ("c", snapshot(42, 0, 1, 30)),
    ] {
        write_profile(&dir.path().join(folder), &snapshot, RawVersion::V4).unwrap();
    }
    std::os::unix::fs::symlink(dir.path(), dir.path().join("loop")).unwrap();

    let report: Value = serde_json::from_str(&report(dir.path(), Format::Json)).unwrap();

    let sizes = report["processes"].as_array().unwrap().iter().map(|it| it["alloc_bytes"].clone());
    assert_eq!(Vec::from_iter(sizes), [30, 20, 10]);
}

#[test]
fn what_cannot_be_reported_is_named_before_any_output() {
    let dir = tempfile::tempdir().unwrap();
    let error_of = |path: &Path| {
        let mut out = Vec::new();
        let error =
            report::run(path, &Selection::default(), &Options::default(), &mut out).unwrap_err();
        assert!(out.is_empty());
        format!("{error:#}")
    };
    assert_has(&error_of(dir.path()), &["no *.snapshot file"]);
    assert_has(&error_of(&dir.path().join("missing")), &["missing", "No such file"]);
    fs::write(dir.path().join("bad.snapshot"), "plain text").unwrap();
    assert_has(&error_of(dir.path()), &["bad.snapshot", "not a memprofd snapshot"]);
}

#[test]
fn text_tells_how_it_was_taken_and_where_the_bytes_went() {
    assert_has(
        &report_of(&synthetic::app(41), Format::Text),
        &[
            "app (pid 41): /usr/bin/app",
            "traced for 5.0 min from its start at 2023-11-14T22:13:20Z until its exit",
            "40.0 KiB in 12 allocations",
            "exact: no event was lost",
            "10 blocks of 4.0 KiB, mean life 5.0 min",
            "make(int)  app.cc:4 (inlined)\n      grow()  app.cc:9\n      main  app.cc:20\n",
            "libstdc++.so.6+0x1abc\n      … the stack is cut: no_unwind_info",
        ],
    );
}

#[test]
fn a_profile_with_losses_is_never_called_exact() {
    let mut snapshot = synthetic::app(41);
    snapshot.losses.ring_full_frees = 1200;
    let verdict = ["NOT EXACT, totals are lower bounds: 1,200 events lost (ring_full_frees 1,200)"];
    assert_has(&report_of(&snapshot, Format::Text), &verdict);
    assert_has(&report_of(&snapshot, Format::Json), &[r#""exact":false"#, r#""lost_events":1200"#]);
    assert_has(&summary_of(&[snapshot]), &verdict);
}

#[test]
fn control_characters_from_a_target_do_not_reach_the_terminal() {
    let hostile = "x\x1b[2J\r\u{9b}\u{202e}";
    let mut snapshot = synthetic::app(41);
    (snapshot.process.comm, snapshot.process.exe) = (hostile.into(), hostile.into());
    snapshot.modules[0].path = hostile.into();
    let frame = &mut snapshot.locations[1].frames[0];
    (frame.function, frame.source.as_mut().unwrap().file) = (hostile.into(), hostile.into());

    for text in [report_of(&snapshot, Format::Text), summary_of(&[snapshot])] {
        assert_has(&text, &[r"x\u{1b}[2J\r"]);
        assert!(!text.contains(['\x1b', '\r', '\u{9b}', '\u{202e}']), "{text:?}");
    }
}

#[test]
fn the_summary_names_the_programs_own_site_its_files_and_the_next_command() {
    let mut snapshot = synthetic::app(41);
    snapshot.locations[1].frames[0].function = "_ZNSt6vectorIcSaIcEE7reserveEm".into();
    assert_has(
        &summary_of(&[snapshot]),
        &[
            "4.0 KiB live in 2 blocks",
            "grow()  app.cc:9",
            "cut stacks: 2 of the allocations",
            "{heap.snapshot,heap.memprofraw,heap.profdata,heap.pb.gz}",
            "next: memprofd report 'DIR/a b/app-41-500-0'\n",
        ],
    );
}

#[test]
fn the_summary_says_what_would_fill_an_empty_profdata() {
    let mut snapshot = synthetic::app(41);
    assert!(!summary_of(std::slice::from_ref(&snapshot)).contains("is empty"));
    snapshot.locations.iter_mut().flat_map(|at| &mut at.frames).for_each(|it| it.source = None);
    assert_has(&summary_of(&[snapshot]), &["the .profdata is empty", "build with -g"]);
}

#[test]
fn the_summary_of_many_processes_stays_short_and_hides_no_loss() {
    let mut snapshots: Vec<_> = (1..=50).map(synthetic::app).collect();
    snapshots[40].contexts.push(synthetic::context(&[2], 1, 1 << 30));
    snapshots[49].losses.unpaired_calls = 7;

    let summary = summary_of(&snapshots);

    assert!(summary.starts_with("memprofd: app (pid 41)") && summary.lines().count() < 35);
    assert_has(&summary, &["47 smaller profiles", "NOT EXACT: 7 events", "report 'DIR/a b'\n"]);
}
