//! `memprofd report`: its measures, its filters and how it writes its output.

use std::fs::File;
use std::io::Read;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::profile_dir::{ProfileDir, assert_has};
use crate::synthetic;

fn service() -> ProfileDir {
    ProfileDir::of(&[("service", &synthetic::service(41))])
}

fn leaves(process: &Value) -> Vec<&str> {
    let contexts = process["contexts"].as_array().unwrap();
    contexts.iter().map(|context| context["frames"][0]["function"].as_str().unwrap()).collect()
}

#[test]
fn each_measure_puts_its_own_leader_first() {
    let dir = service();
    for (measure, leader, amount) in [
        ("live", "remember", "10.0 MiB"),
        ("peak", "burst", "20.0 MiB"),
        ("allocated", "copy", "60.0 MiB"),
        ("count", "token", "65,536 calls"),
        ("short-lived", "scratch", "1.0 MiB"),
        ("cold", "archive", "8.0 MiB"),
    ] {
        let command = format!("report . --sort {measure} --limit 1");
        assert_eq!(leaves(&dir.json(&command)["processes"][0])[0], leader);
        let text = dir.text(&command);
        let site = text.lines().skip_while(|line| !line.starts_with("Top sites")).nth(2).unwrap();
        let ranking = text.split("\nMost ").nth(1).unwrap();
        assert_has(site, &[leader]);
        assert_has(ranking, &[amount, leader]);
        assert_eq!(ranking.matches("context #").count(), 1, "{text}");
    }
}

#[test]
fn a_young_block_that_is_still_live_is_not_short_lived() {
    let mut snapshot = synthetic::service(41);
    let scratch = &mut snapshot.contexts[5].stats;
    (scratch.live_count, scratch.live_bytes) = (24, 24 * 1024);
    let report = ProfileDir::of(&[("a", &snapshot)]).json("report . --sort short-lived");
    assert_eq!(report["processes"][0]["contexts"][0]["short_lived_bytes"], 1000 * 1024);
}

#[test]
fn what_was_not_measured_is_refused_and_not_ranked_as_zero() {
    let dir = ProfileDir::of(&[("app", &synthetic::app(41))]);
    assert_has(
        &dir.error_of("report . --sort cold"),
        &["its cold bytes", "accesses were not sampled"],
    );
}

#[test]
fn filters_choose_processes_and_stacks_and_the_report_says_so() {
    let mut other = synthetic::app(42);
    other.process.comm = "other".into();
    let dir = ProfileDir::of(&[("a", &synthetic::service(41)), ("b", &other)]);
    let only = |filter: &str| {
        let report = dir.json(&format!("report . {filter}"));
        let [process] = &report["processes"].as_array().unwrap()[..] else { panic!("{report}") };
        process.clone()
    };
    assert_eq!(only("--comm ^oth")["pid"], 42);
    assert_eq!(leaves(&only("--pid 41 --ignore serve")), ["archive"]);
    assert_eq!(
        leaves(&only("--pid 41 --focus serve --ignore copy|token|burst")),
        ["remember", "scratch"]
    );
    assert_eq!(
        leaves(&only(r"--pid 42 --focus ^grow\(\)$")),
        ["make(int)"],
        "demangled and inlined"
    );
    assert_eq!(only("--pid 42 --focus app.cc")["alloc_count"], 10);
    assert_eq!(only("--pid 42 --focus libstdc --ignore main")["alloc_count"], 2);

    assert_has(&dir.text("report . --focus burst"), &["filtered: only stacks with /burst/"]);
    assert_has(&dir.error_of("report . --pid 7"), &["no process in . has that --pid"]);
}

#[test]
fn folded_stacks_run_from_the_root_and_keep_their_separators() {
    let mut snapshot = synthetic::app(41);
    snapshot.locations[2].frames[0].function = "<[u8; 4]>\nmain".into();
    let dir = ProfileDir::of(&[("app", &snapshot)]);
    assert_eq!(
        dir.text("report . --format folded --sort count"),
        "app (pid 41);(stack is cut);libstdc++.so.6+0x1abc 2\n\
         app (pid 41);<[u8, 4]>\\nmain;grow();make(int) 10\n"
    );
}

