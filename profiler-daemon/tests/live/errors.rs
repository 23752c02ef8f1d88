//! What cannot be done is refused in one line that names the cause.

use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::support::{Lab, NOBODY, Process, memprofd};

#[track_caller]
fn assert_refused(command: &mut Command, words: &[&str]) {
    let finished = Process::start(command).finish();
    assert!(finished.status.code().is_some_and(|code| code != 0), "{finished}");
    assert_eq!(finished.stdout, "", "{finished}");
    assert_eq!(finished.stderr.lines().count(), 1, "{finished}");
    assert!(finished.stderr.starts_with("memprofd: "), "{finished}");
    for word in words {
        assert!(finished.stderr.contains(word), "no {word:?} in {finished}");
    }
}

#[test]
fn probes_without_privilege_name_the_cure_and_run_nothing() {
    let lab = Lab::new();
    let arguments = ["record", "--allocator", "pool_get:size=1", "--", "echo", "ran"];
    assert_refused(lab.memprofd_as_nobody().args(arguments), &["root"]);
}

#[test]
fn attach_without_privilege_names_the_cure() {
    let lab = Lab::new();
    let target = Process::start(Command::new("cat").uid(NOBODY).gid(NOBODY));
    assert_refused(lab.memprofd_as_nobody().args(["attach", &target.pid().to_string()]), &["root"]);
}

#[test]
fn a_missing_pid_is_named() {
    let lab = Lab::new();
    // This is above the kernel's limit of 2^22, so no process can have it.
    let pid = "5000000";
    assert_refused(memprofd().args(["attach", pid, "-o"]).arg(lab.output_dir()), &[pid]);
}

#[test]
fn a_missing_command_is_named() {
    let lab = Lab::new();
    let missing = lab.path("no-such-program");
    assert_refused(&mut lab.record_command(&[], &Command::new(missing)), &["no-such-program"]);
}

#[test]
fn a_folder_without_profiles_is_named() {
    let lab = Lab::new();
    assert_refused(memprofd().arg("report").arg(lab.dir()), &[lab.dir().to_str().unwrap()]);
}
