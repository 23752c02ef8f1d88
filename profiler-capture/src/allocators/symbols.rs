//! Picks a file's allocator functions from its symbols, and leaves out their namesakes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Result, ensure};
use profiler_common::probe::role;
use profiler_profile::elf::{Linkage, Symbol};
use rustc_hash::{FxHashMap, FxHashSet};

use super::specs::{Family, Proof, Spec};
use super::{AllocatorRegistry, ProbePoints, makes_blocks, table};
use crate::process::MappedFile;

/// No real allocator has more functions than this, and each of them would take a probe.
const MAX_FUNCTIONS: usize = 512;
const MAX_NAMES: usize = 32 * MAX_FUNCTIONS;
const MAX_PREFIXES: usize = 4;
const MAX_INTERNAL_FUNCTIONS: usize = 16;

/// A function this close to an allocator's others is taken to come from the same source.
const NEARBY_BYTES: u64 = 4096;

/// How the symbols begin that only these allocators have. Each list has an exported function, and
/// an internal one that no linker can discard.
const TCMALLOC: [&[u8]; 3] = [b"tc_malloc_skip_new_handler", b"_ZN8tcmalloc", b"TCMallocInternal"];
const MIMALLOC: [&[u8]; 4] = [
    b"mi_malloc_aligned",
    b"mi_is_in_heap_region",
    b"_mi_malloc_generic",
    b"_Z18_mi_malloc_generic",
];
/// These may follow `_rjem_` and `je_`. So may `mallctl`, but only as a whole name, since jemalloc's
/// users name their wrappers after it.
const JEMALLOC: [&[u8]; 2] = [b"arena_malloc_hard", b"tcache_bin_flush_"];

/// With these, glibc frees the blocks in a thread's cache a second time, when the thread exits.
const THREAD_EXIT: [&[u8]; 3] =
    [b"tcache_thread_shutdown", b"__malloc_arena_thread_freeres", b"arena_thread_freeres"];

const RETURN_FIRST_ARGUMENT: [&[u8]; 3] = [b"memset", b"memcpy", b"memmove"];

#[derive(Clone)]
pub(super) struct Function {
    pub name: String,
    pub vaddr: u64,
    pub size: u64,
    pub spec: Spec,
    linkage: Linkage,
}

/// What a file's symbols tell.
#[derive(Default)]
pub(super) struct Symbols {
    /// By address, so that a function with aliases is probed once.
    pub functions: BTreeMap<u64, Function>,
    pub has_c_allocator: bool,
    /// Whether it is the shared library of glibc or musl, or their loader.
    pub is_c_library: bool,
    /// The addresses of the functions for which [`returns_first_argument`] holds.
    pub returning_argument: FxHashSet<u64>,
    /// The addresses that glibc's code for a thread's exit takes up.
    pub thread_exit: Vec<Range<u64>>,
    has_tcmalloc: bool,
    has_mimalloc: bool,
    has_jemalloc: bool,
    is_redis: bool,
    has_musl: bool,
    has_glibc: bool,
    /// Those that come before `mallocx`, other than the table's. A build of jemalloc may choose any.
    prefixes: Vec<Vec<u8>>,
}

pub(super) fn returns_first_argument(name: &[u8]) -> bool {
    RETURN_FIRST_ARGUMENT.contains(&name)
}

impl Symbols {
    pub fn read(
        registry: &AllocatorRegistry,
        file: &MappedFile,
        points: &mut ProbePoints,
    ) -> Result<Self> {
        let (mut symbols, mut named) = (Self::default(), Vec::new());
        file.for_each_symbol(|symbol| {
            points.traits.note_definition(symbol.name);
            symbols.note(&symbol);
            add(&mut named, &symbol, registry.spec(symbol.name));
        })?;
        for prefix in std::mem::take(&mut symbols.prefixes) {
            let prefixed = prefixed_jemalloc(file, &prefix)?;
            symbols.has_jemalloc |= !prefixed.is_empty();
            named.extend(prefixed);
        }
        ensure!(named.len() < MAX_NAMES, "it has over {MAX_NAMES} names of allocator functions");
        if file.debug_file.is_some() {
            // Build ids can be set by hand, and a probe inside an instruction would corrupt it.
            named.retain(|it| {
                file.unwind_table().function(it.vaddr).is_none_or(|code| code.start == it.vaddr)
            });
        }
        let has = |name| named.iter().any(|it| it.name == name);
        symbols.has_jemalloc |= ["", "je_"].iter().any(|it| has_mallocx_family(&named, it));
        if symbols.allocator().is_none() && has("malloc") {
            points.traits.look_for_stripped_sanitizer(&file.elf);
        }
        symbols.is_c_library |= symbols.has_glibc && points.soname.is_some();
        let is_library = points.soname.is_some() || file.elf.section(".interp").is_none();
        symbols.choose(named, is_library, points.traits.is_sanitizer);
        let count = symbols.functions.len();
        ensure!(count <= MAX_FUNCTIONS, "it has over {MAX_FUNCTIONS} allocator functions");
        Ok(symbols)
    }

