//! A reader that comes late gets the samples that the shim has kept since the program's start,
//! and the later ones through a ring.

use std::process::Command;

use crate::support::{
    Context, Daemon, Lab, Ledger, Process, Profile, maps_ring, memprofd, run, until,
};

const KEPT: [&str; 3] = ["site_small", "site_large", "site_grown"];

fn start(lab: &Lab, arguments: &[&str]) -> (Process, Ledger) {
    let mut command = Command::new(lab.build("gcc", "early_heap.c"));
    let mut target = Process::start(command.args(arguments).env("LD_PRELOAD", lab.shim()));
    let truth = Ledger::printed_in(target.await_stdout("ready"));
    (target, truth)
}

/// Twice the margin of 95% keeps the test from failing by chance.
#[track_caller]
fn assert_has_heap(profile: &Profile, truth: &Ledger) {
    assert_eq!((&*profile.source, &*profile.basis), ("shim", "estimate"), "{:?}", profile.losses);
    for site in KEPT {
        let contexts = Vec::from_iter(profile.contexts.iter().filter(|it| it.site() == Some(site)));
        let margin = |it: &&Context| it.error.as_ref().and_then(|it| it.live_bytes).unwrap_or(0);
        let (live, margin): (u64, u64) =
            (contexts.iter().map(|it| it.live_bytes).sum(), contexts.iter().map(margin).sum());
        let truth = truth.of(site).live_bytes;
        assert!(
            live.abs_diff(truth) <= 2 * margin + truth / 20 && margin < truth / 2 + (4 << 20),
            "{site}: {live} ± {margin} for {truth}"
        );
        for context in contexts {
            assert_eq!(context.functions()[..2], [site, "main"]);
            assert!(context.growth.is_none() && context.class != "cold", "{context:#?}");
        }
    }
    let passing = profile.contexts.iter().filter(|it| it.site() == Some("site_passing"));
    assert!(passing.map(|it| it.live_bytes).sum::<u64>() < 2 << 20);
}

fn first_snapshot(daemon: &Daemon, target: &Process) -> Profile {
    daemon.await_state(target.pid(), "probed");
    daemon.snapshot(target.pid())
}

#[test]
fn a_late_daemon_and_its_successor_have_the_start_up_heap_and_see_it_freed() {
    let lab = Lab::new();
    let (mut target, truth) = start(&lab, &[]);
    let daemon = Daemon::start(&lab, &[]);
    let profile = first_snapshot(&daemon, &target);
    assert_has_heap(&profile, &truth);
    assert_eq!(profile.cut_stacks, 0);
    daemon.stop();

    let daemon = Daemon::start(&lab, &[]);
    assert_has_heap(&first_snapshot(&daemon, &target), &truth);
    target.send("free\n");
    let truth = Ledger::printed_in(target.await_stdout("ready"));
    assert_eq!(truth.of("site_grown").live_bytes, 0);
    assert_has_heap(&daemon.snapshot(target.pid()), &truth);
}

#[test]
fn a_heap_of_more_samples_than_the_table_holds_is_thinned_and_stays_true() {
    let lab = Lab::new();
    // Its 120 GB are never touched, apart from the allocator's headers.
    let (target, truth) = start(&lab, &["1000"]);
    let daemon = Daemon::start(&lab, &[]);
    let profile = first_snapshot(&daemon, &target);
    let large = profile.context_of("site_large");
    let (margin, truth) =
        (large.error.as_ref().unwrap().live_bytes.unwrap(), truth.of("site_large").live_bytes);
    assert!(large.live_bytes.abs_diff(truth) <= 2 * margin && margin < truth / 10, "{large:#?}");
    assert_eq!(profile.basis, "estimate", "{:?}", profile.losses);
}

fn passing_bytes(profile: &Profile) -> u64 {
    Ledger::measured_in(profile).totals().map(|it| it.alloc_bytes - it.live_bytes).sum()
}

#[test]
fn samples_go_on_through_a_ring_that_outlasts_a_killed_daemon() {
    let lab = Lab::new();
    let (mut target, _) = start(&lab, &[]);
    let daemon = Daemon::start(&lab, &[]);
    until(|| maps_ring(daemon.process.pid()).then_some(()));
    drop(daemon);

    let daemon = Daemon::start(&lab, &[]);
    let before = passing_bytes(&first_snapshot(&daemon, &target));
    assert!(maps_ring(daemon.process.pid()));
    until(|| (passing_bytes(&daemon.snapshot(target.pid())) > before + (50 << 20)).then_some(()));
    target.send("free\n");
    let truth = Ledger::printed_in(target.await_stdout("ready"));
    target.signal(nix::sys::signal::Signal::SIGKILL);
    let last = until(|| daemon.stored().into_iter().find(|it| it.ending == "exited"));
    assert_has_heap(&last, &truth);
    assert_eq!(Ledger::measured_in(&last).of("site_grown").live_bytes, 0);
}

#[test]
fn a_process_with_a_seccomp_filter_is_not_asked_for_a_ring() {
    let lab = Lab::new();
    let (target, truth) = start(&lab, &["1", "confined"]);
    let daemon = Daemon::start(&lab, &[]);
    first_snapshot(&daemon, &target);
    let profile =
        until(|| Some(daemon.snapshot(target.pid())).filter(|it| passing_bytes(it) > 100 << 20));
    assert_has_heap(&profile, &truth);
    assert!(!maps_ring(target.pid()));
}

#[test]
fn attach_has_it_too() {
    let lab = Lab::new();
    let (target, truth) = start(&lab, &[]);
    let mut attach = memprofd();
    attach
        .args(["attach", &target.pid().to_string(), "--duration", "200ms", "-o"])
        .arg(lab.output_dir());
    run(attach.arg("--runtime-dir").arg(lab.path("none")));
    assert_has_heap(&lab.profile(), &truth);
}
