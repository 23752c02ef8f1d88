//! `record --in-process`, which takes every call from the shim through shared memory.

mod counts;
mod faults;
mod privilege;
mod stacks;

use std::process::Command;

use crate::support::{Lab, Ledger, Profile, Recording};

fn command(lab: &Lab, options: &[&str], target: &Command) -> Command {
    let own = ["--in-process", "--shim-dir", lab.dir().to_str().unwrap()];
    lab.record_command(&[&own, options].concat(), target)
}

/// Records a command of one process.
fn record(lab: &Lab, target: &Command) -> Recording {
    let recording = lab.run_recording(&mut command(lab, &[], target));
    assert_eq!(recording.profile.source, "in_process", "{}", recording.run);
    recording
}

fn unruly(lab: &Lab, way: &str) -> Command {
    let mut program = Command::new(lab.build("gcc", "unruly.c"));
    program.arg(way);
    program
}

/// The profile of the process that has started first.
fn first_profile(lab: &Lab) -> Profile {
    lab.profiles_by_start().remove(0)
}

#[track_caller]
fn assert_true(recording: &Recording) {
    recording.profile.assert_true_to(&Ledger::printed_in(&recording.run.stdout));
}
