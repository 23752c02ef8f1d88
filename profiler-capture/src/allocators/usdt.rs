//! Finds USDT probes in `.note.stapsdt`, as `<sys/sdt.h>` writes them.

use std::cell::LazyCell;
use std::hash::BuildHasher;

use anyhow::{Context, Result, ensure};
use bytemuck::Zeroable;
use object::LittleEndian as LE;
use object::elf::FileHeader64;
use object::read::elf::NoteIterator;
use profiler_common::probe::{Operands, Signature, flag, role};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{ProbePoints, ProbeSite};
use crate::arch::placement::is_stepped;
use crate::arch::usdt::operand;
use crate::arch::{Hazards, MAX_INSTRUCTION_BYTES};
use profiler_profile::elf::ElfFile;
use profiler_profile::snapshot::Safeguard;

const NT_STAPSDT: u32 = 3;
const MAX_PROBES: usize = 256;

#[derive(Debug, PartialEq, Eq)]
pub struct Note {
    is_datadogs: bool,
    name: &'static str,
    role: u8,
    vaddr: u64,
    /// The semaphore's address, or 0 if there is none.
    semaphore: u64,
    operands: Option<Operands>,
}

pub(super) fn find(elf: &ElfFile, hazards: Hazards, points: &mut ProbePoints) -> Result<()> {
    let Some(section) = elf.section(".note.stapsdt") else { return Ok(()) };
    let variables = LazyCell::new(|| {
        let mut all = FxHashMap::default();
        let _unreadable =
            elf.for_each_symbol(|it| _ = all.insert(FxBuildHasher.hash_one(it.name), it.vaddr));
        all
    });
    let address_of = |name: &str| variables.get(&FxBuildHasher.hash_one(name.as_bytes())).copied();
    let may_be_mapped_again = LazyCell::new(|| is_library(elf) || can_exec(elf));
    let base = elf.section(".stapsdt.base").map(|section| section.vaddr);
    let mut notes = read_notes(&elf.bytes(section)?, base, address_of)?;
    // A file that has both providers would report each sample twice.
    if notes.iter().any(|it| it.name == "alloc" && !it.is_datadogs) {
        notes.retain(|it| !it.is_datadogs);
    }
    let has = |name| notes.iter().any(|it| it.name == name);
    let has_free = has("free");
    ensure!(has("alloc") || !has_free, "it has a probe for frees, and none for allocations");
    for Note { name, role, vaddr, semaphore, operands, .. } in notes {
        let role = if name == "alloc" && !has_free { role::SAMPLED_WITHOUT_FREE } else { role };
        let code = elf.code(vaddr, MAX_INSTRUCTION_BYTES).zip(elf.offset_of(vaddr));
        let (code, offset) = code.context("a USDT probe is not in the file's code")?;
        let semaphore = match semaphore {
            0 => 0,
            vaddr => elf.data_offset_of(vaddr).context("a semaphore is not in the file's data")?,
        };
        // If the file is mapped again while a link exists, the kernel raises the semaphore only
        // once, and perhaps in the wrong mapping. It later lowers the semaphore once for each
        // mapping of the probe, and then fails to remove the probe.
        let miscounts =
            semaphore != 0 && (elf.maps_twice(offset) || elf.maps_twice_as_data(semaphore));
        if !hazards.allows_usdt_probe(&code, offset)? || (miscounts && *may_be_mapped_again) {
            points.safeguards.push(Safeguard::UnsafeMarkers);
            points.usdt_probes.clear();
            return Ok(());
        }
        let signature = Signature { role, ..Signature::zeroed() };
        let flags = flag::USDT | if is_stepped(&code) { flag::STEPPED } else { 0 };
        let list = match name {
            "wider" => &mut points.wider,
            "narrower" => &mut points.narrower,
            "ring" => &mut points.ring_request,
            _ => &mut points.usdt_probes,
        };
        // The first note of an instruction wins, so the shim's `resize` hides a `free`.
        if list.iter().all(|known| known.file_offset != offset) {
            let site = ProbeSite::new(name, offset, signature, flags);
            list.push(ProbeSite { semaphore, operands, ..site });
        }
    }
    Ok(())
}

