//! Profiles reach an independent receiver whole and once, whatever it does meanwhile.
//! `MEMPROFD_OUTAGE` sets the least length of the outage, such as `5min`.

use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::{
    Daemon, Lab, Object, Process, Profile, Received, Receiver, Service, run, until,
};

const SECRET: &str = "hunter2-c2VjcmV0";

fn start(lab: &Lab, receiver: &Receiver, flags: &[&str]) -> Daemon {
    Daemon::start(lab, &[&["--otlp-endpoint", &receiver.url()], flags].concat())
}

fn report(daemon: &Daemon) -> Value {
    let status = run(daemon.client("status").args(["--format", "json"])).stdout;
    serde_json::from_str::<Object>(&status).unwrap()["otlp"].clone()
}

fn await_report(daemon: &Daemon, is_wanted: impl Fn(&Value) -> bool) -> Value {
    until(|| Some(report(daemon)).filter(&is_wanted))
}

fn await_empty_queue(daemon: &Daemon) -> Value {
    await_report(daemon, |it| it["queued"] == 0)
}

/// Queues one request of four profiles.
fn grow(daemon: &Daemon, service: &mut Service) -> Profile {
    service.keep_blocks();
    daemon.snapshot(service.pid())
}

fn sum(profiles: &[Received], kind: &str) -> u64 {
    profiles.iter().filter(|it| it.kind == kind).map(Received::total).sum()
}

#[test]
fn what_a_real_program_has_sent_adds_up_to_its_report() {
    let (lab, mut receiver) = (Lab::new(), Receiver::start(&[]));
    let python = lab.path("python3");
    std::fs::copy("/usr/bin/python3", &python).unwrap();
    let script = "import sys\nkept = []\nwhile name := sys.stdin.readline().strip():\n  \
                  kept += [__import__(name), bytes(1000)]; print('done', flush=True)";
    let mut command = Command::new(python);
    command.env("PYTHONHOME", "/usr").env("OTEL_SERVICE_NAME", "shop");
    let mut target = Process::start(command.args(["-c", script]));
    let daemon = start(&lab, &receiver, &["--budget", "100%", "--label", "zone=a"]);
    daemon.await_state(target.pid(), "probed");
    for module in ["json", "decimal", "argparse"] {
        target.send(&format!("{module}\n"));
        target.await_stdout("done");
        let profile = daemon.snapshot(target.pid());
        await_empty_queue(&daemon);
        let all = receiver.accepted();
        let last = |kind| all.iter().rfind(|it| it.kind == kind).unwrap();
        let heap = profile.contexts.iter().filter(|it| it.kind == "heap");
        let of_contexts = |of: fn(&_) -> u64| heap.clone().map(of).sum::<u64>();
        assert_eq!(sum(&all, "alloc_objects/count"), of_contexts(|it| it.alloc_count));
        assert_eq!(sum(&all, "alloc_space/bytes"), of_contexts(|it| it.alloc_bytes));
        assert_eq!(last("inuse_objects/count").total(), of_contexts(|it| it.live_count));
        assert_eq!(last("inuse_space/bytes").total(), profile.live_bytes);

        let attributes = &last("alloc_space/bytes").attributes;
        assert!(profile.labels.iter().all(|(key, value)| attributes[key] == **value));
        assert!(attributes["service.name"] == "shop" && attributes["zone"] == "a");
        assert!(
            attributes["process.pid"] == target.pid()
                && attributes["memprofd.basis"] == profile.basis
        );
    }
    daemon.stop();
}

