//! Labels are found, stored and shown, select processes, and group metrics.

use std::process::Command;

use serde_json::json;

use crate::support::{Daemon, Lab, Process, Profile, Service, memprofd, run, until};

#[test]
fn a_recording_has_its_host_service_build_and_the_users_labels() {
    let lab = Lab::new();
    let program = lab.build_with("gcc", "service.c", &["-Wl,--build-id=0x00c0ffee"]);
    let mut record = lab.record_command(&["--label", "team=a b"], &Command::new(program));
    record.env("OTEL_SERVICE_NAME", "shop").env("OTEL_RESOURCE_ATTRIBUTES", "team=x,zone=a%2C1");
    let labels = lab.run_recording(&mut record).profile.labels;
    let host = run(Command::new("uname").arg("-n")).stdout;
    for (key, value) in [
        ("host.name", host.trim()),
        ("service.name", "shop"),
        ("process.executable.build_id.gnu", "00c0ffee"),
        ("team", "a b"),
        ("zone", "a,1"),
    ] {
        assert_eq!(labels[key], value);
    }
    let report = |rule| {
        let mut report = memprofd();
        Process::start(report.arg("report").arg(lab.output_dir()).args(["--select-label", rule]))
            .finish()
    };
    assert!(report("service.name=sh*").status.success());
    assert!(report("service.name=sh").stderr.contains("no process"));
}

#[test]
fn labels_select_processes_and_group_their_metrics() {
    let lab = Lab::new();
    let program = lab.build("gcc", "service.c");
    let [mut first, mut second, other, excluded] = ["shop", "shop", "mail", "shop-old"]
        .map(|name| Service::start_with(Command::new(&program).env("OTEL_SERVICE_NAME", name)));
    let flags = "--select-label service.name=shop* --exclude-label service.name=*-old \
                 --label zone=a --group-by service.name,zone";
    let daemon = Daemon::start(&lab, &Vec::from_iter(flags.split_whitespace()));
    assert_eq!(daemon.await_state(other.pid(), "skipped")["reason"], "not selected");
    assert_eq!(daemon.await_state(excluded.pid(), "skipped")["reason"], "excluded");
    for service in [&mut first, &mut second] {
        assert_eq!(daemon.await_state(service.pid(), "probed")["labels"]["zone"], "a");
        service.keep_blocks();
    }
    assert!(!other.has_breakpoint() && !excluded.has_breakpoint());
    // The daemon has not read the environment of a process that `--exe` rules out.
    assert_eq!(daemon.await_state(std::process::id(), "skipped")["labels"], json!({}));

    let group = ["memprofd_group_allocations_total{service_name=\"shop\",zone=\"a\"} "];
    until(|| daemon.metric(&group).filter(|&it| it == 200.0));
    assert_eq!(daemon.metric(&["memprofd_allocations_total{exe="]), Some(200.0));
    let Profile { labels, .. } = daemon.snapshot(first.pid());
    assert_eq!((&*labels["service.name"], &*labels["zone"]), ("shop", "a"));
    daemon.stop();
}

#[test]
fn a_key_that_no_process_can_have_is_refused() {
    let lab = Lab::new();
    let mut daemon = Daemon::command(&lab);
    daemon.arg("--exe").arg(lab.path("*")).args(["--exclude-label", "k8s.namespace=kube-system"]);
    let stderr = Process::start(&mut daemon).finish().stderr;
    assert!(stderr.contains("the nearest is \"k8s.namespace.name\""), "{stderr}");
}
