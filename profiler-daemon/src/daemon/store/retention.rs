//! Keeps the state directory within its limits on size and age.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::children;

#[derive(Clone, Copy, Debug)]
pub struct Retention {
    pub max_bytes: u64,
    pub max_age: Duration,
}

impl Retention {
    /// Deletes directories, oldest first, and returns the bytes that remain.
    ///
    /// Each directory comes with whether it is in use. Those in use are deleted last, and never
    /// because of their age.
    pub(super) fn apply(self, folders: impl Iterator<Item = (bool, PathBuf)>) -> u64 {
        let mut folders: Vec<_> =
            folders.map(|(is_used, path)| (is_used, usage(&path), path)).collect();
        folders.sort();
        let mut total: u64 = folders.iter().map(|(_, (_, bytes), _)| bytes).sum();
        for (is_used, (modified, bytes), path) in folders {
            let is_old = !is_used && modified.elapsed().is_ok_and(|age| age > self.max_age);
            if (is_old || total > self.max_bytes) && fs::remove_dir_all(path).is_ok() {
                total -= bytes;
            }
        }
        total
    }
}

/// Returns when a directory's files last changed, and their size on disk. Subdirectories are not
/// counted, because they contain only empty files.
fn usage(folder: &Path) -> (SystemTime, u64) {
    let files =
        children(folder).filter_map(|file| file.symlink_metadata().ok()).filter(|it| it.is_file());
    let files = Vec::from_iter(files);
    let newest = files.iter().filter_map(|it| it.modified().ok()).max();
    let modified = newest.or_else(|| folder.metadata().ok()?.modified().ok());
    (modified.unwrap_or(SystemTime::UNIX_EPOCH), files.iter().map(|it| it.blocks() * 512).sum())
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn survivors(max_bytes: u64, max_hours: u64) -> String {
        let root = tempfile::tempdir().unwrap();
        let folders = [("a", true, 9), ("b", false, 5), ("c", false, 3), ("d", false, 1)];
        let folders = folders.map(|(name, is_running, hours)| {
            let folder = root.path().join(name);
            fs::create_dir(&folder).unwrap();
            fs::write(folder.join("file"), Vec::from_iter((0..MIB).map(|_| fastrand::u8(..))))
                .unwrap();
            let file = fs::File::open(folder.join("file")).unwrap();
            file.set_modified(SystemTime::now() - Duration::from_hours(hours)).unwrap();
            (is_running, folder)
        });
        Retention { max_bytes, max_age: Duration::from_hours(max_hours) }
            .apply(folders.into_iter());
        ["a", "b", "c", "d"].into_iter().filter(|name| root.path().join(name).exists()).collect()
    }

    #[test]
    fn the_oldest_go_first_and_running_processes_last() {
        assert_eq!(survivors(100 * MIB, 4), "acd");
        assert_eq!(survivors(5 * MIB / 2, 100), "ad");
        assert_eq!(survivors(0, 100), "");
    }
}
