//! The code that one process has mapped, and what has been learned of its addresses.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::arch::MAX_INSTRUCTION_BYTES;
use crate::arch::unwind::{Rule, ends_fiber};
use crate::process::{MappedFile, Mapping};
use profiler_profile::file::FileId;
use profiler_profile::snapshot::{Location, Module, Segment, Truncation};

/// A file that the process maps or once mapped.
pub struct LoadedModule {
    id: FileId,
    /// Its `is_main` is always false here. [`AddressSpace::describe`] sets it.
    description: Module,
    /// `None` once it is unloaded.
    pub file: Option<Arc<MappedFile>>,
    has_locations: bool,
    /// The locations that were first seen since it was last loaded.
    new_locations: Vec<u32>,
}

impl LoadedModule {
    pub fn path(&self) -> &Path {
        &self.description.path
    }

    fn is_vacant(&self) -> bool {
        self.file.is_none() && !self.has_locations
    }
}

/// A file that is no longer mapped, with the locations in it that must still be symbolized.
pub struct Unloading {
    pub file: Arc<MappedFile>,
    pub module: Module,
    /// The index and the offset of each location that was first seen since it was last loaded.
    pub locations: Vec<(u32, u64)>,
}

/// The kind of mapping that an instruction is in.
pub enum Code {
    File {
        module: u32,
        offset: u64,
    },
    /// The kernel's page for return probes and single steps.
    Probe,
    /// Code in no known file, such as a JIT compiler's.
    Other,
}

/// A part of the address space. Its start is its key in [`AddressSpace::regions`].
#[derive(Clone, Copy, PartialEq, Eq)]
struct Region {
    end: u64,
    /// What to add to an address to get a [`Location::offset`].
    to_offset: u64,
    module: Option<u32>,
    is_probe: bool,
}

#[derive(Clone, Copy)]
pub(super) struct CallSite {
    pub rule: Rule,
    pub location: u32,
}

const MAX_RECENT_SITES: usize = 8192;

/// Once there are this many locations, a stack is truncated at the first call site that is new.
const MAX_LOCATIONS: usize = 1_000_000;

/// An entry of the unwind table is interpreted from its start for each of its call sites. This
/// limits the total bytes interpreted in unusually long entries, to about a third of a second.
const LONG_ENTRIES_BYTES: usize = 128 << 20;
const USUAL_ENTRY_BYTES: usize = 1024;

#[derive(Default)]
pub struct AddressSpace {
    main_stack_top: u64,
    regions: BTreeMap<u64, Region>,
    modules: Vec<LoadedModule>,
    /// Keyed by address. A call site is forgotten when another mapping replaces its code.
    sites: FxHashMap<u64, CallSite>,
    /// The last call site for each hash of an address. Stack copies push the map out of the
    /// processor's cache, and a lookup here misses only once.
    recent: Vec<Option<(u64, CallSite)>>,
    /// Counts the times at which call sites were forgotten.
    pub(super) generation: u64,
    /// Keyed by module and offset, so that a library that is loaded again keeps its locations.
    location_ids: FxHashMap<(Option<u32>, u64), u32>,
    locations: Vec<(Option<u32>, u64)>,
    long_entries_bytes: usize,
    /// Whether there is time to parse a file's unwind table.
    pub may_parse_tables: bool,
    /// Set when unwinding has stopped because there was no time for that.
    pub lacks_table: bool,
}

impl AddressSpace {
    pub fn new(main_stack_top: u64) -> Self {
        Self { main_stack_top, recent: vec![None], ..Self::default() }
    }

    /// Records a mapping in place of whatever it overlaps.
    pub fn map(&mut self, mapping: Mapping, file: Option<Arc<MappedFile>>) {
        let Mapping { start, end, file_offset, path, .. } = mapping;
        let is_probe = path.as_os_str().as_encoded_bytes().starts_with(b"[uprobes");
        let module = file.map(|file| self.module_index(path, file));
        let to_offset = if module.is_some() { file_offset.wrapping_sub(start) } else { 0 };
        let new = Region { end, to_offset, module, is_probe };

        let overlapped = self.regions.range(..end).rev().take_while(|(_, old)| old.end > start);
        let overlapped: Vec<(u64, Region)> = overlapped.map(|(&at, &old)| (at, old)).collect();
        if overlapped.iter().any(|&(_, old)| Region { end, ..old } != new) {
            self.sites.retain(|address, _| !(start..end).contains(address));
            self.forget_recent();
        }
        for (old_start, old) in overlapped {
            self.regions.remove(&old_start);
            if old_start < start {
                self.regions.insert(old_start, Region { end: start, ..old });
            }
            if old.end > end {
                self.regions.insert(end, old);
            }
        }
        self.regions.insert(start, new);
    }

