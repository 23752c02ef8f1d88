//! Resident memory adds up, each part is near the program's own truth, and the sentence is right.
//! `cargo xtask bench memory` runs every mode with every allocator and every kind of growth.

use std::process::Command;

use serde_json::Value;

use crate::resident::{Case, Mode};
use crate::support::{Daemon, Lab, Process, memprofd, run, until};

/// Each case has an allocator and a kind of growth.
fn assert_true_in(mode: Mode, cases: &[(&'static str, &'static str)]) {
    let lab = Lab::new();
    let program = lab.build("gcc", "resident.c");
    for &(allocator, growth) in cases {
        let case = Case { mode, allocator, growth, mib: 48 };
        let outcome = case.run(memprofd().get_program().as_ref(), &program, lab.dir()).unwrap();
        assert!(outcome.worst().1.abs() <= 5.0, "{case:?}: {:?}", outcome.errors);
        assert_eq!(outcome.cause(), case.cause(), "{case:?}: {}", outcome.memory["growth"]);
        assert_eq!(outcome.memory["allocator"], allocator);
    }
}

#[test]
fn record_tells_leaks_holes_and_mappings_apart() {
    assert_true_in(
        Mode::Record,
        &[("glibc", "mappings"), ("jemalloc", "holes"), ("mimalloc", "leak")],
    );
}

#[test]
fn so_does_a_recording_in_the_process() {
    let cases =
        [("glibc", "holes"), ("glibc", "tiny"), ("jemalloc", "leak"), ("mimalloc", "mappings")];
    assert_true_in(Mode::InProcess, &cases);
}

#[test]
fn so_do_samples() {
    assert_true_in(Mode::Sample("8KiB"), &[("glibc", "mappings"), ("mimalloc", "holes")]);
    assert_true_in(Mode::Insert, &[("jemalloc", "mappings")]);
}

#[test]
fn the_shortest_sampled_run_is_read_at_its_start_and_at_its_exit() {
    let lab = Lab::new();
    // The long search for the C library gives a periodic reading time to come before the probes.
    let folders = Vec::from_iter((0..1000).map(|it| format!("/nonexistent/{it}"))).join(":");
    let mut target = Command::new("/bin/true");
    lab.run_recording(&mut lab.sample_command("8KiB", target.env("LD_LIBRARY_PATH", folders)));
    let json = run(memprofd().args(["report", "--format", "json"]).arg(lab.output_dir())).stdout;
    let memory = serde_json::from_str::<Value>(&json).unwrap()["processes"][0]["memory"].take();
    assert_eq!(memory["growth"]["cause"], "none", "{memory}");
}

#[test]
fn the_heap_from_before_an_attach_or_a_fork_is_unattributed() {
    assert_true_in(Mode::Attach, &[("glibc", "leak")]);
    assert_true_in(Mode::RecordChild, &[("jemalloc", "leak")]);
}

#[test]
fn a_late_daemon_has_the_whole_heap_from_the_shim() {
    assert_true_in(Mode::Shim("8KiB"), &[("glibc", "holes")]);
}

#[test]
fn the_daemon_has_a_metric_for_each_part_and_keeps_the_last_reading_of_an_ended_process() {
    const STATIC_BYTES: f64 = (4 << 20) as f64;
    let lab = Lab::new();
    let mut target =
        Process::start(Command::new(lab.build("gcc", "resident.c")).args(["leak", "48"]));
    target.await_stdout("ready");
    let daemon = Daemon::start(&lab, &[]);
    daemon.await_state(target.pid(), "probed");
    target.send("\n");
    target.await_stdout("done");
    let part = |name: &str| daemon.metric(&["memprofd_memory_bytes{", &format!("part=\"{name}\"")]);
    until(|| part("stacks").filter(|&it| it > STATIC_BYTES));
    assert!(part("static_data").unwrap() > STATIC_BYTES && part("shared").unwrap() > STATIC_BYTES);

    target.finish().succeeded();
    let stored = until(|| {
        let store = daemon.state_dir.join("profiles");
        let json = memprofd().args(["report", "--format", "json"]).arg(store).output().unwrap();
        let process = serde_json::from_slice::<Value>(&json.stdout).ok()?["processes"][0].take();
        (process["ending"] == "exited").then_some(process)
    });
    assert!(stored["memory"]["stacks"].as_f64().unwrap() > STATIC_BYTES, "{}", stored["memory"]);
    daemon.stop();
}

#[test]
fn the_arenas_of_python_are_mappings_in_the_text_in_folded_stacks_and_in_a_diff() {
    let labs = [10, 600_000].map(|count| {
        let lab = Lab::new();
        // It leaves without freeing its objects.
        let script = format!("import os; kept = [(str(i),) for i in range({count})]; os._exit(0)");
        lab.record_with(&[], Command::new("/usr/bin/python3").args(["-c", &script]));
        lab
    });
    let [old, new] = labs.each_ref().map(Lab::output_dir);
    let text = run(memprofd().arg("report").arg(&new)).stdout;
    assert!(text.contains("in the program's own mappings: that is probably a leak"), "{text}");
    assert!(text.contains("held by the allocator") && text.contains("resident in all"), "{text}");

    let mapped = |path| {
        let folded =
            run(memprofd().args(["report", "--format", "folded", "--sort", "mapped"]).arg(path));
        folded
            .stdout
            .lines()
            .map(|it| it.rsplit(' ').next().unwrap().parse::<i64>().unwrap())
            .sum::<i64>()
    };
    let growth = mapped(&new) - mapped(&old);
    assert!(growth > 48 << 20, "{growth}");
    let diff =
        |words: &[&str]| memprofd().arg("diff").args([&old, &new]).args(words).output().unwrap();
    let json: Value =
        serde_json::from_slice(&diff(&["--sort", "mapped", "--format", "json"]).stdout).unwrap();
    assert_eq!((&json["growth"], &json["contexts"][0]["kind"]), (&growth.into(), &"mmap".into()));
    assert!(json["new"]["memory"]["own_mappings"].as_i64().unwrap() > 48 << 20);
    assert!(json["new"]["live_bytes"].as_i64().unwrap() < 16 << 20);
    let status = |limit| diff(&["--sort", "mapped", "--fail-above", limit]).status.code();
    assert_eq!([status("1MiB"), status("1GiB")], [Some(3), Some(0)]);

    let merged = labs[0].path("all.snapshot");
    run(memprofd().arg("merge").args([&old, &new]).arg("-o").arg(&merged));
    let json = run(memprofd().args(["report", "--format", "json"]).arg(&merged)).stdout;
    assert!(json.contains("\"memory\":null"));
}
