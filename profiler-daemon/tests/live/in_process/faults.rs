//! Whatever becomes of the reader or of the target, the other goes on, and nothing is lost unsaid.

use std::process::Command;

use nix::sys::signal::Signal;

use super::{command, first_profile, unruly};
use crate::support::{Lab, Ledger, Process, run};

const PAIRS: u64 = 2_000_000;

fn start_pairs(lab: &Lab, options: &[&str]) -> Process {
    let mut pairs = Command::new(lab.build("gcc", "pairs.c"));
    let mut record = Process::start(
        command(lab, options, pairs.arg(PAIRS.to_string())).env("TMPDIR", lab.dir()),
    );
    record.await_stdout("ready");
    record
}

#[test]
fn a_target_goes_on_past_a_stopped_reader_and_every_dropped_call_is_counted() {
    for options in [&[][..], &["--sample", "64B"]] {
        let lab = Lab::new();
        let mut record = start_pairs(&lab, options);
        record.stop();
        record.close_input();
        record.await_stdout("ns_per_pair");
        record.signal(Signal::SIGCONT);
        record.finish().succeeded();

        let profile = lab.profile();
        let dropped = profile.losses["ring_full_allocations"];
        assert!(dropped > 0 && profile.basis == "lower_bound", "{:?}", profile.losses);
        if options.is_empty() {
            let pairs =
                profile.contexts.iter().find(|it| it.functions()[0] == "make_pairs").unwrap();
            assert_eq!((pairs.alloc_count + dropped, pairs.live_count), (PAIRS, 0));
        }
    }
}

#[test]
fn a_shell_goes_on_starting_programs_past_a_stopped_reader() {
    let (lab, mut shell) = (Lab::new(), Command::new("sh"));
    shell.args(["-c", "echo ready; read line; for i in 1 2 3; do (/bin/true); done; echo done"]);
    let mut record = Process::start(&mut command(&lab, &[], &shell));
    record.await_stdout("ready");
    record.stop();
    record.close_input();
    record.await_stdout("done");
    record.signal(Signal::SIGCONT);
    assert!(record.finish().succeeded().stderr.contains("is not profiled"));
}

#[test]
fn a_target_outlives_a_killed_reader() {
    let lab = Lab::new();
    let mut record = start_pairs(&lab, &[]);
    record.signal(Signal::SIGKILL);
    record.close_input();
    record.await_stdout("ns_per_pair");
}

#[test]
fn a_killed_target_loses_no_call() {
    let lab = Lab::new();
    let finished = Process::start(&mut command(&lab, &[], &unruly(&lab, "killed"))).finish();
    assert_eq!(finished.status.code(), Some(128 + 9), "{finished}");
    lab.profile().assert_true_to(&Ledger::printed_in(&finished.stdout));
}

#[test]
fn a_child_can_spoil_only_its_own_profile() {
    let lab = Lab::new();
    let finished = run(&mut command(&lab, &[], &unruly(&lab, "scribbles")));
    first_profile(&lab).assert_true_to(&Ledger::printed_in(&finished.stdout));
    assert_eq!(lab.profiles().iter().filter(|it| !it.exact).count(), 1);
}

#[test]
fn a_handler_may_map_and_fork_in_the_middle_of_a_record() {
    let lab = Lab::new();
    let finished = run(&mut command(&lab, &[], &unruly(&lab, "handlers")));
    first_profile(&lab).assert_true_to(&Ledger::printed_in(&finished.stdout));
}

#[test]
fn a_child_that_cannot_reach_memprofd_is_told_of() {
    let (lab, mut python) = (Lab::new(), Command::new("/usr/bin/python3"));
    python.args([
        "-c",
        "import os; os.chroot('/usr/share'); os.wait() if os.fork() else os._exit(0)",
    ]);
    let said = run(&mut command(&lab, &[], &python)).stderr;
    assert!(said.contains("1 of the forked processes got no profile"), "{said}");
}

#[test]
fn a_process_that_outlives_the_command_is_let_go_and_named() {
    let lab = Lab::new();
    let program = Command::new(lab.build("gcc", "detaches.c"));
    let mut record = Process::start(&mut command(&lab, &["--linger", "100ms"], &program));
    assert!(record.await_stderr("next:").contains("outlive the command"), "{record}");
    record.finish().succeeded();
    assert!(lab.profiles().iter().any(|it| it.safeguards() == ["outlived_record"] && !it.exact));
}
