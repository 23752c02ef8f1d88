//! Finds a file's allocator functions, and chooses where to probe each one and how to read its
//! result.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use profiler_common::probe::{Signature, flag, role};
use rustc_hash::FxHashMap;

use super::specs::{self, Family};
use super::{AllocatorRegistry, ProbePoints, ProbeSite, has_result, makes_blocks, traits};
use crate::arch::exits::{Code, Kind};
use crate::arch::{MAX_INSTRUCTION_BYTES, placement};
use crate::process::MappedFile;
use profiler_profile::snapshot::Safeguard;

/// Symbols that identify the implementation of `malloc`. An earlier entry wins over a later one.
const IDENTIFYING_SYMBOLS: [(&str, &str); 8] = [
    ("tc_malloc", "tcmalloc"),
    ("mi_malloc", "mimalloc"),
    ("mi_malloc_aligned", "mimalloc"),
    ("mallocx", "jemalloc"),
    ("je_malloc", "jemalloc"),
    ("_rjem_malloc", "jemalloc"),
    ("__malloc_context", "musl"),
    ("__libc_mallopt", "glibc"),
];

/// Only a shared C library has these symbols.
const SHARED_GLIBC: &[u8] = b"__libc_early_init";
const SHARED_MUSL: &[u8] = b"_dlstart";

const RETURN_FIRST_ARGUMENT: [&[u8]; 3] = [b"memset", b"memcpy", b"memmove"];

/// No real allocator has more functions than this, and each of them would take a probe.
const MAX_FUNCTIONS: usize = 512;
const MAX_FUNCTION_BYTES: u64 = 1 << 20;

struct Function {
    name: String,
    size: u64,
    family: Family,
    signature: Signature,
    /// Whether any of its aliases may call the C++ new handler, which can throw.
    may_throw: bool,
}

impl Function {
    /// Ranks the aliases of a function. The shortest name is the usual one: `free`, not `cfree`.
    fn preference(&self) -> (u8, Reverse<usize>) {
        (self.family.rank(), Reverse(self.name.len()))
    }
}

