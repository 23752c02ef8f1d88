//! Finds the words through which a process reaches its allocator.

use anyhow::Result;
use profiler_common::shim::insertion::Patch;
use profiler_profile::elf::Import;
use rustc_hash::FxHashMap;

use super::bootstrap::Trigger;
use super::functions::Functions;
use super::loader::Loaded;
use super::memory::Memory;
use crate::process::{self, Mapping};

/// Past this much of a segment come only a program's own large arrays.
const MAX_SEARCHED_BYTES: u64 = 64 << 20;

pub(super) struct Slots<'a> {
    memory: &'a Memory,
    functions: &'a Functions,
    /// The wrapper for each address of a function.
    wrappers: FxHashMap<u64, u64>,
    code: Vec<Mapping>,
    shared: Vec<Mapping>,
}

impl<'a> Slots<'a> {
    pub fn new(
        pid: u32,
        memory: &'a Memory,
        functions: &'a Functions,
        mut wrappers: FxHashMap<u64, u64>,
        triggers: &[Trigger],
    ) -> Result<Self> {
        for Trigger { target, padding } in triggers {
            wrappers.get(target).copied().map(|entry| wrappers.insert(*padding, entry));
        }
        let (code, shared) = (process::mappings(pid, 'x')?, process::mappings(pid, 's')?);
        Ok(Self { memory, functions, wrappers, code, shared })
    }

    fn patch(&self, address: u64, old: u64, new: u64) -> Patch<u64> {
        let is_code = self.code.iter().any(|it| it.contains(address));
        let protection = (libc::PROT_READ | if is_code { libc::PROT_EXEC } else { 0 }) as u64;
        Patch { address, old, new, protection, unloadable: 0 }
    }

    /// Gives the allocators' symbols the wrappers' addresses. The loader then binds every later
    /// reference to a wrapper by itself, whether it is lazy, in a new library, or from `dlsym`.
    pub fn of_symbols(&self, files: &[Loaded]) -> Result<Vec<Patch<u64>>> {
        let mut patches = Vec::new();
        for &index in &self.functions.allocators {
            patches.extend(self.bind_own_calls(index, &files[index])?);
        }
        for it in &self.functions.definitions {
            let Some(entry) = self.wrappers.get(&it.target) else { continue };
            let (file, old) = (&files[it.file], self.memory.word(it.symbol)?);
            if self.wrappers.get(&file.address(old)) == Some(entry) {
                patches.push(self.patch(it.symbol, old, entry.wrapping_sub(file.bias)));
            }
        }
        patches.sort_by_key(|it| it.address);
        Ok(patches)
    }

    /// Lazy binding would lead an allocator's calls to itself to the wrappers.
    fn bind_own_calls(&self, index: usize, file: &Loaded) -> Result<Vec<Patch<u64>>> {
        let own = |name: &[u8]| self.functions.first(name).filter(|it| it.file == index);
        let mut patches = Vec::new();
        for (vaddr, import) in file.elf().imports(|name| own(name).map(|it| it.target))? {
            let Import::Named(Some(target), _) = import else { continue };
            let (slot, old) = (file.address(vaddr), self.memory.word(file.address(vaddr))?);
            let is_unbound = file.has_code_at(old) && !self.wrappers.contains_key(&old);
            if is_unbound || self.wrappers.get(&target) == Some(&old) {
                patches.push(self.patch(slot, old, target));
            }
        }
        Ok(patches)
    }

    /// Every word of a file's data that holds a function's address: its GOT, and also its variables,
    /// into which a library copies `malloc` and `free` if it lets its user choose others.
    pub fn of_data(&self, file: &Loaded, is_allocator: bool) -> Result<Vec<Patch<u64>>> {
        let addresses = self.wrappers.keys().copied();
        let span = addresses.clone().min().unwrap_or(0)..=addresses.max().unwrap_or(0);
        let mut patches = Vec::new();
        for segment in &file.elf().writable {
            let start = file.address(segment.vaddr);
            let end = start.saturating_add(segment.size.min(MAX_SEARCHED_BYTES)) & !7;
            for part in self.memory.used_parts(start.saturating_add(7) & !7..end)? {
                // The file may have been unloaded since.
                let bytes = self.memory.read(part.start, (part.end - part.start) as usize);
                let words =
                    bytes.iter().flat_map(|it| it.as_chunks().0).map(|&it| u64::from_le_bytes(it));
                for (address, old) in part.step_by(8).zip(words).filter(|it| span.contains(&it.1)) {
                    let is_spared = || {
                        (is_allocator && file.has_code_at(old))
                            || self.shared.iter().any(|it| it.contains(address))
                    };
                    let new = self.wrappers.get(&old).filter(|_| !is_spared());
                    patches.extend(new.map(|&new| self.patch(address, old, new)));
                }
            }
        }
        Ok(patches)
    }
}
