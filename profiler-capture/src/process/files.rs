//! Opens the files that a process maps.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Result, ensure};
use nix::fcntl::{FcntlArg, OFlag, OpenHow, ResolveFlag, SealFlag, fcntl, openat2};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
use profiler_profile::elf::{ElfFile, Symbol};
use profiler_profile::file::{FileId, descriptor_path, reopen};

use super::page_cache::share_page_cache;
use super::{Mapping, UnwindTable, map_files_path, open_path, proc_path};

/// An open ELF file, which stays readable when it is deleted or its process exits.
pub struct MappedFile {
    pub id: FileId,
    pub elf: ElfFile,
    /// The file with its symbol table, if it is stripped and has something to probe.
    pub debug_file: Option<ElfFile>,
    unwind_table: OnceLock<UnwindTable>,
}

impl MappedFile {
    pub fn read(file: File) -> Result<Self> {
        Self::new(ElfFile::read(file)?)
    }

    pub fn new(elf: ElfFile) -> Result<Self> {
        Ok(Self {
            id: FileId::of(&elf.file.metadata()?),
            elf,
            debug_file: None,
            unwind_table: OnceLock::new(),
        })
    }

    pub fn for_each_symbol(&self, mut visit: impl FnMut(Symbol<'_>)) -> Result<()> {
        self.elf.for_each_symbol(&mut visit)?;
        self.debug_file.iter().try_for_each(|it| it.for_each_symbol(&mut visit))
    }

    /// The first call parses the table, which can take a second for a large program.
    pub fn unwind_table(&self) -> &UnwindTable {
        self.unwind_table.get_or_init(|| {
            UnwindTable::read(&self.elf)
                .inspect_err(|error| log::debug!("cannot unwind through a file: {error:#}"))
                .unwrap_or_default()
        })
    }

    pub fn has_parsed_unwind_table(&self) -> bool {
        self.unwind_table.get().is_some()
    }

    /// A quick test that [`Self::is_same_as`] can be true.
    pub fn may_be_same_as(&self, other: &Self) -> bool {
        self.id.size() == other.id.size() && self.elf.build_id == other.elf.build_id
    }

    /// Whether a probe on one is a probe on the other. Where the kernel does not say, equal inode
    /// numbers count as the same, since that only makes the limits on probes stricter.
    pub fn is_same_as(&self, other: &Self) -> bool {
        share_page_cache([&self.elf.file, &other.elf.file])
            .inspect_err(|error| log::debug!("cannot compare two files: {error:#}"))
            .unwrap_or(self.id.low_inode() == other.id.low_inode())
    }

    /// A path that names this very file in any mount namespace.
    pub fn descriptor_path(&self) -> PathBuf {
        descriptor_path(&self.elf.file)
    }
}

/// Opens the file behind `mapping` with `O_PATH`. `root` is the process's root directory.
pub fn open_mapped(pid: u32, root: &File, mapping: &Mapping) -> Result<File> {
    let check = |file: File| {
        let metadata = file.metadata()?;
        let is_same = metadata.is_file() && FileId::of(&metadata).may_be_inode(mapping.inode);
        ensure!(is_same, "it has been replaced");
        Ok(file)
    };
    let by_range = || check(open_path(&map_files_path(pid, mapping))?);
    // The mapping or the process may be gone already.
    let by_path = || {
        let how = OpenHow::new()
            .flags(OFlag::O_PATH | OFlag::O_CLOEXEC)
            .resolve(ResolveFlag::RESOLVE_IN_ROOT);
        check(openat2(root, &mapping.path, how)?.into())
    };
    by_range().or_else(|_| by_path())
}

/// The seals of a file that is open with `O_PATH`. Fails unless it is a memfd with that path.
pub fn memfd_seals(named: &File, path: &Path) -> Result<SealFlag> {
    let is_in_memory =
        named.metadata()?.is_file() && fstatfs(named)?.filesystem_type() == TMPFS_MAGIC;
    let has_path =
        descriptor_path(named).read_link()? == Path::new(&format!("{} (deleted)", path.display()));
    ensure!(is_in_memory && has_path, "{path:?} is not a memfd");
    Ok(SealFlag::from_bits_truncate(fcntl(reopen(named)?, FcntlArg::F_GET_SEALS)?))
}

/// Opens the process's executable with `O_PATH`, even if it is no longer mapped as code.
pub fn open_executable(pid: u32) -> Result<File> {
    Ok(open_path(&proc_path(pid, "exe"))?)
}
