//! The sum of one user's recordings of one build. Every recording counts exactly once in it, even
//! if the daemon is killed in the middle of a merge.
//!
//! | In its directory | Contents |
//! |---|---|
//! | `running/NAME` | an empty file for each recording in `profiles/` that is not in a sum |
//! | `ended-N/NAME` | the recordings to add to sum `N`; if that exists, they are already in it |
//! | `sum-N`, `backup-N` | two copies of a snapshot of all recordings that have ended |
//! | `*.aside` | files that could not be read, or whose aggregate could not be taken over |
//!
//! In the store of an earlier release, `NAME` is a hard link to the snapshot.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use profiler_profile::export;
use profiler_profile::file::file_name;
use profiler_profile::import::SET_ASIDE_EXTENSION;
use profiler_profile::snapshot::{Ending, Merger, ProcessInfo, ReadError, Snapshot};

use super::children;

const RUNNING: &str = "running";
const ENDED: &str = "ended";
const COPIES: [&str; 2] = ["sum", "backup"];

/// No more processes are added to a sum once it has this many contexts, frames or locations.
pub const MAX_SUM_SIZE: [usize; 3] = [500_000, 32_000_000, 1_000_000];

/// A sum names its first recording and the latest ones, so that `merge` can tell when it is given
/// them again.
const MAX_NAMED_RECORDINGS: usize = 10_000;

pub struct Aggregate<'a> {
    pub folder: PathBuf,
    /// The store's `profiles/`.
    pub profiles: &'a Path,
}

