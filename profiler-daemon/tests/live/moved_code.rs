//! Programs that copy their own code, for example to huge pages. A breakpoint in the copy would
//! kill them.

use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::support::{Daemon, Lab, Process, Service, memprofd, run};

const STATIC: &[&str] = &["-static"];
const OWN_JEMALLOC: &[&str] = &["-l:libjemalloc_pic.a", "-lm"];
const KNOWN_TO_COPY: &[&str] = &["-DBY_ETEXT"];

fn build(lab: &Lab, flags: &[&[&str]]) -> PathBuf {
    lab.build_with("gcc", "service.c", &flags.concat())
}

fn refused_attach(lab: &Lab, service: &Service) -> String {
    let mut attach = memprofd();
    attach.args(["attach", "--exact", &service.pid().to_string(), "-o"]).arg(lab.output_dir());
    let finished = Process::start(&mut attach).finish();
    assert!(!finished.status.success(), "{finished}");
    finished.stderr
}

fn doctor(service: &Service) -> String {
    Process::start(memprofd().args(["doctor", &service.pid().to_string()])).finish().stdout
}

#[test]
fn record_restores_the_copy_and_says_what_it_no_longer_sees() {
    // The copy is repaired in a ptrace stop as the program moves it into place. If the program
    // blocks the signal for that stop, the copy is repaired at its first trap instead.
    for flags in [
        &[STATIC][..],
        &[STATIC, &["-DBLOCKING"]],
        &[OWN_JEMALLOC, &["-DBLOCKING", "-DSHARED_COPY"]],
        &[OWN_JEMALLOC, KNOWN_TO_COPY],
    ] {
        let lab = Lab::new();
        let mut record = lab.record_command(&[], &Command::new(build(&lab, flags)));
        let mut service = Service::start_with(&mut record);
        // The child starts out in the copy too.
        "kmfk".chars().for_each(|letter| _ = service.obey(letter));
        service.0.finish().succeeded();

        let profile = lab.profiles().into_iter().max_by_key(|it| it.alloc_count()).unwrap();
        assert_eq!((&*profile.basis, profile.safeguards()), ("lower_bound", vec!["code_moved"]));
        let kept = profile.context_of("site_kept");
        assert_eq!((kept.alloc_count, kept.censored_count), (100, 100));
    }
}

#[test]
fn a_program_that_is_known_to_copy_outlives_a_killed_record() {
    let lab = Lab::new();
    let program = build(&lab, &[OWN_JEMALLOC, KNOWN_TO_COPY]);
    let mut service = Service::start_with(&mut lab.record_command(&[], &Command::new(program)));
    service.obey('m');
    service.0.signal(Signal::SIGKILL);
    assert_eq!(service.keep_blocks().of("site_kept").live_count, 100);
}

#[test]
fn attach_waits_out_the_start_and_then_refuses_code_that_has_moved() {
    let lab = Lab::new();
    let mut service = Service::start(&build(&lab, &[OWN_JEMALLOC]));
    let mut attach = memprofd();
    attach.args(["attach", "--exact", &service.pid().to_string(), "-o"]).arg(lab.output_dir());
    let mut attach = Process::start(&mut attach);
    attach.await_stderr("memprofd: waiting");
    service.obey('m');
    let finished = attach.finish();
    assert!(!finished.status.success() && finished.stderr.contains("has moved"), "{finished}");
    assert!(doctor(&service).contains("has moved"));
    service.keep_blocks();
}

#[test]
fn a_program_that_is_known_to_copy_is_left_alone() {
    let lab = Lab::new();
    let daemon = Daemon::start(&lab, &[]);
    let mut service = Service::start(&build(&lab, &[STATIC, KNOWN_TO_COPY]));
    let entry = daemon.await_state(service.pid(), "skipped");
    for told in [entry["reason"].to_string(), refused_attach(&lab, &service), doctor(&service)] {
        assert!(told.contains("known to copy its own code"), "{told}");
    }
    service.obey('m');
    service.keep_blocks();
}

#[test]
fn the_daemon_probes_an_executable_after_its_start_unless_a_sibling_has_moved() {
    let (lab, elsewhere) = (Lab::new(), Lab::new());
    let daemon = Daemon::start(&lab, &[]);
    let (copier, plain) = (build(&lab, &[STATIC]), lab.path("plain"));
    run(Command::new("cp").arg(build(&elsewhere, &[STATIC])).arg(&plain));
    let [mut moving, mut plain] = [&copier, &plain].map(|program| Service::start(program));
    let entry = daemon.await_state(moving.pid(), "waiting");
    daemon.await_entry(moving.pid(), |it| it["reason"].to_string().contains("its start"));
    assert!(!moving.has_breakpoint(), "{entry:?}");
    moving.obey('m');

    daemon.await_state(plain.pid(), "probed");
    plain.keep_blocks();
    assert_eq!(daemon.snapshot(plain.pid()).context_of("site_kept").live_count, 100);
    let reason = |pid| daemon.await_state(pid, "skipped")["reason"].to_string();
    assert!(reason(moving.pid()).contains("has moved"));
    assert!(reason(Service::start(&copier).pid()).contains("known to copy"));
    moving.keep_blocks();
}

#[test]
fn moved_code_is_symbolized_where_the_allocator_is_shared() {
    let lab = Lab::new();
    let mut service = Service::start(&build(&lab, &[KNOWN_TO_COPY]));
    service.obey('m');
    let attach = lab.attach(&service.0, &[]);
    let truth = service.keep_blocks();
    attach.signal(Signal::SIGINT);
    attach.finish().succeeded();
    let profile = lab.profile();
    profile.assert_true_to(&truth);
    assert!(profile.context_of("site_kept").functions().contains(&"main"));
}
