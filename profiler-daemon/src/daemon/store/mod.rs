//! The state directory. `profiles/` has a subdirectory for each process image, and `builds/` has
//! one for each build id.

mod aggregate;
mod backlog;
mod builds;
mod history;
#[cfg(test)]
mod history_tests;
mod retention;
#[cfg(test)]
mod tests;
mod thinning;
mod unseen_exits;
mod users;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use profiler_profile::export::{self, RawVersion, Written};
use profiler_profile::file::file_name;
use profiler_profile::history::{Time, folder_of};
use profiler_profile::snapshot::{ColdRule, Ending, ProcessInfo, Snapshot};

use super::config::Fixed;
pub use backlog::Backlog;
use builds::Build;
use history::History;
pub use retention::Retention;
use retention::{Item, Keep, Usage};
use unseen_exits::UnseenExits;
pub use users::{MergeUser, MergeUsers};

const PROFILES: &str = "profiles";
const BUILDS: &str = "builds";
const LOST_AND_FOUND: &str = "lost+found";

pub struct Store {
    profiles: PathBuf,
    builds: PathBuf,
    /// The directory names of the process images whose last profile is still to be written.
    running: BTreeSet<String>,
    /// The builds whose merged profile may be out of date.
    changed_builds: BTreeSet<PathBuf>,
    /// The users of each build who are left out of its merged profile, as the log has told.
    left_out: BTreeMap<PathBuf, Vec<u32>>,
    history: History,
    unseen_exits: UnseenExits,
    /// `None` until the first expiry.
    usage: Option<Usage>,
    _lock: File,
}

