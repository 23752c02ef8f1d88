//! Leads some calls of the allocator through the [stub](crate::arch::stub).
//!
//! A thread could see half of an address that is written from outside, and jump to nowhere. So a
//! slot is changed in one byte only, which makes it point into the padding next to its function.

use std::ops::Range;

use anyhow::{Context, Result};
use profiler_profile::elf::{Import, Section};

use super::functions::Functions;
use super::image::Image;
use super::loader::Loaded;
use super::memory::Memory;
use super::refusal::Refusal;
use crate::arch::stub::{self, JUMP_BYTES};
use crate::arch::{PAGE_BYTES, padding};
use crate::process::{self, Mapping};

/// A program that allocates calls one of these. One that installs a seccomp filter calls one of the
/// last two first, so the sampler's calls come before that filter, however long it has been idle.
const TRIGGERS: &str = "malloc free calloc realloc posix_memalign aligned_alloc _Znwm _ZdlPv _ZdlPvm \
    mallocx sdallocx mi_malloc mi_free tc_malloc tc_free je_malloc je_free prctl syscall";

/// The addresses that differ in the lowest byte alone.
const REACH: u64 = 256;
/// Code is decoded from the start of a function that is at most this far before the trigger.
const MAX_DECODED_BYTES: u64 = 64 << 10;

pub(super) struct Trigger {
    pub target: u64,
    /// Calling this does the same.
    pub padding: u64,
}

pub(super) struct Bootstrap {
    /// The address of the stub's state word.
    pub state: u64,
    pub triggers: Vec<Trigger>,
    /// No thread runs any of this until a slot is changed.
    code: Vec<(u64, Vec<u8>)>,
}

/// The plan depends only on the files and their addresses. So a later memprofd finds what an earlier
/// one has written, and writes the same again.
impl Bootstrap {
    pub fn plan(
        pid: u32,
        memory: &Memory,
        files: &[Loaded],
        functions: &Functions,
        image: &Image,
        main_stack_top: u64,
    ) -> Result<Self> {
        let mappings = process::all_mappings(pid)?;
        // The kernel leaves the last word of the main stack unused.
        let stack = mappings.iter().find(|it| it.contains(main_stack_top));
        let state = stack.context(Refusal::NoRoom)?.end - 8;
        let mut room = Room { memory, files, mappings: &mappings, taken: Vec::new() };
        let code = stub::stub(state, image.code_bytes, image.total_bytes);
        let stub = room.place_in_slack(code.len() as u64, |_| Some(code.clone()));
        let stub = stub.context(Refusal::NoRoom)?;

        let mut triggers = Vec::new();
        for (index, file) in files.iter().enumerate() {
            let named =
                functions.definitions.iter().filter(|it| it.file == index && is_trigger(&it.name));
            let mut targets = Vec::from_iter(named.map(|it| it.target));
            targets.sort_unstable();
            targets.dedup();
            let entries =
                |start| stub::entries(start, stub, &targets).filter(|_| !targets.is_empty());
            let Some(start) = room.place_in_slack(stub::entries_bytes(targets.len()), entries)
            else {
                continue;
            };
            for (index, &target) in targets.iter().enumerate() {
                let padding = room.place_jump(file, target, stub::entry(start, index));
                triggers.extend(padding.map(|padding| Trigger { target, padding }));
            }
        }
        anyhow::ensure!(!triggers.is_empty(), Refusal::NoRoom);
        Ok(Self { state, triggers, code: room.taken })
    }

    pub fn write_code(&self, memory: &Memory) -> Result<()> {
        self.code.iter().try_for_each(|(address, code)| memory.write(*address, code))
    }

    fn diversion(&self, memory: &Memory, address: u64, bias: u64) -> Option<Diversion> {
        let old = memory.word(address).ok()?;
        let trigger = self.triggers.iter().find(|it| it.target == old.wrapping_add(bias))?;
        Some(Diversion { address, old, byte: trigger.padding as u8 })
    }

    /// These have the loader lead the slots there that it has yet to bind.
    pub fn of_symbols(
        &self,
        memory: &Memory,
        files: &[Loaded],
        functions: &Functions,
    ) -> Vec<Diversion> {
        // An allocator's calls to itself would be bound too.
        let others =
            functions.definitions.iter().filter(|it| !functions.allocators.contains(&it.file));
        others.filter_map(|it| self.diversion(memory, it.symbol, files[it.file].bias)).collect()
    }

    pub fn of_slots(&self, memory: &Memory, file: &Loaded) -> Vec<Diversion> {
        let imports = file.elf().imports(is_trigger).unwrap_or_default().into_iter();
        let slots = imports.filter(|it| matches!(it.1, Import::Named(true, _)));
        slots.filter_map(|(vaddr, _)| self.diversion(memory, file.address(vaddr), 0)).collect()
    }
}

fn is_trigger(name: &[u8]) -> bool {
    TRIGGERS.split(' ').any(|it| it.as_bytes() == name)
}

