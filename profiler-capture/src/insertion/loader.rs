//! Reads the dynamic loader's list of files from outside the process.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use profiler_profile::elf::{ElfFile, Export};
use profiler_profile::file::file_name;

use super::memory::Memory;
use super::refusal::Refusal;
use crate::files::{FileCache, SearchedFile};
use crate::process::{self, Mapping};

/// A list that a thread is changing may seem to have no end.
const MAX_FILES: usize = 4096;
const MAX_NAME_BYTES: usize = 4096;

#[derive(Clone)]
pub(super) struct Loaded {
    pub path: PathBuf,
    pub file: Arc<SearchedFile>,
    pub bias: u64,
    /// The address of its dynamic section, by which the sampler finds it in the list.
    pub dynamic: u64,
}

impl Loaded {
    pub fn elf(&self) -> &ElfFile {
        &self.file.mapped.elf
    }

    pub fn address(&self, vaddr: u64) -> u64 {
        self.bias.wrapping_add(vaddr)
    }

    pub fn has_code_at(&self, address: u64) -> bool {
        self.elf().offset_of(address.wrapping_sub(self.bias)).is_some()
    }

    pub fn exports(&self) -> Vec<Export> {
        self.elf().exports().unwrap_or_default()
    }
}

/// The public part of `struct link_map`.
#[derive(Clone, Copy, PartialEq)]
struct Entry {
    bias: u64,
    name: u64,
    dynamic: u64,
}

pub(super) struct Loader {
    pid: u32,
    root: File,
    cache: FileCache,
    /// The loader's own file, and the address of its `struct r_debug`.
    own: Loaded,
    rendezvous: u64,
    /// The variable that the sampler finds that structure by.
    pub variable: (&'static str, u64),
    /// The mutex that glibc holds throughout `dlopen` and `dlclose`. musl unloads nothing.
    pub lock: Option<u64>,
}

/// The files that came with the program's start, in the loader's search order.
pub(super) struct FilesOfStart {
    pub files: Vec<Loaded>,
    /// How many entries of the list they take. The vDSO has one too.
    pub entries: usize,
}

impl Loader {
    pub fn find(pid: u32, root: File, cache: FileCache, memory: &Memory) -> Result<Self> {
        let vector = fs::read(process::proc_path(pid, "auxv"))?;
        let pairs = vector.chunks_exact(16).map(bytemuck::pod_read_unaligned::<[u64; 2]>);
        let value = |key| pairs.clone().find(|it| it[0] == key && it[1] != 0).map(|it| it[1]);
        // Without a base, the loader has been run as a command, or there is none.
        let header = value(libc::AT_BASE).or(value(libc::AT_PHDR)).ok_or(Refusal::Starting)?;
        let mappings = process::all_mappings(pid)?;
        let mapping = containing(&mappings, header).ok_or(Refusal::NoLoader)?;
        let file = cache.get(&process::open_mapped(pid, &root, mapping)?, &root, &mapping.path)?;
        let bias = mapping.bias();
        let own = Loaded { path: mapping.path.clone(), file, bias, dynamic: 0 };
        let exports = own.exports();
        let export = |name: &str| exports.iter().find(|it| it.name == name.as_bytes());
        let (variable, rendezvous, lock) = match export("_rtld_global").zip(export("_r_debug")) {
            Some((globals, list)) => {
                let (start, list) = (own.address(globals.vaddr), own.address(list.vaddr));
                let lock = find_lock(memory, start..start + globals.size)?;
                (("_r_debug", list), list, Some(lock))
            }
            None => {
                let pointer = own.address(export("_dl_debug_addr").ok_or(Refusal::NoLoader)?.vaddr);
                let list = Some(memory.word(pointer)?).filter(|&it| it > own.bias);
                (("_dl_debug_addr", pointer), list.ok_or(Refusal::Starting)?, None)
            }
        };
        Ok(Self { pid, root, cache, own, rendezvous, variable, lock })
    }

    /// Whether no file is being added or removed.
    pub fn is_consistent(&self, memory: &Memory) -> Result<bool> {
        Ok(memory.word(self.rendezvous + 24)? as u32 == 0)
    }

    /// It ends early where a thread has just freed an entry.
    fn entries(&self, memory: &Memory) -> Result<Vec<Entry>> {
        let (mut next, mut entries) = (memory.word(self.rendezvous + 8)?, Vec::new());
        while next != 0
            && entries.len() < MAX_FILES
            && let Ok([bias, name, dynamic, following]) = memory.words(next)
        {
            entries.push(Entry { bias, name, dynamic });
            next = following;
        }
        Ok(entries)
    }

