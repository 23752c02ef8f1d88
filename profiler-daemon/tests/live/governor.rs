//! Windows, censoring and the cap on links per file. The benchmarks measure what they cost.

use std::collections::BTreeSet;

use nix::sys::signal::Signal;

use crate::support::{Daemon, Lab, Process, Profile, Service, memprofd, until};

#[track_caller]
fn assert_in_windows_without_a_leak(profile: &Profile) {
    assert!(!profile.exact && profile.mode == "windows", "{profile:?}");
    assert_ne!(profile.basis, "exact");
    let kept = profile.context_of("site_kept");
    assert_eq!((kept.live_count, kept.censored_count, &*kept.class), (0, 100, "unknown"));
    assert!(profile.contexts.iter().any(|it| it.site() == Some("site_busy")));
    assert!(profile.contexts.iter().all(|it| it.live_count == 0), "{profile:?}");
}

#[test]
fn a_process_that_turns_busy_is_cut_off_and_its_blocks_are_censored() {
    let lab = Lab::new();
    let daemon = Daemon::start(&lab, &[]);
    let mut service = Service::start(&lab.build("gcc", "service.c"));
    daemon.await_state(service.pid(), "probed");
    service.keep_blocks();
    service.0.send("b");
    daemon.await_entry(service.pid(), |entry| entry["windows"].as_u64() >= Some(3));
    service.0.send("\n");
    service.0.await_stdout("done");
    assert_in_windows_without_a_leak(&daemon.snapshot(service.pid()));
}

#[test]
fn attach_has_a_budget_unless_it_is_exact() {
    let lab = Lab::new();
    let mut service = Service::start(&lab.build("gcc", "service.c"));
    assert!(!service.has_breakpoint());
    let mut attach = memprofd();
    attach.args(["attach", &service.pid().to_string(), "-o"]).arg(lab.output_dir());
    let mut attach = Process::start(&mut attach);
    attach.await_stderr("memprofd: attached");
    service.keep_blocks();
    service.0.send("b");
    until(|| (!service.has_breakpoint()).then_some(()));
    service.0.send("\n");
    service.0.await_stdout("done");
    attach.signal(Signal::SIGINT);
    attach.finish().succeeded();
    assert_in_windows_without_a_leak(&lab.profile());
}

#[test]
fn past_the_cap_on_links_processes_get_breakpoints_in_round_robin() {
    const CAP: usize = 2;
    let lab = Lab::new();
    let program = lab.build("gcc", "service.c");
    let services = [(); CAP + 1].map(|()| Service::start(&program));
    let daemon = Daemon::start(&lab, &["--max-links", &CAP.to_string()]);
    let with_breakpoints =
        || Vec::from_iter(services.iter().filter(|it| it.has_breakpoint()).map(Service::pid));

    let mut seen = BTreeSet::new();
    until(|| {
        let entries = daemon.processes();
        assert!(entries.iter().filter(|it| it["state"] == "probed").count() <= CAP, "{entries:?}");
        // A link may still be closing when the next one is made, but the excess must not last.
        seen.extend(until(|| Some(with_breakpoints()).filter(|pids| pids.len() <= CAP)));
        (seen.len() == services.len()).then_some(())
    });
    for service in &services {
        daemon.await_entry(service.pid(), |entry| entry["windows"].as_u64() > Some(0));
    }
}
