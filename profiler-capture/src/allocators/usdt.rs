//! Finds USDT markers in `.note.stapsdt`, as `<sys/sdt.h>` writes them.

use std::cell::LazyCell;
use std::hash::BuildHasher;

use anyhow::{Context, Result, bail, ensure};
use bytemuck::Zeroable;
use object::LittleEndian as LE;
use object::elf::FileHeader64;
use object::read::elf::NoteIterator;
use profiler_common::probe::{NO_ARGUMENT, Operand, Operands, Signature, flag, role};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::placement::is_stepped;
use super::{Hazards, ProbePoints, ProbeSite};
use profiler_profile::elf::ElfFile;
use profiler_profile::snapshot::Safeguard;

const NT_STAPSDT: u32 = 3;
const MAX_MARKERS: usize = 256;

/// The names of each word of the kernel's `struct pt_regs` that an operand can have.
const REGISTERS: [&str; 20] = [
    "r15",
    "r14",
    "r13",
    "r12",
    "rbp ebp bp bpl",
    "rbx ebx bx bl",
    "r11",
    "r10",
    "r9",
    "r8",
    "rax eax ax al",
    "rcx ecx cx cl",
    "rdx edx dx dl",
    "rsi esi si sil",
    "rdi edi di dil",
    "",
    "rip",
    "",
    "",
    "rsp esp sp spl",
];
const IP: u8 = 16;

#[derive(Debug, PartialEq, Eq)]
pub struct Note {
    name: &'static str,
    role: u8,
    vaddr: u64,
    /// 0 for none.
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
    let may_be_mapped_anew = LazyCell::new(|| is_library(elf) || can_exec(elf));
    let base = elf.section(".stapsdt.base").map(|section| section.vaddr);
    for note in read_notes(&elf.bytes(section)?, base, address_of)? {
        let Note { name, role, vaddr, semaphore, operands } = note;
        let code = elf.code(vaddr, 10).zip(elf.offset_of(vaddr));
        let (code, offset) = code.context("a marker is not in the file's code")?;
        let semaphore = match semaphore {
            0 => 0,
            vaddr => elf.data_offset_of(vaddr).context("a semaphore is not in the file's data")?,
        };
        // When the file is mapped anew under a live link, the kernel raises the semaphore once, and
        // perhaps in the wrong copy. It lowers it for each mapping of the probe, and then fails to
        // remove the probe.
        let miscounts =
            semaphore != 0 && (elf.maps_twice(offset) || elf.maps_twice_as_data(semaphore));
        if !can_probe_nop(&code, offset, hazards)? || (miscounts && *may_be_mapped_anew) {
            points.safeguards.push(Safeguard::UnsafeMarkers);
            points.usdt_probes.clear();
            return Ok(());
        }
        let signature = Signature { role, ..Signature::zeroed() };
        let flags = flag::USDT | if is_stepped(&code) { flag::STEPPED } else { 0 };
        let list = match name {
            "wider" => &mut points.wider,
            "narrower" => &mut points.narrower,
            _ => &mut points.usdt_probes,
        };
        if list.iter().all(|known| known.file_offset != offset) {
            list.push(ProbeSite {
                semaphore,
                operands,
                ..ProbeSite::new(name, offset, signature, flags)
            });
        }
    }
    let has = |name| points.usdt_probes.iter().any(|marker| marker.function == name);
    ensure!(
        has("alloc") == has("free"),
        "it has only one of otel_memory:alloc and otel_memory:free"
    );
    Ok(())
}

fn is_library(elf: &ElfFile) -> bool {
    elf.section(".dynamic").is_some() && elf.section(".interp").is_none()
}

/// Whether it imports or has one of the `exec` functions, and so may run itself again.
fn can_exec(elf: &ElfFile) -> bool {
    const NAMES: [&[u8]; 9] = [
        b"execl",
        b"execle",
        b"execlp",
        b"execv",
        b"execve",
        b"execveat",
        b"execvp",
        b"execvpe",
        b"fexecve",
    ];
    let mut is_found = false;
    let mut note = |name: &[u8]| is_found |= NAMES.contains(&name);
    elf.imports(&mut note).is_err() || elf.for_each_symbol(|it| note(it.name)).is_err() || is_found
}