    fn open(&self, entry: &Entry, mappings: &[Mapping]) -> Option<Loaded> {
        let mapping = containing(mappings, entry.dynamic).filter(|it| it.inode != 0)?;
        let named = process::open_mapped(self.pid, &self.root, mapping).ok()?;
        let file = self.cache.get(&named, &self.root, &mapping.path).ok()?;
        // An entry that has been freed may hold anything.
        let is_its_file = file.mapped.elf.dynamic == Some(entry.dynamic.wrapping_sub(entry.bias));
        let Entry { bias, dynamic, .. } = *entry;
        is_its_file.then(|| Loaded { path: mapping.path.clone(), file, bias, dynamic })
    }

    /// The loader adds to the end of its list. So these are all up to the last that one of them needs.
    pub fn files_of_start(&self, memory: &Memory) -> Result<FilesOfStart> {
        let (entries, mappings) = (self.entries(memory)?, process::all_mappings(self.pid)?);
        let all = Vec::from_iter(entries.iter().map(|it| self.open(it, &mappings)));
        let names_of = |(entry, file): (&Entry, &Option<Loaded>)| {
            let soname = file.as_ref().and_then(|it| it.file.points.soname.clone());
            BTreeSet::from_iter([name_at(memory, entry.name)].into_iter().chain(soname))
        };
        let names = Vec::from_iter(entries.iter().zip(&all).map(names_of));
        let own = entries.iter().position(|it| it.bias == self.own.bias);
        let (mut count, mut visited) = (own.ok_or(Refusal::Starting)? + 1, 0);
        while visited < count {
            for needed in all[visited].iter().flat_map(|it| &it.file.points.needed) {
                let position = names.iter().position(|it| it.contains(&file_name(needed.as_ref())));
                count = count.max(position.map_or(0, |it| it + 1));
            }
            visited += 1;
        }
        ensure!(all[0].is_some(), "cannot read its executable");
        Ok(FilesOfStart { files: all.into_iter().take(count).flatten().collect(), entries: count })
    }

    /// The files after the first `skipped` entries. With glibc one may be half loaded, or gone.
    pub fn later_files(&self, memory: &Memory, skipped: usize) -> Result<Vec<Loaded>> {
        let mut entries = self.entries(memory)?;
        if self.lock.is_none() {
            // musl removes a file only if its loading fails.
            ensure!(self.is_consistent(memory)?, Refusal::LoaderIsBusy);
            let remaining = self.entries(memory)?;
            entries.retain(|it| remaining.contains(it));
        }
        let mappings = process::all_mappings(self.pid)?;
        Ok(entries.iter().skip(skipped).filter_map(|it| self.open(it, &mappings)).collect())
    }
}

fn containing(mappings: &[Mapping], address: u64) -> Option<&Mapping> {
    mappings.iter().find(|it| it.contains(address))
}

/// The last part of the path at that address.
fn name_at(memory: &Memory, address: u64) -> String {
    let words =
        (address..).step_by(8).take(MAX_NAME_BYTES / 8).map_while(|it| memory.word(it).ok());
    let path = Vec::from_iter(words.flat_map(u64::to_le_bytes).take_while(|&it| it != 0));
    file_name(String::from_utf8_lossy(&path).as_ref().as_ref())
}

/// The layout of glibc's variables is private. In every version the lock follows the count of
/// namespaces, and is the first of two recursive mutexes in a row.
fn find_lock(memory: &Memory, globals: Range<u64>) -> Result<u64> {
    const MUTEX_WORDS: usize = 5;
    let bytes = memory.read(globals.start, (globals.end - globals.start).min(1 << 16) as usize)?;
    let words: Vec<u64> = bytemuck::pod_collect_to_vec(&bytes);
    let is_recursive = |mutex: &[u64]| mutex[2..] == [libc::PTHREAD_MUTEX_RECURSIVE as u64, 0, 0];
    let position = words
        .windows(1 + 2 * MUTEX_WORDS)
        .position(|it| (1..=16).contains(&it[0]) && it[1..].chunks(MUTEX_WORDS).all(is_recursive));
    position.map(|it| globals.start + 8 * (it as u64 + 1)).context(Refusal::UnknownLoader)
}
