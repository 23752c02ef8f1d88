//! `attach --insert`, on processes that were started without memprofd.

mod counts;
mod lives;
mod refusals;

use std::fs;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::support::{Lab, Ledger, Process, Profile, maps, memprofd, run};

/// The command that runs `running.c`, with its plugin.
fn running(lab: &Lab, compiler: &str, flags: &[&str]) -> Command {
    let for_plugin = if compiler == "g++" { "gcc" } else { compiler };
    let mut command = Command::new(lab.build_with(compiler, "running.c", flags));
    command.arg(lab.build_with(for_plugin, "running_plugin.c", &["-shared", "-fPIC"]));
    command
}

fn start(command: &mut Command) -> Process {
    let mut target = Process::start(command);
    target.await_stdout("ready");
    target
}

/// At this interval the fixture's counts are exact, and the budget is too large to widen it.
fn attach_command(lab: &Lab, pid: u32) -> Command {
    attach_with(lab, pid, "64", "run")
}

/// It goes through a daemon that has `runtime_dir` in the test's folder.
fn attach_with(lab: &Lab, pid: u32, sample: &str, runtime_dir: &str) -> Command {
    let _no_earlier_profile = fs::remove_dir_all(lab.output_dir());
    let mut attach = memprofd();
    attach.args(["attach", &pid.to_string(), "--sample", sample, "--budget", "90%", "-o"]);
    attach.arg(lab.output_dir()).arg("--runtime-dir").arg(lab.path(runtime_dir));
    attach
}

fn attached(command: &mut Command) -> Process {
    let mut attach = Process::start(command);
    attach.await_stderr("memprofd: attached");
    attach
}

fn insert(lab: &Lab, pid: u32) -> Process {
    attached(attach_command(lab, pid).arg("--insert"))
}

fn leave(lab: &Lab, attach: Process) -> Profile {
    attach.signal(Signal::SIGINT);
    attach.finish().succeeded();
    lab.profile()
}

fn obey(target: &mut Process, letters: &str) -> Ledger {
    let (earlier, last) = letters.split_at(letters.len() - 1);
    target.obey(earlier);
    target.send(last);
    Ledger::printed_in(target.await_stdout("done"))
}

#[track_caller]
fn assert_is_true(profile: &Profile, truth: &Ledger) {
    let summary = (&*profile.source, profile.lost_events, profile.safeguards());
    assert_eq!(summary, ("shim", 0, vec![]), "{:?}", profile.losses);
    let measured = Ledger::measured_in(profile);
    assert!(measured == *truth, "measured: {measured:#?}\ntruth: {truth:#?}");
}

fn only_child(pid: u32) -> u32 {
    let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"));
    children.unwrap().trim().parse().unwrap()
}

/// What `doctor` says of inserting.
fn foretold(pid: u32) -> String {
    let report = Process::start(memprofd().args(["doctor", &pid.to_string()])).finish();
    let line = report.stdout.lines().find(|it| it.contains(" insertion "));
    line.unwrap_or_else(|| panic!("{report}")).to_owned()
}

fn filtered(lab: &Lab, profile: &str, inner: &Command) -> Command {
    let program = lab.path("filtered");
    if !program.exists() {
        run(crate::fixtures::compile("gcc", "filtered.c", &program).arg("-lseccomp"));
    }
    let mut outer = Command::new(program);
    outer.arg(profile);
    crate::fixtures::wrap(outer, inner)
}
