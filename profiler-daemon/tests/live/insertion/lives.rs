//! The sampler sleeps, wakes, is inherited, and is taken over by the daemon.

use nix::sys::signal::Signal;

use super::{
    assert_is_true, attach_command, attached, foretold, insert, leave, maps, obey, only_child,
    running, start,
};
use crate::support::{Daemon, Lab, Ledger, Process, maps_ring, until};

#[test]
fn a_second_attach_wakes_it_and_sees_a_library_that_came_meanwhile() {
    let lab = Lab::new();
    let mut target = start(&mut running(&lab, "gcc", &[]));
    let first = insert(&lab, target.pid());
    target.obey("r");
    leave(&lab, first);
    assert!(foretold(target.pid()).contains("it has the sampler"));
    for flags in [&[][..], &["--insert"]] {
        let asleep = obey(&mut target, "lpr");
        let attach = attached(attach_command(&lab, target.pid()).args(flags));
        let truth = obey(&mut target, "rp").since(&asleep);
        assert_is_true(&leave(&lab, attach), &truth);
    }
    assert_eq!(maps(target.pid()).matches("memprofd-sampler").count(), 2, "its code and its data");
}

#[test]
fn a_forked_child_has_it_too() {
    let lab = Lab::new();
    let mut target = start(&mut running(&lab, "gcc", &[]));
    let of_parent = insert(&lab, target.pid());
    let before = obey(&mut target, "rf");
    assert_is_true(&leave(&lab, of_parent), &before);
    let attach = attached(&mut attach_command(&lab, only_child(target.pid())));
    let truth = obey(&mut target, "r").since(&before);
    assert_is_true(&leave(&lab, attach), &truth);
    target.finish().succeeded();
}

#[test]
fn a_daemon_shares_its_process_with_the_insertion_and_then_goes_on_with_the_sampler() {
    let lab = Lab::new();
    let mut target = start(&mut running(&lab, "gcc", &[]));
    let daemon = Daemon::start(&lab, &[]);
    daemon.await_entry(target.pid(), |it| it["windows"].as_u64() > Some(0));
    assert!(!maps(target.pid()).contains("memprofd-sampler"), "only the flag changes a process");
    let attach = insert(&lab, target.pid());
    let truth = obey(&mut target, "r");
    assert_is_true(&leave(&lab, attach), &truth);
    let profile = daemon.snapshot(target.pid());
    assert_eq!((&*profile.source, profile.lost_events), ("shim", 0), "{:?}", profile.losses);
    assert_eq!(Ledger::measured_in(&profile).of("site_calloc"), truth.of("site_calloc"));
}

#[test]
fn a_daemon_wakes_a_sampler_that_it_finds_or_that_comes_behind_its_back() {
    let lab = Lab::new();
    let mut command = running(&lab, "gcc", &[]);
    let (early, late) = (start(&mut command), start(&mut command));
    leave(&lab, insert(&lab, early.pid()));
    let daemon = Daemon::start(&lab, &[]);
    daemon.await_entry(late.pid(), |it| it["windows"].as_u64() > Some(0));
    leave(&lab, attached(super::attach_with(&lab, late.pid(), "64", "none").arg("--insert")));
    for mut target in [early, late] {
        daemon.await_entry(target.pid(), |it| it["windows"].as_u64() > Some(0));
        until(|| (daemon.snapshot(target.pid()).source == "shim").then_some(()));
        until(|| {
            target.obey("r");
            let profile = daemon.snapshot(target.pid());
            profile.contexts.iter().any(|it| it.site().is_some() && it.live_bytes > 0).then_some(())
        });
    }
}

#[test]
fn an_idle_process_is_waited_for_and_a_killed_insertion_is_finished_by_the_next() {
    let lab = Lab::new();
    let mut target = start(running(&lab, "gcc", &[]).arg("idle"));
    let pid = target.pid();
    let waiting = || {
        let mut attach = Process::start(attach_command(&lab, pid).arg("--insert"));
        attach.await_stderr("memprofd: waiting for process");
        attach
    };
    drop(waiting());
    target.obey(" ");
    assert!(maps(pid).contains("memprofd-sampler"));

    // Without its wrappers in place, the sampler must not be taken for a source.
    drop(waiting());
    let plain = attached(&mut attach_command(&lab, pid));
    target.obey(" ");
    assert_eq!(leave(&lab, plain).source, "allocator");

    let mut attach = waiting();
    until(|| {
        target.obey(" ");
        foretold(pid).contains("it has the sampler").then_some(())
    });
    attach.await_stderr("memprofd: attached");
    let truth = obey(&mut target, "r");
    assert_is_true(&leave(&lab, attach), &truth);
}

#[test]
fn two_readers_that_start_together_both_get_every_sample() {
    let (lab, other_lab) = (Lab::new(), Lab::new());
    let mut target = start(running(&lab, "gcc", &[]).arg("idle"));
    let mut first = Process::start(attach_command(&lab, target.pid()).arg("--insert"));
    until(|| {
        target.obey(" ");
        foretold(target.pid()).contains("it has the sampler").then_some(())
    });
    first.await_stderr("memprofd: attached");
    // The first has seen samples that the second has not, and would find the ring sooner.
    target.obey(&" ".repeat(20));
    let second = attached(&mut attach_command(&other_lab, target.pid()));
    target.obey(&" ".repeat(50));
    let truth = obey(&mut target, "rrr");
    assert_is_true(&leave(&other_lab, second), &truth);
    assert_is_true(&leave(&lab, first), &truth);
}

#[test]
fn an_idle_process_does_not_hold_up_a_busy_one() {
    let lab = Lab::new();
    let mut command = running(&lab, "gcc", &[]);
    let (busy, idle) = (start(&mut command), start(command.arg("idle")));
    let attach =
        attached(attach_command(&lab, idle.pid()).args(["--insert", &busy.pid().to_string()]));
    assert!(attach.to_string().contains(&format!("{}: it has not called", idle.pid())), "{attach}");
    assert!(foretold(busy.pid()).contains("it has the sampler"));
}

#[test]
fn a_filter_that_comes_while_an_insertion_is_pending_kills_nothing() {
    let lab = Lab::new();
    let mut command = running(&lab, "gcc", &["-Wl,-z,lazy"]);
    command.arg("idle");
    for (calls_before, is_killed) in [(0, true), (1, true), (1, false)] {
        let mut target = start(&mut command);
        let mut attach = Process::start(attach_command(&lab, target.pid()).arg("--insert"));
        attach.await_stderr("memprofd: waiting for process");
        if calls_before > 0 {
            target.obey(" ");
            // By then its next step is queued.
            until(|| maps(target.pid()).contains("memprofd-sampler").then_some(()));
            foretold(target.pid());
        }
        attach.signal(if is_killed { Signal::SIGKILL } else { Signal::SIGINT });
        assert!(!attach.finish().status.success());
        target.obey("cr");
        target.finish().succeeded();
    }
}

#[test]
fn a_process_that_may_not_read_the_counter_gets_a_ring_without_it() {
    let lab = Lab::new();
    let mut target = start(&mut running(&lab, "gcc", &[]));
    target.obey("t");
    let attach = insert(&lab, target.pid());
    until(|| maps_ring(attach.pid()).then_some(()));
    let truth = obey(&mut target, "r");
    assert_is_true(&leave(&lab, attach), &truth);
}
