//! The probes come off when memprofd cannot enforce a budget, and the profile says so. A guest check
//! freezes its cgroup.

use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::{Daemon, Lab, Process, Profile, Service, memprofd, until};

fn await_breakpoint(service: &Service, is_wanted: bool) {
    until(|| (service.has_breakpoint() == is_wanted).then_some(()));
}

/// The blocks were kept before the gap, and any of them may have been freed in it.
#[track_caller]
fn assert_censored_by_a_gap(profile: &Profile) {
    assert!(!profile.exact && profile.mode == "windows", "{profile:?}");
    let kept = profile.context_of("site_kept");
    assert_eq!((kept.live_count, kept.censored_count), (0, 100));
}

pub fn holder_of(memprofd: &Process) -> Pid {
    let threads = fs::read_dir(format!("/proc/{}/task", memprofd.pid())).unwrap().flatten();
    let children =
        String::from_iter(threads.flat_map(|it| fs::read_to_string(it.path().join("children"))));
    let is_holder = |pid: &&str| {
        fs::read(format!("/proc/{pid}/comm")).is_ok_and(|it| it == b"memprofd-probes\n")
    };
    Pid::from_raw(children.split_whitespace().find(is_holder).unwrap().parse().unwrap())
}

#[test]
fn a_stopped_daemon_leaves_no_probes_and_sets_them_again_when_it_is_continued() {
    for (links, stops_holder) in [("session", false), ("perf", false), ("session", true)] {
        let lab = Lab::new();
        let daemon = Daemon::start(&lab, &["--links", links]);
        let mut service = Service::start(&lab.build("gcc", "service.c"));
        daemon.await_state(service.pid(), "probed");
        service.keep_blocks();
        stops_holder.then(|| kill(holder_of(&daemon.process), Signal::SIGSTOP).unwrap());
        daemon.process.stop();
        await_breakpoint(&service, false);
        daemon.process.signal(Signal::SIGCONT);
        assert_censored_by_a_gap(&daemon.snapshot(service.pid()));

        daemon.await_state(service.pid(), "probed");
        service.obey('l');
        assert_eq!(daemon.snapshot(service.pid()).context_of("site_leaked").live_count, 1);
    }
}

#[test]
fn the_death_of_the_holder_ends_the_window() {
    let lab = Lab::new();
    let daemon = Daemon::start(&lab, &[]);
    let mut service = Service::start(&lab.build("gcc", "service.c"));
    daemon.await_state(service.pid(), "probed");
    service.keep_blocks();
    kill(holder_of(&daemon.process), Signal::SIGKILL).unwrap();
    daemon.await_entry(service.pid(), |it| it["state"] == "probed" && it["windows"] == 2);
    assert!(service.has_breakpoint());
    assert_censored_by_a_gap(&daemon.snapshot(service.pid()));
}

#[test]
fn ctrl_z_detaches_before_attach_stops() {
    let lab = Lab::new();
    let mut service = Service::start(&lab.build("gcc", "service.c"));
    let attach = lab.attach(&service.0, &[]);
    service.keep_blocks();
    for _ in 0..2 {
        attach.stop_by(Signal::SIGTSTP);
        assert!(!service.has_breakpoint());
        attach.signal(Signal::SIGCONT);
        await_breakpoint(&service, true);
    }
    attach.signal(Signal::SIGINT);
    attach.finish().succeeded();
    assert_censored_by_a_gap(&lab.profile());
}

#[test]
fn the_daemons_own_budget_holds_while_an_exact_attach_through_it_is_stopped() {
    let lab = Lab::new();
    let daemon = Daemon::start(&lab, &[]);
    let mut service = Service::start(&lab.build("gcc", "service.c"));
    daemon.await_state(service.pid(), "probed");
    let mut attach = memprofd();
    attach.args(["attach", &service.pid().to_string(), "--exact", "-o"]).arg(lab.output_dir());
    let mut attach = Process::start(attach.arg("--runtime-dir").arg(&daemon.runtime_dir));
    attach.await_stderr("memprofd: attached");
    service.keep_blocks();
    attach.stop_by(Signal::SIGTSTP);
    service.0.send("b");
    daemon.await_state(service.pid(), "resting");
    service.0.send("\n");
    service.0.await_stdout("done");
    attach.signal(Signal::SIGCONT);
    daemon.await_state(service.pid(), "probed");
    attach.signal(Signal::SIGINT);
    attach.finish().succeeded();
    assert_censored_by_a_gap(&lab.profile());
}

#[test]
fn a_child_that_ends_while_the_daemon_is_stopped_is_not_charged_for_that_time() {
    let lab = Lab::new();
    let daemon = Daemon::start(&lab, &[]);
    let mut service = Service::start(&lab.build("gcc", "service.c"));
    daemon.await_state(service.pid(), "probed");
    daemon.process.stop();
    service.obey('f');
    await_breakpoint(&service, false);
    daemon.process.signal(Signal::SIGCONT);
    let entry =
        daemon.await_entry(service.pid(), |it| it["state"] == "probed" && it["windows"] == 2);
    assert!(entry["overhead"].as_f64() < Some(0.005), "{entry:?}");
}

#[test]
fn attach_fails_if_it_is_left_while_the_daemon_is_stopped() {
    let lab = Lab::new();
    let daemon = Daemon::start(&lab, &[]);
    let service = Service::start(&lab.build("gcc", "service.c"));
    daemon.await_state(service.pid(), "probed");
    let attach = lab.attach(&service.0, &["--runtime-dir", daemon.runtime_dir.to_str().unwrap()]);
    daemon.process.stop();
    // The first asks the daemon for the profile, and the second gives up on it.
    [Signal::SIGINT, Signal::SIGTERM].into_iter().for_each(|it| attach.signal(it));
    let finished = attach.finish();
    daemon.process.signal(Signal::SIGCONT);
    assert!(
        finished.status.code() == Some(1) && finished.stderr.contains("it may be stopped"),
        "{finished}"
    );
}
