//! The directory that a profile is written to.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use profiler_profile::export::{RawVersion, write_profile};
use profiler_profile::snapshot::Snapshot;

use crate::synthetic;

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[test]
fn a_later_snapshot_replaces_the_four_private_files() {
    let dir = tempfile::tempdir().unwrap();
    let first = write_profile(dir.path(), &synthetic::process(41), RawVersion::V4).unwrap();
    let written = write_profile(dir.path(), &synthetic::app(41), RawVersion::V4).unwrap();

    assert_eq!(written.folder, dir.path().join("app-41-500-0"));
    assert_eq!(written.files(), first.files());
    assert_eq!(fs::read_dir(&written.folder).unwrap().count(), 4);
    assert_eq!((mode(&written.folder), written.files().map(mode)), (0o700, [0o600; 4]));
    assert_eq!(Snapshot::read(&written.snapshot).unwrap(), synthetic::app(41));
}

#[test]
fn a_target_cannot_choose_where_its_folder_is() {
    let dir = tempfile::tempdir().unwrap();
    for (comm, name) in [("../x/\n$(y)", "_._x____y_"), ("-rf", "_rf"), ("", "process")] {
        let mut snapshot = synthetic::process(41);
        snapshot.process.comm = comm.into();
        let folder = write_profile(dir.path(), &snapshot, RawVersion::V4).unwrap().folder;
        assert_eq!(folder, dir.path().join(format!("{name}-41-500-0")));
    }
}

#[test]
fn a_link_in_the_folders_place_is_refused() {
    let (dir, elsewhere) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    symlink(elsewhere.path(), dir.path().join("app-41-500-0")).unwrap();

    let error = write_profile(dir.path(), &synthetic::app(41), RawVersion::V4).unwrap_err();

    assert!(error.to_string().contains("symbolic link"));
    assert_eq!(fs::read_dir(elsewhere.path()).unwrap().count(), 0);
}

#[test]
fn contexts_with_an_empty_stack_are_counted() {
    let dir = tempfile::tempdir().unwrap();
    let mut snapshot = synthetic::app(41);
    snapshot.contexts.push(synthetic::context(&[0], 1, 8));

    let written = write_profile(dir.path(), &snapshot, RawVersion::V4).unwrap();

    assert_eq!(
        (written.contexts, written.dropped_from_raw, written.dropped_from_indexed),
        (3, 1, 2)
    );
}
