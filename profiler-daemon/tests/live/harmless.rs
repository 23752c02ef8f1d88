//! Targets stay unharmed: those that other profilers have crashed, and any when memprofd is killed.

use std::fs;
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::fixtures;
use crate::support::{Lab, Ledger, Process, Profile, Service, memprofd, poll_every, run, until};

fn escape_by(way: &str) -> Vec<Profile> {
    let options = [&[][..], &["--no-return-probes"], &["--links", "multi"]];
    let record = |options| {
        let lab = Lab::new();
        let recording =
            lab.record_with(options, Command::new(lab.build("gcc", "escapes.c")).arg(way));
        recording.profile.assert_true_to(&Ledger::printed_in(&recording.run.stdout));
        recording.profile
    };
    options.map(record).into()
}

#[test]
fn calls_after_a_longjmp_out_of_one_are_counted() {
    escape_by("longjmp");
}

#[test]
fn a_thread_can_be_cancelled_inside_a_call() {
    escape_by("cancel");
}

#[test]
fn fibers_run_unharmed() {
    escape_by("fibers");
}

#[test]
fn a_handler_that_allocates_inside_a_call_has_no_trampoline_frame() {
    for profile in escape_by("handler") {
        let context = profile.context_of("site_handler");
        assert!(context.frames.iter().all(|frame| frame.module.is_some()), "{context:#?}");
        assert!(context.cut.is_some() || context.functions().contains(&"main"), "{context:#?}");
    }
}

#[test]
fn a_seccomp_allow_list_is_survived() {
    let lab = Lab::new();
    lab.record(&lab.build("gcc", "confined.c")).assert_true_to_ledger();
}

#[test]
fn go_with_cgo_runs_unharmed_and_its_c_heap_is_counted() {
    for linking in ["", "-linkmode=external -extldflags=-static"] {
        let lab = Lab::new();
        let mut go = Command::new("/usr/bin/go");
        go.args(["build", "-buildvcs=false", "-ldflags", linking, "-o"]).arg(lab.path("cgo"));
        run(go
            .arg(fixtures::path("programs/cgo.go"))
            .env("GOCACHE", lab.path("cache"))
            .env("GOPATH", lab.dir()));
        let recording = lab.record(&lab.path("cgo"));
        recording.profile.assert_true_to(&Ledger::printed_in(&recording.run.stdout));
    }
}

#[test]
fn a_target_runs_on_unprobed_whenever_attach_is_killed() {
    let lab = Lab::new();
    let mut service = Service::start(&lab.build("gcc", "service.c"));
    for descriptors in (4..40).step_by(3) {
        service.0.send("b");
        let mut attach = memprofd();
        attach.args(["attach", "--exact", &service.pid().to_string(), "-o"]).arg(lab.output_dir());
        let attach = Process::start(&mut attach);
        // Each step of attaching opens descriptors, so their number shows how far it has got.
        let opened = || fs::read_dir(format!("/proc/{}/fd", attach.pid())).unwrap().count();
        poll_every(Duration::ZERO, || {
            (opened() >= descriptors || service.has_breakpoint()).then_some(())
        });
        drop(attach);
        until(|| (!service.has_breakpoint()).then_some(()));
        service.obey('\n');
    }
}

#[test]
fn a_script_runs_to_its_end_whenever_record_is_killed() {
    for line in 0..8 {
        let lab = Lab::new();
        let mut script = Command::new("sh");
        script.args([
            "-c",
            "for n in 0 1 2 3 4 5 6 7; do echo $n; env true | cat || exit; done; echo end",
        ]);
        let mut record = Process::start(&mut lab.record_command(&[], &script));
        record.await_stdout(&line.to_string());
        record.signal(Signal::SIGKILL);
        assert!(record.finish().stdout.ends_with("7\nend\n"));
    }
}