#[test]
fn deltas_add_up_across_an_outage_a_restart_and_a_kill() {
    let outage = std::env::var("MEMPROFD_OUTAGE")
        .map_or(Duration::ZERO, |it| humantime::parse_duration(&it).unwrap());
    let (lab, mut receiver) = (Lab::new(), Receiver::start(&[]));
    let flags = ["--interval", "200ms"];
    let mut daemon = start(&lab, &receiver, &flags);
    let mut service = daemon.probed_service(&lab);
    grow(&daemon, &mut service);
    daemon.stop();

    receiver.answer("down");
    for signal in [Some(Signal::SIGTERM), Some(Signal::SIGKILL), None] {
        let began = Instant::now();
        daemon = start(&lab, &receiver, &flags);
        daemon.await_state(service.pid(), "probed");
        for retries in 1.. {
            grow(&daemon, &mut service);
            await_report(&daemon, |it| it["retries"].as_u64() >= Some(retries));
            if began.elapsed() >= outage / 3 {
                break;
            }
        }
        if let Some(signal) = signal {
            daemon.process.signal(signal);
            daemon.process.finish();
            continue;
        }
        receiver.answer("accept");
        let truth = service.keep_blocks().of("site_kept");
        daemon.snapshot(service.pid());
        let report = await_empty_queue(&daemon);
        assert!(report["dropped"].as_object().unwrap().values().all(|it| it == 0), "{report}");
        daemon.stop();
        let all = receiver.accepted();
        let sent = ["alloc_objects/count", "alloc_space/bytes"].map(|kind| sum(&all, kind));
        eprintln!("{} profiles add up to {sent:?}; the truth is {truth:?}", all.len());
        assert_eq!(sent, [truth.alloc_count, truth.alloc_bytes]);
        assert!(all.iter().flat_map(|it| it.by_leaf.keys()).all(|it| it == "site_kept"));
    }
}

#[test]
fn the_shims_older_blocks_are_in_use_but_no_daemon_sends_them_as_allocated() {
    let (lab, mut receiver) = (Lab::new(), Receiver::start(&[]));
    let mut command = Command::new(lab.build("gcc", "early_heap.c"));
    let mut target = Process::start(command.env("LD_PRELOAD", lab.shim()));
    target.await_stdout("ready");
    for _ in 0..2 {
        let daemon = start(&lab, &receiver, &[]);
        daemon.await_state(target.pid(), "probed");
        let profile = daemon.snapshot(target.pid());
        daemon.stop();
        let all = receiver.accepted();
        let last = all.iter().rfind(|it| it.kind == "inuse_space/bytes").unwrap();
        assert_eq!(last.by_leaf["site_large"], profile.context_of("site_large").live_bytes);
        assert!(
            last.attributes["memprofd.basis"] == "estimate"
                && last.attributes["memprofd.margin"] != 0
        );
        let folders = lab.path("state/profiles").read_dir().unwrap();
        let stored = Vec::from_iter(folders.flat_map(|it| Profile::all_under(&it.unwrap().path())));
        let allocated = stored.iter().flat_map(|it| &it.contexts).map(|it| it.alloc_bytes);
        let earlier = stored.iter().map(|it| it.earlier_bytes).sum::<u64>();
        assert_eq!(sum(&all, "alloc_space/bytes"), allocated.sum::<u64>() - earlier);
        let mut deltas = all.iter().filter(|it| it.kind.starts_with("alloc"));
        assert!(deltas.all(|it| it.by_leaf.keys().eq(["site_passing"])));
    }
}

#[test]
fn every_answer_is_obeyed_and_counted_and_the_secret_stays_one() {
    let (lab, mut receiver) = (Lab::new(), Receiver::start(&[]));
    let mut command = Daemon::command(&lab);
    command
        .arg("--exe")
        .arg(lab.path("*"))
        .env("MEMPROFD_LOG", "info,ureq=trace,ureq_proto::util=trace");
    command
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url())
        .env("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip");
    let daemon = Daemon::start_with(
        &lab,
        command.env("OTEL_EXPORTER_OTLP_HEADERS", format!("Authorization=Bearer%20{SECRET}")),
    );
    let mut service = daemon.probed_service(&lab);
    let mut shown = String::new();
    for (mode, sent, rejected, unconfirmed) in [
        ("status 401", 0, 4, 0),
        ("status 307", 0, 8, 0),
        ("partial 1", 3, 9, 0),
        ("partial 99", 3, 13, 0),
        ("flood", 3, 13, 4),
    ] {
        receiver.answer(mode);
        grow(&daemon, &mut service);
        let report = await_empty_queue(&daemon);
        let counts =
            [&report["sent"], &report["dropped"]["rejected"], &report["dropped"]["unconfirmed"]];
        assert_eq!(counts, [sent, rejected, unconfirmed], "{mode}: {report}");
        shown += &(report.to_string() + &run(&mut daemon.client("status")).stdout);
    }
    assert_eq!(receiver.answer("status 429 2").len(), 5);
    grow(&daemon, &mut service);
    await_report(&daemon, |it| it["retries"] != 0);
    receiver.answer("disconnect");
    await_report(&daemon, |it| it["unanswered"] != 0);
    receiver.answer("accept");
    assert_eq!(await_empty_queue(&daemon)["sent"], 7);

    let requests = receiver.answer("accept");
    let (first, again) = requests[5..].split_first().unwrap();
    assert!(again[0].seconds - first.seconds >= 2.0, "it came back before Retry-After");
    assert!(again.len() >= 2 && again.iter().all(|it| it.profiles[0].id == first.profiles[0].id));
    assert_eq!(
        (&*first.path, &*first.headers["content-encoding"]),
        ("/v1development/profiles", "gzip")
    );
    assert_eq!(first.headers["authorization"], format!("Bearer {SECRET}"));

    until(|| daemon.metric(&["otlp_dropped_profiles_total", "rejected"]).filter(|&it| it == 13.0));
    shown += &String::from_utf8(daemon.request("GET", "/metrics").1).unwrap();
    let log = daemon.stop().stderr;
    assert!(log.contains("401 Unauthorized who is *** ***?"), "{log}");
    shown += &log;
    assert!(!shown.contains('\x1b') && !shown.contains("hunter2"), "{shown}");
}

