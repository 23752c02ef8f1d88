//! Shares the files that processes map, so that each is opened and searched for allocators once.

use std::fs::File;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use anyhow::Result;
use profiler_profile::file::{FileId, reopen};
use rustc_hash::FxHashMap;

use crate::allocators::{AllocatorRegistry, ProbePoints, ProbeSite};
use crate::process::MappedFile;

pub struct SearchedFile {
    pub mapped: Arc<MappedFile>,
    pub points: ProbePoints,
    without_return_probes: OnceLock<ProbePoints>,
    /// How many processes have probes on it. Each one makes the others' traps slower.
    pub(crate) linked_processes: AtomicU32,
}

impl SearchedFile {
    pub fn new(mapped: MappedFile, registry: &AllocatorRegistry) -> Arc<Self> {
        let (without_return_probes, linked_processes) = Default::default();
        let points = registry.search(&mapped);
        Arc::new(Self { mapped: mapped.into(), points, without_return_probes, linked_processes })
    }

    /// The probe points for a process that must have no return probe.
    pub(crate) fn points_without_return_probes(
        &self,
        registry: &AllocatorRegistry,
    ) -> &ProbePoints {
        if !self.points.sites.iter().any(ProbeSite::needs_return_probe) {
            return &self.points;
        }
        self.without_return_probes.get_or_init(|| {
            AllocatorRegistry { avoids_return_probes: true, ..registry.clone() }
                .search(&self.mapped)
        })
    }
}

pub struct FileCache {
    pub(crate) registry: AllocatorRegistry,
    /// Locked only for a lookup, and never while a file is read.
    open: Mutex<FxHashMap<FileId, Weak<SearchedFile>>>,
}

impl FileCache {
    pub fn new(registry: AllocatorRegistry) -> Self {
        Self { registry, open: Mutex::default() }
    }

    /// `named` may be open with `O_PATH`. A new file takes as long as reading its symbol table.
    pub fn get(&self, named: &File) -> Result<Arc<SearchedFile>> {
        let id = FileId::of(&named.metadata()?);
        if let Some(known) = self.open.lock().unwrap().get(&id).and_then(Weak::upgrade) {
            return Ok(known);
        }
        let new = SearchedFile::new(MappedFile::read(reopen(named)?)?, &self.registry);
        let mut open = self.open.lock().unwrap();
        if open.len() == open.capacity() {
            open.retain(|_, file| file.strong_count() > 0);
        }
        // Another thread may have opened it meanwhile.
        let file = open.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| Arc::clone(&new));
        open.insert(id, Arc::downgrade(&file));
        Ok(file)
    }
}
