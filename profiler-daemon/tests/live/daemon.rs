//! `memprofd daemon`: which processes it selects, what it stores, and how it answers clients.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use crate::fixtures;
use crate::support::{Daemon, Lab, Process, Service, run, until};

const NOBODY: u32 = 65534;

#[test]
fn a_quiet_process_that_starts_later_is_exact_on_request_and_at_its_exit() {
    let lab = Lab::new();
    let daemon = Daemon::start(&lab, &[]);
    let mut service = daemon.probed_service(&lab);
    let truth = service.keep_blocks();
    daemon.snapshot(service.pid()).assert_true_to(&truth);

    let truth = service.keep_blocks();
    service.0.finish().succeeded();
    let last = until(|| daemon.stored().into_iter().find(|it| it.ending == "exited"));
    last.assert_true_to(&truth);
    assert_eq!((last.basis.as_str(), last.mode.as_str()), ("exact", "continuous"));
    daemon.stop();
}

#[test]
fn what_is_not_selected_or_is_excluded_gets_no_probe_and_status_says_why() {
    let lab = Lab::new();
    let program = lab.build("gcc", "service.c");
    let [other, excluded] = ["other", "service-old"].map(|name| {
        fs::hard_link(&program, lab.path(name)).unwrap();
        Service::start(&lab.path(name))
    });
    let selected = Service::start(&program);
    let daemon = Daemon::start(&lab, &["--comm", "^service", "--exclude-exe", "*-old"]);
    daemon.await_state(selected.pid(), "probed");
    assert_eq!(daemon.await_state(other.pid(), "skipped")["reason"], "not selected");
    assert_eq!(daemon.await_state(excluded.pid(), "skipped")["reason"], "excluded");
    assert!(selected.has_breakpoint() && !other.has_breakpoint() && !excluded.has_breakpoint());
    daemon.stop();
    until(|| (!selected.has_breakpoint()).then_some(()));
}

