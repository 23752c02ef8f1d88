//! The state directory. `profiles/` has a subdirectory for each process image, and `builds/` has
//! one for each build id.

mod builds;
mod retention;

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use profiler_profile::export::{self, RawVersion, Written};
use profiler_profile::snapshot::{ColdRule, Ending, ProcessInfo, Snapshot};

pub use retention::Retention;

const PROFILES: &str = "profiles";
const BUILDS: &str = "builds";

pub struct Store {
    root: PathBuf,
    /// The directory names of the process images that are still running.
    running: BTreeSet<String>,
    /// The builds whose merged profile is out of date.
    changed_builds: BTreeSet<PathBuf>,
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

/// Returns the lowest `exec_count` that has no stored profile, so that a restarted daemon does not
/// overwrite an earlier profile of the same process.
pub fn first_unused_count(root: &Path, process: &ProcessInfo) -> u32 {
    let is_unused = |&exec_count: &u32| {
        let name = export::folder_name(&ProcessInfo { exec_count, ..process.clone() });
        !root.join(PROFILES).join(name).exists()
    };
    (0..).find(is_unused).unwrap_or_default()
}

pub fn snapshot_file(root: &Path, process: &ProcessInfo) -> PathBuf {
    export::snapshot_in(&root.join(PROFILES).join(export::folder_name(process)))
}

impl Store {
    /// `lock` is the result of [`lock_folder`] for `root`.
    pub fn open(root: &Path, lock: File) -> Result<Self> {
        for folder in [PROFILES, BUILDS].map(|name| root.join(name)) {
            (fs::create_dir_all(&folder)
                .and_then(|()| fs::set_permissions(&folder, Permissions::from_mode(0o700))))
            .with_context(|| format!("cannot use {}", folder.display()))?;
        }
        for folder in children(&root.join(PROFILES)).chain(children(&root.join(BUILDS))) {
            remove_partial_files(&folder);
        }
        let changed_builds =
            children(&root.join(BUILDS)).filter(|build| builds::has_parts(build)).collect();
        Ok(Self { root: root.to_owned(), running: BTreeSet::new(), changed_builds, _lock: lock })
    }

    pub fn write(&mut self, snapshot: &Snapshot) -> Result<Written> {
        let name = export::folder_name(&snapshot.process);
        match snapshot.capture.ending {
            Ending::Running => self.running.insert(name.clone()),
            _ => self.running.remove(&name),
        };
        let written = export::write_profile(&self.root.join(PROFILES), snapshot, RawVersion::V4)?;
        let main = snapshot
            .modules
            .iter()
            .find(|module| module.is_main && (1..=64).contains(&module.build_id.len()));
        if let Some(main) = main.filter(|_| !snapshot.contexts.is_empty()) {
            let build = self.root.join(BUILDS).join(hex::encode(&main.build_id));
            builds::add(&build, &name, &written.snapshot)
                .with_context(|| format!("cannot write to {}", build.display()))?;
            self.changed_builds.insert(build);
        }
        Ok(written)
    }

    /// Brings every build's merged profile up to date. A failed merge is retried on the next call.
    pub fn merge_builds(&mut self, rule: ColdRule) -> Result<()> {
        let mut outcome = Ok(());
        self.changed_builds.retain(|build| match builds::merge(build, &self.running, rule) {
            Ok(()) => false,
            Err(error) => {
                outcome =
                    Err(error.context(format!("cannot merge the profiles in {}", build.display())));
                build.exists()
            }
        });
        outcome
    }

    /// Deletes the profiles that exceed the age or size limit, and returns the bytes that remain.
    pub fn expire(&self, retention: Retention) -> u64 {
        let is_running = |folder: &Path| {
            folder.file_name().is_some_and(|name| self.running.contains(&*name.to_string_lossy()))
        };
        let profiles =
            children(&self.root.join(PROFILES)).map(|folder| (is_running(&folder), folder));
        retention
            .apply(profiles.chain(children(&self.root.join(BUILDS)).map(|folder| (false, folder))))
    }
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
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
