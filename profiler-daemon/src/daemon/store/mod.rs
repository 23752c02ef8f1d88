//! The state folder: `profiles/` has a folder for each process image, `builds/` one for each build id.

mod builds;
mod retention;

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

pub use retention::Retention;

use profiler_profile::export::{self, RawVersion, Written};
use profiler_profile::snapshot::{ColdRule, Ending, ProcessInfo, Snapshot};

const PROFILES: &str = "profiles";
const BUILDS: &str = "builds";

pub struct Store {
    root: PathBuf,
    /// The names of the images that will be written again.
    running: BTreeSet<String>,
    /// The builds whose merged profile is out of date.
    changed_builds: BTreeSet<PathBuf>,
    _lock: File,
}

/// Makes a folder if it is missing, and holds it against a second daemon.
pub fn lock_folder(folder: &Path) -> Result<File> {
    let cannot_use = || format!("cannot use {}", folder.display());
    DirBuilder::new().recursive(true).mode(0o700).create(folder).with_context(cannot_use)?;
    let lock = File::open(folder).with_context(cannot_use)?;
    // A child of a killed daemon holds its descriptors until it has removed the probes.
    let deadline = Instant::now() + Duration::from_secs(3);
    while lock.try_lock().is_err() {
        ensure!(Instant::now() < deadline, "another memprofd daemon is using {}", folder.display());
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(lock)
}

/// The first count of images under which nothing is stored, so that a restart overwrites nothing.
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
    /// The folder's lock is taken with [`lock_folder`].
    pub fn open(root: &Path, lock: File) -> Result<Self> {
        for folder in [PROFILES, BUILDS].map(|name| root.join(name)) {
            (fs::create_dir_all(&folder)
                .and_then(|()| fs::set_permissions(&folder, Permissions::from_mode(0o700))))
            .with_context(|| format!("cannot use {}", folder.display()))?;
        }
        for folder in children(&root.join(PROFILES)).chain(children(&root.join(BUILDS))) {
            remove_torn_files(&folder);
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

    /// Brings every build's merged profile up to date. One that fails is tried again next time.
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

    /// Removes what is too old or too much, and gives the bytes that are left.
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

/// What a daemon that was killed had begun to write.
fn remove_torn_files(folder: &Path) {
    let is_temporary = |file: &PathBuf| {
        file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".tmp"))
    };
    children(folder).filter(is_temporary).for_each(|file| _ = fs::remove_file(file));
    // Only if that has emptied it.
    let _ = fs::remove_dir(folder);
}