#[test]
fn colour_is_for_a_terminal_alone() {
    let dir = service();
    let on_terminal = |environment: &[(&str, &str)]| {
        let terminal = nix::pty::openpty(None, None).unwrap();
        let mut command = dir.command("report .");
        let mut child =
            command.envs(environment.iter().copied()).stdout(terminal.slave).spawn().unwrap();
        drop(command);
        let mut text = String::new();
        let _ends_with_an_error = File::from(terminal.master).read_to_string(&mut text);
        assert!(child.wait().unwrap().success() && text.contains("Top sites"));
        text
    };
    assert!(on_terminal(&[("TERM", "xterm")]).contains("\x1b[1m"));
    assert!(!on_terminal(&[("TERM", "xterm"), ("NO_COLOR", "1")]).contains('\x1b'));
    assert!(!dir.text("report .").contains('\x1b'));
    assert!(dir.text("report . --color always").contains("\x1b[1m"));
}

#[test]
fn a_closed_pipe_ends_it_quietly_and_a_full_disk_does_not() {
    let dir = service();
    let into = |out: Stdio, mut command: Command| command.stdout(out).output().unwrap();
    let reports = ["text", "json", "html", "folded", "pprof"].map(|it| ("report .", it));
    for (start, format) in reports.into_iter().chain([("diff . .", "json")]) {
        let command = || dir.command(&format!("{start} --format {format}"));
        // A socket, since another test's child could hold a pipe's reader open for a moment.
        let (reader, writer) = UnixStream::pair().unwrap();
        reader.shutdown(Shutdown::Both).unwrap();
        let quiet = into(OwnedFd::from(writer).into(), command());
        assert!(quiet.stderr.is_empty(), "{quiet:?}");
        assert_eq!(quiet.status.signal(), Some(libc::SIGPIPE));

        let full = into(File::create("/dev/full").unwrap().into(), command());
        assert_eq!(full.status.code(), Some(1));
        assert_has(&String::from_utf8_lossy(&full.stderr), &["No space left"]);
    }
}

#[test]
fn llvms_files_are_reported_and_compared_without_zeros_for_what_they_lack() {
    let dir = ProfileDir::of(&[]);
    dir.0.run_instrumented(22, "app.cc library.cc", &["run.memprofraw"]);
    dir.0.run("llvm-profdata-22 merge run.memprofraw --profiled-binary app -o run.profdata");

    for file in ["run.memprofraw", "run.profdata"] {
        let command = format!("report {file} --binary app --focus ^main$");
        let process = &dir.json(&command)["processes"][0];
        assert_eq!(
            (&process["basis"], process.get("pid")),
            (&json!("imported"), Some(&Value::Null))
        );
        let largest = &process["contexts"][0];
        assert!(largest["alloc_bytes"].as_u64() > Some(0));
        assert_eq!(largest.get("live_bytes"), Some(&Value::Null));

        let text = dir.text(&command);
        assert_has(&text, &["MemProf file", "do not tell what is live", "app.cc:"]);
        assert!(!text.contains(" live\n") && !text.contains("at peak"), "{text}");
        assert_has(&dir.error_of(&format!("{command} --sort peak")), &["do not hold them"]);
    }
    let diff = dir.json("diff run.memprofraw run.profdata --binary app --focus ^main$");
    assert_eq!((&diff["measure"], &diff["growth"]), (&json!("alloc_bytes"), &json!(0)));
    assert_has(&dir.error_of("report run.memprofraw"), &["--binary must name the program"]);
}

#[test]
fn the_standard_library_does_not_push_the_programs_own_line_out_of_sight() {
    let mut snapshot = synthetic::app(41);
    snapshot.locations[1].frames = vec![synthetic::frame("_ZNSt6vectorIcSaIcEE7reserveEm", 4); 40];
    let text = ProfileDir::of(&[("app", &snapshot)]).text("report .");
    assert_has(
        &text,
        &["… 39 frames of the standard library\n      std::vector<", "4\n    > main  app.cc:20"],
    );
}

#[test]
fn a_list_that_is_cut_says_how_many_more_there_are() {
    let mut snapshot = synthetic::app(1);
    snapshot.mappings = Vec::from([0, 1, 2].map(|leaf| synthetic::context(&[leaf], 1, 1 << 20)));
    let dir = ProfileDir::of(&[("app", &snapshot)]);
    assert_has(&dir.text("report app.snapshot -n 2"), &["… and 1 more; -n shows them"]);
    assert!(!dir.text("report app.snapshot -n 3").contains("more; -n"));
}