impl Aggregate<'_> {
    pub fn add(&self, name: &str) -> io::Result<()> {
        create_part(&self.folder.join(RUNNING), name)
    }

    pub fn has_running(&self, name: &str) -> bool {
        self.folder.join(RUNNING).join(name).exists()
    }

    /// A directory that cannot be listed counts as an aggregate, so that its merge fails.
    pub fn exists(&self) -> bool {
        self.latest_sum().ok() != Some(0) || !self.parts().is_empty()
    }

    /// The recordings whose files a merge may still need.
    pub fn parts(&self) -> Vec<PathBuf> {
        let has_parts = |it: &PathBuf| it.ends_with(RUNNING) || number_of(it, ENDED).is_some();
        children(&self.folder).filter(has_parts).flat_map(|it| children(&it)).collect()
    }

    /// Whether it has changed since the last [`Self::clean_up`], or a file of it is missing.
    pub fn needs_merge(&self) -> bool {
        self.needs_settling(&BTreeSet::new())
    }

    /// The same, apart from the processes that still run.
    pub fn needs_settling(&self, running: &BTreeSet<String>) -> bool {
        let latest = self.latest_sum().unwrap_or(0);
        let is_missing = |file: &PathBuf| !file.metadata().is_ok_and(|it| it.len() > 0);
        self.parts().iter().any(|part| !running.contains(&file_name(part)))
            || (latest > 0 && self.copies(latest).iter().any(is_missing))
    }

    /// When its first recording began, and of which process.
    pub fn beginning(&self) -> Result<Option<(u64, ProcessInfo)>> {
        let start_of = |it: Snapshot| (it.capture.started_unix_ns, it.process);
        let latest = self.latest_sum()?;
        for copy in self.copies(latest) {
            if let Some(sum) = read(&copy)?.filter(|sum| !sum.is_imported()) {
                return Ok(Some(start_of(sum)));
            }
        }
        let mut starts = Vec::new();
        for part in self.parts() {
            starts.extend(self.read_part(&part)?.map(start_of));
        }
        Ok(starts.into_iter().min_by_key(|(started, process)| (*started, process.pid)))
    }

    pub fn sum_bytes(&self) -> u64 {
        let [sum, _] = self.copies(self.latest_sum().unwrap_or(0));
        sum.metadata().map_or(0, |it| it.len())
    }

    /// Adds the recordings that have ended to the sum, and returns it. `recover` is asked for a sum
    /// of which no copy can be read.
    pub fn settle(
        &self,
        running: &BTreeSet<String>,
        recover: impl FnOnce() -> Result<Option<Snapshot>>,
    ) -> Result<Merger> {
        let latest = self.latest_sum()?;
        let ended = self.numbered(ENDED, latest + 1);
        for part in list(&self.folder.join(RUNNING))? {
            if !running.contains(&file_name(&part)) {
                move_part(&part, &ended)?;
            }
        }

        let (mut merger, mut unreadable) = (Merger::default(), Vec::new());
        for copy in self.copies(latest).into_iter().filter(|_| latest > 0) {
            match read(&copy)? {
                Some(sum) if merger.sum().is_none() => add_named(&mut merger, sum),
                Some(_) => {}
                None => unreadable.push(copy),
            }
        }
        if unreadable.len() == COPIES.len() {
            recover()?.into_iter().for_each(|sum| merger.add(sum));
        }
        list(&ended)?.iter().try_for_each(|part| self.add_part(&mut merger, part))?;
        for copy in unreadable.iter().filter(|copy| copy.exists()) {
            // The file stays until the new sum is written, since its name gives the sum's number.
            let aside = format!("unreadable-{}.{SET_ASIDE_EXTENSION}", file_name(copy));
            set_aside(copy, &self.folder.join(aside))?;
        }
        if let Some(sum) = merger.sum().filter(|_| ended.exists() || !unreadable.is_empty()) {
            let named = &mut sum.origin.recordings;
            if named.len() > MAX_NAMED_RECORDINGS {
                named.drain(1..=named.len() - MAX_NAMED_RECORDINGS);
            }
            self.copies(latest + 1).iter().try_for_each(|it| export::write_snapshot(it, sum))?;
            File::open(&self.folder)?.sync_all()?;
        }
        Ok(merger)
    }

    pub fn add_running(&self, merger: &mut Merger) -> Result<()> {
        list(&self.folder.join(RUNNING))?.iter().try_for_each(|part| self.add_part(merger, part))
    }

    /// Removes what [`Self::settle`] has replaced. Until then, a new daemon merges again.
    pub fn clean_up(&self) -> Result<()> {
        let latest = self.latest_sum()?;
        for path in list(&self.folder)? {
            if COPIES.iter().any(|it| number_of(&path, it).is_some_and(|number| number < latest)) {
                fs::remove_file(path)?;
            } else if number_of(&path, ENDED).is_some() {
                fs::remove_dir_all(path)?;
            }
        }
        Ok(())
    }

    /// Whether a file that was written at `time` holds none of the [`Self::parts`].
    pub fn has_no_part_from(&self, time: Option<SystemTime>) -> bool {
        let is_later = |it: fs::Metadata| it.len() == 0 && it.modified().ok() > time;
        self.parts().iter().all(|part| part.metadata().is_ok_and(is_later))
    }

    /// Queues a recording that was in a lost sum.
    pub fn add_again(&self, name: &str) -> io::Result<()> {
        if self.has_running(name) {
            return Ok(());
        }
        create_part(&self.numbered(ENDED, self.latest_sum()? + 1), name)
    }

    /// Queues the recordings that a lost sum was the first to hold, if they are still listed.
    pub fn add_again_what_ended_last(&self) -> io::Result<()> {
        let lost = self.latest_sum()?;
        let ended = self.numbered(ENDED, lost + 1);
        list(&self.numbered(ENDED, lost))?.iter().try_for_each(|part| move_part(part, &ended))
    }

    fn add_part(&self, merger: &mut Merger, part: &Path) -> Result<()> {
        if merger.size().into_iter().zip(MAX_SUM_SIZE).any(|(size, max)| size >= max) {
            log::warn!("{} is left out of its build's profile, which is full", part.display());
            return Ok(());
        }
        if let Some(mut snapshot) = self.read_part(part)? {
            // The next daemon finds the same live blocks again.
            if snapshot.capture.ending == Ending::Detached {
                let all = snapshot.contexts.iter_mut().chain(&mut snapshot.mappings);
                all.for_each(|it| it.stats.censor_live());
            }
            add_named(merger, snapshot);
        }
        Ok(())
    }

    fn read_part(&self, part: &Path) -> Result<Option<Snapshot>> {
        match read(&export::snapshot_in(&self.profiles.join(file_name(part))))? {
            None if part.metadata()?.len() > 0 => read(part),
            snapshot => Ok(snapshot),
        }
    }

    /// 0 if there is none.
    pub fn latest_sum(&self) -> io::Result<u64> {
        let files = list(&self.folder)?;
        let numbers = files.iter().flat_map(|file| COPIES.map(|copy| number_of(file, copy)));
        Ok(numbers.flatten().max().unwrap_or(0))
    }

    fn copies(&self, number: u64) -> [PathBuf; 2] {
        COPIES.map(|prefix| self.numbered(prefix, number))
    }

    fn numbered(&self, prefix: &str, number: u64) -> PathBuf {
        self.folder.join(format!("{prefix}-{number}"))
    }
}

