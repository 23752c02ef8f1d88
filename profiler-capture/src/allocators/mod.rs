//! What counts as an allocator, and where its probes go in a file. Nothing here touches a process.

mod functions;
mod specs;
mod symbols;
mod table;
#[cfg(test)]
mod table_tests;
mod traits;
mod usdt;

use std::fs::File;
use std::path::Path;

use profiler_common::probe::{Operands, Signature, flag, role};
use profiler_common::shim::{pages, samples};

pub use specs::FunctionSpec;
pub use traits::{
    Traits, is_allocator_library, is_translator, starts_heap_profiler, stops_leak_checks,
};
pub use usdt::read_notes as read_usdt_notes;

pub use crate::arch::Hazards;
use crate::process::{MappedFile, PythonBuild};
use profiler_profile::elf::{ElfFile, Symbol};
use profiler_profile::snapshot::Safeguard;
use profiler_profile::symbolize::DebugSymbols;
use specs::{Family, Spec};

/// One probe in a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProbeSite {
    pub function: String,
    pub file_offset: u64,
    pub signature: Signature,
    /// A combination of the bits in [`flag`].
    pub flags: u16,
    /// Whether only `mmap` and its family need it.
    pub is_for_mappings: bool,
    /// For a USDT probe: the file offset of its semaphore, or 0.
    pub semaphore: u64,
    /// Where the arguments are, for a USDT probe that has any.
    pub operands: Option<Operands>,
}

impl ProbeSite {
    pub fn new(function: &str, file_offset: u64, signature: Signature, flags: u16) -> Self {
        Self {
            function: function.into(),
            file_offset,
            signature,
            flags,
            is_for_mappings: false,
            semaphore: 0,
            operands: None,
        }
    }

    /// Whether it is `malloc` or `free`, which take most of a program's calls.
    pub fn is_busiest(&self) -> bool {
        let mut names = table::PREFIXES.iter().filter_map(|it| self.function.strip_prefix(it));
        names.any(|name| matches!(name, "malloc" | "free"))
    }

    pub fn needs_return_probe(&self) -> bool {
        has_result(self.signature) && self.flags & flag::BY_EXITS == 0
    }
}

fn has_result(signature: Signature) -> bool {
    makes_blocks(signature) || matches!(signature.role, role::MAP | role::REMAP)
}

fn makes_blocks(signature: Signature) -> bool {
    matches!(
        signature.role,
        role::ALLOCATE
            | role::ALLOCATE_INTO
            | role::RESIZE
            | role::RESIZE_IN_PLACE
            | role::RESIZE_THROUGH
            | role::REPLACE
    )
}

/// The places in a file that can be probed, and what else was learned about the file.
#[derive(Debug, Default)]
pub struct ProbePoints {
    /// The general-purpose allocator in it, such as "jemalloc".
    pub allocator: Option<&'static str>,
    /// Whether it has a function that the user has named with `--allocator`.
    pub has_user_allocator: bool,
    /// Whether the dynamic loader can bind to its allocator, as the shim needs.
    pub exports_allocator: bool,
    /// The probes on its allocator functions.
    pub sites: Vec<ProbeSite>,
    /// The file offsets that those functions take up.
    pub code: Vec<std::ops::Range<u64>>,
    /// The file offsets at which the C library maps and frees for itself.
    pub c_library_code: Vec<std::ops::Range<u64>>,
    /// The USDT probes at which it reports samples.
    pub usdt_probes: Vec<ProbeSite>,
    /// The shim's USDT probes that each double its sample interval while they are attached.
    pub wider: Vec<ProbeSite>,
    /// The shim's USDT probes that each halve its sample interval while they are attached.
    pub narrower: Vec<ProbeSite>,
    /// The shim's USDT probe that asks it to send its samples through a ring, and two that forbid that.
    pub ring_request: Vec<ProbeSite>,
    /// Where the shim has its table of live samples. An older shim has none.
    pub sample_table: Option<u64>,
    /// The same for its table of placed blocks, which only one of its builds has.
    pub page_table: Option<u64>,
    pub is_go: bool,
    pub python: Option<PythonBuild>,
    pub traits: Traits,
    /// The libraries that it is linked with.
    pub needed: Vec<String>,
    /// Its own name as a library.
    pub soname: Option<String>,
    /// Why it is not probed in the usual way.
    pub safeguards: Vec<Safeguard>,
}

impl ProbePoints {
    pub fn is_empty(&self) -> bool {
        self.sites.is_empty() && self.usdt_probes.is_empty()
    }

