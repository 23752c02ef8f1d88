//! `memprofd attach`: joining a running process, and the three ways of leaving it.

use std::process::Command;

use nix::sys::signal::Signal;

use crate::support::{HeldThread, Lab, Ledger, Process};

/// How many blocks from before the attach `on_demand.c` frees in a round.
const EARLY_FREES: u64 = 25;

/// A running `on_demand.c`.
struct Target(Process);

impl Target {
    fn start(lab: &Lab, blocks: u32) -> Self {
        let program = lab.build("gcc", "on_demand.c");
        let mut process = Process::start(Command::new(program).arg(blocks.to_string()));
        process.await_stdout("ready");
        Self(process)
    }

    /// Makes the target allocate and free one round of blocks, and returns its ledger.
    fn round(&mut self) -> Ledger {
        self.0.send("\n");
        Ledger::printed_in(self.0.await_stdout("done"))
    }

    fn assert_unharmed(mut self) {
        self.round();
        self.0.finish().succeeded();
    }
}

fn attach_until_interrupted(options: &[&str]) {
    let lab = Lab::new();
    let mut target = Target::start(&lab, 1000);
    let attach = lab.attach(&target.0, options);
    let truth = target.round();
    attach.signal(Signal::SIGINT);
    let summary = attach.finish().succeeded().stderr;
    assert!(summary.contains("site_other_thread"), "{summary}");

    let profile = lab.profile();
    profile.assert_true_to(&truth);
    assert_eq!(profile.pid, target.0.pid());
    assert_eq!(profile.unknown_frees, EARLY_FREES);
    target.assert_unharmed();
}

#[test]
fn it_leaves_on_sigint_and_counts_earlier_blocks_apart() {
    attach_until_interrupted(&[]);
}

#[test]
fn multi_links_reach_threads_that_already_run() {
    attach_until_interrupted(&["--links", "multi"]);
}

#[test]
fn perf_links_reach_threads_that_already_run() {
    attach_until_interrupted(&["--links", "perf"]);
}

#[test]
fn it_leaves_when_the_duration_is_over() {
    let lab = Lab::new();
    let target = Target::start(&lab, 1000);
    lab.attach(&target.0, &["--duration", "200ms"]).finish().succeeded();
    assert_eq!(lab.profile().pid, target.0.pid());
    target.assert_unharmed();
}

#[test]
fn it_leaves_when_the_target_exits() {
    let lab = Lab::new();
    let mut target = Target::start(&lab, 1000);
    let attach = lab.attach(&target.0, &[]);
    let truth = target.round();
    target.0.finish().succeeded();
    attach.finish().succeeded();
    lab.profile().assert_true_to(&truth);
}

#[test]
fn a_full_ring_is_counted_and_the_profile_is_not_exact() {
    let lab = Lab::new();
    let mut target = Target::start(&lab, 20_000);
    let attach = lab.attach(&target.0, &["--ring-size", "256KiB"]);
    let reader = HeldThread::new(&attach, "events");
    let truth = target.round();
    drop(reader);
    attach.signal(Signal::SIGINT);
    let summary = attach.finish().succeeded().stderr;
    assert!(summary.to_lowercase().contains("not exact"), "{summary}");

    let profile = lab.profile();
    let lost_allocations = profile.losses["ring_full_allocations"];
    assert!(!profile.exact && lost_allocations > 0, "{:?}", profile.losses);
    assert_eq!(profile.lost_events, profile.losses.values().sum::<u64>());
    assert_eq!(profile.alloc_count() + lost_allocations, truth.alloc_count(), "seen or counted");
    target.assert_unharmed();
}