/// Creates a directory if it is missing, and locks it so that a second daemon cannot use it.
pub fn lock_folder(folder: &Path) -> Result<File> {
    let cannot_use = || format!("cannot use {}", folder.display());
    DirBuilder::new().recursive(true).mode(0o700).create(folder).with_context(cannot_use)?;
    let lock = File::open(folder).with_context(cannot_use)?;
    // A killed daemon's child keeps the lock until it has removed the probes, so wait a little.
    let deadline = Instant::now() + Duration::from_secs(3);
    while lock.try_lock().is_err() {
        ensure!(Instant::now() < deadline, "another memprofd daemon is using {}", folder.display());
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(lock)
}

/// Returns the lowest `exec_count` from `least` on that has no profile, so that a restarted daemon
/// does not overwrite an earlier profile of the same process.
pub fn first_unused_count(folders: &Fixed, process: &ProcessInfo, least: u32) -> u32 {
    let is_unused = |&exec_count: &u32| {
        let name = export::folder_name(&ProcessInfo { exec_count, ..process.clone() });
        !backlog::has(&folders.runtime_dir, &name)
            && !folders.state_dir.join(PROFILES).join(name).exists()
    };
    (least..).find(is_unused).unwrap_or(least)
}

pub fn snapshot_file(root: &Path, process: &ProcessInfo) -> PathBuf {
    export::snapshot_in(&root.join(PROFILES).join(export::folder_name(process)))
}

impl Store {
    /// `lock` is the result of [`lock_folder`] for `root`.
    pub fn open(root: &Path, lock: File) -> Result<Self> {
        let [profiles, builds] = [PROFILES, BUILDS].map(|name| root.join(name));
        for folder in [&profiles, &builds] {
            (fs::create_dir_all(folder)
                .and_then(|()| fs::set_permissions(folder, Permissions::from_mode(0o700))))
            .with_context(|| format!("cannot use {}", folder.display()))?;
            children(folder).for_each(|it| remove_partial_files(&it));
        }
        let (running, changed_builds, left_out, usage) = Default::default();
        let history = History::new(profiles.clone());
        let mut store = Self {
            unseen_exits: UnseenExits::default(),
            profiles,
            builds,
            running,
            changed_builds,
            left_out,
            history,
            usage,
            _lock: lock,
        };
        store.reconsider_builds();
        for folder in &store.changed_builds {
            Build { folder, profiles: &store.profiles }.open();
        }
        Ok(store)
    }

    /// It reads the start of every snapshot, so it is no part of [`Self::open`].
    pub fn watch_for_unseen_exits(&mut self) {
        self.unseen_exits.add_stored(&self.profiles);
    }

    /// Has the next merge look at every build, as when other users are to be taken in.
    pub fn reconsider_builds(&mut self) {
        self.changed_builds.extend(children(&self.builds).filter(|it| it.is_dir()));
    }

    /// A service may be found before it has dropped root, so a process of root counts as the user
    /// that it is when it is first stored. No other user's may change, or one could forge events and
    /// then run `sudo`.
    pub fn follow_dropped_root(&self, snapshot: &mut Snapshot) {
        let build = build_name(snapshot).filter(|_| users::user_of(&snapshot.process) == 0);
        let Some(folder) = build.map(|it| self.builds.join(it)) else { return };
        let (process, build) =
            (&mut snapshot.process, Build { folder: &folder, profiles: &self.profiles });
        let stored = build.user_running(&export::folder_name(process));
        if let Some(uid) = stored.or_else(|| users::current_user_of(process)) {
            process.real_uid = (uid != process.uid).then_some(uid);
        }
    }

    /// Corrects the time of a snapshot that was at hand at `now_ns`, if the clock has been set.
    pub fn follow_clock(&self, snapshot: &mut Snapshot, now_ns: u64) {
        self.history.follow_clock(snapshot, now_ns);
    }

    /// Keeps a process out of its build's sum until its last profile is written.
    pub fn expect_last_profile(&mut self, name: &str) {
        self.running.insert(name.to_owned());
    }

    pub fn write(&mut self, snapshot: &Snapshot) -> Result<Written> {
        // The build comes first, so that no kill leaves a profile that it does not know of.
        let added = self.add_to_build(snapshot);
        self.history.keep_before(snapshot);
        let written = export::write_profile(&self.profiles, snapshot, RawVersion::V4)?;
        self.unseen_exits.note_written(&written.snapshot, snapshot);
        let grown_bytes = self.history.note_written(snapshot, &written);
        self.stay_inside_max_size(grown_bytes, snapshot.capture.time());
        added?;
        if snapshot.capture.ending != Ending::Running {
            self.running.remove(&file_name(&written.folder));
        }
        Ok(written)
    }

    /// Writes only the snapshot. On a full disk, it takes the room of files that
    /// [`Self::restore_derived_files`] can make again, and then that of earlier snapshots.
    pub fn write_making_room(&mut self, snapshot: &Snapshot) -> Result<()> {
        let snapshots = || children(&self.profiles).map(|it| export::snapshot_in(&it));
        let earlier = snapshots().flat_map(|it| children(&folder_of(&it)));
        let mut victims = snapshots().flat_map(|it| export::derived_files(&it)).chain(earlier);
        let mut wanted_bytes = 16 << 10;
        loop {
            let added = self.add_to_build(snapshot);
            self.history.keep_before(snapshot);
            let outcome = export::create_folder(&self.profiles, &snapshot.process)
                .and_then(|folder| export::write_snapshot(&export::snapshot_in(&folder), snapshot))
                .and(added);
            if !outcome.as_ref().is_err_and(export::is_disk_full)
                || delete(&mut victims, wanted_bytes) == 0
            {
                return outcome;
            }
            wanted_bytes *= 2;
        }
    }

    /// Makes the files beside each snapshot again where they are missing or out of date, as after a
    /// kill between two writes.
    pub fn restore_derived_files(&self) -> Result<()> {
        let written = |file: &Path| file.metadata().ok().filter(|it| it.len() > 0)?.modified().ok();
        for file in children(&self.profiles).map(|folder| export::snapshot_in(&folder)) {
            let is_stale =
                export::derived_files(&file).iter().any(|it| written(it) < written(&file));
            // Reports tell of a snapshot that cannot be read.
            if let Some(Ok(snapshot)) = is_stale.then(|| Snapshot::read(&file)) {
                export::write_derived(file, &snapshot, RawVersion::V4)?;
            }
        }
        Ok(())
    }

    /// Brings every build's merged profile up to date. A failed merge is retried on the next call.
    pub fn merge_builds(&mut self, rule: ColdRule, users: &MergeUsers) -> Result<()> {
        let mut outcome = Ok(());
        self.changed_builds.retain(|folder| {
            let build = Build { folder, profiles: &self.profiles };
            let error = match build.merge(&self.running, rule, users) {
                Ok(left_out) => {
                    tell_of_left_out(&mut self.left_out, folder, left_out);
                    return false;
                }
                Err(error) => error,
            };
            outcome =
                Err(error.context(format!("cannot merge the profiles in {}", folder.display())));
            folder.exists()
        });
        outcome
    }

    /// Thins the history, deletes the profiles that still exceed the age or size limit, and returns
    /// the bytes that remain.
    pub fn expire(&mut self, retention: Retention, now: Time) -> u64 {
        self.unseen_exits.mark(now);
        let (items, history) = (self.items(), &mut self.history);
        let with_history = items.iter().filter_map(|it| it.with_history.as_deref());
        history.reconcile(&with_history.map(file_name).collect());
        history.thin(Usage::of(&items, retention, now).room(), retention.max_age, now);
        let items =
            retention.apply(items, history.bytes(), now, |it| history.forget(&file_name(it)));
        self.usage = Some(Usage::of(&items, retention, now));
        Item::total_bytes(&items) + history.bytes()
    }

    /// Between two expiries, the history makes way for what is written.
    fn stay_inside_max_size(&mut self, grown_bytes: i64, now: Time) {
        let Some(usage) = &mut self.usage else { return };
        usage.grow(grown_bytes);
        if usage.is_thinning_due(self.history.bytes()) {
            self.history.thin(usage.room(), usage.retention.max_age, now);
            usage.note_thinned(self.history.bytes());
        }
    }

    fn items(&self) -> Vec<Item> {
        let builds = self.changed_builds.iter();
        let parts = builds.flat_map(|folder| Build { folder, profiles: &self.profiles }.parts());
        let unmerged = BTreeSet::from_iter(parts.map(|part| file_name(&part)));
        let is_used = |name| self.running.contains(&name) || unmerged.contains(&name);
        let profiles = folders(&self.profiles).map(|folder| {
            let keep = if is_used(file_name(&folder)) { Keep::InUse } else { Keep::No };
            Item::of(vec![folder], keep)
        });
        let builds = folders(&self.builds)
            .flat_map(|folder| Build { folder: &folder, profiles: &self.profiles }.items());
        profiles.chain(builds).collect()
    }

    fn add_to_build(&mut self, snapshot: &Snapshot) -> Result<()> {
        let name = export::folder_name(&snapshot.process);
        self.expect_last_profile(&name);
        let Some(folder) = build_name(snapshot).map(|it| self.builds.join(it)) else {
            return Ok(());
        };
        let uid = users::user_of(&snapshot.process);
        (Build { folder: &folder, profiles: &self.profiles }.add(&name, uid))
            .with_context(|| format!("cannot write to {}", folder.display()))?;
        self.changed_builds.insert(folder);
        Ok(())
    }
}

fn tell_of_left_out(told: &mut BTreeMap<PathBuf, Vec<u32>>, build: &Path, uids: Vec<u32>) {
    let known = told.remove(build).unwrap_or_default();
    for uid in uids.iter().filter(|uid| known.binary_search(uid).is_err()) {
        log::info!("the merged profile in {build:?} leaves out uid {uid}; merge_users can add it");
    }
    if !uids.is_empty() {
        told.insert(build.to_owned(), uids);
    }
}

/// `None` if the snapshot adds nothing to a build.
fn build_name(snapshot: &Snapshot) -> Option<String> {
    let mut modules = snapshot.modules.iter();
    let main = modules.find(|it| it.is_main && (1..=64).contains(&it.build_id.len()))?;
    (!snapshot.contexts.is_empty()).then(|| hex::encode(&main.build_id))
}

/// Deletes files until `wanted_bytes` are free, and returns how many are.
fn delete(files: &mut impl Iterator<Item = PathBuf>, wanted_bytes: u64) -> u64 {
    let mut freed = 0;
    while freed < wanted_bytes
        && let Some(file) = files.next()
    {
        let bytes = bytes_on_disk(&file);
        freed += fs::remove_file(file).map_or(0, |()| bytes);
    }
    freed
}

fn bytes_on_disk(file: &Path) -> u64 {
    file.metadata().map_or(0, |it| it.blocks() * 512)
}

/// Those of the [`children`] that are directories, which the listing itself tells.
fn folders(parent: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    let folders = entries.filter(|it| it.file_type().is_ok_and(|it| it.is_dir()));
    folders.map(|entry| entry.path()).filter(|path| !path.ends_with(LOST_AND_FOUND))
}

/// Leaves out the directory that a file system has for itself where it is mounted.
fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| !path.ends_with(LOST_AND_FOUND))
}

/// Removes the temporary files that a killed daemon left half written.
fn remove_partial_files(folder: &Path) {
    let is_temporary = |file: &PathBuf| {
        file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".tmp"))
    };
    children(folder).filter(is_temporary).for_each(|file| _ = fs::remove_file(file));
    // This succeeds only if the directory is now empty.
    let _ = fs::remove_dir(folder);
}