fn add_named(merger: &mut Merger, mut snapshot: Snapshot) {
    snapshot.origin.recordings = snapshot.recordings();
    // They are no part of the build, and those of all its scripts would soon fill the aggregate.
    snapshot.remove_python_frames();
    merger.add(snapshot);
}

pub fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().and_then(|it| it.modified()).ok()
}

fn number_of(path: &Path, prefix: &str) -> Option<u64> {
    path.file_name()?.to_str()?.strip_prefix(prefix)?.strip_prefix('-')?.parse().ok()
}

/// A directory that cannot be listed must not pass for an empty one.
pub fn list(folder: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.path())).collect(),
    }
}

fn create_part(folder: &Path, name: &str) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    File::options().create(true).append(true).open(folder.join(name)).map(drop)
}

fn move_part(part: &Path, folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    fs::rename(part, folder.join(file_name(part)))
}

/// Gives a file a second name, which takes no room and needs no reading.
pub fn set_aside(file: &Path, aside: &Path) -> Result<()> {
    if !aside.exists() {
        (fs::hard_link(file, aside).or_else(|_| fs::copy(file, aside).map(drop)))
            .with_context(|| format!("cannot create {}", aside.display()))?;
        log::warn!("{} is kept as {}", file.display(), aside.display());
    }
    Ok(())
}

/// `None` if the file is missing, or if trying again would not make it readable.
pub fn read(file: &Path) -> Result<Option<Snapshot>> {
    let error = match Snapshot::read(file) {
        Ok(snapshot) => return Ok(Some(snapshot)),
        Err(error) => error,
    };
    if let ReadError::Io(cause) = &error {
        match cause.raw_os_error() {
            Some(libc::ENOENT | libc::ENOTDIR) => return Ok(None),
            Some(libc::EIO | libc::EUCLEAN | libc::EBADMSG | libc::EISDIR) => {}
            _ => return Err(error).with_context(|| format!("cannot read {}", file.display())),
        }
    }
    log::warn!("a build's profile is made without {}: {error}", file.display());
    Ok(None)
}

#[cfg(test)]
mod tests {
    use profiler_profile::snapshot::{Context, Location};

    use super::*;

    #[test]
    fn stacks_that_differ_only_in_python_frames_are_one_context_of_the_build() {
        let python = |line| Location::python("f".into(), "app.py".into(), line, 1);
        let mut snapshot = Snapshot {
            locations: vec![python(2), Location::default(), python(3)],
            ..Snapshot::default()
        };
        snapshot.contexts = Vec::from(
            [[1, 0], [1, 2]].map(|it| Context { stack: it.into(), ..Context::default() }),
        );
        snapshot.contexts.iter_mut().for_each(|it| it.stats.mib.alloc_count = 3);
        let mut merger = Merger::default();
        add_named(&mut merger, snapshot);
        assert_eq!(merger.size(), [1, 1, 1]);
        assert_eq!(merger.sum().unwrap().contexts[0].stats.mib.alloc_count, 6);
    }

    #[test]
    fn a_full_sum_takes_no_further_process() {
        let folder = tempfile::tempdir().unwrap();
        let aggregate = Aggregate { folder: folder.path().into(), profiles: folder.path() };
        let mut full = Snapshot { locations: vec![Default::default()], ..Snapshot::default() };
        full.contexts
            .push(Context { stack: vec![0; MAX_SUM_SIZE[1]].into(), ..Context::default() });
        let mut merger = Merger::default();
        merger.add(full);
        let other = Snapshot { contexts: vec![Context::default()], ..Snapshot::default() };
        export::write_snapshot(&folder.path().join("a"), &other).unwrap();
        aggregate.add_part(&mut merger, &folder.path().join("a")).unwrap();
        assert_eq!(merger.size(), [1, MAX_SUM_SIZE[1], 1]);
    }
}
