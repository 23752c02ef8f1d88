//! Keeps one merged profile for each build. Every recording counts exactly once in it, even if the
//! daemon is killed in the middle of a merge.
//!
//! | In a build's directory | Contents |
//! |---|---|
//! | `running/NAME` | an empty file for each recording in `profiles/` that is not in a sum |
//! | `ended-N/NAME` | the recordings to add to sum `N`; if that exists, they are already in it |
//! | `sum-N`, `backup-N` | two copies of a snapshot of all recordings that have ended |
//! | `merged.profdata` | the latest sum plus the running processes |
//! | `*.aside` | files that could not be read, or whose history could not be taken over |
//!
//! In the store of an earlier release, `NAME` is a hard link to the snapshot.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use profiler_profile::export;
use profiler_profile::file::file_name;
use profiler_profile::import::{self, ProfileFile, SET_ASIDE_EXTENSION};
use profiler_profile::snapshot::{ColdRule, Merger, ReadError, Snapshot};

use super::{build_name, children};

const RUNNING: &str = "running";
const ENDED: &str = "ended";
const COPIES: [&str; 2] = ["sum", "backup"];
const MERGED: &str = "merged.profdata";

/// No more processes are added to a sum once it has this many contexts, frames or locations.
const MAX_SUM_SIZE: [usize; 3] = [500_000, 32_000_000, 1_000_000];

pub struct Build<'a> {
    pub folder: &'a Path,
    /// The store's `profiles/`.
    pub profiles: &'a Path,
}

