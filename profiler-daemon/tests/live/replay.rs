//! A run's saved events give the very snapshot that the run wrote.

use std::fs::{self, File};
use std::io::BufReader;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use profiler_profile::snapshot::Snapshot;

use crate::support::Lab;

const SAVE_EVENTS: &str = "MEMPROFD_SAVE_EVENTS";

/// Replays the one process that `record` has profiled, after its program has been deleted.
fn assert_replay_is_the_same(lab: &Lab, program: PathBuf, mut record: Command) {
    let folder = lab.path("events");
    fs::create_dir(&folder).unwrap();
    let profile = lab.run_recording(record.env(SAVE_EVENTS, &folder)).profile;
    fs::remove_file(program).unwrap();
    let mut written = Snapshot::read(&lab.output_file(".snapshot")).unwrap();
    written.locations.iter_mut().for_each(|it| (it.frames, it.flow) = Default::default());

    let events = File::open(folder.join(format!("{}-0.events", profile.pid))).unwrap();
    assert_eq!(events.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let replayed = profiler_capture::replay(BufReader::new(events)).unwrap();
    assert!(!written.contexts.is_empty());
    assert_eq!(replayed, [written]);
}

#[test]
fn threads_mappings_and_ticks_replay_to_the_same_snapshot() {
    for source in ["threads.c", "mappings.c"] {
        let lab = Lab::new();
        let program = lab.build("gcc", source);
        let record = lab.record_command(&[], &Command::new(&program));
        assert_replay_is_the_same(&lab, program, record);
    }
}

#[test]
fn the_shims_samples_replay_to_the_same_snapshot() {
    let lab = Lab::new();
    let program = lab.build("gcc", "threads.c");
    let record = lab.sample_command("4KiB", &Command::new(&program));
    assert_replay_is_the_same(&lab, program, record);
}
