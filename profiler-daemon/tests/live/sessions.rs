//! `memprofd attach` through the daemon: a secondary session must not disturb the daemon's profile.

use std::process::Command;

use nix::sys::signal::Signal;

use crate::support::{Daemon, Lab, Ledger, Process, Profile, Service};

/// Runs `work` while `memprofd attach` has the process through the daemon. Returns the attach's
/// profile, and what `work` returned.
fn while_attached<T>(
    daemon: &Daemon,
    pid: u32,
    options: &[&str],
    work: impl FnOnce() -> T,
) -> (Profile, T) {
    let output = Lab::new();
    let mut attach = daemon.client("attach");
    attach.arg(pid.to_string()).args(options).arg("-o").arg(output.output_dir());
    let mut attach = Process::start(&mut attach);
    let said = attach.await_stderr("memprofd: attached");
    assert!(said.contains("through the daemon"), "{said}");
    let outcome = work();
    attach.signal(Signal::SIGINT);
    attach.finish().succeeded();
    (output.profile(), outcome)
}

#[test]
fn an_exact_attach_leaves_the_daemons_sampled_history_whole() {
    let lab = Lab::new();
    // At this interval practically every block of 1000 bytes is sampled.
    let daemon = Daemon::start(&lab, &["--sample", "64", "--budget", "100%"]);
    let program = lab.build("gcc", "service.c");
    let mut service = Service::start_with(Command::new(program).env("LD_PRELOAD", lab.shim()));
    let pid = service.pid();
    daemon.await_state(pid, "probed");

    let assert_whole = |when: &str, truth: &Ledger| {
        let profile = daemon.snapshot(pid);
        let kept = profile.context_of("site_kept");
        assert_eq!(
            (&*profile.source, &*profile.mode, profile.windows, kept.censored_count),
            ("shim", "sampled", 1, 0),
            "source, mode, windows and censored blocks {when} the attach"
        );
        let error = kept.live_count.abs_diff(truth.of("site_kept").live_count);
        assert!(error <= 5, "{when} the attach: {kept:#?}\ntruth: {truth:#?}");
    };
    let before = service.keep_blocks();
    assert_whole("before", &before);

    let (exact, during) = while_attached(&daemon, pid, &["--exact"], || service.keep_blocks());
    exact.assert_true_to(&during.since(&before));
    assert_eq!(exact.source, "allocator");

    assert_whole("after", &service.keep_blocks());
}

#[test]
fn attaching_again_while_old_links_are_closing_counts_nothing_twice() {
    let lab = Lab::new();
    // Perf links close one at a time, so those of one attach are still closing during the next.
    let daemon = Daemon::start(&lab, &["--links", "perf", "--budget", "100%"]);
    let mut service = Process::start(&mut Command::new(lab.build("gcc", "usdt_service.c")));
    service.await_stdout("ready");
    let pid = service.pid();
    assert_eq!(daemon.await_state(pid, "probed")["source"], "usdt");
    let mut allocate = || {
        service.send("\n");
        Ledger::printed_in(service.await_stdout("done"))
    };

    let mut truth = allocate();
    for options in [&["--exact"][..], &[], &["--exact"], &[]] {
        let (profile, after) = while_attached(&daemon, pid, options, &mut allocate);
        assert_eq!(Ledger::measured_in(&profile), after.since(&truth), "attach {options:?}");
        truth = after;
    }
    assert_eq!(Ledger::measured_in(&daemon.snapshot(pid)), truth, "the daemon's profile");
}

#[test]
fn snapshots_of_a_large_heap_lose_no_event_of_another_process() {
    const BLOCKS: u64 = 1_000_000;
    let lab = Lab::new();
    let daemon = Daemon::start(&lab, &["--host-budget", "100%"]);
    let program = lab.build("gcc", "neighbours.c");
    let [mut large, mut steady] = [["hold", &BLOCKS.to_string()], ["steady", "4000"]].map(|role| {
        let mut process = Process::start(Command::new(&program).args(role));
        process.await_stdout("ready");
        daemon.await_state(process.pid(), "probed");
        process
    });

    // An exact attach lifts the budget, so the daemon tracks every block.
    while_attached(&daemon, large.pid(), &["--exact"], || {
        large.signal(Signal::SIGUSR1);
        large.await_stdout("holding");
        let (profile, truth) = while_attached(&daemon, steady.pid(), &["--exact"], || {
            steady.signal(Signal::SIGUSR1);
            daemon.await_entry(steady.pid(), |entry| entry["alloc_count"].as_u64() > Some(0));
            for _ in 0..3 {
                assert_eq!(daemon.snapshot(large.pid()).context_of("site_held").live_count, BLOCKS);
            }
            steady.signal(Signal::SIGUSR1);
            Ledger::printed_in(steady.await_stdout("done"))
        });
        profile.assert_true_to(&truth);
    });
}

#[test]
fn an_attach_fails_and_says_why_when_the_daemon_is_killed() {
    let lab = Lab::new();
    let daemon = Daemon::start(&lab, &[]);
    let service = Service::start(&lab.build("gcc", "service.c"));
    let mut attach = daemon.client("attach");
    attach.arg(service.pid().to_string()).arg("-o").arg(lab.output_dir());
    let mut attach = Process::start(&mut attach);
    assert!(attach.await_stderr("memprofd: attached").contains("through the daemon"));
    daemon.process.signal(Signal::SIGKILL);
    let finished = attach.finish();
    assert_eq!(finished.status.code(), Some(1));
    assert!(finished.stderr.contains("the daemon's profile is lost"), "{}", finished.stderr);
}
