//! A bounded cache of the frames that workers have symbolized, by file.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::ModuleSource;
use crate::file::FileId;
use crate::snapshot::{Frame, Location, Module};

/// Everything that a module's symbolized frames depend on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key {
    /// `None` for a module of a stored snapshot.
    file: Option<FileId>,
    /// Debug files come from the root, so one container's results must not be used for another.
    root: Option<(u64, u64)>,
    path: PathBuf,
    build_id: Vec<u8>,
    names_only: bool,
}

impl Key {
    pub fn of(
        module: &Module,
        source: Option<&ModuleSource>,
        names_only: bool,
    ) -> std::io::Result<Self> {
        let file = source.map(|it| it.file.metadata()).transpose()?;
        let root = source.and_then(|it| it.root.as_ref()).map(|it| it.metadata()).transpose()?;
        Ok(Self {
            file: file.as_ref().map(FileId::of),
            root: root.map(|root| (root.dev(), root.ino())),
            path: module.path.clone(),
            build_id: module.build_id.clone(),
            names_only,
        })
    }
}

/// How much of a file a worker can read without crashing or timing out.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Readable {
    #[default]
    Whole,
    SymbolTables,
    Nothing,
}

pub struct Entry {
    /// By offset.
    locations: FxHashMap<u64, Location>,
    frame_bytes: usize,
    pub readable: Readable,
    pub has_warned: bool,
    /// When frames without debug info were last forgotten.
    pub since: Instant,
    used: Instant,
}

impl Entry {
    fn new() -> Self {
        let (locations, frame_bytes, readable, has_warned) = Default::default();
        let now = Instant::now();
        Self { locations, frame_bytes, readable, has_warned, since: now, used: now }
    }

    pub fn location_at(&self, offset: u64) -> Option<&Location> {
        self.locations.get(&offset)
    }

    pub fn add(&mut self, locations: Vec<Location>) {
        for location in locations {
            self.frame_bytes += bytes_of(&location);
            self.locations.insert(location.offset, location);
        }
    }

    /// Lets those frames be symbolized again, since debug info may have been installed meanwhile.
    pub fn forget_frames_without_debug_info(&mut self) {
        self.locations.retain(|_, it| has_debug_info(&it.frames));
        self.frame_bytes = self.locations.values().map(bytes_of).sum();
        (self.readable, self.since) = (Readable::Whole, Instant::now());
    }

    fn bytes(&self, key: &Key) -> usize {
        size_of::<(Key, Self)>()
            + key.path.as_os_str().len()
            + key.build_id.len()
            + self.frame_bytes
    }
}

#[derive(Default)]
pub struct Cache(FxHashMap<Key, Entry>);

impl Cache {
    pub fn entry(&mut self, key: Key) -> &mut Entry {
        let entry = self.0.entry(key).or_insert_with(Entry::new);
        entry.used = Instant::now();
        entry
    }

    /// Evicts the least recently used files until the rest fits.
    pub fn shrink_to(&mut self, mut remaining: usize) {
        if self.0.iter().map(|(key, entry)| entry.bytes(key)).sum::<usize>() <= remaining {
            return;
        }
        let mut entries: Vec<_> = self.0.drain().collect();
        entries.sort_by_key(|(_, entry)| std::cmp::Reverse(entry.used));
        for (key, mut entry) in entries {
            if entry.bytes(&key) > remaining && entry.has_warned {
                // Drop its frames, but remember that the file is damaged.
                (entry.locations, entry.frame_bytes) = Default::default();
            }
            if let Some(left) = remaining.checked_sub(entry.bytes(&key)) {
                remaining = left;
                self.0.insert(key, entry);
            }
        }
    }
}

/// Whether the frames came from DWARF, in which case no debug file can improve them.
pub fn has_debug_info(frames: &[Frame]) -> bool {
    frames.first().is_some_and(|frame| frame.source.is_some())
}

/// The memory that one location takes.
pub fn bytes_of(Location { frames, flow, .. }: &Location) -> usize {
    let flow = flow
        .as_deref()
        .map_or(0, |it| size_of_val(it) + size_of_val(&it.routes[..]) + it.inlined_wrappers.len());
    let text = |it: &Frame| it.function.len() + it.source.as_ref().map_or(0, |at| at.file.len());
    size_of::<(u64, Location)>()
        + flow
        + size_of_val(&frames[..])
        + frames.iter().map(text).sum::<usize>()
}