/// A word that leads to a trigger, and the lowest byte that makes it lead to the stub.
pub(super) struct Diversion {
    address: u64,
    old: u64,
    byte: u8,
}

impl Diversion {
    /// The sampler must not be replacing words yet.
    pub fn write(&self, memory: &Memory) -> Result<()> {
        // Its file may have been unloaded since.
        match memory.word(self.address).ok() == Some(self.old) {
            true => memory.write(self.address, &[self.byte]),
            false => Ok(()),
        }
    }
}

/// The executable bytes of the process that nothing uses.
struct Room<'a> {
    memory: &'a Memory,
    files: &'a [Loaded],
    mappings: &'a [Mapping],
    taken: Vec<(u64, Vec<u8>)>,
}

impl Room<'_> {
    /// Another tool may have put its code there, or the program may have replaced the file's.
    fn is_free(&self, file: &Loaded, address: u64, code: &[u8]) -> bool {
        let end = address + code.len() as u64;
        let holds_it = |it: &&Mapping| {
            it.start <= address && end <= it.end && file.file.mapped.id.may_be_inode(it.inode)
        };
        let in_file = self.mappings.iter().find(holds_it).and_then(|mapping| {
            let file_offset = mapping.file_offset + (address - mapping.start);
            file.elf().bytes(Section { file_offset, vaddr: 0, size: code.len() as u64 }).ok()
        });
        let overlaps =
            |(start, taken): &(u64, Vec<u8>)| *start < end && address < start + taken.len() as u64;
        let present = self.memory.read(address, code.len()).ok();
        in_file.is_some()
            && !self.taken.iter().any(overlaps)
            && (present == in_file || present.as_deref() == Some(code))
    }

    /// The slack is the rest of the last page of a file's code.
    fn place_in_slack(
        &mut self,
        bytes: u64,
        code_at: impl Fn(u64) -> Option<Vec<u8>>,
    ) -> Option<u64> {
        for file in self.files {
            for segment in &file.elf().segments {
                let start = file.address(segment.vaddr.wrapping_add(segment.size));
                let slack = start..start.checked_next_multiple_of(PAGE_BYTES)?;
                let ends = self.taken.iter().map(|(start, code)| start + code.len() as u64);
                let address =
                    ends.filter(|&it| slack.start <= it && it <= slack.end).fold(start, u64::max);
                let code = code_at(address).filter(|_| address + bytes <= slack.end);
                if let Some(code) = code.filter(|it| self.is_free(file, address, it)) {
                    self.taken.push((address, code));
                    return Some(address);
                }
            }
        }
        None
    }

    /// Gives the address of a jump to `entry` that is within reach of `target`. Where the padding is
    /// too short for that, it takes two jumps.
    fn place_jump(&mut self, file: &Loaded, target: u64, entry: u64) -> Option<u64> {
        let all = padding_around(file, target);
        let fits = |room: &Range<u64>, code: Option<Vec<u8>>| {
            let fits = |it: &Vec<u8>| room.start + it.len() as u64 <= room.end;
            Some((room.start, code.filter(|it| fits(it) && self.is_free(file, room.start, it))?))
        };
        let long = |room: &Range<u64>| fits(room, stub::jump(room.start, entry));
        let near = || all.iter().filter(|it| it.start / REACH == target / REACH);
        let in_two = |first: &Range<u64>| {
            all.iter().filter(|it| it.end - it.start >= JUMP_BYTES && *it != first).find_map(
                |second| {
                    Some(vec![
                        fits(first, stub::short_jump(first.start, second.start))?,
                        long(second)?,
                    ])
                },
            )
        };
        let jumps = near().find_map(long).map(|it| vec![it]).or_else(|| near().find_map(in_two))?;
        let address = jumps[0].0;
        self.taken.extend(jumps);
        Some(address)
    }
}

fn padding_around(file: &Loaded, target: u64) -> Vec<Range<u64>> {
    let vaddr = target.wrapping_sub(file.bias);
    let (first, end) = ((vaddr / REACH * REACH).saturating_sub(REACH / 2), vaddr + 2 * REACH);
    let table = file.file.mapped.unwind_table();
    // musl has no unwind information, and its exports tell where functions begin.
    let exported = file.exports().into_iter().filter(|it| it.is_function).map(|it| it.vaddr);
    let starts = exported.chain(table.function(first).map(|it| it.start));
    let start = starts.filter(|&it| it <= first && first - it < MAX_DECODED_BYTES).max();
    // A jump from the rest of the last function would show that some filler is in use.
    let end = table.function(end).map_or(end, |it| it.end.min(end + MAX_DECODED_BYTES));
    let from = |start: u64| {
        let code = file.elf().code(start, end - start)?;
        Some(padding::find(&code, file.address(start), target)).filter(|it| !it.is_empty())
    };
    start.and_then(from).or_else(|| from(vaddr)).unwrap_or_default()
}
