//! `report --at` and `diff --since`, on stores that the daemon's own code has written.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use memprofd::daemon::store::{MergeUsers, Retention, Store, lock_folder};
use profiler_profile::history::Time;
use profiler_profile::snapshot::{ColdRule, Ending, Snapshot};
use serde_json::{Value, json};

use crate::profile_dir::{ProfileDir, assert_has};
use crate::synthetic;

/// 2027-01-01T00:00:00Z
const MIDNIGHT_MS: u64 = 1_798_761_600_000;
const HOUR_MS: u64 = 3_600_000;
pub const MIB: u64 = 1 << 20;

/// A process that began at the first hour. At the second, `remember` holds all its live bytes.
pub fn service(pid: u32, [began, hour]: [u64; 2], live_mib: u64) -> Snapshot {
    let mut snapshot = synthetic::service(pid);
    snapshot.process.start_ticks = began * HOUR_MS / 10;
    snapshot.capture.started_unix_ns = (MIDNIGHT_MS + began * HOUR_MS) * 1_000_000;
    snapshot.capture.duration_ns = (hour - began) * HOUR_MS * 1_000_000;
    snapshot.capture.resident_bytes = (live_mib + 20) * MIB;
    snapshot.contexts[0].stats.live_bytes = 0;
    snapshot.contexts[1].stats.live_bytes = live_mib * MIB;
    snapshot
}

fn ended(mut snapshot: Snapshot, ending: Ending) -> Snapshot {
    snapshot.capture.ending = ending;
    snapshot
}

/// The same process as a later daemon records it, from the hour `began`.
fn recorded_anew(pid: u32, hours: [u64; 2], live_mib: u64) -> Snapshot {
    let mut snapshot = service(pid, hours, live_mib);
    (snapshot.process.start_ticks, snapshot.process.exec_count) = (0, 1);
    snapshot
}

/// It has 10 MiB for each hour until 4:00.
pub fn leaker(pid: u32) -> Vec<Snapshot> {
    (1..=4).map(|hour| service(pid, [0, hour], 10 * hour)).collect()
}

pub fn write_store(root: &Path, snapshots: &[Snapshot]) {
    let mut store = Store::open(root, lock_folder(root).unwrap()).unwrap();
    snapshots.iter().for_each(|it| drop(store.write(it).unwrap()));
    store.merge_builds(ColdRule::default(), &MergeUsers::new(&[])).unwrap();
}

fn store_of(snapshots: &[Snapshot]) -> ProfileDir {
    let dir = ProfileDir::of(&[]);
    write_store(&dir.path("state"), snapshots);
    dir
}

fn time(clock: &str) -> String {
    format!("2027-01-01T{clock}Z")
}

/// Each process's pid, live MiB and the hour of its snapshot.
fn reported(dir: &ProfileDir, arguments: &str) -> Vec<[u64; 3]> {
    let row = |it: &Value| {
        let [pid, live, taken] =
            ["pid", "live_bytes", "taken_unix_ms"].map(|name| it[name].as_u64().unwrap());
        [pid, live / MIB, (taken - MIDNIGHT_MS) / HOUR_MS]
    };
    let report = dir.json(&format!("report {arguments}"));
    let mut rows = Vec::from_iter(report["processes"].as_array().unwrap().iter().map(row));
    rows.sort();
    rows
}

/// The growth in MiB, and the counts in `since` that are not 0.
fn growth(dir: &ProfileDir, path: &str, clock: &str) -> (i64, Value) {
    let mut diff = dir.json(&format!("diff {path} --since {}", time(clock)));
    diff["since"].as_object_mut().unwrap().retain(|name, count| name != "unix_ms" && count != 0);
    (diff["growth"].as_i64().unwrap() / MIB as i64, diff["since"].take())
}

fn gate(dir: &ProfileDir, clock: &str, size: &str) -> Option<i32> {
    dir.run(&format!("diff state --since {} --fail-above {size}", time(clock))).status.code()
}

