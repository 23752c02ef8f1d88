//! Shares the files that processes map, so that each is opened and searched for allocators once.

use std::fs::File;
use std::path::Path;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use anyhow::Result;
use profiler_profile::file::{FileId, reopen};
use rustc_hash::FxHashMap;

use crate::allocators::{AllocatorRegistry, ProbePoints, ProbeSite};
use crate::process::{Interpreter, MappedFile, Mapping};

/// A new file is compared with at most this many inodes of its size and build.
const MAX_COMPARED_INODES: usize = 256;

pub struct SearchedFile {
    pub mapped: Arc<MappedFile>,
    pub points: ProbePoints,
    without_return_probes: OnceLock<ProbePoints>,
    pub(crate) inode: Arc<ProbedInode>,
}

/// What the kernel sets probes on. All containers of one image share it, though `stat` gives each
/// of them another file.
pub(crate) struct ProbedInode {
    /// That of the first such file.
    pub id: FileId,
    /// How many processes have probes on it. Each one makes the others' traps slower.
    pub linked_processes: AtomicU32,
}

impl SearchedFile {
    /// The file is at `path` inside `root`, where its debug file is looked for.
    pub fn new(
        mut mapped: MappedFile,
        root: &File,
        path: &Path,
        registry: &AllocatorRegistry,
    ) -> Arc<Self> {
        let inode = ProbedInode { id: mapped.id, linked_processes: AtomicU32::new(0) }.into();
        mapped.debug_file = registry.debug_file(&mapped, root, path);
        let points = registry.search(&mapped);
        mapped.debug_file.take_if(|_| points.sites.is_empty());
        Arc::new(Self {
            mapped: mapped.into(),
            points,
            without_return_probes: OnceLock::new(),
            inode,
        })
    }

    /// The Python interpreter in the file, if its frames can be read. `code` is a mapping of its code.
    pub(crate) fn interpreter(&self, code: &Mapping) -> Option<Interpreter> {
        Interpreter::new(self.points.python?, &self.mapped, code)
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
    pub fn get(&self, named: &File, root: &File, path: &Path) -> Result<Arc<SearchedFile>> {
        let id = FileId::of(&named.metadata()?);
        if let Some(known) = self.open.lock().unwrap().get(&id).and_then(Weak::upgrade) {
            return Ok(known);
        }
        let mut new =
            SearchedFile::new(MappedFile::read(reopen(named)?)?, root, path, &self.registry);
        let mut compared = Vec::new();
        let mut open = self.open.lock().unwrap();
        while !new.points.is_empty() && compared.len() < MAX_COMPARED_INODES {
            let may_be_same = |it: &Arc<SearchedFile>| {
                it.mapped.may_be_same_as(&new.mapped) && !compared.contains(&it.inode.id)
            };
            let Some(other) = open.values().filter_map(Weak::upgrade).find(may_be_same) else {
                break;
            };
            drop(open);
            compared.push(other.inode.id);
            let inode = other.mapped.is_same_as(&new.mapped).then(|| Arc::clone(&other.inode));
            drop(other);
            open = self.open.lock().unwrap();
            if let Some(inode) = inode {
                Arc::get_mut(&mut new).expect("nothing else has it yet").inode = inode;
                break;
            }
        }
        if open.len() == open.capacity() {
            open.retain(|_, file| file.strong_count() > 0);
        }
        // Another thread may have opened it meanwhile.
        let file = open.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| Arc::clone(&new));
        open.insert(id, Arc::downgrade(&file));
        Ok(file)
    }
}
