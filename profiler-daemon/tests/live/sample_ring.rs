//! The shim makes and uses its ring in several steps, and the program may do anything between them.

use std::fs;
use std::process::Command;

use nix::sys::ptrace;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::support::{Daemon, Lab, Ledger, Process, maps_ring};

fn number_after(stdout: &str, name: &str) -> u32 {
    stdout.lines().rev().find_map(|it| it.strip_prefix(name)).unwrap().trim().parse().unwrap()
}

fn start_daemon(lab: &Lab) -> Daemon {
    Daemon::start(lab, &["--budget", "100%"])
}

fn start_with_shim(lab: &Lab, source: &str) -> Process {
    Process::start(Command::new(lab.build("gcc", source)).env("LD_PRELOAD", lab.shim()))
}

/// Gives the fixture, and its worker, which is held just after it has mapped the ring.
fn start_held(lab: &Lab, daemon: &Daemon) -> (Process, Pid) {
    let mut target = start_with_shim(lab, "interrupted_ring.c");
    let worker = Pid::from_raw(number_after(target.await_stdout("worker"), "worker") as i32);
    daemon.await_state(target.pid(), "probed");
    ptrace::seize(worker, ptrace::Options::PTRACE_O_TRACESYSGOOD).unwrap();
    ptrace::interrupt(worker).unwrap();
    waitpid(worker, Some(WaitPidFlag::__WALL)).unwrap();
    target.obey("w");
    while !maps_ring(target.pid()) {
        step(worker);
    }
    (target, worker)
}

/// Runs the thread to the next entry or exit of a system call.
fn step(thread: Pid) {
    ptrace::syscall(thread, None).unwrap();
    let stop = waitpid(thread, Some(WaitPidFlag::__WALL)).unwrap();
    assert_eq!(stop, WaitStatus::PtraceSyscall(thread));
}

/// From the exit of one call, runs the thread to the exit of the next, and gives that one's number.
fn finish_next_call(thread: Pid) -> i64 {
    step(thread);
    step(thread);
    ptrace::getregs(thread).unwrap().orig_rax as i64
}

/// Has samples go through the ring, and asserts that the profile has each block of the process once.
#[track_caller]
fn assert_has_every_block(daemon: &Daemon, target: &mut Process) {
    target.obey("aa");
    daemon.snapshot(target.pid());
    assert!(maps_ring(daemon.process.pid()));
    target.obey("a");
    target.send("l");
    let truth = Ledger::printed_in(target.await_stdout("done"));
    let profile = daemon.snapshot(target.pid());
    assert_eq!(profile.lost_events, 0, "{:?}", profile.losses);
    assert_eq!(Ledger::measured_in(&profile), truth);
}

#[test]
fn a_ring_that_is_not_ready_yet_is_no_loss() {
    let lab = Lab::new();
    let daemon = start_daemon(&lab);
    let (mut target, worker) = start_held(&lab, &daemon);
    loop {
        // The reader looks for the ring whenever the samples have doubled.
        target.obey("a");
        daemon.snapshot(target.pid());
        if finish_next_call(worker) == libc::SYS_close {
            break;
        }
    }
    ptrace::detach(worker, None).unwrap();
    target.obey("j");
    assert_has_every_block(&daemon, &mut target);
}

#[test]
fn a_child_that_inherits_the_mapping_is_not_given_its_parents_samples() {
    let lab = Lab::new();
    let daemon = start_daemon(&lab);
    let (mut target, worker) = start_held(&lab, &daemon);
    target.send("f");
    let child = number_after(target.await_stdout("done"), "child");
    assert!(maps_ring(child));
    ptrace::detach(worker, None).unwrap();
    target.obey("j");
    // A new reader looks for the ring at once.
    daemon.stop();
    let daemon = start_daemon(&lab);
    for pid in [target.pid(), child] {
        daemon.await_state(pid, "probed");
        daemon.snapshot(pid);
    }
    target.obey("a");
    // The child has inherited the block that the worker had just then.
    let blocks_of = |pid| Ledger::measured_in(&daemon.snapshot(pid)).alloc_count();
    assert_eq!([target.pid(), child].map(blocks_of), [64, 1]);
}

#[test]
fn a_child_of_a_signal_handler_goes_on_without_the_ring() {
    let lab = Lab::new();
    let daemon = start_daemon(&lab);
    let (mut target, worker) = start_held(&lab, &daemon);
    while finish_next_call(worker) != libc::SYS_close {}
    let (pid, thread) = (target.pid(), worker.as_raw());
    // SAFETY: it only sends a signal, to the fixture's thread.
    let result = unsafe { libc::syscall(libc::SYS_tgkill, pid, thread, libc::SIGUSR1) };
    assert_eq!(result, 0);
    ptrace::detach(worker, None).unwrap();
    target.send("j");
    assert_eq!(number_after(target.await_stdout("done"), "status"), 0);
    assert_has_every_block(&daemon, &mut target);
}

#[test]
fn a_signal_handler_may_fork_at_any_instruction_of_a_sample() {
    let lab = Lab::new();
    let mut target = start_with_shim(&lab, "stepped_forks.c");
    target.await_stdout("ready");
    let daemon = start_daemon(&lab);
    daemon.await_state(target.pid(), "probed");
    // First without a ring, then with one, and then in a child that has only its parent's address.
    target.obey("sa");
    daemon.snapshot(target.pid());
    assert!(maps_ring(daemon.process.pid()));
    target.obey("s");
    target.send("f");
    daemon.await_state(number_after(target.await_stdout("child"), "child"), "probed");
    target.obey("s");
    assert!(number_after(&target.finish().succeeded().stdout, "forks") > 100);
}

#[test]
fn a_process_that_has_no_room_for_a_ring_does_not_grow() {
    let lab = Lab::new();
    let mut target = start_with_shim(&lab, "stepped_forks.c");
    target.await_stdout("ready");
    target.obey("al");
    let daemon = start_daemon(&lab);
    daemon.await_state(target.pid(), "probed");
    let statm = format!("/proc/{}/statm", target.pid());
    let pages = || fs::read_to_string(&statm).unwrap().split(' ').next().unwrap().to_owned();
    let before = pages();
    target.obey("a");
    assert_eq!(pages(), before);
    assert_eq!(Ledger::measured_in(&daemon.snapshot(target.pid())).alloc_count(), 200);
}
