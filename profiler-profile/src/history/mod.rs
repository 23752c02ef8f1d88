//! The earlier snapshots of a recording. The daemon keeps them beside the latest, in a directory
//! of the same stem.

mod entry;
mod recording;
mod time;
mod typed_time;

use std::path::{Path, PathBuf};

pub(crate) use entry::open;
pub use entry::{Entry, Levels, compress, is_entry, rewrite};
pub use recording::earlier_files;
pub(crate) use recording::{Recording, adopt_frames, no_snapshot_by, with_recordings};
pub use time::Time;
pub(crate) use time::{period, range_of};

use crate::snapshot;

const EXTENSION: &str = "history";

pub fn folder_of(snapshot_file: &Path) -> PathBuf {
    snapshot_file.with_extension(EXTENSION)
}

/// It holds the time, in milliseconds, by which the process was found to have exited unseen.
pub fn exit_mark_of(snapshot_file: &Path) -> PathBuf {
    snapshot_file.with_extension("exited-by")
}

pub(crate) fn is_history(folder: &Path) -> bool {
    folder.extension().is_some_and(|it| it == EXTENSION)
        && folder.with_extension(snapshot::EXTENSION).exists()
}