    /// Whether its USDT probes report allocations, and no frees.
    pub fn lacks_free_probe(&self) -> bool {
        self.usdt_probes.iter().any(|it| it.signature.role == role::SAMPLED_WITHOUT_FREE)
    }

    pub fn is_shim(&self) -> bool {
        !self.wider.is_empty() && !self.usdt_probes.is_empty()
    }
}

/// The rules by which a file is searched for allocators.
#[derive(Clone, Debug, Default)]
pub struct AllocatorRegistry {
    /// The functions that the user has named, in addition to the built-in ones.
    pub user_specs: Vec<FunctionSpec>,
    pub avoids_return_probes: bool,
    pub hazards: Hazards,
    pub debug_symbols: DebugSymbols,
}

impl AllocatorRegistry {
    fn spec(&self, name: &[u8]) -> Option<Spec> {
        let named = self.user_specs.iter().find(|it| it.function.as_bytes() == name);
        named
            .map(|it| Spec::new(Family::UserDefined, it.signature))
            .or_else(|| table::built_in(name))
    }

    /// The debug file of a stripped file that may hide an allocator.
    pub(crate) fn debug_file(
        &self,
        file: &MappedFile,
        root: &File,
        path: &Path,
    ) -> Option<ElfFile> {
        let [sonames] = file.elf.dynamic_names([object::elf::DT_SONAME]);
        let exports_all = sonames.iter().any(|it| is_allocator_library(it));
        let is_stripped = !exports_all && file.elf.section(".symtab").is_none();
        is_stripped.then(|| self.debug_symbols.find(&file.elf, root, path))?
    }

    /// If a table in the file is damaged, the probes that depend on that table are left out.
    pub fn search(&self, file: &MappedFile) -> ProbePoints {
        let is_go =
            [".go.buildinfo", ".note.go.buildid"].iter().any(|it| file.elf.section(it).is_some());
        let [needed, mut sonames] =
            file.elf.dynamic_names([object::elf::DT_NEEDED, object::elf::DT_SONAME]);
        let soname = sonames.pop();
        let mut points = ProbePoints { is_go, needed, soname, ..ProbePoints::default() };
        if let Err(error) = functions::find(self, file, &mut points) {
            log::debug!("cannot look for an allocator in a file: {error:#}");
            points.sites.clear();
        }
        if points.sites.is_empty() && file.debug_file.is_none() {
            points.traits.look_for_stripped_allocator(&file.elf);
        }
        // Another library that exports only prefixed functions is likely to call them directly.
        points.exports_allocator = !points.sites.is_empty()
            && (points.soname.as_deref().is_some_and(is_allocator_library)
                || file.elf.exports_any(|name| name == b"malloc" || name.starts_with(b"_Znwm")));
        if let Err(error) = usdt::find(&file.elf, self.hazards, &mut points) {
            log::warn!("a file's USDT probes are not used: {error:#}");
            points.usdt_probes.clear();
        }
        points.python = points.traits.has_python.then(|| PythonBuild::read(file));
        if points.is_shim() {
            [points.sample_table, points.page_table] =
                [samples::SYMBOL, pages::SYMBOL].map(|name| offset_from_code(file, name));
        }
        points
    }
}

/// The file offset that a variable would have if it lay in the file as the code does. The address
/// of the file's code minus that code's offset turns it into an address.
fn offset_from_code(file: &MappedFile, name: &str) -> Option<u64> {
    let (code, mut vaddr) = (file.elf.segments.first()?, None);
    let find = |it: Symbol| vaddr = vaddr.or((it.name == name.as_bytes()).then_some(it.vaddr));
    file.for_each_symbol(find).ok()?;
    Some(code.file_offset.wrapping_sub(code.vaddr).wrapping_add(vaddr?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_busiest_functions_are_known_whatever_their_aliases() {
        for library in
            ["libc.so.6", "libjemalloc.so.2", "libmimalloc.so.2", "libtcmalloc_minimal.so.4"]
        {
            let file = File::open(format!("/usr/lib/x86_64-linux-gnu/{library}")).expect(library);
            let file = MappedFile::read(file).unwrap();
            let points = AllocatorRegistry::default().search(&file);
            let busiest = points.sites.iter().filter(|it| it.is_busiest());
            let names = Vec::from_iter(busiest.map(|it| &*it.function));
            assert!(names.contains(&"malloc") && names.contains(&"free"), "{library}: {names:?}");
        }
    }
}
