//! Reads the snapshots of one recording by their times.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, anyhow, ensure};
use rustc_hash::FxHashMap;

use super::{Entry, Time, exit_mark_of, folder_of, is_entry};
use crate::import::{self, FileKind, ProfileFile, Skipped};
use crate::snapshot::{Ending, ProcessInfo, Provenance, ReadError, Snapshot};
use crate::terminal::wording;

/// One process image, from an attach on. The other members describe its latest snapshot.
#[derive(Clone)]
pub struct Recording {
    pub source: ProfileFile,
    pub process: ProcessInfo,
    pub started: Time,
    pub latest: Time,
    pub ending: Ending,
    /// Its process has exited unseen, between its latest snapshot and this time.
    pub exited_by: Option<Time>,
}

impl Recording {
    pub fn open(source: ProfileFile) -> Result<Self> {
        let untimed = |what| format!("{} has no history: {what}", wording::path(&source.path));
        ensure!(source.kind == FileKind::Snapshot, untimed("LLVM's files do not tell their time"));
        let head = Snapshot::read_head(&source.path).with_context(|| source.cannot_read())?;
        ensure!(head.origin == Provenance::default(), untimed("it is a merged profile"));
        Ok(Self::of(source, &head))
    }

    pub fn of(source: ProfileFile, Snapshot { process, capture, .. }: &Snapshot) -> Self {
        let (latest, ending) = (capture.time(), capture.ending);
        let started = Time(latest.0.saturating_sub(capture.duration_ns / 1_000_000));
        let mark = fs::read_to_string(exit_mark_of(&source.path)).unwrap_or_default();
        let exited_by = mark.trim().parse().ok().map(Time);
        Self { source, process: process.clone(), started, latest, ending, exited_by }
    }

    /// The earlier snapshots, oldest first.
    pub fn entries(&self) -> Result<Vec<Entry>> {
        let mut entries = entries_in(&self.folder())?;
        entries.retain(|it| !is_entry(&self.source.path) || it.time < self.latest);
        Ok(entries)
    }

    /// An earlier snapshot can stand in for the latest.
    fn folder(&self) -> PathBuf {
        let file = &self.source.path;
        if is_entry(file) { file.with_file_name(".") } else { folder_of(file) }
    }

    /// The time of its oldest snapshot.
    pub fn first(&self) -> Result<Time> {
        Ok(self.entries()?.first().map_or(self.latest, |it| it.time.min(self.latest)))
    }

    pub fn file_of(&self, entry: Entry) -> PathBuf {
        self.folder().join(entry.name())
    }

    pub fn read_latest(&self) -> Result<Snapshot> {
        Snapshot::read(&self.source.path).with_context(|| self.source.cannot_read())
    }

    /// The latest snapshot at or before `time` that can be read.
    pub fn read_at(&self, time: Time, skipped: &mut Vec<Skipped>) -> Result<Option<Snapshot>> {
        if self.latest <= time {
            // The daemon may have replaced it meanwhile, and it is then among the entries.
            let latest = self.read_latest()?;
            if latest.capture.time() <= time {
                return Ok(Some(latest));
            }
        }
        let mut entries = self.entries()?.into_iter().rev().filter(|it| it.time <= time);
        Ok(entries.find_map(|entry| self.read(entry, skipped)))
    }

    /// The oldest snapshot that can be read.
    pub fn read_first(&self, skipped: &mut Vec<Skipped>) -> Result<Snapshot> {
        let first = self.entries()?.into_iter().find_map(|entry| self.read(entry, skipped));
        first.map_or_else(|| self.read_latest(), Ok)
    }

    /// `None` if it is damaged, or if the daemon has just thinned it out.
    pub fn read(&self, entry: Entry, skipped: &mut Vec<Skipped>) -> Option<Snapshot> {
        let file = self.file_of(entry);
        match Snapshot::read(&file) {
            Ok(mut snapshot) => {
                // The daemon renames the entries when the clock is set back.
                snapshot.capture.set_time(entry.time);
                return Some(snapshot);
            }
            Err(ReadError::Io(error)) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => skipped.push(damaged(&file, error)),
        }
        None
    }
}

/// Gives `read` the recordings at or under `path`, as [`import::skipping_damaged`] gives files. An
/// earlier snapshot stands in for a damaged latest one.
pub fn with_recordings<T>(
    path: &Path,
    options: &import::Options,
    mut read: impl FnMut(Vec<Recording>) -> Result<T>,
) -> Result<(T, Vec<Skipped>)> {
    let open = |sources: Vec<ProfileFile>, _| {
        read(sources.into_iter().map(Recording::open).collect::<Result<_>>()?)
    };
    import::replacing_damaged(&[path.to_owned()], options, None, stand_in_for, open)
}

fn entries_in(folder: &Path) -> Result<Vec<Entry>> {
    let cannot_list = || format!("cannot list {}", wording::path(folder));
    let files = match fs::read_dir(folder) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(Vec::new());
        }
        files => files.with_context(cannot_list)?,
    };
    let mut entries = Vec::new();
    for file in files {
        let name = file.with_context(cannot_list)?.file_name();
        entries.extend(name.to_str().and_then(Entry::named));
    }
    entries.sort();
    entries.dedup_by_key(|it| it.time);
    Ok(entries)
}

/// The files of the snapshots before this one, oldest first.
pub fn earlier_files(snapshot_file: &Path) -> Result<Vec<PathBuf>> {
    let folder = folder_of(snapshot_file);
    Ok(entries_in(&folder)?.iter().map(|it| folder.join(it.name())).collect())
}

/// The newest earlier snapshot that can be read, for a latest one that cannot.
fn stand_in_for(damaged: &Path) -> Option<PathBuf> {
    earlier_files(damaged).ok()?.into_iter().rfind(|file| Snapshot::read(file).is_ok())
}

fn damaged(file: &Path, error: ReadError) -> Skipped {
    let error = format!("cannot read {}: {error}", wording::path(file));
    Skipped { path: file.to_string_lossy().into_owned(), error }
}

/// The error for a time at which none of the recordings has a snapshot yet.
pub fn no_snapshot_by<'a>(
    path: &Path,
    time: Time,
    recordings: impl Iterator<Item = &'a Recording>,
) -> Error {
    let next = |it: &Recording| {
        let times = it.entries().unwrap_or_default().into_iter().map(|entry| entry.time);
        times.chain([it.latest]).filter(|&it| it > time).min()
    };
    let nearest = recordings.filter_map(next).min();
    let nearest = nearest.map_or(String::new(), |it| format!("; the nearest is of {it}"));
    anyhow!("{} has no snapshot at or before {time}{nearest}", wording::path(path))
}

/// Debug info may have come or gone between two snapshots of a recording. With other frames, one
/// context would seem to have vanished and another to have grown.
pub fn adopt_frames(earlier: &mut Snapshot, later: &Snapshot) {
    let modules = Vec::from_iter(earlier.modules.iter().map(|own| {
        later.modules.iter().position(|it| (&it.path, &it.build_id) == (&own.path, &own.build_id))
    }));
    let in_files = later.locations.iter().filter_map(|it| Some(((it.module?, it.offset), it)));
    let by_address = FxHashMap::from_iter(in_files);
    for location in &mut earlier.locations {
        let Some(module) = location.module.and_then(|it| modules[it as usize]) else { continue };
        let known = by_address.get(&(module as u32, location.offset));
        if let Some(known) = known.filter(|it| it.frames != location.frames) {
            (location.frames, location.flow) = (known.frames.clone(), known.flow.clone());
        }
    }
}