    fn forget_recent(&mut self) {
        self.recent.fill(None);
        self.generation += 1;
    }

    /// The kernel does not report unmappings, so a JIT compiler's old code would otherwise pile up.
    pub fn forget_anonymous_code(&mut self) {
        self.regions.retain(|_, region| region.module.is_some() || region.is_probe);
        let locations = &self.locations;
        self.sites.retain(|_, site| locations[site.location as usize].0.is_some());
        self.forget_recent();
    }

    pub fn regions(&self) -> usize {
        self.regions.len()
    }

    /// False if the unwind table for `address` is not parsed yet, and there is no time to parse it.
    pub fn can_decode(&self, address: u64) -> bool {
        let file = || self.modules[self.region(address)?.module? as usize].file.as_ref();
        self.may_parse_tables || file().is_none_or(|file| file.has_parsed_unwind_table())
    }

    fn module_index(&mut self, path: PathBuf, file: Arc<MappedFile>) -> u32 {
        // The build id is compared too, because the inode of a closed file can be reused.
        let is_same =
            |it: &LoadedModule| it.id == file.id && it.description.build_id == file.elf.build_id;
        if let Some(known) = self.modules.iter().position(is_same) {
            self.modules[known].file = Some(file);
            return known as u32;
        }
        let (build_id, segments) = (file.elf.build_id.clone(), file.elf.segments.clone());
        let new = LoadedModule {
            id: file.id,
            description: Module { path, build_id, is_main: false, segments },
            file: Some(file),
            has_locations: false,
            new_locations: Vec::new(),
        };
        let vacant = self.modules.iter().position(LoadedModule::is_vacant);
        match vacant {
            Some(index) => self.modules[index] = new,
            None => self.modules.push(new),
        }
        vacant.unwrap_or(self.modules.len() - 1) as u32
    }

    /// Forgets a file's mappings. Its index goes to another module unless a stack refers to it.
    pub fn unload(&mut self, id: FileId) -> Option<Unloading> {
        let index = self.modules.iter().position(|it| it.id == id && it.file.is_some())?;
        self.regions.retain(|_, region| region.module != Some(index as u32));
        if self.modules[index].has_locations {
            let locations = &self.locations;
            self.sites.retain(|_, site| locations[site.location as usize].0 != Some(index as u32));
            self.forget_recent();
        }
        let (module, locations) = (&mut self.modules[index], &self.locations);
        let new = std::mem::take(&mut module.new_locations).into_iter();
        let locations = new.map(|location| (location, locations[location as usize].1)).collect();
        Some(Unloading { file: module.file.take()?, module: module.description.clone(), locations })
    }

    pub fn modules(&self) -> &[LoadedModule] {
        &self.modules
    }

    /// How many modules are unloaded, and kept because stacks refer to them.
    pub fn unloaded_modules(&self) -> usize {
        self.modules.iter().filter(|it| it.file.is_none() && it.has_locations).count()
    }

    /// Returns the modules and locations for a snapshot. The loaded modules come first, in order.
    pub fn describe(&self, exe: FileId) -> (Vec<Module>, Vec<Location>) {
        let mut kept = Vec::from_iter(self.modules.iter().enumerate());
        kept.retain(|(_, it)| !it.is_vacant());
        kept.sort_by_key(|(_, it)| it.file.is_none());
        let mut positions = vec![0; self.modules.len()];
        kept.iter().zip(0..).for_each(|(&(index, _), position)| positions[index] = position);
        let module = |(_, it): (_, &LoadedModule)| Module {
            is_main: it.id == exe,
            ..it.description.clone()
        };
        let location = |&(module, offset): &(Option<u32>, u64)| {
            let module = module.map(|index| positions[index as usize]);
            Location { module, offset, ..Location::default() }
        };
        (kept.into_iter().map(module).collect(), self.locations.iter().map(location).collect())
    }

    /// Returns a location's file and its offset in that file, if the file is still loaded.
    pub fn place_of(&self, location: u32) -> Option<(FileId, u64)> {
        let (module, offset) = self.locations[location as usize];
        Some((self.modules[module? as usize].file.as_ref()?.id, offset))
    }

    pub(super) fn is_top_of_main_stack(&self, sp: u64) -> bool {
        // The entry code may have aligned the stack, or skipped the loader's own arguments.
        sp.abs_diff(self.main_stack_top) <= 32
    }

    #[inline]
    pub(super) fn site(&mut self, pc: u64) -> Result<CallSite, Truncation> {
        let position = (pc ^ pc >> 13) as usize & (self.recent.len() - 1);
        if let Some((recent_pc, site)) = self.recent[position]
            && recent_pc == pc
        {
            return Ok(site);
        }
        let site = self.sites.get(&pc).copied().map_or_else(|| self.learn_site(pc), Ok)?;
        self.recent[position] = Some((pc, site));
        Ok(site)
    }

