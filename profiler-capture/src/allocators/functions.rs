//! Chooses where to probe each of a file's allocator functions, and how to read its result.

use std::collections::BTreeMap;

use anyhow::Result;
use profiler_common::probe::{flag, role};
use profiler_profile::snapshot::Safeguard;
use rustc_hash::FxHashMap;

use super::specs::{Family, Spec};
use super::symbols::{Function, Symbols, returns_first_argument};
use super::{AllocatorRegistry, ProbePoints, ProbeSite, has_result, makes_blocks, traits};
use crate::arch::exits::{Code, Forwarding, Kind};
use crate::arch::{MAX_INSTRUCTION_BYTES, placement};
use crate::process::MappedFile;

const MAX_FUNCTION_BYTES: u64 = 1 << 20;

pub(super) fn find(
    registry: &AllocatorRegistry,
    file: &MappedFile,
    points: &mut ProbePoints,
) -> Result<()> {
    let mut symbols = Symbols::read(registry, file, points)?;
    let mut functions = std::mem::take(&mut symbols.functions);
    let (flavor, has_c_allocator) = (symbols.allocator(), symbols.has_c_allocator);
    let offsets = |code: &std::ops::Range<u64>| {
        let start = file.elf.offset_of(code.start)?;
        Some(start..start.saturating_add(code.end - code.start))
    };
    points.c_library_code = symbols.thread_exit.iter().filter_map(offsets).collect();
    if symbols.is_c_library {
        points.c_library_code.push(0..u64::MAX);
    }
    if functions.is_empty() {
        return Ok(());
    }

    let mut inspects_callers = false;
    let imports = file.elf.imports(|name| {
        inspects_callers |= traits::inspects_callers(name);
        match registry.spec(name) {
            Some(spec) if spec.family != Family::StringCopies && handles_one_block(spec) => {
                Kind::Allocator
            }
            _ if returns_first_argument(name) => Kind::ReturnsArgument,
            _ => Kind::Other,
        }
    })?;
    let returning = symbols.returning_argument.iter().map(|&vaddr| (vaddr, Kind::ReturnsArgument));
    let allocating = functions.values().filter(|it| handles_one_block(it.spec));
    let kinds =
        FxHashMap::from_iter(returning.chain(allocating.map(|it| (it.vaddr, Kind::Allocator))));
    let function_at = &|vaddr| file.unwind_table().function(vaddr);
    let mut code = Code { elf: &file.elf, function_at, imports, kinds, visited: 0 };
    remove_wrappers(&mut functions, &code, flavor.is_some() && !symbols.is_libc());
    let is_user_defined = |it: &Function| it.spec.family == Family::UserDefined;
    if !functions.values().any(|it| is_user_defined(it) || makes_blocks(it.spec.signature)) {
        return Ok(());
    }
    let is_sanitizer = points.traits.is_sanitizer;
    let unnamed = if is_sanitizer { "a sanitizer's malloc" } else { "malloc" };
    points.allocator = has_c_allocator.then(|| flavor.unwrap_or(unnamed));
    // An unknown allocator may record its callers' stacks, as heaptrack and glibc's debugging
    // allocator do. The known allocators do that only when they are told to.
    let records_stacks = has_c_allocator && flavor.is_none() && inspects_callers;
    if is_sanitizer || records_stacks {
        let safeguard = if is_sanitizer { Safeguard::Sanitizer } else { Safeguard::RecordsStacks };
        points.safeguards.push(safeguard);
    }
    points.has_user_allocator = functions.values().any(is_user_defined);

    // The exits that only `mmap` and its family use are kept apart, since they are not always probed.
    let (mut exits, mut exits_for_mappings) = (BTreeMap::new(), BTreeMap::new());
    for (vaddr, function) in functions {
        let Function { name, size, spec, .. } = function;
        let Spec { family, signature, may_throw, copies_string, .. } = spec;
        let size = size.min(MAX_FUNCTION_BYTES);
        // A function without a size is probed at its entry.
        let (Some(start), Some(bytes)) = (file.elf.offset_of(vaddr), file.elf.code(vaddr, size))
        else {
            continue;
        };
        // A return probe replaces the return address, which exceptions and stack walkers cannot
        // handle, and on which Go's runtime aborts. `mmap` may be called by a signal handler on
        // another stack, and the kernel then drops the return probe of the interrupted call. A string is
        // measured only at an exit.
        let never_has_return_probe = !has_result(signature)
            || may_throw
            || copies_string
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
            || (family == Family::Operators && (!has_c_allocator || symbols.is_libc()));
        let flags = [
            (flag::STEPPED, placement::is_stepped(&probed)),
            (flag::LEAF, flavor == Some("glibc") && name == "malloc"),
            (flag::BY_EXITS, by_exits),
            (flag::OPEN_ENDED, is_open_ended),
            (flag::MAY_THROW, may_throw),
            (flag::POOLED, is_pooled),
            (flag::COPIES_STRING, copies_string),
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

fn handles_one_block(spec: Spec) -> bool {
    makes_blocks(spec.signature) || spec.signature.role == role::FREE
}

/// Leaves out the functions whose every block is seen in another one. The C++ runtime's operators
/// call `malloc` and `free`, and probing only those is far cheaper. `is_known` tells whether the
/// file has jemalloc, tcmalloc or mimalloc, many of whose functions only jump to another.
fn remove_wrappers(functions: &mut BTreeMap<u64, Function>, code: &Code, is_known: bool) {
    functions.retain(|&vaddr, Function { name, spec, .. }| {
        let forwarding = match spec.family {
            _ if !makes_blocks(spec.signature) => return true,
            Family::Operators => Forwarding::Calls,
            // The next function would be asked for a rounded size.
            Family::C(_) if is_known && !name.ends_with("pvalloc") => {
                Forwarding::Jumps { may_work: spec.signature.role == role::ALLOCATE }
            }
            _ => return true,
        };
        !code.only_forwards(vaddr, forwarding)
    });
    let has_own_new = functions
        .values()
        .any(|it| it.spec.family == Family::Operators && makes_blocks(it.spec.signature));
    functions.retain(|&vaddr, Function { spec, .. }| {
        // A block must be freed by the address at which it was seen allocated.
        let keeps_address = spec.family != Family::Operators || has_own_new;
        let is_plain_free = spec.signature.role == role::FREE && spec.family != Family::UserDefined;
        !is_plain_free || !code.only_forwards(vaddr, Forwarding::Frees { keeps_address })
    });
}
