//! The history that a real daemon keeps.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::{Daemon, Lab, Profile, Service, memprofd, run, until};

/// Has the daemon write the process, and returns that snapshot's time as `--at` takes it.
fn stored_now(daemon: &Daemon, service: &Service) -> String {
    let folder = run(daemon.client("snapshot").arg(service.pid().to_string())).stdout;
    let report = run(memprofd().args(["report", "--format", "json", folder.trim()])).stdout;
    let time = report.parse::<Value>().unwrap()["processes"][0]["taken_unix_ms"].as_u64().unwrap();
    format!("@{}.{:03}", time / 1000, time % 1000)
}

fn since(lab: &Lab, time: &str) -> Value {
    let mut diff = memprofd();
    diff.args(["diff", "--format", "json", "--since", time]).arg(lab.path("state"));
    run(&mut diff).stdout.parse().unwrap()
}

#[test]
fn what_grew_is_known_after_the_process_is_killed_and_across_a_restart_of_the_daemon() {
    let lab = Lab::new();
    let daemon = Daemon::start(&lab, &[]);
    let mut service = daemon.probed_service(&lab);
    let truth = service.keep_blocks();
    let first = stored_now(&daemon, &service);
    let round = daemon.stored()[0].context_of("site_kept").live_bytes;
    service.keep_blocks();
    stored_now(&daemon, &service);
    let mut report = memprofd();
    report.args(["report", "--at", &first]).arg(lab.path("state"));
    Profile::reported(&mut report)[0].assert_true_to(&truth);
    assert_eq!(since(&lab, &first)["growth"], round);
    daemon.process.signal(Signal::SIGKILL);
    daemon.process.finish();

    let daemon = Daemon::start(&lab, &[]);
    daemon.await_state(service.pid(), "probed");
    service.keep_blocks();
    let second = stored_now(&daemon, &service);
    service.keep_blocks();
    service.keep_blocks();
    service.0.signal(Signal::SIGKILL);
    until(|| daemon.stored().into_iter().find(|it| it.ending == "exited"));
    daemon.stop();
    let (whole, last) = (since(&lab, &first), since(&lab, &second));
    assert_eq!([&whole["growth"], &last["growth"]], [3 * round, 2 * round]);
    assert_eq!([&whole["since"]["partial"], &last["since"]["partial"]], [1, 0]);
}

#[test]
fn a_service_that_was_restarted_while_no_daemon_ran_has_not_doubled() {
    let lab = Lab::new();
    let (program, mut first) = (lab.build("gcc", "service.c"), None);
    for _ in 0..2 {
        let daemon = Daemon::start(&lab, &[]);
        let mut service = Service::start(&program);
        daemon.await_state(service.pid(), "probed");
        service.keep_blocks();
        first.get_or_insert(stored_now(&daemon, &service));
        daemon.stop();
        service.0.finish().succeeded();
    }
    let diff = since(&lab, &first.unwrap());
    assert_eq!([&diff["growth"], &diff["since"]["ended"]], [0, 1]);
}

#[test]
fn at_the_shortest_interval_the_history_stays_inside_a_small_store() {
    let lab = Lab::new();
    let daemon = Daemon::start(&lab, &["--interval", "100ms", "--max-size", "192KiB"]);
    let mut service = daemon.probed_service(&lab);
    let truth = service.keep_blocks();
    let folder = run(daemon.client("snapshot").arg(service.pid().to_string())).stdout;
    let history = std::path::Path::new(folder.trim()).join("heap.history");
    let mut seen = std::collections::BTreeSet::new();
    until(|| {
        seen.extend(fs::read_dir(&history).ok()?.flatten().map(|it| it.path()));
        assert!(daemon.metric(&["store_bytes"]).unwrap() <= f64::from(192 << 10));
        seen.iter().filter(|it| it.extension().is_some() && !it.exists()).nth(2).map(drop)
    });
    daemon.stored()[0].assert_true_to(&truth);
    daemon.stop();
    assert!(fs::read_dir(history).unwrap().count() > 2);
}
