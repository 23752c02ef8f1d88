//! Forks, execs, short-lived processes, and libraries that are loaded late or replaced.

use std::fs;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::support::{Lab, Ledger, Process, Profile, Service, run};

/// Returns the printed ledger, and the fixture's profiles in the order in which they started.
fn record(lab: &Lab, arguments: &[&str]) -> (Ledger, Vec<Profile>) {
    let mut target = Command::new(lab.build("gcc", "lives.c"));
    let finished = Process::start(&mut lab.record_command(&[], target.args(arguments))).finish();
    let mut profiles = lab.profiles_by_start();
    profiles.retain(|profile| profile.exe == lab.path("lives"));
    (Ledger::printed_in(&finished.stdout), profiles)
}

#[test]
fn a_forked_child_has_its_own_profile_and_may_free_what_it_inherited() {
    let (truth, profiles) = record(&Lab::new(), &["fork"]);
    let (children, parents): (Vec<_>, Vec<_>) =
        profiles.iter().partition(|it| it.unknown_frees == 1);
    parents[0].assert_true_to(&truth);
    children[0].assert_exact();
    assert_eq!(
        (children[0].alloc_count(), children[0].context_of("site_child").live_bytes),
        (1, 20)
    );
}

#[test]
fn vfork_and_posix_spawn_leave_the_parents_profile_alone() {
    let (truth, profiles) = record(&Lab::new(), &["spawn"]);
    assert_eq!(profiles.len(), 1);
    profiles[0].assert_true_to(&truth);
}

#[test]
fn an_exec_starts_a_new_identity() {
    let (truth, profiles) = record(&Lab::new(), &["exec"]);
    assert_eq!((&*profiles[0].ending, profiles[0].alloc_count()), ("execed", 1));
    profiles[1].assert_true_to(&truth);
}

#[test]
fn a_short_lived_process_and_a_killed_one_are_symbolized() {
    for way in ["brief", "kill"] {
        let (truth, profiles) = record(&Lab::new(), &[way]);
        profiles[0].assert_true_to(&truth);
    }
}

#[test]
fn an_allocator_that_is_loaded_later_is_probed_from_its_first_call() {
    let lab = Lab::new();
    let copy = lab.path("libloaded.so");
    fs::copy("/usr/lib/x86_64-linux-gnu/libmimalloc.so.2", &copy).unwrap();
    let (truth, profiles) = record(&lab, &["load", copy.to_str().unwrap()]);
    profiles[0].assert_true_to(&truth);
}

#[test]
fn make_is_followed_to_all_its_jobs_and_a_reused_pid_is_a_new_process() {
    let lab = Lab::new();
    lab.build("gcc", "lives.c");
    let reuse = "echo 500 >/proc/sys/kernel/ns_last_pid; ./lives brief; true";
    let rules = format!("all: a b c d\n\t{reuse}\n\t{reuse}\na b c d:\n\t./lives brief\n");
    fs::write(lab.path("Makefile"), rules).unwrap();
    let record = lab.record_command(&[], Command::new("make").args(["-j4", "-C"]).arg(lab.dir()));
    let mut namespace = Command::new("unshare");
    namespace.args(["--pid", "--fork", "--mount-proc"]);
    let truth = Ledger::printed_in(&run(&mut crate::fixtures::wrap(namespace, &record)).stdout);

    let mut jobs = lab.profiles();
    jobs.retain(|profile| profile.exe == lab.path("lives"));
    jobs.iter().for_each(|job| job.assert_true_to(&truth));
    assert_eq!((jobs.len(), jobs.iter().filter(|job| job.pid == 501).count()), (6, 2));
}

#[test]
fn files_that_an_upgrade_has_replaced_are_probed_and_symbolized_as_they_were_mapped() {
    let lab = Lab::new();
    let libc = crate::fixtures::copy_libc(lab.dir()).unwrap();
    let program = lab.build("gcc", "service.c");
    let mut service = Service::start_with(Command::new(&program).env("LD_LIBRARY_PATH", lab.dir()));
    for file in [libc, program] {
        fs::rename(lab.build("gcc", "deep.c"), file).unwrap();
    }
    let attach = lab.attach(&service.0, &[]);
    let truth = service.keep_blocks();
    service.0.finish().succeeded();
    attach.finish().succeeded();
    lab.profile().assert_true_to(&truth);
}

#[test]
fn record_follows_a_child_that_outlives_the_command() {
    let lab = Lab::new();
    let command = Command::new(lab.build("gcc", "detaches.c"));
    let printed = run(&mut lab.record_command(&["--linger", "1h"], &command)).stdout;
    let daemon = lab.profiles().into_iter().find(|it| it.alloc_count() > 0).unwrap();
    daemon.assert_true_to(&Ledger::printed_in(&printed));
}

#[test]
fn record_lets_a_daemon_go_by_itself_or_at_a_signal_and_says_so() {
    for options in [&[][..], &["--linger", "0"], &["--linger", "1h"]] {
        let lab = Lab::new();
        let command = Command::new(lab.build("gcc", "detaches.c"));
        let mut record = Process::start(&mut lab.record_command(options, &command));
        if options.contains(&"1h") {
            record.await_stdout("done");
            record.signal(Signal::SIGTERM);
        }
        let summary = record.await_stderr("next:").to_owned();
        assert!(record.finish().succeeded().stdout.ends_with("done\n"));

        let let_go = lab.profiles().into_iter().find(|it| it.ending == "detached").expect(&summary);
        assert_eq!((&*let_go.basis, let_go.losses["outlived_record"]), ("lower_bound", 1));
        assert_eq!(let_go.safeguards(), ["outlived_record"]);
        let warning = summary.lines().find(|it| it.contains("were let go")).expect(&summary);
        assert!(warning.contains(&format!("\"detaches\" (pid {})", let_go.pid)), "{summary}");
    }
}