#[test]
fn a_receiver_that_hangs_holds_up_nothing_and_what_finds_no_room_is_counted() {
    let (lab, mut receiver) = (Lab::new(), Receiver::start(&[]));
    receiver.answer("hang");
    let daemon = start(&lab, &receiver, &["--max-size", "320KiB", "--otlp-timeout", "1h"]);
    let mut service = daemon.probed_service(&lab);
    for round in 1..=20 {
        assert_eq!(grow(&daemon, &mut service).alloc_count(), 100 * round);
    }
    // An eighth of the size has room for ten requests, and one more is being sent.
    let report = report(&daemon);
    assert_eq!([&report["queued"], &report["dropped"]["queue_full"]], [44, 36]);
    let log = daemon.stop().stderr;
    // The last profile, which has only the live heap, has displaced one more request.
    assert!(log.contains("still queued: 42 profiles"), "{log}");
}

#[test]
fn tls_checks_both_ends_and_a_reload_takes_new_settings() {
    let lab = Lab::new();
    let [server, server_key, client, client_key] =
        ["server.pem", "server.key", "client.pem", "client.key"].map(|it| lab.path(it));
    for (certificate, key) in [(&server, &server_key), (&client, &client_key)] {
        let mut openssl = Command::new("openssl");
        openssl.args(
            "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
                .split(' '),
        );
        openssl.args([
            "-addext",
            "subjectAltName=IP:127.0.0.1",
            "-addext",
            "basicConstraints=CA:FALSE",
        ]);
        run(openssl.arg("-out").arg(certificate).arg("-keyout").arg(key));
    }
    let mut receiver = Receiver::start(&[server.clone(), server_key.clone(), client.clone()]);
    let (file, port) = (lab.path("memprofd.toml"), receiver.port);
    let configure = |authority, key| {
        let text = format!(
            "otlp_endpoint = 'https://user:{SECRET}@127.0.0.1:{port}/otlp'\notlp_certificate = {authority:?}\n\
             otlp_client_certificate = {client:?}\notlp_client_key = {key:?}\n[otlp_headers]\nX-Scope-OrgID = 7\n"
        );
        std::fs::write(&file, text).unwrap();
    };
    configure(&client, &client_key);
    let mut daemon = Daemon::start(&lab, &["--config", file.to_str().unwrap()]);
    let mut service = daemon.probed_service(&lab);
    grow(&daemon, &mut service);
    let report = await_report(&daemon, |it| it["retries"] != 0);
    assert!(report["last_error"].as_str().unwrap().contains("certificate"), "{report}");
    assert!(receiver.accepted().is_empty());

    configure(&server, &server_key);
    daemon.process.signal(Signal::SIGHUP);
    daemon.process.await_stderr("memprofd: cannot use");
    configure(&server, &client_key);
    daemon.process.signal(Signal::SIGHUP);
    assert_eq!(await_empty_queue(&daemon)["sent"], 4);
    let request = receiver.answer("accept").remove(0);
    let headers = &request.headers;
    assert_eq!((&*request.path, &*headers["x-scope-orgid"]), ("/otlp/v1development/profiles", "7"));
    assert!(headers["authorization"].starts_with("Basic dXNlcjpodW50ZXIy"));
    assert!(!daemon.stop().stderr.contains("hunter2") && !report.to_string().contains("hunter2"));
}
