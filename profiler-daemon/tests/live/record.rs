//! `memprofd record` as a wrapper: it finds the command's allocator, and stays out of its way.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::fixtures;
use crate::support::{Finished, Lab, Process, memprofd, run};

fn record_streams(ending: &str, number: i32, input: &str) -> Finished {
    let lab = Lab::new();
    let mut target = Command::new(lab.build("gcc", "streams.c"));
    target.args([ending, &number.to_string()]);
    let mut record = Process::start(&mut lab.record_command(&[], &target));
    record.send(input);
    let finished = record.finish();
    assert!(lab.profile().alloc_count() > 0, "stdio's buffers are in the profile: {finished}");
    finished
}

#[test]
fn the_command_keeps_its_streams_and_exit_status() {
    let finished = record_streams("exit", 42, "one\ntwo\n");
    assert_eq!(finished.status.code(), Some(42), "{finished}");
    assert_eq!(finished.stdout, "one\ntwo\n");
    assert!(finished.stderr.contains("one\ntwo\n"), "{finished}");
}

#[test]
fn a_death_by_signal_shows_in_the_exit_status() {
    let signal = Signal::SIGTERM as i32;
    let finished = record_streams("raise", signal, "last words\n");
    let as_a_shell_sees_it = finished.status.code().or(finished.status.signal().map(|n| 128 + n));
    assert_eq!(as_a_shell_sees_it, Some(128 + signal), "{finished}");
}

#[test]
fn a_private_copy_of_libc_is_probed() {
    let lab = Lab::new();
    let libc = fixtures::copy_libc(lab.dir()).unwrap();
    let mut target = Command::new(lab.build("gcc", "functions.c"));
    target.env("LD_LIBRARY_PATH", lab.dir());
    let loaded = run(&mut fixtures::wrap(Command::new("ldd"), &target)).stdout;
    assert!(loaded.contains(libc.to_str().unwrap()), "{loaded}");
    lab.run_recording(&mut lab.record_command(&[], &target)).assert_true_to_ledger();
}

#[test]
fn a_libc_that_only_the_command_maps_is_probed() {
    let lab = Lab::new();
    fixtures::copy_libc(lab.dir()).unwrap();
    let rpath = format!("-Wl,-rpath,{}", lab.dir().display());
    lab.record(&lab.build_with("gcc", "functions.c", &[&rpath])).assert_true_to_ledger();
}

#[test]
fn recording_works_inside_a_pid_namespace() {
    let lab = Lab::new();
    let record = lab.record_command(&[], &Command::new(lab.build("gcc", "functions.c")));
    let mut unshare = Command::new("unshare");
    unshare.args(["--pid", "--fork", "--mount-proc"]);
    lab.run_recording(&mut fixtures::wrap(unshare, &record)).assert_true_to_ledger();
}

#[test]
fn the_summary_names_the_top_site_the_files_and_the_next_command() {
    let lab = Lab::new();
    let program = lab.build("gcc", "functions.c");
    let recording = lab.record(&program);
    assert_eq!(recording.profile.exe, program);

    let summary = &recording.run.stderr;
    let folder = lab.output_file(".pb.gz").parent().unwrap().display().to_string();
    for wanted in ["site_mapped", "live", &folder, "memprofd report"] {
        assert!(summary.contains(wanted), "no {wanted:?} in:\n{summary}");
    }
    let text = run(memprofd().arg("report").arg(lab.output_dir())).stdout;
    assert!(text.contains("site_mapped") && text.contains("resident"), "{text}");
}

#[test]
fn a_program_without_debug_info_is_told_why_its_profdata_is_empty() {
    let advises = |debug_flag| {
        let lab = Lab::new();
        let recording = lab.record(&lab.build_with("gcc", "functions.c", &[debug_flag]));
        recording.assert_true_to_ledger();
        let is_advice = |line: &str| [".profdata", "empty", "-g"].iter().all(|w| line.contains(w));
        (recording.run.stderr.lines().any(is_advice), recording.run.stderr)
    };
    let (advised, summary) = advises("-g0");
    assert!(advised, "{summary}");
    let (advised, summary) = advises("-g");
    assert!(!advised, "{summary}");
}

#[test]
fn the_command_can_run_as_another_user() {
    let lab = Lab::new();
    let mut target = Command::new("sh");
    target.args(["-c", "echo $USER $(id -u) $(id -G)"]);
    for user in ["nobody", "65534"] {
        let said = run(lab.record_command(&["--user", user], &target).current_dir("/")).stdout;
        assert_eq!(said, "nobody 65534 65534\n");
    }
    assert!(lab.profiles().iter().any(|it| it.exe.ends_with("id") && it.exact));
    let refused = Process::start(&mut lab.record_command(&["--user", "no one"], &target)).finish();
    assert!(
        refused.stderr.contains("no user \"no one\"") && refused.stdout.is_empty(),
        "{refused}"
    );
}