pub(super) fn find(
    registry: &AllocatorRegistry,
    file: &MappedFile,
    points: &mut ProbePoints,
) -> Result<()> {
    let user_spec =
        |name: &[u8]| registry.user_specs.iter().find(|it| it.function.as_bytes() == name);
    let spec = |name: &[u8]| {
        user_spec(name)
            .map(|it| (Family::UserDefined, it.signature))
            .or_else(|| specs::built_in(name))
    };
    // `flavor` is the index of the best match in `IDENTIFYING_SYMBOLS`, or its length for none.
    let (mut named, mut flavor, mut is_shared_glibc) =
        (BTreeMap::new(), IDENTIFYING_SYMBOLS.len(), false);
    let mut kinds = FxHashMap::default();
    file.elf.for_each_symbol(|symbol| {
        points.traits.note_definition(symbol.name);
        if RETURN_FIRST_ARGUMENT.contains(&symbol.name) {
            kinds.insert(symbol.vaddr, Kind::ReturnsArgument);
        }
        let name = if symbol.name == SHARED_MUSL { b"__malloc_context" } else { symbol.name };
        flavor = IDENTIFYING_SYMBOLS[..flavor]
            .iter()
            .position(|it| it.0.as_bytes() == name)
            .unwrap_or(flavor);
        is_shared_glibc |= name == SHARED_GLIBC;
        if let Some(spec) =
            spec(name).filter(|_| symbol.is_function && named.len() <= MAX_FUNCTIONS)
        {
            let name = String::from_utf8_lossy(name).into_owned();
            named.insert((symbol.vaddr, name), (symbol.size, spec));
        }
    })?;
    ensure!(named.len() <= MAX_FUNCTIONS, "it has over {MAX_FUNCTIONS} allocator functions");
    if flavor == IDENTIFYING_SYMBOLS.len() && named.keys().any(|(_, name)| name == "malloc") {
        points.traits.look_for_stripped_sanitizer(&file.elf);
    }

    let has = |family, is_wanted: fn(Signature) -> bool| {
        named.values().any(|(_, spec)| spec.0 == family && is_wanted(spec.1))
    };
    let is_complete = |family| has(family, makes_blocks) && has(family, |it| it.role == role::FREE);
    let has_c_allocator = specs::PREFIXES.iter().any(|&prefix| is_complete(Family::C(prefix)));
    // Keyed by address, so that a function with aliases is probed once.
    let mut functions: BTreeMap<u64, Function> = BTreeMap::new();
    for ((vaddr, name), &(size, (family, signature))) in &named {
        let is_allocator = match family {
            Family::C(_) => is_complete(family),
            Family::System => has_c_allocator,
            Family::StringCopies => points.traits.is_sanitizer,
            Family::Operators | Family::UserDefined => true,
        };
        if is_allocator {
            let may_throw = family == Family::UserDefined
                || ["_Zn", "tc_new", "mi_new"].iter().any(|it| name.starts_with(it));
            let known = functions.remove(vaddr);
            let may_throw = may_throw || known.as_ref().is_some_and(|known| known.may_throw);
            let new = Function { name: name.clone(), size, family, signature, may_throw };
            let best = known.filter(|known| known.preference() >= new.preference()).unwrap_or(new);
            functions.insert(*vaddr, Function { may_throw, ..best });
        }
    }
    if functions.is_empty() {
        return Ok(());
    }

    let mut inspects_callers = false;
    let imports = file.elf.imports(|name| {
        inspects_callers |= traits::inspects_callers(name);
        match spec(name) {
            Some((Family::C(_) | Family::Operators | Family::UserDefined, _)) => Kind::Allocator,
            _ if RETURN_FIRST_ARGUMENT.contains(&name) => Kind::ReturnsArgument,
            _ => Kind::Other,
        }
    })?;
    let allocating = functions.iter().filter(|(_, it)| it.family != Family::System);
    kinds.extend(allocating.map(|(&vaddr, _)| (vaddr, Kind::Allocator)));
    let function_at = &|vaddr| file.unwind_table().function(vaddr);
    let mut code = Code { elf: &file.elf, function_at, imports, kinds, visited: 0 };
    // Wrappers are not probed. The C++ runtime's operators call `malloc` and `free`, and probing
    // only those is far cheaper.
    functions.retain(|&vaddr, it| {
        let is_free = it.signature.role == role::FREE;
        !(it.family == Family::Operators || is_free) || !code.only_forwards(vaddr, is_free)
    });
    if !functions.values().any(|it| it.family == Family::UserDefined || makes_blocks(it.signature))
    {
        return Ok(());
    }
    let is_sanitizer = points.traits.is_sanitizer;
    let unnamed = if is_sanitizer { "a sanitizer's malloc" } else { "malloc" };
    points.allocator =
        has_c_allocator.then(|| IDENTIFYING_SYMBOLS.get(flavor).map_or(unnamed, |it| it.1));
    // An unknown allocator may record its callers' stacks, as heaptrack and glibc's debugging
    // allocator do. The known allocators do that only when they are told to.
    let records_stacks = has_c_allocator && flavor == IDENTIFYING_SYMBOLS.len() && inspects_callers;
    if is_sanitizer || records_stacks {
        let safeguard = if is_sanitizer { Safeguard::Sanitizer } else { Safeguard::RecordsStacks };
        points.safeguards.push(safeguard);
    }
    points.has_user_allocator = functions.values().any(|it| it.family == Family::UserDefined);

    // The exits that only `mmap` and its family use are kept apart, since they are not always probed.
    let (mut exits, mut exits_for_mappings) = (BTreeMap::new(), BTreeMap::new());
    for (vaddr, function) in functions {
        let Function { name, size, family, signature, may_throw } = function;
        let size = size.min(MAX_FUNCTION_BYTES);
        // A function without a size is probed at its entry.
        let (Some(start), Some(bytes)) = (file.elf.offset_of(vaddr), file.elf.code(vaddr, size))
        else {
            continue;
        };
        // A return probe replaces the return address, which exceptions and stack walkers cannot
        // handle, and on which Go's runtime aborts. `mmap` may be called by a signal handler on
        // another stack, and the kernel then drops the return probe of the interrupted call.
        let never_has_return_probe = !has_result(signature)
            || may_throw
            || points.is_go
            || family == Family::System
            || is_sanitizer
            || records_stacks
            || registry.hazards.return_probes;
        let by_exits =
            has_result(signature) && (never_has_return_probe || registry.avoids_return_probes);
        let position = match registry.avoids_return_probes && !never_has_return_probe {
            true => placement::avoiding_return_probes(&bytes, signature),
            false => placement::preferred(&bytes, signature),
        };
        let probed = file
            .elf
            .code(vaddr.wrapping_add(position.offset), MAX_INSTRUCTION_BYTES)
            .unwrap_or_default();
        if registry.hazards.breaks_shadow_stack(&probed) {
            points.safeguards.push(Safeguard::ShadowStack);
        }
        let is_for_mappings = matches!(signature.role, role::MAP | role::REMAP | role::UNMAP);
        let exits = if is_for_mappings { &mut exits_for_mappings } else { &mut exits };
        let is_open_ended = by_exits && !code.add_exits(vaddr, exits);
        let is_pooled = family == Family::UserDefined
            || (family == Family::Operators && points.allocator.is_none_or(is_libc));
        let flags = [
            (flag::STEPPED, placement::is_stepped(&probed)),
            (flag::LEAF, is_shared_glibc && name == "malloc"),
            (flag::BY_EXITS, by_exits),
            (flag::OPEN_ENDED, is_open_ended),
            (flag::MAY_THROW, may_throw),
            (flag::POOLED, is_pooled),
            (flag::COPIES_STRING, family == Family::StringCopies),
        ];
        let flags = flags.iter().filter(|it| it.1).map(|it| it.0).sum::<u16>()
            | u16::from(position.pushed) << flag::PUSHED_SHIFT;
        let site = ProbeSite::new(&name, start.wrapping_add(position.offset), signature, flags);
        points.sites.push(ProbeSite { is_for_mappings, ..site });
        points.code.push(start..start.saturating_add(size));
    }
    exits_for_mappings.retain(|vaddr, _| !exits.contains_key(vaddr));
    for (exits, is_for_mappings) in [(exits, false), (exits_for_mappings, true)] {
        for (vaddr, signature) in exits {
            let Some(offset) = file.elf.offset_of(vaddr) else { continue };
            let site = ProbeSite::new("exit", offset, signature, flag::STEPPED);
            points.sites.push(ProbeSite { is_for_mappings, ..site });
        }
    }
    Ok(())
}

fn is_libc(allocator: &str) -> bool {
    ["glibc", "musl"].contains(&allocator)
}