impl Build<'_> {
    /// Notes that the recording `name` is of this build.
    pub fn add(&self, name: &str) -> io::Result<()> {
        create_part(&self.folder.join(RUNNING), name)
    }

    /// The recordings whose files a merge may still need.
    pub fn parts(&self) -> impl Iterator<Item = PathBuf> + use<> {
        children(self.folder).flat_map(|entry| children(&entry))
    }

    /// Whether an earlier daemon left it unfinished, or a file of it is missing.
    pub fn needs_merge(&self) -> bool {
        let latest = self.latest_sum().unwrap_or(0);
        let mut files = self.copies(latest).into_iter().chain([self.folder.join(MERGED)]);
        self.parts().next().is_some()
            || (latest > 0 && files.any(|file| !file.metadata().is_ok_and(|it| it.len() > 0)))
    }

    pub fn merge(&self, running: &BTreeSet<String>, rule: ColdRule) -> Result<()> {
        let mut latest = self.latest_sum()?;
        let ended = self.numbered(ENDED, latest + 1);
        for part in list(&self.folder.join(RUNNING))? {
            if !running.contains(&file_name(&part)) {
                move_part(&part, &ended)?;
            }
        }

        let (mut merger, mut unreadable) = (Merger::default(), Vec::new());
        for copy in self.copies(latest).into_iter().filter(|_| latest > 0) {
            match read(&copy)? {
                Some(sum) if merger.sum().is_none() => merger.add(sum),
                Some(_) => {}
                None => unreadable.push(copy),
            }
        }
        if unreadable.len() == COPIES.len() {
            self.recover(latest, &mut merger)?;
        }
        list(&ended)?.iter().try_for_each(|part| self.add_part(&mut merger, part))?;
        for copy in unreadable.iter().filter(|copy| copy.exists()) {
            // The file stays until the new sum is written, since its name gives the sum's number.
            let aside = format!("unreadable-{}.{SET_ASIDE_EXTENSION}", file_name(copy));
            set_aside(copy, &self.folder.join(aside))?;
        }
        if let Some(sum) = merger.sum().filter(|_| ended.exists() || !unreadable.is_empty()) {
            latest += 1;
            self.copies(latest).iter().try_for_each(|copy| export::write_snapshot(copy, sum))?;
            File::open(self.folder)?.sync_all()?;
        }

        let running_parts = list(&self.folder.join(RUNNING))?;
        running_parts.iter().try_for_each(|part| self.add_part(&mut merger, part))?;
        if let Some(sum) = merger.sum() {
            sum.capture.cold_rule = rule;
            export::write_indexed(&self.folder.join(MERGED), sum)?;
        }
        for path in list(self.folder)? {
            if COPIES.iter().any(|it| number_of(&path, it).is_some_and(|number| number < latest)) {
                fs::remove_file(path)?;
            } else if number_of(&path, ENDED).is_some() {
                fs::remove_dir_all(path)?;
            }
        }
        Ok(())
    }

    /// Replaces a sum of which no copy can be read.
    fn recover(&self, lost: u64, merger: &mut Merger) -> Result<()> {
        let (merged, folder) = (self.folder.join(MERGED), self.folder.display());
        // It has all that clang needs of the history. But a process cannot be taken out of it, so
        // it must not hold one that is still to be added.
        let written = merged.metadata().and_then(|it| it.modified()).ok();
        let is_later = |part: &PathBuf| {
            part.metadata().is_ok_and(|it| it.len() == 0 && it.modified().ok() > written)
        };
        let ended = self.numbered(ENDED, lost + 1);
        let aside = merged.with_added_extension(format!("{lost}.{SET_ASIDE_EXTENSION}"));
        let is_usable = !aside.exists() && self.parts().all(|part| is_later(&part));
        let import = || import::Reader::new(&Default::default())?.read(&ProfileFile::at(&merged)?);
        if let Some(history) = is_usable.then(import).and_then(Result::ok) {
            log::warn!("the history in {folder} is recovered from {MERGED}");
            merger.add(history);
            let unmerged = list(&self.numbered(ENDED, lost))?;
            return Ok(unmerged.iter().try_for_each(|part| move_part(part, &ended))?);
        }

        log::warn!("the history in {folder} is rebuilt from the profiles that are still stored");
        if merged.exists() {
            set_aside(&merged, &aside)?;
        }
        for profile in list(self.profiles)? {
            let (name, snapshot) = (file_name(&profile), read(&export::snapshot_in(&profile))?);
            let is_own = snapshot.as_ref().and_then(build_name) == Some(file_name(self.folder));
            if is_own && !self.folder.join(RUNNING).join(&name).exists() {
                create_part(&ended, &name)?;
            }
        }
        Ok(())
    }

    fn add_part(&self, merger: &mut Merger, part: &Path) -> Result<()> {
        if merger.size().into_iter().zip(MAX_SUM_SIZE).any(|(size, max)| size >= max) {
            log::warn!("{} is left out of its build's profile, which is full", part.display());
            return Ok(());
        }
        let mut snapshot = read(&export::snapshot_in(&self.profiles.join(file_name(part))))?;
        if snapshot.is_none() && part.metadata()?.len() > 0 {
            snapshot = read(part)?;
        }
        snapshot.into_iter().for_each(|snapshot| merger.add(snapshot));
        Ok(())
    }

    /// 0 if there is none.
    fn latest_sum(&self) -> io::Result<u64> {
        let files = list(self.folder)?;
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

fn number_of(path: &Path, prefix: &str) -> Option<u64> {
    path.file_name()?.to_str()?.strip_prefix(prefix)?.strip_prefix('-')?.parse().ok()
}

/// A directory that cannot be listed must not pass for an empty one.
fn list(folder: &Path) -> io::Result<Vec<PathBuf>> {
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
fn set_aside(file: &Path, aside: &Path) -> Result<()> {
    if !aside.exists() {
        (fs::hard_link(file, aside).or_else(|_| fs::copy(file, aside).map(drop)))
            .with_context(|| format!("cannot create {}", aside.display()))?;
        log::warn!("{} is kept as {}", file.display(), aside.display());
    }
    Ok(())
}

/// `None` if the file is missing, or if trying again would not make it readable.
fn read(file: &Path) -> Result<Option<Snapshot>> {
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
    use profiler_profile::snapshot::Context;

    use super::*;

    #[test]
    fn a_full_sum_takes_no_further_process() {
        let folder = tempfile::tempdir().unwrap();
        let build = Build { folder: folder.path(), profiles: folder.path() };
        let mut full = Snapshot { locations: vec![Default::default()], ..Snapshot::default() };
        full.contexts
            .push(Context { stack: vec![0; MAX_SUM_SIZE[1]].into(), ..Context::default() });
        let mut merger = Merger::default();
        merger.add(full);
        let other = Snapshot { contexts: vec![Context::default()], ..Snapshot::default() };
        export::write_snapshot(&folder.path().join("a"), &other).unwrap();
        build.add_part(&mut merger, &folder.path().join("a")).unwrap();
        assert_eq!(merger.size(), [1, MAX_SUM_SIZE[1], 1]);
    }
}
