//! Keeps the snapshots that newer ones replace, and deletes them again.
//!
//! Each directory of earlier snapshots is listed once. From then on its entries are known from
//! memory, so that thinning touches only the files that it deletes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::sys::statvfs::statvfs;
use profiler_profile::export::{self, Written};
use profiler_profile::file::file_name;
use profiler_profile::history::{self, Entry, Time};
use profiler_profile::snapshot::{Ending, Snapshot};

use super::retention::Room;
use super::thinning::{Kept, appraise};
use super::{bytes_on_disk, children, remove_partial_files};

/// A snapshot up to this size gets a second name instead of a compressed copy, which would save
/// little.
const MAX_LINKED_BYTES: u64 = 8 << 10;

/// The history leaves free a twentieth of its disk, or this much if that is less.
const MAX_RESERVED_BYTES: u64 = 256 << 20;

/// A snapshot that seems to be further from the clock than this tells that the clock was set.
const MAX_CLOCK_LAG_NS: u64 = 30_000_000_000;

pub struct History {
    /// The store's `profiles/`.
    profiles: PathBuf,
    /// By the name of the profile's directory. The entries are in order.
    kept: BTreeMap<String, Vec<Kept>>,
    /// The same for the processes that still run.
    latest: BTreeMap<String, Latest>,
    bytes: u64,
    has_warned: bool,
}

#[derive(Clone, Copy)]
struct Latest {
    entry: Entry,
    clock_step_ns: i64,
    /// Of all the profile's files.
    bytes: u64,
    /// After a failed write, the file may be this snapshot or the next.
    is_certain: bool,
}