fn is_library(elf: &ElfFile) -> bool {
    elf.section(".dynamic").is_some() && elf.section(".interp").is_none()
}

/// Whether the file imports or defines one of the `exec` functions, and so may run itself again.
fn can_exec(elf: &ElfFile) -> bool {
    const SUFFIXES: [&[u8]; 8] = [b"l", b"le", b"lp", b"v", b"ve", b"veat", b"vp", b"vpe"];
    let is_exec = |name: &[u8]| name.strip_prefix(b"exec").is_some_and(|it| SUFFIXES.contains(&it));
    let mut is_found = false;
    let mut note = |name: &[u8]| is_found |= is_exec(name) || name == b"fexecve";
    elf.imports(&mut note).is_err() || elf.for_each_symbol(|it| note(it.name)).is_err() || is_found
}

/// Parses the notes of the USDT probes that memprofd knows. `base` is the address of
/// `.stapsdt.base`, which shows whether the file was relocated after linking.
pub fn read_notes(
    section: &[u8],
    base: Option<u64>,
    address_of: impl Fn(&str) -> Option<u64>,
) -> Result<Vec<Note>> {
    let mut found = Vec::new();
    for note in NoteIterator::<FileHeader64<LE>>::new(LE, 4, section)? {
        let note = note?;
        if note.name() != b"stapsdt" || note.n_type(LE) != NT_STAPSDT {
            continue;
        }
        let (addresses, texts) = note.desc().split_at_checked(24).context("a note is truncated")?;
        let [vaddr, linked_base, semaphore]: [u64; 3] = bytemuck::pod_read_unaligned(addresses);
        let mut texts = texts.split(|&byte| byte == 0).map(String::from_utf8_lossy);
        let [provider, name, arguments] = [(); 3].map(|()| texts.next().unwrap_or_default());
        let (name, role, needed) = match (&*provider, &*name) {
            ("otel_memory" | "ddheap", "alloc") => ("alloc", role::SAMPLED_ALLOCATION, 3),
            ("otel_memory" | "ddheap", "free") => ("free", role::SAMPLED_FREE, 1),
            ("memprofd", "resize") => ("resize", role::SAMPLED_RESIZE, 1),
            ("memprofd", "resized") => ("resized", role::SAMPLED_RESIZED, 3),
            ("memprofd", "unreported") => ("unreported", role::UNREPORTED_FREES, 0),
            ("memprofd", "wider") => ("wider", role::SEMAPHORE, 0),
            ("memprofd", "narrower") => ("narrower", role::SEMAPHORE, 0),
            ("memprofd", "ring") => ("ring", role::SEMAPHORE, 0),
            _ => continue,
        };
        // The linker has discarded the function that had this probe.
        if vaddr == 0 {
            continue;
        }
        ensure!(found.len() < MAX_PROBES, "it has more than {MAX_PROBES} USDT probes");
        let moved = base.map_or(0, |base| base.wrapping_sub(linked_base));
        let vaddr = vaddr.wrapping_add(moved);
        let (mut operands, mut words) = (Operands::zeroed(), arguments.split_whitespace());
        for slot in &mut operands[..needed] {
            let word = words
                .next()
                .with_context(|| format!("{provider}:{name} needs {needed} arguments"))?;
            *slot = operand(word, |symbol| Some(address_of(symbol)?.wrapping_sub(vaddr)))
                .with_context(|| format!("{provider}:{name} has the argument {word:?}"))?;
        }
        let semaphore = if semaphore == 0 { 0 } else { semaphore.wrapping_add(moved) };
        let operands = (needed > 0).then_some(operands);
        found.push(Note {
            is_datadogs: provider == "ddheap",
            name,
            role,
            vaddr,
            semaphore,
            operands,
        });
    }
    Ok(found)
}
