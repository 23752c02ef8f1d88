//! Where the sampler could do harm, nothing is written, and `doctor` has said so.

use std::fs;
use std::process::Command;

use super::{attach_command, attached, filtered, foretold, maps, running, start};
use crate::support::{Lab, Process};

/// A write to code or to a table of symbols gives the process a copy of that page.
fn copied_pages(pid: u32) -> Vec<String> {
    let all = fs::read_to_string(format!("/proc/{pid}/smaps")).unwrap();
    let mut is_read_only = false;
    let is_wanted = |line: &&str| {
        if line.split(' ').next().is_some_and(|it| it.contains('-')) {
            is_read_only = line.contains(" r-");
        }
        is_read_only && line.starts_with("Anonymous:")
    };
    all.lines().filter(is_wanted).map(String::from).collect()
}

#[track_caller]
fn assert_refused(lab: &Lab, pid: u32, cause: &str, instead: &str) {
    let before = copied_pages(pid);
    let finding = foretold(pid);
    assert!(finding.contains("would refuse") && finding.contains(cause), "{finding}");
    let refused = Process::start(attach_command(lab, pid).arg("--insert")).finish();
    let words = ["cannot insert", cause, instead];
    assert!(
        !refused.status.success() && words.iter().all(|it| refused.stderr.contains(it)),
        "{refused}"
    );
    assert_eq!(copied_pages(pid), before);
    assert!(!maps(pid).contains("memprofd-sampler"));
}

#[track_caller]
fn check(lab: &Lab, command: &mut Command, cause: &str, instead: &str) {
    let mut target = start(command);
    assert_refused(lab, target.pid(), cause, instead);
    target.obey(" ");
}

#[test]
fn a_filter_that_would_kill_or_fail_any_call_of_the_sampler() {
    let lab = Lab::new();
    let program = running(&lab, "gcc", &[]);
    for (profile, cause) in [
        ("kill:memfd_create", "memfd_create would kill the process"),
        ("kill:getpid", "getpid would kill the process"),
        ("fail:rt_sigprocmask", "rt_sigprocmask would fail"),
    ] {
        check(&lab, &mut filtered(&lab, profile, &program), cause, "memprofd shim");
    }
}

#[test]
fn an_allocator_that_no_slot_leads_to() {
    let lab = Lab::new();
    check(&lab, &mut running(&lab, "musl-gcc", &["-static"]), "linked statically", "candidates");
    let with_jemalloc = ["-l:libjemalloc_pic.a", "-lm"];
    check(&lab, &mut running(&lab, "g++", &with_jemalloc), "into its executable", "candidates");
}

#[test]
fn a_process_near_one_of_its_limits() {
    let lab = Lab::new();
    let program = running(&lab, "gcc", &[]);
    for (limit, cause) in [("--as=16000000", "address space"), ("--nofile=4", "open files")] {
        let mut limited = Command::new("prlimit");
        limited.arg(limit);
        let target = start(&mut crate::fixtures::wrap(limited, &program));
        assert_refused(&lab, target.pid(), cause, "prlimit");
    }
}

#[test]
fn a_sanitizer() {
    let lab = Lab::new();
    check(&lab, &mut running(&lab, "gcc", &["-fsanitize=address"]), "a sanitizer", "--exact");
}

#[test]
fn code_that_compares_a_pointer_with_free() {
    let lab = Lab::new();
    check(
        &lab,
        &mut running(&lab, "gcc", &["-DCOMPARES"]),
        "the address of \"free\"",
        "memprofd shim",
    );
}

#[test]
fn a_debugger() {
    let lab = Lab::new();
    let tracer = start(&mut lab.record_command(&[], &running(&lab, "gcc", &[])));
    let children = fs::read_dir(format!("/proc/{}/task", tracer.pid())).unwrap().flatten();
    let all = children.map(|it| fs::read_to_string(it.path().join("children")).unwrap_or_default());
    let is_target = |pid: &u32| {
        fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|it| it == lab.path("running"))
    };
    let pid =
        all.collect::<String>().split_whitespace().map(|it| it.parse().unwrap()).find(is_target);
    assert_refused(&lab, pid.unwrap(), "a debugger", "detach the debugger");
}

#[test]
fn one_refusal_spares_all_processes_of_the_command() {
    let lab = Lab::new();
    let mut command = running(&lab, "gcc", &[]);
    let fit = start(&mut command);
    let unfit = start(&mut filtered(&lab, "kill:getpid", &command));
    let mut both = attach_command(&lab, fit.pid());
    let refused = Process::start(both.args(["--insert", &unfit.pid().to_string()])).finish();
    assert!(
        !refused.status.success() && !maps(fit.pid()).contains("memprofd-sampler"),
        "{refused}"
    );
}

#[test]
fn a_process_with_the_shim_needs_nothing() {
    let lab = Lab::new();
    let target = start(running(&lab, "gcc", &[]).env("LD_PRELOAD", lab.shim()));
    let attach = attached(attach_command(&lab, target.pid()).arg("--insert"));
    assert!(attach.to_string().contains("nothing is inserted"), "{attach}");
    assert!(!maps(target.pid()).contains("memprofd-sampler"));
}
