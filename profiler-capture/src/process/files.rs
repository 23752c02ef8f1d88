//! Opens the files that processes map, once each, and holds them while they are in use.

use std::fs::{File, Metadata};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use anyhow::{Context, Result, ensure};
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use rustc_hash::FxHashMap;

use super::{Mapping, UnwindTable, open_path, proc_path};
use crate::allocators::ProbePoints;
use profiler_profile::elf::ElfFile;
use profiler_profile::file::{FileId, descriptor_path, reopen};

/// An open ELF file, which stays readable when it is deleted or its process exits.
pub struct MappedFile {
    pub id: FileId,
    pub elf: ElfFile,
    /// How many processes have probes on it.
    pub linked_processes: std::sync::atomic::AtomicU32,
    unwind_table: OnceLock<UnwindTable>,
    /// Set by the first search for an allocator.
    pub points: OnceLock<ProbePoints>,
    pub findings_without_return_probes: OnceLock<ProbePoints>,
}

impl MappedFile {
    pub fn read(file: File) -> Result<Self> {
        Self::new(ElfFile::read(file)?)
    }

    pub fn new(elf: ElfFile) -> Result<Self> {
        let id = FileId::of(&elf.file.metadata()?);
        let (linked_processes, unwind_table, points, findings_without_return_probes) =
            Default::default();
        Ok(Self { id, elf, linked_processes, unwind_table, points, findings_without_return_probes })
    }

    pub fn unwind_table(&self) -> &UnwindTable {
        self.unwind_table.get_or_init(|| {
            UnwindTable::read(&self.elf)
                .inspect_err(|error| log::debug!("cannot unwind through a file: {error:#}"))
                .unwrap_or_default()
        })
    }

    /// A path that names this very file in any mount namespace.
    pub fn descriptor_path(&self) -> PathBuf {
        descriptor_path(&self.elf.file)
    }
}

#[derive(Default)]
pub struct Files {
    open: Mutex<FxHashMap<FileId, Weak<MappedFile>>>,
}

impl Files {
    /// Opens what `mapping` maps. `root` is the process's root directory.
    pub fn open(&self, pid: u32, root: &File, mapping: &Mapping) -> Result<Arc<MappedFile>> {
        let is_mapped_file = |file: File| -> Result<(File, Metadata)> {
            let metadata = file.metadata()?;
            ensure!(
                metadata.is_file() && FileId::of(&metadata).may_be_inode(mapping.inode),
                "it has been replaced"
            );
            Ok((file, metadata))
        };
        let by_range = || is_mapped_file(open_path(&super::map_files_path(pid, mapping))?);
        // The mapping or the process may be gone already.
        let by_path = || {
            let how = OpenHow::new()
                .flags(OFlag::O_PATH | OFlag::O_CLOEXEC)
                .resolve(ResolveFlag::RESOLVE_IN_ROOT);
            is_mapped_file(openat2(root, &mapping.path, how)?.into())
        };
        let (named, metadata) = by_range()
            .or_else(|_| by_path())
            .with_context(|| format!("cannot open {:?}", mapping.path))?;
        self.share(&named, &metadata).with_context(|| format!("cannot read {:?}", mapping.path))
    }

    /// It need not be mapped as code any more.
    pub fn open_executable(&self, pid: u32) -> Result<Arc<MappedFile>> {
        let named = open_path(&proc_path(pid, "exe"))?;
        self.share(&named, &named.metadata()?)
    }

    fn share(&self, named: &File, metadata: &Metadata) -> Result<Arc<MappedFile>> {
        let id = FileId::of(metadata);
        let mut open = self.open.lock().unwrap();
        if let Some(file) = open.get(&id).and_then(Weak::upgrade) {
            return Ok(file);
        }
        let file = Arc::new(MappedFile::read(reopen(named)?)?);
        if open.len() == open.capacity() {
            open.retain(|_, file| file.strong_count() > 0);
        }
        open.insert(id, Arc::downgrade(&file));
        Ok(file)
    }
}
