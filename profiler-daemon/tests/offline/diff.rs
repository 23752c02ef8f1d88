//! `memprofd diff`

use profiler_profile::snapshot::{Context, GapMargins, MemoryParts, Snapshot};
use serde_json::{Value, json};

use crate::profile_dir::{ProfileDir, assert_has};
use crate::synthetic;

/// The service, built again after an edit above all its functions, and run as another process.
fn rebuilt() -> Snapshot {
    let mut snapshot = synthetic::service(99);
    snapshot.modules[0] = synthetic::module("/opt/new-app", &[0xcd; 20]);
    for location in &mut snapshot.locations {
        location.offset += 0x500;
        let source = location.frames[0].source.as_mut().unwrap();
        (source.line, source.decl_line) = (source.line + 100, source.decl_line + 100);
    }
    snapshot.locations[1].frames[0].function = "serve.constprop.3".into();
    snapshot
}

/// The leaf's function and line, and the growth, of each context that changed.
fn changes(old: &Snapshot, new: &Snapshot) -> Value {
    let diff = ProfileDir::of(&[("old", old), ("new", new)]).json("diff old.snapshot new.snapshot");
    let change =
        |it: &Value| json!([it["frames"][0]["function"], it["frames"][0]["line"], it["growth"]]);
    diff["contexts"].as_array().unwrap().iter().map(change).collect()
}

/// One function, with a live block of each size at each line.
fn calls_at(lines: &[(u32, u64)]) -> Snapshot {
    let location =
        |&(line, _): &(u32, u64)| synthetic::at(0, line.into(), &[synthetic::frame("f", line)]);
    let context = |(&(_, size), at): (&(u32, u64), u32)| synthetic::context(&[at], 1, size);
    Snapshot {
        locations: lines.iter().map(location).collect(),
        contexts: lines.iter().zip(0..).map(context).collect::<Vec<Context>>(),
        ..synthetic::service(41)
    }
}

#[test]
fn one_reading_of_the_resident_memory_is_not_shown_as_no_change() {
    let read_at = |time_ns| {
        let mut snapshot = synthetic::service(41);
        snapshot.capture.memory.push(MemoryParts { time_ns, stacks: 4096, ..Default::default() });
        snapshot
    };
    let dir = ProfileDir::of(&[("a", &read_at(1)), ("b", &read_at(1)), ("c", &read_at(2))]);
    let says = |new| {
        let text = dir.text(&format!("diff a.snapshot {new}.snapshot"));
        ["not measured again", "in all"].map(|words| text.contains(words))
    };
    assert_eq!([says("b"), says("c")], [[true, false], [false, true]]);
}

#[test]
fn contexts_match_across_builds_and_show_the_new_lines() {
    let (old, mut new) = (synthetic::service(41), rebuilt());
    assert_eq!(changes(&old, &new), json!([]));

    new.contexts[1].stats.live_bytes += 3000;
    new.contexts.remove(0);
    assert_eq!(changes(&old, &new), json!([["remember", 140, 3000], ["archive", 30, -(8 << 20)]]));
    assert_has(
        &ProfileDir::of(&[("old", &old), ("new", &new)]).text("diff old.snapshot new.snapshot"),
        &[
            "1 context grew in bytes still live\n  +2.9 KiB  from 10.0 MiB to 10.0 MiB\n      remember  app.cc:140",
            "-8.0 MiB  from 8.0 MiB to 0 B; only in the old profile\n      archive  app.cc:30",
        ],
    );
}

#[test]
fn calls_in_one_function_stay_apart_unless_their_lines_have_moved() {
    let old = calls_at(&[(5, 1000), (8, 10)]);
    let grown = calls_at(&[(5, 1000), (8, 20), (9, 5)]);
    assert_eq!(changes(&old, &grown), json!([["f", 8, 10], ["f", 9, 5]]));

    let moved = calls_at(&[(8, 1000), (11, 20)]);
    assert_eq!(changes(&old, &moved), json!([["f", null, 10]]), "no line is blamed on a guess");
    assert_eq!(changes(&calls_at(&[(5, 1)]), &calls_at(&[(6, 3)])), json!([["f", 6, 2]]));
}