fn can_probe_nop(code: &[u8], file_offset: u64, hazards: Hazards) -> Result<bool> {
    match code {
        [0x90, ..] => Ok(true),
        [0x0f, 0x1f, 0x44, 0, 0, ..] => Ok(!hazards.five_byte_nops),
        // No kernel takes one that crosses a page.
        [0x66, 0x2e, 0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0] => {
            Ok(!hazards.ten_byte_nops && file_offset % 4096 <= 4096 - 10)
        }
        // Anything else could be the middle of an instruction.
        _ => bail!("a marker is not at a nop"),
    }
}

/// The markers that memprofd knows. `base` is where `.stapsdt.base` is now.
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
        let (addresses, texts) = note.desc().split_at_checked(24).context("a note is cut short")?;
        let [vaddr, linked_base, semaphore]: [u64; 3] = bytemuck::pod_read_unaligned(addresses);
        let mut texts = texts.split(|&byte| byte == 0).map(String::from_utf8_lossy);
        let [provider, name, arguments] = [(); 3].map(|()| texts.next().unwrap_or_default());
        let (name, role, needed) = match (&*provider, &*name) {
            ("otel_memory", "alloc") => ("alloc", role::SAMPLED_ALLOCATION, 3),
            ("otel_memory", "free") => ("free", role::SAMPLED_FREE, 1),
            ("memprofd", "wider") => ("wider", role::SEMAPHORE, 0),
            ("memprofd", "narrower") => ("narrower", role::SEMAPHORE, 0),
            _ => continue,
        };
        // The linker has discarded its function.
        if vaddr == 0 {
            continue;
        }
        ensure!(found.len() < MAX_MARKERS, "it has more than {MAX_MARKERS} markers");
        let moved = base.map_or(0, |base| base.wrapping_sub(linked_base));
        let vaddr = vaddr.wrapping_add(moved);
        let (mut operands, mut words) = (Operands::zeroed(), arguments.split_whitespace());
        for slot in &mut operands[..needed] {
            let word = words
                .next()
                .with_context(|| format!("otel_memory:{name} needs {needed} arguments"))?;
            *slot = operand(word, |symbol| Some(address_of(symbol)?.wrapping_sub(vaddr)))
                .with_context(|| format!("otel_memory:{name} has the argument {word:?}"))?;
        }
        let semaphore = if semaphore == 0 { 0 } else { semaphore.wrapping_add(moved) };
        found.push(Note {
            name,
            role,
            vaddr,
            semaphore,
            operands: (needed > 0).then_some(operands),
        });
    }
    Ok(found)
}

/// Reads `SIZE@OPERAND` in AT&T syntax. `distance_to` is from the marker to a symbol.
fn operand(text: &str, distance_to: impl Fn(&str) -> Option<u64>) -> Result<Operand> {
    let (size, text) = text.split_once('@').unwrap_or(("8", text));
    let bytes = size.parse::<i32>()?.unsigned_abs();
    ensure!([1, 2, 4, 8].contains(&bytes), "its size is not 1, 2, 4 or 8");
    let plain = Operand { base: NO_ARGUMENT, index: NO_ARGUMENT, bytes, ..Operand::zeroed() };
    if let Some(constant) = text.strip_prefix('$') {
        return Ok(Operand { displacement: number(constant).context("it is no number")?, ..plain });
    }
    if text.starts_with('%') {
        return Ok(Operand { base: register(text)?, ..plain });
    }

    let (terms, registers) = text.trim_end_matches(')').split_once('(').unwrap_or((text, ""));
    let mut registers = registers.split(',');
    let [base, index, scale] = [(); 3].map(|()| registers.next().unwrap_or_default());
    let (base, index) = (register(base)?, register(index)?);
    let scale = if scale.is_empty() { 1 } else { scale.parse()? };
    let mut operand = Operand { base, index, scale, is_memory: 1, ..plain };
    let (numbers, symbols): (Vec<_>, Vec<_>) =
        terms.split('+').filter(|it| !it.is_empty()).partition(|it| number(it).is_some());
    operand.displacement = numbers.into_iter().filter_map(number).fold(0, i64::wrapping_add);
    match (&symbols[..], base) {
        ([], base) if base != IP => {}
        ([symbol], IP | NO_ARGUMENT) => {
            let distance = distance_to(symbol).context("the file's symbols lack it")?;
            (operand.base, operand.displacement) =
                (IP, operand.displacement.wrapping_add_unsigned(distance));
        }
        _ => bail!("its form is not known"),
    }
    Ok(operand)
}

