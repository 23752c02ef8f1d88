//! Removes breakpoints from a copy that a process has made of its own probed code.
//!
//! The kernel recognizes a probe only in a mapping of the file itself, and sends `SIGTRAP` for a
//! breakpoint in a copy. This is the only place where memprofd writes into a process.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use profiler_capture::ProbedFile;
use profiler_capture::arch::ptrace::BREAKPOINT;
use profiler_capture::process::{self, Executable, Mapping};
use profiler_profile::elf::Section;

/// A breakpoint is ours if this many bytes on each side of it match the code around a probe.
const CONTEXT_BYTES: u64 = 32;

struct Memory {
    pid: u32,
    file: File,
    code: Vec<Mapping>,
}

/// If the trap at `address` came from a copy of one of our breakpoints, removes all of them from
/// that copy. Returns whether it did.
pub fn restore_at_trap(pid: u32, files: &[ProbedFile], address: u64) -> bool {
    let Some(memory) = Memory::open(pid) else { return false };
    files.iter().any(|file| {
        // Another thread's trap may have restored this one already.
        let offset = file.offsets.iter().find(|&&it| memory.original(file, it, address).is_some());
        offset.is_some_and(|&offset| memory.restore_all(file, address.wrapping_sub(offset)))
    })
}

/// If the executable is probed and a copy has replaced its code, removes the breakpoints from that
/// copy. Returns whether it did.
pub fn restore_in_place(pid: u32, files: &[ProbedFile], executable: &Executable) -> bool {
    let Some(file) = files.iter().find(|it| it.file.id == executable.file.id) else { return false };
    let Some(memory) = Memory::open(pid) else { return false };
    let copies = memory.code.iter().filter_map(|it| executable.code_replaced_by(it));
    copies.filter(|it| memory.restore_all(file, it.start.wrapping_sub(it.file_offset))).count() > 0
}

impl Memory {
    fn open(pid: u32) -> Option<Self> {
        let file = File::options().read(true).write(true).open(process::proc_path(pid, "mem"));
        Some(Self { pid, file: file.ok()?, code: process::executable_mappings(pid).ok()? })
    }

    /// `shift` is what to add to a file offset to get the address in the copy. Returns whether
    /// every write succeeded.
    fn restore_all(&self, probed: &ProbedFile, shift: u64) -> bool {
        let restore = |&offset: &u64| {
            let address = offset.wrapping_add(shift);
            self.original(probed, offset, address)
                .is_none_or(|byte| self.write(address, byte).is_some())
        };
        probed.offsets.iter().filter(|offset| !restore(offset)).count() == 0
    }

    fn write(&self, address: u64, byte: u8) -> Option<()> {
        // A tracer cannot write to a read-only shared mapping, so fall back on the file behind it.
        self.file.write_all_at(&[byte], address).ok().or_else(|| {
            let mapping = self.mapping_at(address)?;
            let entry = process::map_files_path(self.pid, mapping);
            let name = std::fs::read_link(&entry).ok()?;
            // Write only to anonymous files, since other processes may use any other file.
            let name = name.to_str()?.strip_suffix(" (deleted)")?;
            (name == "/dev/zero" || name.starts_with("/memfd:")).then_some(())?;
            let shared = File::options().write(true).open(entry).ok()?;
            shared.write_all_at(&[byte], mapping.file_offset + address - mapping.start).ok()
        })
    }

    fn mapping_at(&self, address: u64) -> Option<&Mapping> {
        self.code.iter().find(|it| (it.start..it.end).contains(&address))
    }

    /// The file's byte at `offset`, if `address` holds a copy of the code around it.
    fn original(&self, probed: &ProbedFile, offset: u64, address: u64) -> Option<u8> {
        let mapping = self.mapping_at(address)?;
        // In the file's own mapping, a breakpoint is the kernel's or a debugger's.
        if probed.file.id.may_be_inode(mapping.inode) {
            return None;
        }
        let elf = &probed.file.elf;
        let range_of = |it: &Section| it.file_offset..it.file_offset.saturating_add(it.size);
        let segment: Range<u64> =
            elf.segments.iter().map(range_of).find(|it| it.contains(&offset))?;
        let before = CONTEXT_BYTES.min(address - mapping.start).min(offset - segment.start);
        let size = before + CONTEXT_BYTES.min(mapping.end - address).min(segment.end - offset);

        let original = elf.bytes(Section { file_offset: offset - before, vaddr: 0, size }).ok()?;
        let mut copy = vec![0; original.len()];
        self.file.read_exact_at(&mut copy, address - before).ok()?;
        let is_alike =
            (offset - before..).zip(original.iter().zip(copy)).all(|(at, (&was, is))| {
                is == was || (is == BREAKPOINT && probed.offsets.contains(&at))
            });
        is_alike.then(|| original[before as usize]).filter(|&byte| byte != BREAKPOINT)
    }
}