#[test]
fn the_gate_fails_only_above_its_size_and_not_for_what_has_moved() {
    let (old, mut new) = (synthetic::service(41), rebuilt());
    new.locations[2].frames[0].function = "renamed".into();
    new.contexts[1].stats.live_bytes += 2048;
    let dir = ProfileDir::of(&[("old/a", &old), ("new/a", &new)]);
    let status = |arguments| dir.run(arguments).status.code().unwrap();

    assert_eq!(status("diff old new"), 0);
    assert_eq!(status("diff old new --fail-above 2KiB"), 0);
    assert_eq!(status("diff new old --fail-above 0"), 0);
    assert_eq!(status("diff old new --fail-above 0 --sort count"), 0);
    assert_eq!(status("diff old new --fail-above 0 --ignore remember"), 0);
    assert_eq!(status("diff old new --fail-above 0 --focus remembre"), 4);
    let failed = dir.run("diff old new --fail-above 2047");
    assert_eq!(failed.status.code(), Some(3));
    assert_has(&String::from_utf8_lossy(&failed.stderr), &["bytes still live grew by 2.0 KiB"]);
    assert_has(&String::from_utf8_lossy(&failed.stdout), &["remember"]);
    assert_has(&dir.error_of("diff old missing --fail-above 1"), &["missing", "No such file"]);
}

#[test]
fn processes_add_up_and_inexact_or_unmeasured_totals_are_flagged() {
    let mut lossy = synthetic::app(43);
    lossy.losses.ring_full_frees = 5;
    let dir = ProfileDir::of(&[
        ("old/a", &synthetic::app(41)),
        ("new/a", &synthetic::app(42)),
        ("new/b", &lossy),
    ]);

    let diff = dir.json("diff old new --sort count");
    assert_eq!((&diff["growth"], &diff["measure"]), (&json!(12), &json!("alloc_count")));
    assert_eq!((&diff["old"]["exact"], &diff["new"]["exact"]), (&json!(true), &json!(false)));
    assert_eq!(diff["new"].get("cold_bytes"), Some(&Value::Null));
    assert_has(&dir.text("diff old new"), &["new: 2 profiles, 1 of them NOT EXACT"]);
    assert_has(&dir.error_of("diff old new --sort cold"), &["accesses were not sampled"]);
}

#[test]
fn the_gate_has_a_status_of_its_own_for_figures_that_cannot_tell() {
    let status = |change_old: fn(&mut Snapshot), change_new: fn(&mut Snapshot), flags: &str| {
        let [mut old, mut new] = [(); 2].map(|()| synthetic::service(41));
        new.contexts[1].stats.live_bytes += 1 << 20;
        change_old(&mut old);
        change_new(&mut new);
        let dir = ProfileDir::of(&[("old/a", &old), ("new/a", &new)]);
        ["100KiB", "1000KiB", "2MiB"].map(|allowed| {
            dir.run(&format!("diff old new --fail-above {allowed}{flags}")).status.code().unwrap()
        })
    };
    let exact = |_: &mut Snapshot| {};
    let lossy = |it: &mut Snapshot| it.losses.ring_full_allocations = 1;
    let sampled = |it: &mut Snapshot| it.capture.coverage.sample_bytes = 64 << 10;
    let in_windows = |it: &mut Snapshot| {
        it.capture.coverage.unprobed_ns = 1;
        it.capture.coverage.gap_margins = Some(GapMargins { count: 9, bytes: 500 << 10 });
    };
    assert_eq!(status(exact, exact, ""), [3, 3, 0]);
    assert_eq!(status(exact, lossy, ""), [3, 3, 4]);
    assert_eq!(status(lossy, exact, ""), [4, 4, 0]);
    assert_eq!(status(sampled, sampled, ""), [3, 4, 0]);
    assert_eq!(status(exact, in_windows, ""), [3, 3, 4]);
    assert_eq!(status(exact, in_windows, " --sort allocated"), [4, 0, 0]);

    // The daemon has restarted, and the process has grown by more than the new recording saw.
    let before =
        |it: &mut Snapshot| (it.capture.from_start, it.capture.resident_bytes) = (false, 50 << 20);
    let after = |it: &mut Snapshot| {
        (it.capture.from_start, it.capture.resident_bytes) = (false, 60 << 20);
        it.capture.started_unix_ns += it.capture.duration_ns;
    };
    assert_eq!(status(before, after, ""), [3, 3, 4]);
    let restarted = |it: &mut Snapshot| {
        (it.capture.from_start, it.process.exec_count) = (false, 1);
        it.capture.started_unix_ns += it.capture.duration_ns;
    };
    assert_eq!(status(before, after, " --sort count"), [0, 0, 0]);
    assert_eq!(status(before, restarted, " --sort allocated"), [4, 4, 4]);

    let maps_much = |it: &mut Snapshot| {
        it.capture.resident_bytes = 1 << 30;
        it.mappings.push(synthetic::context(&[0], 1, 1 << 30));
    };
    assert_eq!(status(exact, maps_much, ""), [3, 3, 4]);
    assert_eq!(status(maps_much, maps_much, ""), [3, 3, 0]);
}