impl History {
    pub fn new(profiles: PathBuf) -> Self {
        let (kept, latest) = Default::default();
        Self { profiles, kept, latest, bytes: 0, has_warned: false }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// A recording counts its time from the attach, and so misses a suspend or a step of the clock.
    /// A running process's snapshot has been taken just before `now_ns`, but a last one may have
    /// waited.
    pub fn follow_clock(&self, snapshot: &mut Snapshot, now_ns: u64) {
        let known = self.latest.get(&export::folder_name(&snapshot.process));
        let capture = &mut snapshot.capture;
        capture.clock_step_ns = known.map_or(0, |it| it.clock_step_ns);
        let lag = now_ns.abs_diff(capture.time().0 * 1_000_000);
        if capture.ending == Ending::Running && lag > MAX_CLOCK_LAG_NS {
            capture.set_time(Time::of_unix_ns(now_ns));
        }
    }

    /// Keeps the stored snapshot that `next` is about to replace. A failure must not hold up that.
    pub fn keep_before(&mut self, next: &Snapshot) {
        let name = export::folder_name(&next.process);
        if let Err(error) = self.keep(&name, next)
            && !std::mem::replace(&mut self.has_warned, true)
        {
            log::warn!("the history of {name}, and maybe of others, will have a gap: {error:#}");
        }
        self.latest.entry(name).and_modify(|it| it.is_certain = false);
    }

    /// Returns by how many bytes the profile's files have grown.
    pub fn note_written(&mut self, snapshot: &Snapshot, written: &Written) -> i64 {
        let (name, capture) = (file_name(&written.folder), &snapshot.capture);
        let bytes = written.files().into_iter().map(bytes_on_disk).sum();
        let (entry, clock_step_ns) = (Entry::of(snapshot), capture.clock_step_ns);
        let before = match capture.ending {
            Ending::Running => {
                self.latest.insert(name, Latest { entry, clock_step_ns, bytes, is_certain: true })
            }
            _ => self.latest.remove(&name),
        };
        bytes as i64 - before.map_or(0, |it| it.bytes) as i64
    }

    /// `names` are the profiles that have a history on the disk.
    pub fn reconcile(&mut self, names: &BTreeSet<String>) {
        let gone = Vec::from_iter(self.kept.keys().filter(|it| !names.contains(*it)).cloned());
        gone.iter().for_each(|name| _ = self.forget(name));
        names.iter().for_each(|name| _ = self.list(name));
    }

    /// For a profile that has been deleted. Returns the bytes that its history took.
    pub fn forget(&mut self, name: &str) -> u64 {
        let bytes = self.kept.remove(name).iter().flatten().map(|it| it.bytes).sum();
        self.bytes -= bytes;
        bytes
    }

    /// Deletes what its age has made needless, and then what is worth least until the rest fits.
    pub fn thin(&mut self, room: Room, max_age: Duration, now: Time) {
        let (mut needless, mut ranked) = (Vec::new(), Vec::new());
        for (name, kept) in &self.kept {
            let latest = self.latest.get(name).map(|it| it.entry);
            for (kept, worth) in kept.iter().zip(appraise(kept, latest, now)) {
                match worth.filter(|_| now.since(kept.entry.time) <= max_age) {
                    None => needless.push((name, kept)),
                    Some(worth) if self.bytes > room.bytes => ranked.push((worth, name, kept)),
                    Some(_) => {}
                }
            }
        }
        let mut bytes = self.bytes - needless.iter().map(|it| it.1.bytes).sum::<u64>();
        ranked.sort_unstable_by_key(|it| it.0);
        for (worth, name, kept) in ranked {
            if bytes <= if worth.is_outline { room.outline_bytes } else { room.bytes } {
                break;
            }
            bytes -= kept.bytes;
            needless.push((name, kept));
        }
        let needless = Vec::from_iter(needless.into_iter().map(|(name, it)| (name.clone(), *it)));
        needless.into_iter().for_each(|(name, kept)| self.delete(&name, kept));
    }

    fn keep(&mut self, name: &str, next: &Snapshot) -> Result<()> {
        let (file, folder) = (self.snapshot_file(name), self.folder(name));
        let stored = match self.latest.get(name).filter(|it| it.is_certain) {
            Some(latest) => Some((latest.entry, latest.clock_step_ns)),
            None => Snapshot::read(&file).ok().map(|it| (Entry::of(&it), it.capture.clock_step_ns)),
        };
        let Some((mut entry, clock_step_ns)) = stored else { return Ok(()) };
        let (time, set_back_ns) = (next.capture.time(), clock_step_ns - next.capture.clock_step_ns);
        if entry.time >= time && set_back_ns > 0 {
            let set_back = (set_back_ns as u64).div_ceil(1_000_000);
            entry.time.0 = entry.time.0.saturating_sub(set_back);
            self.move_back(name, set_back, time)?;
        }
        // A write that is tried again finds its work done.
        if entry.time >= time || self.list(name).iter().any(|it| it.entry.time == entry.time) {
            return Ok(());
        }
        let has_room = next.capture.ending != Ending::Running || !is_nearly_full(&file)?;
        ensure!(has_room, "the disk is nearly full");
        if self.list(name).is_empty() {
            DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        }
        let kept = copy(&file, &folder, entry)?;
        let all = self.list(name);
        all.insert(all.partition_point(|it| *it < kept), kept);
        self.bytes += kept.bytes;
        Ok(())
    }

    /// Gives the entries their times by a clock that has been set back, and now shows `time`.
    fn move_back(&mut self, name: &str, milliseconds: u64, time: Time) -> io::Result<()> {
        let (folder, all) = (self.folder(name), self.list(name));
        if all.last().is_some_and(|it| it.entry.time >= time) {
            for Kept { entry, .. } in all {
                let moved =
                    Entry { time: Time(entry.time.0.saturating_sub(milliseconds)), ..*entry };
                fs::rename(folder.join(entry.name()), folder.join(moved.name()))?;
                *entry = moved;
            }
        }
        Ok(())
    }

    fn list(&mut self, name: &str) -> &mut Vec<Kept> {
        if !self.kept.contains_key(name) {
            let folder = self.folder(name);
            remove_partial_files(&folder);
            let kept = |file: PathBuf| {
                Some(Kept { entry: Entry::named(&file_name(&file))?, bytes: bytes_on_disk(&file) })
            };
            let mut all = Vec::from_iter(children(&folder).filter_map(kept));
            all.sort();
            self.bytes += all.iter().map(|it| it.bytes).sum::<u64>();
            self.kept.insert(name.to_owned(), all);
        }
        self.kept.get_mut(name).expect("it was inserted above")
    }

    fn delete(&mut self, name: &str, kept: Kept) {
        let folder = self.folder(name);
        let deleted = fs::remove_file(folder.join(kept.entry.name()));
        if deleted.is_err_and(|it| it.kind() != io::ErrorKind::NotFound) {
            return;
        }
        self.bytes -= kept.bytes;
        let all = self.list(name);
        all.retain(|it| *it != kept);
        if all.is_empty() {
            let _holds_other_files = fs::remove_dir(folder);
        }
    }

    fn snapshot_file(&self, name: &str) -> PathBuf {
        export::snapshot_in(&self.profiles.join(name))
    }

    fn folder(&self, name: &str) -> PathBuf {
        history::folder_of(&self.snapshot_file(name))
    }
}

/// Links if there is no room for a copy, and compresses if the file system has no links.
fn copy(file: &Path, folder: &Path, entry: Entry) -> Result<Kept> {
    let link = || anyhow::Ok(fs::hard_link(file, folder.join(entry.name())).map(|()| entry)?);
    let compress = || {
        let entry = Entry { is_compressed: true, ..entry };
        export::write_atomically(&folder.join(entry.name()), |out| {
            history::compress(File::open(file)?, out).map(|()| entry)
        })
    };
    let entry = match bytes_on_disk(file) {
        ..=MAX_LINKED_BYTES => link().or_else(|_| compress()),
        _ => compress().or_else(|_| link()),
    }?;
    Ok(Kept { entry, bytes: bytes_on_disk(&folder.join(entry.name())) })
}

fn is_nearly_full(file: &Path) -> Result<bool> {
    let disk = statvfs(file)?;
    let [all, free] =
        [disk.blocks(), disk.blocks_available()].map(|it| it.saturating_mul(disk.fragment_size()));
    Ok(free < (all / 20).min(MAX_RESERVED_BYTES) || disk.files_available() < disk.files() / 100)
}