    fn region(&self, address: u64) -> Option<Region> {
        let (_, &region) = self.regions.range(..=address).next_back()?;
        (address < region.end).then_some(region)
    }

    pub fn code_at(&self, address: u64) -> Code {
        match self.region(address) {
            Some(Region { module: Some(module), to_offset, .. }) => {
                Code::File { module, offset: address.wrapping_add(to_offset) }
            }
            Some(Region { is_probe: true, .. }) => Code::Probe,
            _ => Code::Other,
        }
    }

    /// For a frame that something else has unwound.
    pub fn location(&mut self, pc: u64) -> Result<u32, Truncation> {
        let region = self.region(pc).filter(|it| !it.is_probe).ok_or(Truncation::UnknownCode)?;
        self.location_in(region.module, pc.wrapping_add(region.to_offset))
    }

    /// For a frame of an interpreter. No address may be equal to `offset`.
    pub fn location_in_no_file(&mut self, offset: u64) -> Result<u32, Truncation> {
        self.location_in(None, offset)
    }

    fn location_in(&mut self, module: Option<u32>, offset: u64) -> Result<u32, Truncation> {
        let location = self.locations.len() as u32;
        match self.location_ids.entry((module, offset)) {
            Entry::Occupied(known) => return Ok(*known.get()),
            Entry::Vacant(_) if self.locations.len() >= MAX_LOCATIONS => {
                return Err(Truncation::TooManyContexts);
            }
            Entry::Vacant(place) => place.insert(location),
        };
        self.locations.push((module, offset));
        if let Some(index) = module {
            let module = &mut self.modules[index as usize];
            module.has_locations = true;
            module.new_locations.push(location);
        }
        Ok(location)
    }

    #[cold]
    fn learn_site(&mut self, pc: u64) -> Result<CallSite, Truncation> {
        // If a return probe has replaced the return address, only the kernel knows the real one.
        let region =
            self.region(pc).filter(|region| !region.is_probe).ok_or(Truncation::UnknownCode)?;
        if !self.can_decode(pc) {
            self.lacks_table = true;
            return Err(Truncation::NoUnwindInfo);
        }
        let offset = pc.wrapping_add(region.to_offset);
        let location = self.location_in(region.module, offset)?;
        let rule = region.module.and_then(|module| {
            let file = self.modules[module as usize].file.as_ref()?;
            let vaddr = Segment::vaddr_of(&file.elf.segments, offset)?;
            let table = file.unwind_table();
            let next = vaddr.checked_add(1)?;
            let code_at = |start| file.elf.code(start, MAX_INSTRUCTION_BYTES);
            let Some(entry) = table.entry(vaddr).filter(|it| it.contains(vaddr)) else {
                let before = code_at(next.checked_sub(MAX_INSTRUCTION_BYTES)?)?;
                return Some(Rule::from_code(&before, &code_at(next)?));
            };
            // Without padding between them, the entry is that of the function before.
            if entry.end_address() == next && code_at(next).is_some_and(|it| ends_fiber(&it)) {
                return Some(Rule::NoCall);
            }
            let bytes = entry.entry_len() + entry.cie().entry_len();
            if bytes > USUAL_ENTRY_BYTES {
                self.long_entries_bytes += bytes;
                (self.long_entries_bytes <= LONG_ENTRIES_BYTES).then_some(())?;
            }
            table.rule(&entry, vaddr)
        });
        let site = CallSite { rule: rule.unwrap_or(Rule::Unknown), location };
        // Only a file that is mapped at many addresses has more sites than locations.
        if self.sites.len() >= 2 * MAX_LOCATIONS {
            self.sites.clear();
        }
        self.sites.insert(pc, site);
        let recent_len = (4 * self.sites.len()).next_power_of_two().min(MAX_RECENT_SITES);
        self.recent.resize(recent_len.max(self.recent.len()), None);
        Ok(site)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_the_limit_known_call_sites_stay_and_a_new_one_truncates_its_stack() {
        let mut space = AddressSpace::new(0);
        let path = PathBuf::new();
        space.map(Mapping { start: 0, end: 1 << 30, file_offset: 0, inode: 0, path }, None);
        let mut location = |pc| space.site(pc).map(|site| site.location as u64);
        (0..MAX_LOCATIONS as u64).for_each(|pc| assert_eq!(location(pc), Ok(pc)));
        assert_eq!((location(1 << 29), location(7)), (Err(Truncation::TooManyContexts), Ok(7)));
    }
}
