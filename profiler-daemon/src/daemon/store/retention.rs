//! Keeps the state directory within its limits on size and age.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use profiler_profile::export;
use profiler_profile::history::{self, Time};

use super::children;

/// The history leaves free twice this part of the limit, for what is written before the next check.
const SLACK_PARTS: u64 = 32;

/// The outlines of all histories may take this part of the limit from old profiles. On a host where
/// many processes come and go, those would otherwise leave no history at all.
const OUTLINE_PARTS: u64 = 8;

/// Nothing that has changed this lately makes way for an outline.
const RECENT: Duration = Duration::from_hours(1);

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
    /// The profile's directory, if it has earlier snapshots. Those are not in `bytes`.
    pub with_history: Option<PathBuf>,
}

/// The size of all items, as of the last expiry and the profiles written since.
#[derive(Clone, Copy)]
pub(super) struct Usage {
    pub retention: Retention,
    bytes: u64,
    /// Of those items that never make way for a history.
    needed_bytes: u64,
    /// The size of the whole store at which the history is to be thinned again.
    thinning_due: u64,
}

/// How large the history may be.
#[derive(Clone, Copy)]
pub(super) struct Room {
    pub bytes: u64,
    /// The same once only outlines are left.
    pub outline_bytes: u64,
}

impl Item {
    pub fn of(paths: Vec<PathBuf>, keep: Keep) -> Self {
        let (mut unvisited, mut newest, mut bytes) = (paths.clone(), None, 0);
        let history = paths.first().map(|it| history::folder_of(&export::snapshot_in(it)));
        let mut with_history = None;
        while let Some(path) = unvisited.pop() {
            match path.symlink_metadata() {
                Ok(it) if Some(&path) == history.as_ref() => {
                    with_history = paths.first().cloned();
                    bytes += it.blocks() * 512;
                }
                Ok(it) if it.is_dir() => unvisited.extend(children(&path)),
                Ok(it) if it.is_file() => {
                    newest = newest.max(it.modified().ok());
                    bytes += it.blocks() * 512;
                }
                _ => {}
            }
        }
        let modified = newest.or_else(|| paths.first()?.metadata().ok()?.modified().ok());
        let modified = modified.unwrap_or(SystemTime::UNIX_EPOCH);
        Self { keep, modified, bytes, paths, with_history }
    }

    pub fn total_bytes(items: &[Self]) -> u64 {
        items.iter().map(|it| it.bytes).sum()
    }

    pub fn changed_at(self, time: Option<SystemTime>) -> Self {
        Self { modified: time.unwrap_or(self.modified), ..self }
    }

    fn age(&self, now: Time) -> Duration {
        let now = SystemTime::UNIX_EPOCH + Duration::from_millis(now.0);
        now.duration_since(self.modified).unwrap_or_default()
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
    /// Deletes items, oldest first, and returns the rest. `forget` is told of each deleted
    /// history, and gives its size.
    pub(super) fn apply(
        self,
        mut items: Vec<Item>,
        mut history_bytes: u64,
        now: Time,
        mut forget: impl FnMut(&Path) -> u64,
    ) -> Vec<Item> {
        items.sort();
        let mut total = Item::total_bytes(&items);
        items.retain(|item| {
            let slack = if history_bytes > 0 { 2 * self.slack() } else { 0 };
            let is_too_large = total + history_bytes + slack > self.max_bytes;
            let is_deleted = (self.is_old(item, now) || is_too_large) && item.delete().is_ok();
            if is_deleted {
                total -= item.bytes;
                history_bytes -= item.with_history.as_deref().map_or(0, &mut forget);
            }
            !is_deleted
        });
        items
    }

    fn is_old(self, item: &Item, now: Time) -> bool {
        item.keep != Keep::InUse && item.age(now) > self.max_age
    }

    fn slack(self) -> u64 {
        self.max_bytes / SLACK_PARTS
    }
}

impl Usage {
    /// Leaves out the items that have expired.
    pub fn of(items: &[Item], retention: Retention, now: Time) -> Self {
        let items = items.iter().filter(|it| !retention.is_old(it, now));
        let needed = items.clone().filter(|it| it.keep != Keep::No || it.age(now) < RECENT);
        let (bytes, needed_bytes) =
            (items.map(|it| it.bytes).sum(), needed.map(|it| it.bytes).sum());
        Self {
            retention,
            bytes,
            needed_bytes,
            thinning_due: retention.max_bytes - retention.slack(),
        }
    }

    pub fn grow(&mut self, bytes: i64) {
        self.bytes = self.bytes.saturating_add_signed(bytes);
        self.needed_bytes = self.needed_bytes.saturating_add_signed(bytes);
    }

    pub fn is_thinning_due(&self, history_bytes: u64) -> bool {
        history_bytes > 0 && self.bytes + history_bytes > self.thinning_due
    }

    /// Outlines may be all that is left, and thinning after every write would not shrink those.
    pub fn note_thinned(&mut self, history_bytes: u64) {
        let grown = self.bytes + history_bytes + self.retention.slack();
        self.thinning_due = self.thinning_due.max(grown);
    }

    pub fn room(&self) -> Room {
        let max_bytes = self.retention.max_bytes;
        let beside = |bytes| (max_bytes - 2 * self.retention.slack()).saturating_sub(bytes);
        let (bytes, share) = (beside(self.bytes), max_bytes / OUTLINE_PARTS);
        Room { bytes, outline_bytes: beside(self.needed_bytes).min(share).max(bytes) }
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
        Retention { max_bytes, max_age: Duration::from_hours(max_hours) }.apply(
            folders.into(),
            0,
            Time::now(),
            |_| 0,
        );
        ["a", "b", "c", "d"].into_iter().filter(|name| root.path().join(name).exists()).collect()
    }

    #[test]
    fn the_oldest_go_first_and_running_processes_last() {
        assert_eq!(survivors(100 * MIB, 4), "acd");
        assert_eq!(survivors(5 * MIB / 2, 100), "ad");
        assert_eq!(survivors(0, 100), "");
    }
}
