//! Costs other than a process's own traps count against its budget. The benchmarks measure them.

use std::path::Path;
use std::process::Command;

use crate::support::{Daemon, Lab, Object, Process, Profile, until};

fn start(program: &Path, work: &str, preload: Option<String>) -> Process {
    let mut process =
        Process::start(Command::new(program).arg(work).envs(preload.map(|it| ("LD_PRELOAD", it))));
    process.await_stdout("ready");
    process
}

fn begin_work(process: &mut Process) {
    process.send("\n");
    process.await_stdout("started");
}

fn await_reason(daemon: &Daemon, process: &Process, words: &str) -> Object {
    daemon
        .await_entry(process.pid(), |it| it["reason"].as_str().is_some_and(|it| it.contains(words)))
}

#[test]
fn children_new_threads_and_context_switches_end_a_window_and_status_says_so() {
    let lab = Lab::new();
    let (program, daemon) = (lab.build("gcc", "side_effects.c"), Daemon::start(&lab, &[]));
    let cases =
        [("workers", "its children pay"), ("threads", "starts threads"), ("switches", "switches")];
    for (work, words) in cases {
        let mut process = start(&program, work, None);
        daemon.await_state(process.pid(), "probed");
        begin_work(&mut process);
        let entry = await_reason(&daemon, &process, words);
        assert!(entry["state"] == "resting" && entry["overhead"].as_f64() > Some(0.0), "{entry:?}");
        process.finish().succeeded();
    }
}

#[test]
fn a_process_that_probing_would_slow_for_good_is_not_probed() {
    let lab = Lab::new();
    let program = lab.build("gcc", "side_effects.c");
    // With these budgets, even a machine that is slow or busy makes too many. With a smaller one,
    // the switches that come with the forks would be enough.
    let cases = [
        ("forks", "0.5%", "its forks for good"),
        ("threads", "0.1%", "for good"),
        ("switches", "0.1%", "its switches for good"),
    ];
    for (work, budget, words) in cases {
        let mut process = start(&program, work, None);
        begin_work(&mut process);
        let daemon = Daemon::start(&lab, &["--budget", budget]);
        let is_refused = |it: &Object| it["reason"].as_str().is_some_and(|it| it.contains(words));
        let entry = daemon
            .await_entry(process.pid(), |it| is_refused(it) || it["windows"].as_u64() > Some(0));
        assert!(entry["state"] == "waiting" && entry["windows"] == 0, "{work}: {entry:?}");
        daemon.stop();
    }
}

#[test]
fn the_shim_keeps_its_live_heap_and_loses_its_ticks_when_they_cost_too_much() {
    let lab = Lab::new();
    let (program, daemon) = (lab.build("gcc", "side_effects.c"), Daemon::start(&lab, &[]));
    let mut process = start(&program, "switches", Some(lab.shim()));
    daemon.await_state(process.pid(), "probed");
    begin_work(&mut process);
    let is_mostly_untimed = |it: &Profile| it.ticks["missed"] > 100 + 2 * it.ticks["seen"];
    let profile = until(|| Some(daemon.snapshot(process.pid())).filter(is_mostly_untimed));
    assert_eq!((&*profile.mode, profile.context_of("site_kept").live_count), ("sampled", 1));
}
