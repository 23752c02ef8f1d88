//! Decides whether the sampler could harm a process. Nothing here writes to it.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use procfs::FromRead;
use procfs::process::{Limit, LimitValue, Limits};
use profiler_common::shim::insertion::DATA_BYTES;
use profiler_profile::elf::{Import, Section};
use profiler_profile::file::file_name;
use profiler_profile::snapshot::Safeguard;

use super::force::Force;
use super::functions::Functions;
use super::image::Image;
use super::loader::Loaded;
use super::refusal::Refusal;
use crate::arch::comparisons::{Compared, Search};
use crate::arch::{PAGE_BYTES, stub};
use crate::files::SearchedFile;
use crate::probes::Privileges;
use crate::process::{self, Mapping};
use crate::safeguards_of;
use crate::seccomp::{Call, Filters, Outcome};

pub(super) fn host() -> Result<Force> {
    ensure!(Privileges::held()?.can_load_bpf(), Refusal::Privilege);
    Ok(Force::of_kernel().ok_or(Refusal::NoForcedWrites)?)
}

/// A debugger may have breakpoints in the padding, or watch the slots.
pub(super) fn tracers(pid: u32) -> Result<()> {
    process::tracer(pid).map_or(Ok(()), |tracer| bail!(Refusal::Debugger(tracer)))
}

/// The process must not run into a limit for the sampler's sake.
pub(super) fn resources(pid: u32) -> Result<()> {
    /// The sampler, its ring and its larger tables, with as much again to spare.
    const NEEDED_BYTES: u64 = 16 << 20;
    ensure!(process::stat(pid)?.state != 'T', Refusal::Stopped);
    let limits = Limits::from_file(process::proc_path(pid, "limits"))?;
    let soft = |limit: Limit| match limit.soft_limit {
        LimitValue::Value(value) => value,
        LimitValue::Unlimited => u64::MAX,
    };
    let [size, data, locked, resident] =
        process::status_bytes(pid, ["VmSize:", "VmData:", "VmLck:", "VmRSS:"]);
    // After `mlockall` new mappings are locked too. A process that is past that limit is exempt.
    let locks_all = locked > resident / 2 && locked <= soft(limits.max_locked_memory);
    let descriptors = fs::read_dir(process::proc_path(pid, "fd"))?.count() as u64;
    for (wanted, limit, resource) in [
        (size + NEEDED_BYTES, limits.max_address_space, "address space"),
        (data + NEEDED_BYTES, limits.max_data_size, "data"),
        (
            if locks_all { locked + NEEDED_BYTES } else { 0 },
            limits.max_locked_memory,
            "locked memory",
        ),
        (descriptors + 2, limits.max_open_files, "open files"),
    ] {
        ensure!(wanted <= soft(limit), Refusal::Limit(resource));
    }
    Ok(())
}

/// The first of `files` is the executable, and the others are all that it maps as code.
pub(super) fn program(
    pid: u32,
    files: &[(PathBuf, Arc<SearchedFile>)],
    code: &[Mapping],
) -> Result<()> {
    let safeguards = safeguards_of(files, Some(pid), false);
    let tools = [Safeguard::Translator, Safeguard::Sanitizer, Safeguard::RecordsStacks];
    if let Some(tool) = tools.into_iter().find(|it| safeguards.contains(it)) {
        bail!(Refusal::Safeguard(tool));
    }
    let SearchedFile { mapped, points, .. } = &*files[0].1;
    // The loader can be run as a command, and musl's is its C library too.
    if !mapped.elf.exports_any(|it| it == b"_rtld_global" || it == b"_dl_debug_addr") {
        ensure!(!points.needed.is_empty(), Refusal::NoLoader);
        // CPython contains mimalloc from 3.13 on, and uses it only when asked to.
        let has_own =
            points.allocator.is_some() && !mapped.elf.exports_any(|it| it == b"PyMem_Malloc");
        ensure!(!has_own && !points.traits.has_stripped_allocator, Refusal::StaticAllocator);
    }
    for (_, file) in files.iter().filter(|it| it.1.points.allocator.is_some()) {
        let mut own = code.iter().filter(|it| file.mapped.id.may_be_inode(it.inode));
        let offset = own.next().map(|it| it.file_offset);
        ensure!(own.all(|it| Some(it.file_offset) != offset), Refusal::SecondLibc);
    }
    Ok(())
}