#[test]
fn in_a_pid_namespace_it_selects_all_but_itself_and_pid_1() {
    let lab = Lab::new();
    let mut namespace = Command::new("unshare");
    namespace.args(["--pid", "--mount-proc", "--kill-child", "sh", "-c", r#""$@" & "$0"; exit"#]);
    namespace.arg(lab.build("gcc", "service.c"));
    let daemon = Daemon::start_with(&lab, &mut fixtures::wrap(namespace, &Daemon::command(&lab)));
    assert!(daemon.await_state(1, "skipped")["reason"].as_str().unwrap().contains("PID 1"));
    let probed = until(|| daemon.processes().into_iter().find(|it| it["state"] == "probed"));
    assert_eq!(probed["comm"], "service");
    let own = until(|| daemon.processes().into_iter().find(|it| it["comm"] == "memprofd"));
    assert_eq!(own["state"], "skipped");
}

#[test]
fn an_exec_starts_a_new_profile() {
    let lab = Lab::new();
    let daemon = Daemon::start(&lab, &[]);
    let mut service = daemon.probed_service(&lab);
    service.keep_blocks();
    let before = service.keep_blocks();
    service.0.send("e");
    service.0.await_stdout("ready");
    until(|| daemon.stored().into_iter().find(|it| it.ending == "execed")).assert_true_to(&before);

    daemon.await_state(service.pid(), "probed");
    let after = service.keep_blocks();
    let profile = daemon.snapshot(service.pid());
    profile.assert_true_to(&after);
    assert_eq!(profile.exec_count, 1);
}

#[test]
fn a_child_loses_the_breakpoints_that_it_inherited() {
    let lab = Lab::new();
    let daemon = Daemon::start(&lab, &["--comm", "^service$"]);
    let mut service = daemon.probed_service(&lab);
    assert!(service.obey('f').contains("child clean"));
    assert!(service.has_breakpoint());
}

#[test]
fn a_builds_merged_profile_counts_each_process_once_across_restarts() {
    let lab = Lab::new();
    for _ in 0..2 {
        let daemon = Daemon::start(&lab, &[]);
        let mut service = daemon.probed_service(&lab);
        service.keep_blocks();
        daemon.snapshot(service.pid());
        daemon.snapshot(service.pid());
        daemon.stop();
    }
    let builds: Vec<_> = fs::read_dir(lab.path("state/builds")).unwrap().flatten().collect();
    assert_eq!(builds.len(), 1);
    let mut show = Command::new("llvm-profdata-22");
    let shown = run(show.args(["show", "--memory"]).arg(builds[0].path().join("merged.profdata")));
    assert!(shown.stdout.contains("AllocCount:      200\n"), "{shown}");
}

#[test]
fn attach_shares_the_daemons_probes_and_sees_only_its_own_time() {
    let lab = Lab::new();
    let daemon = Daemon::start(&lab, &[]);
    let mut service = daemon.probed_service(&lab);
    service.keep_blocks();
    let attach = lab.attach(&service.0, &["--runtime-dir", daemon.runtime_dir.to_str().unwrap()]);
    let descriptors = fs::read_dir(format!("/proc/{}/fd", attach.pid())).unwrap().flatten();
    let kinds: Vec<_> = descriptors.filter_map(|it| fs::read_link(it.path()).ok()).collect();
    assert!(!kinds.iter().any(|kind| kind.to_string_lossy().contains("bpf")), "{kinds:?}");

    let truth = service.keep_blocks();
    attach.signal(Signal::SIGINT);
    attach.finish().succeeded();
    assert_eq!(lab.profile().context_of("site_kept").live_count, 100);
    daemon.snapshot(service.pid()).assert_true_to(&truth);
}

#[test]
fn a_reload_applies_a_good_file_and_names_the_line_of_a_bad_one() {
    let lab = Lab::new();
    let file = lab.path("memprofd.toml");
    fs::write(&file, "budget = '3%'\n").unwrap();
    let mut daemon = Daemon::start(&lab, &["--config", file.to_str().unwrap()]);
    let service = daemon.probed_service(&lab);

    fs::write(&file, "budget = '5%'\nintervall = '1s'\n").unwrap();
    daemon.process.signal(Signal::SIGHUP);
    let log = daemon.process.await_stderr(&format!("memprofd: {}", file.display()));
    assert!(log.contains("line 2") && log.contains("\"interval\""), "{log}");
    assert_eq!(daemon.metric(&["memprofd_budget_ratio"]), Some(0.03));

    fs::write(&file, "budget = '5%'\n[exclude]\ncomm = 'service'\n").unwrap();
    daemon.process.signal(Signal::SIGHUP);
    daemon.process.await_stderr("memprofd: reloaded");
    assert_eq!(daemon.metric(&["memprofd_budget_ratio"]), Some(0.05));
    until(|| (!service.has_breakpoint()).then_some(()));
}

/// Sends a new daemon 1000 SIGHUPs. Returns how often it reloaded, and how often the sender paused
/// for so long that the daemon could take the flood to be over.
fn reloads_and_pauses_in_a_flood() -> (usize, usize) {
    /// Half of the time for which the daemon waits for another SIGHUP.
    const LONG_PAUSE: Duration = Duration::from_millis(50);
    let lab = Lab::new();
    let (file, edited) = (lab.path("memprofd.toml"), lab.path("edited.toml"));
    fs::write(&file, "budget = '3%'\n").unwrap();
    fs::write(&edited, "budget = '5%'\n").unwrap();
    let daemon = Daemon::start(&lab, &["--config", file.to_str().unwrap()]);

    let (mut pauses, mut before_previous) = (0, Instant::now());
    for left in (0..1000).rev() {
        if left == 0 {
            fs::rename(&edited, &file).unwrap();
        }
        let before = Instant::now();
        daemon.process.signal(Signal::SIGHUP);
        pauses += usize::from(before_previous.elapsed() >= LONG_PAUSE);
        before_previous = before;
        // Without this, the kernel would merge nearly all of the signals by itself.
        thread::sleep(Duration::from_micros(100));
    }
    // The file changed just before the last signal, so this also shows that it was not ignored.
    until(|| (daemon.metric(&["memprofd_budget_ratio"]) == Some(0.05)).then_some(()));
    (daemon.stop().stderr.matches("memprofd: reloaded").count(), pauses)
}

#[test]
fn a_flood_of_sighups_is_one_reload() {
    // A daemon that is descheduled sees a pause that the sender cannot measure, so it gets three tries.
    let mut floods = Vec::new();
    let is_one_reload = (0..3).any(|_| {
        let (reloads, pauses) = reloads_and_pauses_in_a_flood();
        floods.push((reloads, pauses));
        (1..=1 + pauses).contains(&reloads)
    });
    assert!(is_one_reload, "reloads, and the sender's pauses, in each flood: {floods:?}");
}

#[test]
fn only_root_can_use_the_socket_or_read_a_profile() {
    let lab = Lab::new();
    for folder in ["", "run", "state"].map(|name| lab.path(name)) {
        fs::create_dir_all(&folder).unwrap();
        fs::set_permissions(folder, Permissions::from_mode(0o755)).unwrap();
    }
    let daemon = Daemon::start(&lab, &[]);
    let service = daemon.probed_service(&lab);
    let folder = run(daemon.client("snapshot").arg(service.pid().to_string())).stdout;

    // The build folder may be closed to other users.
    let copy = lab.path("client");
    run(Command::new("cp").arg(daemon.client("status").get_program()).arg(&copy));
    let status = ["status", "--runtime-dir", daemon.runtime_dir.to_str().unwrap()];
    for arguments in [&status[..], &["report", folder.trim()]] {
        let refused = Process::start(Command::new(&copy).args(arguments).uid(NOBODY)).finish();
        assert!(!refused.status.success() && refused.stdout.is_empty(), "{refused}");
        run(Command::new(&copy).args(arguments));
    }
}

#[test]
fn http_only_reads_and_serves_stacks_only_when_asked_to() {
    let lab = Lab::new();
    let daemon = Daemon::start(&lab, &[]);
    assert_eq!(daemon.request("GET", "/healthz").0, 200);
    assert_eq!(daemon.request("POST", "/metrics").0, 405);
    assert_eq!(daemon.request("GET", "/debug/pprof/heap").0, 404);
    daemon.stop();

    let daemon = Daemon::start(&lab, &["--pprof"]);
    let mut service = daemon.probed_service(&lab);
    service.keep_blocks();
    daemon.snapshot(service.pid());
    let _stalled = Vec::from_iter((0..200).map(|_| daemon.connect_http()));
    until(|| daemon.metric(&["memprofd_live_bytes"]).filter(|&bytes| bytes == 100_000.0));
    assert_eq!(daemon.metric(&["memprofd_site_live_bytes", "site_kept"]), Some(100_000.0));
    let scrape = |endpoint: &str| {
        let (_, body) = daemon.request("GET", &format!("/debug/pprof/{endpoint}"));
        fs::write(lab.path("heap.gz"), body).unwrap();
        run(Command::new("go").args(["tool", "pprof", "-top", "-unit=B"]).arg(lab.path("heap.gz")))
            .stdout
    };
    let heap = scrape("heap");
    for part in ["Type: inuse_space", "of 100000B total", "site_kept"] {
        assert!(heap.contains(part) && !heap.contains("Duration"), "{heap}");
    }

    // What it allocates after the last scrape of its life is served too.
    service.keep_blocks();
    service.0.finish().succeeded();
    until(|| daemon.stored().into_iter().find(|it| it.ending == "exited"));
    until(|| scrape("allocs").contains("of 200000B total").then_some(()));
    assert!(!scrape("heap").contains("site_kept"));
}

#[test]
fn an_old_profile_is_deleted_once_its_process_has_ended() {
    let lab = Lab::new();
    let daemon = Daemon::start(&lab, &["--interval", "1s", "--max-age", "1s"]);
    let mut service = daemon.probed_service(&lab);
    service.keep_blocks();
    until(|| daemon.stored().pop());
    service.0.finish().succeeded();
    let is_empty = |folder| fs::read_dir(lab.path(folder)).unwrap().next().is_none();
    until(|| (is_empty("state/profiles") && is_empty("state/builds")).then_some(()));
}
