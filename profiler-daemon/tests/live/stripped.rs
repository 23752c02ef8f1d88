//! An allocator whose symbols are only in a debug file.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;

use crate::support::{Daemon, Lab, Ledger, Process, memprofd, run};

const HIDDEN_JEMALLOC: [&str; 3] = ["-l:libjemalloc_pic.a", "-lm", "-Wl,--exclude-libs,ALL"];

/// Returns the program and its debug file.
fn build_stripped(lab: &Lab, source: &str, flags: &[&str]) -> (PathBuf, PathBuf) {
    let program = lab.build_with("gcc", source, flags);
    let debug = program.with_extension("debug");
    run(Command::new("objcopy").arg("--only-keep-debug").arg(&program).arg(&debug));
    run(Command::new("objcopy")
        .args(["--strip-all", "--add-gnu-debuglink"])
        .arg(&debug)
        .arg(&program));
    (program, debug)
}

fn doctor(program: &Path) -> String {
    Process::start(memprofd().arg("doctor").arg(program)).finish().stdout
}

#[test]
fn record_finds_it_by_its_debug_link() {
    let no_build_id = ["-static-pie", "-Wl,--build-id=none"];
    for flags in [&HIDDEN_JEMALLOC[..], &["-static-pie"], &no_build_id] {
        let lab = Lab::new();
        lab.record(&build_stripped(&lab, "family.c", flags).0).assert_true_to_ledger();
    }
}

#[test]
fn a_sampled_record_probes_it_and_not_the_shim() {
    let lab = Lab::new();
    let (program, _) = build_stripped(&lab, "family.c", &HIDDEN_JEMALLOC);
    let recording = lab.run_recording(&mut lab.sample_command("4KiB", &Command::new(program)));
    let bytes = |ledger: Ledger| ledger.of("site_malloc").alloc_bytes as f64;
    let (measured, truth) =
        (Ledger::measured_in(&recording.profile), Ledger::printed_in(&recording.run.stdout));
    assert_eq!(recording.profile.source, "allocator");
    // Nearly all of the bytes are in blocks that are larger than the interval.
    assert!((bytes(measured) / bytes(truth) - 1.0).abs() < 0.02);
}

#[test]
fn attach_and_the_daemon_find_it_in_a_debug_folder() {
    let (lab, debug_folder) = (Lab::new(), Lab::new());
    let (program, debug) = build_stripped(&lab, "on_demand.c", &HIDDEN_JEMALLOC);
    fs::rename(debug, debug_folder.path("any-name")).unwrap();
    let options = ["--debug-dir", debug_folder.dir().to_str().unwrap()];
    let mut target = Process::start(Command::new(program).arg("20"));
    target.await_stdout("ready");

    let daemon = Daemon::start(&lab, &options);
    let attach = lab.attach(&target, &options);
    daemon.await_state(target.pid(), "probed");
    target.send("\n");
    let truth = Ledger::printed_in(target.await_stdout("done"));
    attach.signal(Signal::SIGINT);
    attach.finish().succeeded();
    lab.profile().assert_true_to(&truth);
    daemon.snapshot(target.pid()).assert_true_to(&truth);
    daemon.stop();
}

#[test]
fn doctor_names_it_unless_the_debug_file_is_a_strangers_or_another_builds() {
    let lab = Lab::new();
    let (program, debug) = build_stripped(&lab, "family.c", &HIDDEN_JEMALLOC);
    let said = doctor(&program);
    assert!(said.contains("jemalloc (") && said.contains("frames get files"), "{said}");

    let assert_is_refused = || {
        let said = doctor(&program);
        assert!(said.contains("that of libc.so.6"), "{said}");
    };
    chown(&debug, Some(12345), None).unwrap();
    assert_is_refused();
    chown(&debug, Some(0), None).unwrap();
    fs::set_permissions(&debug, Permissions::from_mode(0o666)).unwrap();
    assert_is_refused();
    let (_, other) = build_stripped(&lab, "nested.c", &HIDDEN_JEMALLOC);
    fs::rename(other, &debug).unwrap();
    assert_is_refused();
}

#[test]
fn without_its_debug_file_the_profile_is_a_lower_bound_that_says_why() {
    let lab = Lab::new();
    let (program, debug) = build_stripped(&lab, "family.c", &HIDDEN_JEMALLOC);
    fs::remove_file(debug).unwrap();
    assert!(doctor(&program).contains("without symbols"));
    let sampling = Lab::new();
    let sampled =
        sampling.run_recording(&mut sampling.sample_command("4KiB", &Command::new(&program)));
    for recording in [lab.record(&program), sampled] {
        assert_eq!(recording.profile.basis, "lower_bound");
        assert_eq!(recording.profile.safeguards(), ["stripped_allocator"]);
    }
}