/// A copy of a function's address on the heap stays as it is, and would no longer equal the slot's.
/// One in a global variable is replaced with the slot. Tells whether the file compares with such a one.
pub(super) fn comparisons(file: &Loaded, functions: &Functions) -> Result<bool> {
    const PART_BYTES: u64 = 16 << 20;
    let imports = file.elf().imports(|name| functions.first(name))?;
    let name_at = |slot: u64| match imports.get(&slot) {
        Some(&Import::Named(Some(definition), _)) => Some(&definition.name),
        _ => None,
    };
    // Only calls go through these.
    let lazy =
        file.elf().addresses_of(".got.plt").map_or(0..0, |(start, size)| start..start + size);
    let is_wanted = |&slot: &u64| name_at(slot).is_some() && !lazy.contains(&slot);
    let slots = Vec::from_iter(imports.keys().copied().filter(is_wanted));
    let search = Search { slots: &slots, is_slot: &|it| imports.contains_key(&it) };
    let mut found = Vec::new();
    for &segment in file.elf().segments.iter().filter(|_| !slots.is_empty()) {
        for offset in (0..segment.size).step_by(PART_BYTES as usize) {
            let size = (segment.size - offset).min(PART_BYTES + PAGE_BYTES);
            let code = file.elf().bytes(Section {
                file_offset: segment.file_offset + offset,
                vaddr: 0,
                size,
            })?;
            found.extend(search.find(&code, segment.vaddr.wrapping_add(offset)));
        }
    }
    if let Some(name) =
        found.iter().find(|it| it.1 == Compared::Anything).and_then(|it| name_at(it.0))
    {
        let function = String::from_utf8_lossy(name).into_owned();
        bail!(Refusal::ComparesAddress { file: file_name(&file.path), function });
    }
    Ok(!found.is_empty())
}

/// The ring needs more calls, and is never asked for under a filter. Gives the count of filters.
pub(super) fn seccomp(pid: u32, image: &Image, has_symbols_in_code: bool) -> Result<u32> {
    let filters = Filters::of(pid).map_err(|it| Refusal::UnreadableFilter(format!("{it:#}")))?;
    let call = |name, number, known: &[Option<u64>]| {
        let arguments = std::array::from_fn(|index| known.get(index).copied().flatten());
        Call { name, number, arguments }
    };
    let [read, write, run] =
        [libc::PROT_READ, libc::PROT_WRITE, libc::PROT_EXEC].map(|it| it as u64);
    let [code, total] = [image.code_bytes, image.total_bytes].map(u64::from);
    let map = |address, bytes, protection, flags, file, offset| {
        let known = [address, Some(bytes), Some(protection), Some(flags), file, Some(offset)];
        call("mmap", libc::SYS_mmap, &known)
    };
    let protect = |to| call("mprotect", libc::SYS_mprotect, &[None, Some(PAGE_BYTES), Some(to)]);
    let futex = |operation: i32| {
        call("futex", libc::SYS_futex, &[None, Some((operation | libc::FUTEX_PRIVATE_FLAG) as u64)])
    };
    let needed = [
        call("memfd_create", libc::SYS_memfd_create, &[None, Some(stub::MEMFD_FLAGS)]),
        map(Some(0), total, read | write, stub::ZEROS_FLAGS, Some(u64::MAX), 0),
        map(None, DATA_BYTES, read | write, stub::FILE_FLAGS, None, code),
        map(None, code, read | run, stub::FILE_FLAGS, None, 0),
        call("close", libc::SYS_close, &[]),
        call("getpid", libc::SYS_getpid, &[]),
        call("rt_sigprocmask", libc::SYS_rt_sigprocmask, &[Some(u64::MAX), None, Some(0), Some(8)]),
        futex(libc::FUTEX_WAKE_OP),
        futex(libc::FUTEX_WAKE),
        protect(read | write),
        protect(read),
    ];
    // If these only fail, later libraries are not seen, and the profile says so.
    let for_symbols = [protect(read | write | run), protect(read | run)];
    let optional = for_symbols.iter().filter(|_| has_symbols_in_code).map(|it| (it, true));
    for (call, may_fail) in needed.iter().map(|it| (it, false)).chain(optional) {
        let effect = match filters.outcome(call) {
            Outcome::Harms(effect) => effect,
            Outcome::Fails if !may_fail => "would fail",
            _ => continue,
        };
        bail!(Refusal::Filter { call: call.name, effect });
    }
    Ok(filters.count())
}
