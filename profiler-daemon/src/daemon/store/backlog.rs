//! The last profiles that the store could not take yet.
//!
//! They wait in the runtime directory, which is in memory but outlives the daemon. If that is short
//! of room too, they wait in the daemon's own memory.

use std::collections::VecDeque;
use std::fs::{self, DirBuilder};
use std::io::{Cursor, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use nix::sys::statvfs::statvfs;
use profiler_capture::thread::{Pending, PendingPart};
use profiler_profile::export;
use profiler_profile::file::file_name;
use profiler_profile::import::SET_ASIDE_EXTENSION;
use profiler_profile::snapshot::{ReadError, Snapshot};

use super::{children, remove_partial_files};

const FOLDER: &str = "unwritten";
/// A file takes at least a page.
const MIN_BYTES: usize = 4096;

pub struct Backlog {
    folder: PathBuf,
    entries: VecDeque<Entry>,
    queued_bytes: Pending,
}

struct Entry {
    name: String,
    /// The encoded snapshot, or `None` if it is in the folder.
    bytes: Option<Vec<u8>>,
    _queued: PendingPart,
}

pub fn has(runtime_dir: &Path, name: &str) -> bool {
    runtime_dir.join(FOLDER).join(name).exists()
}

impl Backlog {
    /// Starts with what an earlier daemon left. The size of what waits is added to `queued_bytes`.
    pub fn open(runtime_dir: &Path, queued_bytes: Pending) -> Self {
        let folder = runtime_dir.join(FOLDER);
        remove_partial_files(&folder);
        let entry = |file: PathBuf| {
            let size = file.metadata().map_or(0, |it| it.len() as usize);
            let _queued = queued_bytes.add(size.max(MIN_BYTES));
            Entry { name: file_name(&file), bytes: None, _queued }
        };
        let is_waiting = |file: &PathBuf| file.extension() != Some(SET_ASIDE_EXTENSION.as_ref());
        let entries = children(&folder).filter(is_waiting).map(entry).collect();
        Self { folder, entries, queued_bytes }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().map(|entry| entry.name.as_str())
    }

    pub fn push(&mut self, snapshot: &Snapshot) {
        let mut bytes = Cursor::new(Vec::new());
        snapshot.write_to(&mut bytes).expect("writing to memory cannot fail");
        let (name, bytes) = (export::folder_name(&snapshot.process), bytes.into_inner());
        let _queued = self.queued_bytes.add(bytes.len().max(MIN_BYTES));
        let bytes = self.save(&name, &bytes).is_err().then_some(bytes);
        self.entries.push_back(Entry { name, bytes, _queued });
    }

    /// Offers the first profile to `write`. One that fails goes last, so it holds up no other.
    pub fn retry_first(&mut self, write: impl FnOnce(&Snapshot) -> Result<()>) -> Result<()> {
        let Some(entry) = self.entries.pop_front() else { return Ok(()) };
        let file = self.folder.join(&entry.name);
        let snapshot = match &entry.bytes {
            Some(bytes) => Snapshot::read_from(bytes.as_slice()),
            None => Snapshot::read(&file),
        };
        let written = match snapshot {
            Ok(snapshot) => write(&snapshot),
            Err(ReadError::Io(error)) if file.exists() => Err(error.into()),
            Err(error) => {
                let _gone = fs::rename(&file, file.with_added_extension(SET_ASIDE_EXTENSION));
                return Err(anyhow::Error::new(error).context(format!("cannot read {file:?}")));
            }
        };
        match written {
            Ok(()) => drop(fs::remove_file(file)),
            Err(_) => self.entries.push_back(entry),
        }
        written
    }

    /// Says what becomes of the profiles that still wait.
    pub fn close(self) {
        for Entry { name, bytes, .. } in &self.entries {
            match bytes.as_ref().map_or(Ok(()), |bytes| self.save(name, bytes)) {
                Ok(()) => log::warn!("{:?} is stored at the next start", self.folder.join(name)),
                Err(error) => log::error!("the last profile of {name} is lost: {error:#}"),
            }
        }
    }

    fn save(&self, name: &str, bytes: &[u8]) -> Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        // The host needs /run, so leave at least as much free as is taken.
        let space = statvfs(&self.folder)?;
        let available = space.blocks_available().saturating_mul(space.fragment_size());
        let needed = 2 * bytes.len() + self.queued_bytes.amount();
        ensure!(available >= needed as u64, "{:?} is short of room too", self.folder);
        export::write_atomically(&self.folder.join(name), |out| out.write_all(bytes))
    }
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;

    #[test]
    fn profiles_count_as_queued_until_written_and_one_that_fails_holds_up_no_other() {
        let folder = tempfile::tempdir().unwrap();
        for runtime_dir in [folder.path(), "/dev/null".as_ref()] {
            let queued = Pending::default();
            let mut backlog = Backlog::open(runtime_dir, queued.clone());
            for pid in [1, 2] {
                let mut snapshot = Snapshot::default();
                snapshot.process.pid = pid;
                backlog.push(&snapshot);
            }
            assert_eq!(queued.amount(), 2 * MIN_BYTES);
            let write = |it: &Snapshot| if it.process.pid == 1 { bail!("full") } else { Ok(()) };
            assert!(backlog.retry_first(write).is_err() && backlog.retry_first(write).is_ok());
            assert_eq!(Vec::from_iter(backlog.names()), ["process-1-0-0"]);
            assert_eq!(queued.amount(), MIN_BYTES);
        }
        let reopened = Backlog::open(folder.path(), Pending::default());
        assert_eq!(Vec::from_iter(reopened.names()), ["process-1-0-0"]);
    }
}