    /// The known implementation of `malloc` that the file has.
    pub fn allocator(&self) -> Option<&'static str> {
        let all = [
            (self.has_tcmalloc, "tcmalloc"),
            (self.has_mimalloc, "mimalloc"),
            (self.has_jemalloc, "jemalloc"),
            (self.has_musl, "musl"),
            (self.has_glibc, "glibc"),
        ];
        all.into_iter().find_map(|(has_it, name)| has_it.then_some(name))
    }

    pub fn is_libc(&self) -> bool {
        matches!(self.allocator(), Some("glibc" | "musl"))
    }

    fn note(&mut self, &Symbol { name, vaddr, size, .. }: &Symbol) {
        let starts_with = |name: &[u8], list: &[&[u8]]| list.iter().any(|it| name.starts_with(it));
        let plain = name.strip_prefix(b"_rjem_").unwrap_or(name);
        let plain = plain.strip_prefix(b"je_").unwrap_or(plain);
        self.has_jemalloc |=
            name == b"_rjem_malloc" || plain == b"mallctl" || starts_with(plain, &JEMALLOC);
        self.has_tcmalloc |= starts_with(name, &TCMALLOC);
        self.has_mimalloc |= starts_with(name, &MIMALLOC);
        match name {
            b"__malloc_context" => self.has_musl = true,
            b"_dlstart" => (self.has_musl, self.is_c_library) = (true, true),
            b"zmalloc_used_memory" => self.is_redis = true,
            b"__libc_mallopt" => self.has_glibc = true,
            b"_rtld_global" => self.is_c_library = true,
            _ if returns_first_argument(name) => _ = self.returning_argument.insert(vaddr),
            _ if THREAD_EXIT.contains(&name) && self.thread_exit.len() < MAX_INTERNAL_FUNCTIONS => {
                self.thread_exit.push(vaddr..vaddr.saturating_add(size));
            }
            _ => {}
        }
        if let Some(prefix) = name.strip_suffix(b"mallocx")
            && self.prefixes.len() < MAX_PREFIXES
            && table::built_in(name).is_none()
            && !self.prefixes.iter().any(|it| it == prefix)
        {
            self.prefixes.push(prefix.into());
        }
    }

    fn choose(&mut self, mut named: Vec<Function>, is_library: bool, is_sanitizer: bool) {
        // Where a global function and a local one have the same name, calls go to the former.
        let mut widest = FxHashMap::<String, Linkage>::default();
        for Function { name, linkage, .. } in &named {
            let known = widest.entry(name.clone()).or_insert(*linkage);
            *known = (*known).max(*linkage);
        }
        named.retain(|it| {
            let is_ordinary_name =
                !matches!(it.spec.family, Family::UserDefined | Family::Operators);
            !is_ordinary_name || it.linkage >= widest[&it.name].min(Linkage::Global)
        });
        // Some linkers make all of a hidden allocator look static. Unless that is so, a static
        // function is one source file's own.
        let is_standard = |it: &Function| {
            matches!(it.spec.family, Family::C("") | Family::System) && it.spec.proof == Proof::Name
        };
        let is_static =
            |name| named.iter().any(|it| it.name == name && it.linkage == Linkage::Static);
        if !(is_static("malloc") && is_static("free")) {
            named.retain(|it| !is_standard(it) || it.linkage > Linkage::Static);
        }

        let (proven, unproven): (Vec<_>, Vec<_>) =
            named.into_iter().partition(|it| match it.spec.proof {
                Proof::Name => true,
                // Google's TCMalloc has `sdallocx` too.
                Proof::Jemalloc => {
                    self.has_jemalloc || (self.has_tcmalloc && it.name == "sdallocx")
                }
                Proof::Tcmalloc => self.has_tcmalloc,
                Proof::Mimalloc => self.has_mimalloc,
                Proof::Redis => self.is_redis && self.has_jemalloc,
                Proof::Position => false,
            });
        let of = |family| proven.iter().filter(move |it| it.spec.family == family);
        let families = table::PREFIXES.map(Family::C).into_iter();
        let complete = Vec::from_iter(families.filter(|&family| is_complete(of(family))));
        self.has_c_allocator = !complete.is_empty();

        let overrides = |it: &Function| is_library && it.linkage == Linkage::Exported;
        let starts = || of(Family::C("")).map(|it| it.vaddr);
        let ends = of(Family::C("")).map(|it| it.vaddr.saturating_add(it.size));
        let nearby = starts().min().unwrap_or(0).saturating_sub(NEARBY_BYTES)
            ..ends.max().unwrap_or(0).saturating_add(NEARBY_BYTES);
        // A C library's own have other names too, or call a function that is probed.
        let is_among_them = |it: &Function| {
            it.spec.proof == Proof::Position
                && it.linkage > Linkage::Static
                && !self.is_libc()
                && nearby.contains(&it.vaddr)
        };
        let placed = unproven.iter().filter(|it| it.spec.family == Family::C(""));
        let placed = placed.filter(|it| overrides(it) || is_among_them(it));
        let is_own = |it: &&Function| match it.spec.family {
            Family::C(_) => complete.contains(&it.spec.family),
            Family::System => self.has_c_allocator,
            Family::StringCopies => {
                (is_sanitizer && it.name != "realpath") || (self.has_mimalloc && overrides(it))
            }
            Family::Operators | Family::UserDefined => true,
        };
        let mut own = Vec::from_iter(proven.iter().chain(placed).filter(is_own).cloned());
        // The best of a function's aliases comes last. The shortest name is the usual one: `free`,
        // not `cfree`.
        own.sort_by_cached_key(|it| {
            (it.spec.family.rank(), Reverse((it.name.len(), it.name.clone())))
        });
        for mut function in own {
            let alias = self.functions.get(&function.vaddr);
            function.spec.may_throw |= alias.is_some_and(|it| it.spec.may_throw);
            self.functions.insert(function.vaddr, function);
        }
    }
}