#[test]
fn a_report_takes_the_latest_snapshot_at_or_before_the_time_from_any_path_or_copy() {
    let dir = store_of(&[leaker(1), vec![service(2, [2, 3], 5), service(2, [2, 4], 6)]].concat());
    assert!(
        Command::new("cp")
            .arg("-r")
            .args(["state", "copy"].map(|it| dir.path(it)))
            .status()
            .unwrap()
            .success()
    );
    for path in ["state", "state/profiles", "copy", "."] {
        let at = |clock| reported(&dir, &format!("{path} --at {}", time(clock)));
        assert_eq!(at("02:59:59.999"), [[1, 20, 2]]);
        assert_eq!(at("03:00"), [[1, 30, 3], [2, 5, 3]]);
        assert_eq!(at("23:00"), reported(&dir, path));
    }
    for path in
        ["copy/profiles/app-1-0-0", "copy/profiles/app-1-0-0/heap.snapshot", "state --pid 1"]
    {
        assert_eq!(reported(&dir, &format!("{path} --at {}", time("03:30"))), [[1, 30, 3]]);
        assert_eq!(growth(&dir, path, "01:30"), (30, json!({})));
    }
}

#[test]
fn every_format_says_which_snapshots_it_used_in_the_local_zone() {
    let dir = store_of(&[leaker(1), vec![service(2, [2, 3], 5)]].concat());
    let run = |arguments: &str| {
        let output = dir.command(arguments).env("TZ", "CET-1").output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let mut text = String::new();
        let mut unzipped = flate2::read::GzDecoder::new(output.stdout.as_slice());
        let mut bytes = Vec::new();
        let _is_pprof = std::io::Read::read_to_end(&mut unzipped, &mut bytes);
        [&bytes, &output.stdout, &output.stderr]
            .iter()
            .for_each(|it| text += &String::from_utf8_lossy(it));
        text
    };
    let note = "as of 2027-01-01T03:30:00+01:00: 1 profile, taken at 2027-01-01T03:00:00+01:00; no \
                snapshot is that old in 1 other recording";
    for format in ["text", "html", "folded", "pprof"] {
        assert_has(&run(&format!("report state --at 2027-01-01T03:30 --format {format}")), &[note]);
    }
    let folded =
        run("report state --at 2027-01-01T03:30 --format folded --sort live --focus remember");
    assert_has(&folded, &[&format!("remember {}\n", 20 * MIB)]);
    for format in ["text", "html"] {
        let diff = run(&format!("diff state --since 2027-01-01T03:30 --pid 1 --format {format}"));
        assert_has(
            &diff,
            &["old: taken at 2027-01-01T03:00:00+01:00", "new: taken at 2027-01-01T05:00:00+01:00"],
        );
    }
    let diff = dir.json(&format!("diff state --since {}", time("03:00")));
    assert_eq!(diff["old"]["taken_unix_ms"], json!(vec![MIDNIGHT_MS + 3 * HOUR_MS; 2]));
}