fn number(text: &str) -> Option<i64> {
    let (digits, radix) =
        if text.contains("0x") { (text.replacen("0x", "", 1), 16) } else { (text.into(), 10) };
    Some(i128::from_str_radix(&digits, radix).ok()? as i64)
}

fn register(text: &str) -> Result<u8> {
    let Some(name) = text.strip_prefix('%').filter(|name| !name.is_empty()) else {
        ensure!(text.is_empty(), "{text:?} is no register");
        return Ok(NO_ARGUMENT);
    };
    let is_numbered = name.contains(|c: char| c.is_ascii_digit());
    let name = if is_numbered { name.trim_end_matches(['d', 'w', 'b']) } else { name };
    let word = REGISTERS.iter().position(|names| names.split(' ').any(|known| known == name));
    Ok(word.with_context(|| format!("the register {text:?} is not known"))? as u8)
}

#[cfg(test)]
mod tests {
    use super::*;

    const NO: u8 = NO_ARGUMENT;

    fn read(text: &str) -> Option<(u32, u8, i64, u8, u8, u8)> {
        let it = operand(text, |symbol| (symbol == "weight").then_some(1000)).ok()?;
        Some((it.bytes, it.is_memory, it.displacement, it.base, it.index, it.scale))
    }

    #[test]
    fn the_forms_that_compilers_write_are_read() {
        assert_eq!(read("8@%rdi"), Some((8, 0, 0, 14, NO, 0)));
        assert_eq!(read("-4@%r12d"), Some((4, 0, 0, 3, NO, 0)));
        assert_eq!(read("8@$0x80000"), Some((8, 0, 524_288, NO, NO, 0)));
        assert_eq!(read("8@-24(%rbp)"), Some((8, 1, -24, 4, NO, 1)));
        assert_eq!(read("2@(%rax,%rdx,8)"), Some((2, 1, 0, 10, 12, 8)));
        assert_eq!(read("8@8+weight(%rip)"), Some((8, 1, 1008, IP, NO, 1)));
        assert_eq!(read("8@weight(,%rax,8)"), Some((8, 1, 1000, IP, 10, 8)));
    }

    #[test]
    fn a_long_nop_is_probed_only_where_the_kernel_does_that_safely() {
        let five = &[0x0f, 0x1f, 0x44, 0, 0, 0xc3][..];
        let ten = &[0x66, 0x2e, 0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0][..];
        let bad = Hazards { five_byte_nops: true, ten_byte_nops: true, ..Hazards::default() };
        let verdicts = |offset, hazards| {
            [&[0x90][..], five, ten].map(|code| can_probe_nop(code, offset, hazards).unwrap())
        };
        assert_eq!(verdicts(0, Hazards::default()), [true, true, true]);
        assert_eq!(verdicts(4090, Hazards::default()), [true, true, false]);
        assert_eq!(verdicts(0, bad), [true, false, false]);
        assert!(can_probe_nop(&[0xc3], 0, bad).is_err());
    }

    #[test]
    fn what_would_be_misread_is_refused() {
        for text in ["1@%ah", "8@%xmm0", "3@%rax", "8@%fs:8", "8@other(%rip)", "8@8(%rip)", "8@$x"]
        {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
