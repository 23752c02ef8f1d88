//! What the daemon's figures are worth after a burst, a restart or a fork.

use std::path::Path;
use std::process::Command;

use crate::support::{Daemon, Lab, Process, Profile, Service, memprofd, run, until};

fn gate(old: &Path, new: &Path, allowed: &str) -> Option<i32> {
    let mut diff = memprofd();
    diff.arg("diff").args([old, new]).args(["--fail-above", allowed]);
    Process::start(&mut diff).finish().status.code()
}

fn copy_profiles(lab: &Lab, name: &str) {
    run(Command::new("cp").arg("-r").args([lab.path("state/profiles"), lab.path(name)]));
}

#[test]
fn a_burst_gives_a_lower_bound_and_neither_erases_a_leak_nor_passes_the_gate() {
    let lab = Lab::new();
    let daemon = Daemon::start(&lab, &[]);
    let mut service = Service::start(&lab.build("gcc", "service.c"));
    daemon.await_state(service.pid(), "probed");
    let growth = |profile: Profile| {
        profile.contexts.into_iter().find(|it| it.site() == Some("site_leaked"))?.growth
    };
    let mut calls = 0;
    let before = until(|| {
        service.obey('l');
        calls += 1;
        growth(daemon.snapshot(service.pid())).filter(|it| it["age_seconds"].as_f64() > Some(4.0))
    });
    assert_eq!(before["unconfirmed_seconds"], 0.0);
    copy_profiles(&lab, "old");

    service.obey('n');
    daemon.await_entry(service.pid(), |it| {
        it["state"] == "probed" && it["windows"].as_u64() > Some(1)
    });
    let profile = daemon.snapshot(service.pid());
    assert_eq!(profile.basis, "lower_bound");
    assert!(profile.alloc_count() <= 2_000_000 + calls);
    assert!(growth(profile).unwrap()["unconfirmed_seconds"].as_f64() > Some(0.0));
    assert_eq!(gate(&lab.path("old"), &lab.path("state/profiles"), "0"), Some(4));
    until(|| daemon.metric(&["memprofd_lower_bound_processes"]).filter(|&it| it == 1.0));
}

#[test]
fn a_process_counts_once_however_often_the_daemon_restarts() {
    let lab = Lab::new();
    let mut service = Service::start(&lab.build("gcc", "service.c"));
    for start in 0..3 {
        let daemon = Daemon::start(&lab, &[]);
        daemon.await_state(service.pid(), "probed");
        service.keep_blocks();
        daemon.stop();
        if start == 0 {
            copy_profiles(&lab, "old");
        }
    }
    let (store, merged) = (lab.path("state/profiles"), lab.path("all.snapshot"));
    run(memprofd().arg("merge").arg(&store).arg("-o").arg(&merged));
    for (path, calls) in [(&store, 100), (&merged, 300)] {
        let figures =
            Profile::all_under(path).into_iter().map(|it| (it.live_bytes, it.alloc_count()));
        assert_eq!(Vec::from_iter(figures), [(100_000, calls)]);
    }
    assert_eq!(gate(&lab.path("old"), &store, "150KB"), Some(0));
    assert_eq!(gate(&lab.path("old"), &merged, "150KB"), Some(4));
}

#[test]
fn pages_that_workers_share_are_resident_once() {
    const FILLED: f64 = (64 << 20) as f64;
    let lab = Lab::new();
    let mut service = Service::start(&lab.build("gcc", "service.c"));
    service.obey('w');
    let daemon = Daemon::start(&lab, &[]);
    until(|| {
        (daemon.processes().iter().filter(|it| it["state"] == "probed").count() == 5).then_some(())
    });
    // Each of the five has half as much again of its own, so the largest alone is too little.
    let is_right = |bytes: &f64| (3.5 * FILLED..3.8 * FILLED).contains(bytes);
    until(|| daemon.metric(&["memprofd_resident_bytes"]).filter(is_right));
}