#[test]
fn a_time_with_no_data_is_an_error_that_names_the_nearest() {
    let mut snapshots = leaker(1);
    snapshots[0].capture.duration_ns += 123_456_789;
    let dir = store_of(&snapshots);
    let error_of = |line: String| {
        let output = dir.command(&line).env("TZ", "UTC").output().unwrap();
        assert!(output.status.code() == Some(1) && output.stdout.is_empty(), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    };
    let first = "2027-01-01T01:00:00.123+00:00";
    for command in ["report state --at", "diff state --since"] {
        assert_has(
            &error_of(format!("{command} {}", time("01:00"))),
            &["no snapshot at or before", first],
        );
        dir.text(&format!("{command} {first}"));
        assert_has(
            &error_of(format!("{command} {first} --pid 7")),
            &["no process in state has that --pid"],
        );
    }
    let too_late = error_of(format!("diff state --since {}", time("05:00")));
    assert_has(&too_late, &["the nearest is of 2027-01-01T04:00:00+00:00"]);
    assert_has(
        &dir.error_of("report state/builds --at now"),
        &["has no history: it is a merged profile"],
    );
    for line in [
        "diff state",
        "diff state state --since 6h",
        "diff state --since 6",
        "report state --at soon",
    ] {
        assert_eq!(dir.run(line).status.code(), Some(2), "{line}");
    }
    assert_eq!(reported(&dir, "state --at -0s").len(), 1);
}

#[test]
fn a_service_that_was_restarted_has_not_doubled() {
    let killed = [service(1, [0, 1], 50), ended(service(1, [0, 3], 90), Ending::Exited)];
    let others = [
        service(2, [3, 4], 55),
        ended(service(3, [2, 3], 500), Ending::Exited),
        ended(service(4, [0, 1], 700), Ending::Exited),
    ];
    let dir = store_of(&[&killed[..], &others].concat());
    assert_eq!(
        growth(&dir, "state", "01:30"),
        (5, json!({"began": 1, "ended": 1, "began_and_ended": 1}))
    );
    assert_has(
        &dir.text(&format!("diff state --since {}", time("01:30"))),
        &["app (pid 1) with 90.0 MiB live"],
    );
    assert_eq!(growth(&dir, "state --pid 1", "01:30"), (40, json!({})));
    let calls =
        synthetic::service(0).contexts.iter().map(|it| it.stats.mib.alloc_count).sum::<u64>();
    assert_eq!(
        dir.json(&format!("diff state --sort count --since {}", time("01:30")))["growth"],
        2 * calls
    );
    assert_eq!(["6MiB", "4MiB"].map(|size| gate(&dir, "01:30", size)), [Some(0), Some(3)]);

    let mut after_reboot = service(1, [3, 4], 55);
    after_reboot.process.boot_id = "next".into();
    let dir = store_of(&[
        killed[0].clone(),
        ended(service(1, [0, 2], 60), Ending::Detached),
        after_reboot,
    ]);
    assert_eq!(growth(&dir, "state", "01:30"), (5, json!({"began": 1, "ended": 1})));
}

#[test]
fn recordings_from_before_and_after_a_restart_of_the_daemon_are_never_compared() {
    // Through the shim, the later daemon finds the earlier blocks again.
    for (ending, found_again) in [(Ending::Detached, 0), (Ending::Running, 130)] {
        let before = [service(1, [0, 1], 100), ended(service(1, [0, 2], 120), ending)];
        let after = [4, 5].map(|hour| recorded_anew(1, [3, hour], found_again + hour));
        let dir = store_of(&[before, after].concat());
        assert_eq!(growth(&dir, "state", "01:30"), (21, json!({"partial": 1})));
        assert_eq!(growth(&dir, "state", "02:30"), (1, json!({"partial": 1})));
        assert_eq!(growth(&dir, "state", "04:30"), (1, json!({})));
        assert_eq!(["01:30", "04:30"].map(|clock| gate(&dir, clock, "25MiB")), [Some(4), Some(0)]);
        let at = |clock| reported(&dir, &format!("state --at {}", time(clock)));
        assert_eq!([at("02:30"), at("04:30")], [[[1, 120, 2]], [[1, found_again + 4, 4]]]);
    }
}

#[test]
fn a_process_that_was_found_late_or_is_idle_shows_no_false_growth() {
    let mut found_late = [3, 4].map(|hour| service(2, [2, hour], 300 + hour));
    found_late.iter_mut().for_each(|it| it.process.start_ticks = 1);
    let (idle, outdated) = (service(3, [0, 1], 0), service(4, [0, 1], 9));
    let dir = store_of(&[leaker(1), found_late.into(), vec![idle, outdated]].concat());
    assert_eq!(growth(&dir, "state", "01:30"), (31, json!({"partial": 1, "outdated": 1})));
    assert_eq!(growth(&dir, "state --pid 3", "01:30"), (0, json!({})));
}

#[test]
fn the_gate_does_not_pass_what_the_daemon_has_not_written() {
    let dir = store_of(
        &[leaker(1), vec![service(2, [0, 1], 0), service(3, [0, 1], 9), service(3, [0, 2], 9)]]
            .concat(),
    );
    let statuses = ["01:30", "02:30", "05:00"].map(|clock| gate(&dir, clock, "1GiB"));
    assert_eq!(statuses, [Some(0), Some(4), Some(1)]);
}

#[test]
fn the_blocks_that_a_child_has_inherited_are_no_growth() {
    for (is_forked, of_child) in [(true, 2), (false, 22)] {
        let mut child = service(2, [2, 4], 22);
        child.process.is_forked = is_forked;
        child.contexts[1].stats.uncertainty.get_or_insert_default().earlier_bytes = 20 * MIB;
        let dir = store_of(&[leaker(1), vec![child]].concat());
        assert_eq!(growth(&dir, "state", "01:30").0, 30 + of_child);
    }
}

#[test]
fn the_history_outlives_a_damaged_latest_snapshot() {
    let dir = store_of(&leaker(1));
    fs::write(dir.path("state/profiles/app-1-0-0/heap.snapshot"), "").unwrap();
    assert_eq!(reported(&dir, &format!("state --at {}", time("02:30"))), [[1, 20, 2]]);
    assert_eq!((growth(&dir, "state", "01:30").0, gate(&dir, "01:30", "1GiB")), (20, Some(4)));
}

#[test]
fn debug_info_that_comes_later_moves_no_bytes_between_contexts() {
    let mut snapshots = leaker(1);
    snapshots[0].locations.iter_mut().for_each(|it| it.frames.clear());
    let diff = store_of(&snapshots).json(&format!("diff state --since {}", time("01:00")));
    assert_eq!(diff["contexts"].as_array().unwrap().len(), 1);
    assert_eq!(diff["contexts"][0]["old"]["live_bytes"], 10 * MIB);
}

#[test]
fn other_commands_leave_the_earlier_snapshots_alone_and_a_damaged_one_is_named() {
    let dir = store_of(&leaker(1));
    let files = fs::read_dir(dir.path("state/profiles/app-1-0-0/heap.history")).unwrap();
    let second = files
        .map(|it| it.unwrap().path())
        .find(|it| it.to_str().unwrap().contains("-20971520-"))
        .unwrap();
    assert_eq!(reported(&dir, second.to_str().unwrap()), [[1, 20, 2]]);
    fs::write(&second, "damaged").unwrap();

    for line in ["report state", "verify state/profiles", "merge state --format snapshot -o sum"] {
        let output = dir.run(line);
        assert!(!format!("{output:?}").contains("heap.history"), "{output:?}");
    }
    let sum = &dir.json("report sum")["processes"][0];
    assert_eq!([&sum["live_bytes"], &sum["taken_unix_ms"]], [&json!(40 * MIB), &Value::Null]);
    let report = dir.json(&format!("report state --at {}", time("02:30")));
    assert_eq!(report["processes"][0]["live_bytes"], 10 * MIB);
    assert_has(report["skipped_files"][0]["path"].as_str().unwrap(), &["-20971520-"]);
    assert_eq!(gate(&dir, "02:30", "1GiB"), Some(4));
}

#[test]
fn a_store_of_the_released_layout_opens_whole_and_gains_a_history() {
    let dir = ProfileDir::of(&[]);
    let released = fs::read(
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/offline/version-1/heap.snapshot"),
    )
    .unwrap();
    let snapshot = Snapshot::read_from(released.as_slice()).unwrap();
    let name = profiler_profile::export::folder_name(&snapshot.process);
    let build = hex::encode(&snapshot.modules.iter().find(|it| it.is_main).unwrap().build_id);
    let (file, running) = (
        format!("state/profiles/{name}/heap.snapshot"),
        dir.path(&format!("state/builds/{build}/running")),
    );
    dir.0.write(&file, &released);
    fs::create_dir_all(&running).unwrap();
    fs::hard_link(dir.path(&file), running.join(name)).unwrap();
    let before = dir.json("report state");
    assert_eq!(dir.json("report state --at now"), before);

    let mut others = leaker(1);
    others.iter_mut().for_each(|it| it.modules[0].is_main = false);
    write_store(&dir.path("state"), &others);
    let mut store =
        Store::open(&dir.path("state"), lock_folder(&dir.path("state")).unwrap()).unwrap();
    let retention = Retention { max_bytes: 1 << 30, max_age: Duration::from_hours(24) };
    store.expire(retention, Time(MIDNIGHT_MS + 4 * HOUR_MS));
    assert_eq!(dir.json(&format!("report state --at now --pid {}", snapshot.process.pid)), before);
    let count = |report: &Value| report["processes"][0]["alloc_count"].clone();
    assert_eq!(count(&dir.json("report state/builds")), count(&before));
    assert_eq!(growth(&dir, "state --pid 1", "02:00"), (20, json!({})));
}
