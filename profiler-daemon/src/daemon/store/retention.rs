//! Keeps the state directory within its limits on size and age.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use super::children;

#[derive(Clone, Copy, Debug)]
pub struct Retention {
    pub max_bytes: u64,
    pub max_age: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Keep {
    No,
    /// It is deleted for its size only after all that need not be kept.
    Last,
    /// It is deleted last of all, and never because of its age.
    InUse,
}

/// Files and directories that are deleted together. Items sort in the order of their deletion.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Item {
    keep: Keep,
    /// When one of its files last changed.
    modified: SystemTime,
    /// Their size on disk.
    bytes: u64,
    paths: Vec<PathBuf>,
}

impl Item {
    pub fn of(paths: Vec<PathBuf>, keep: Keep) -> Self {
        let (mut unvisited, mut newest, mut bytes) = (paths.clone(), None, 0);
        while let Some(path) = unvisited.pop() {
            match path.symlink_metadata() {
                Ok(it) if it.is_dir() => unvisited.extend(children(&path)),
                Ok(it) if it.is_file() => {
                    newest = newest.max(it.modified().ok());
                    bytes += it.blocks() * 512;
                }
                _ => {}
            }
        }
        let modified = newest.or_else(|| paths.first()?.metadata().ok()?.modified().ok());
        Self { keep, modified: modified.unwrap_or(SystemTime::UNIX_EPOCH), bytes, paths }
    }

    pub fn changed_at(self, time: Option<SystemTime>) -> Self {
        Self { modified: time.unwrap_or(self.modified), ..self }
    }

    fn delete(&self) -> io::Result<()> {
        let delete = |path: &PathBuf| match path.is_dir() {
            true => fs::remove_dir_all(path),
            false => fs::remove_file(path),
        };
        self.paths.iter().try_for_each(delete)
    }
}

impl Retention {
    /// Deletes items, oldest first, and returns the bytes that remain.
    pub(super) fn apply(self, items: impl Iterator<Item = Item>) -> u64 {
        let mut items = Vec::from_iter(items);
        items.sort();
        let mut total: u64 = items.iter().map(|item| item.bytes).sum();
        for item in items {
            let is_old = item.keep != Keep::InUse
                && item.modified.elapsed().is_ok_and(|age| age > self.max_age);
            if (is_old || total > self.max_bytes) && item.delete().is_ok() {
                total -= item.bytes;
            }
        }
        total
    }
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
            Item::of(vec![folder], if is_running { Keep::InUse } else { Keep::No })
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