fn add(named: &mut Vec<Function>, symbol: &Symbol, spec: Option<Spec>) {
    let &Symbol { name, vaddr, size, is_function, linkage } = symbol;
    if let Some(spec) = spec.filter(|_| is_function && named.len() < MAX_NAMES) {
        let name = String::from_utf8_lossy(name).into_owned();
        named.push(Function { name, vaddr, size, spec, linkage });
    }
}

/// Whether some of the functions allocate and some free.
fn is_complete<'a>(mut functions: impl Iterator<Item = &'a Function> + Clone) -> bool {
    functions.clone().any(|it| makes_blocks(it.spec.signature))
        && functions.any(|it| it.spec.signature.role == role::FREE)
}

fn has_mallocx_family(named: &[Function], prefix: &str) -> bool {
    let has = |name| named.iter().any(|it| it.name.strip_prefix(prefix) == Some(name));
    has("mallocx") && has("rallocx") && (has("dallocx") || has("sdallocx"))
}

/// The functions of a jemalloc that was built with this prefix, if the file has one.
fn prefixed_jemalloc(file: &MappedFile, prefix: &[u8]) -> Result<Vec<Function>> {
    let mut named = Vec::new();
    file.for_each_symbol(|symbol| {
        let plain = symbol.name.strip_prefix(prefix);
        add(&mut named, &symbol, plain.and_then(|it| table::built_in(&[b"je_", it].concat())));
    })?;
    let is_jemalloc = has_mallocx_family(&named, &String::from_utf8_lossy(prefix));
    Ok(if is_jemalloc { named } else { Vec::new() })
}
