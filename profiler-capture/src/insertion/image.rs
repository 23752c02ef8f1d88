//! The sampler's file, which memprofd writes into the memfd that the process has mapped.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use object::elf::R_X86_64_RELATIVE;
use object::read::elf::ElfFile64;
use object::{
    LittleEndian, Object, ObjectSegment, ObjectSymbol, ObjectSymbolTable, RelocationFlags,
    RelocationTarget,
};
use profiler_common::shim::ENTRY_BYTES;
use profiler_common::shim::insertion::{
    Body, DATA_BYTES, ENTRY_POINTS_SYMBOL, Function, QUICK_ENTRY_SYMBOLS,
};
use profiler_common::shim::specs::Role;
use profiler_profile::file::descriptor_path;

use crate::arch::PAGE_BYTES;
use crate::process::{self, Mapping};

/// Each of its parts lies at its own offset in the file.
pub(super) struct Image {
    elf: ElfFile64<'static, LittleEndian>,
    pub code_bytes: u32,
    pub total_bytes: u32,
}

impl Image {
    pub fn parse(bytes: &'static [u8]) -> Result<Self> {
        let elf = ElfFile64::parse(bytes)?;
        let data = elf.segments().last().context("the sampler has no segment")?;
        let total_bytes = (data.address() + data.size()).next_multiple_of(PAGE_BYTES) as u32;
        let code_bytes = data.address() as u32;
        Ok(Self { elf, code_bytes, total_bytes })
    }

    /// Gives each function its entry point in a sampler at `base`.
    pub fn with_entry_points(&self, base: u64, functions: &[Function]) -> Result<Vec<Function>> {
        let with_entry = |(index, &function): (usize, &Function)| {
            let (name, offset) = match (index, function.body, function.signature.role) {
                (0, Body::Malloc, _) | (1, _, Role::Free) => (QUICK_ENTRY_SYMBOLS[index], 0),
                _ => (ENTRY_POINTS_SYMBOL, (index * ENTRY_BYTES) as u64),
            };
            let symbol = self.elf.symbol_by_name(name).context("the sampler is stripped")?;
            Ok(Function { entry: base + symbol.address() + offset, ..function })
        };
        functions.iter().enumerate().map(with_entry).collect()
    }

    /// Does the loader's work. Every variable of the process but `variable` stays null.
    fn relocated(&self, base: u64, variable: (&str, u64)) -> Vec<u8> {
        let mut bytes = self.elf.data().to_vec();
        bytes.resize(bytes.len().max(self.code_bytes as usize + DATA_BYTES as usize), 0);
        let name_of =
            |index| self.elf.dynamic_symbol_table()?.symbol_by_index(index).ok()?.name().ok();
        for (offset, relocation) in self.elf.dynamic_relocations().into_iter().flatten() {
            let value = match (relocation.flags(), relocation.target()) {
                (RelocationFlags::Elf { r_type: R_X86_64_RELATIVE }, _) => {
                    base.wrapping_add_signed(relocation.addend())
                }
                (_, RelocationTarget::Symbol(it)) if name_of(it) == Some(variable.0) => variable.1,
                _ => 0,
            };
            bytes[offset as usize..][..8].copy_from_slice(&value.to_le_bytes());
        }
        bytes
    }

    /// Writes and seals the memfd of `code`, unless that has been done.
    pub fn fill(&self, pid: u32, code: &Mapping, variable: (&str, u64)) -> Result<()> {
        const OTHER: &str = "it has the sampler of another release of memprofd";
        ensure!(code.end - code.start == u64::from(self.code_bytes), OTHER);
        let named = process::open_path(&process::map_files_path(pid, code))?;
        // The process could have mapped any file there.
        let seals = process::memfd_seals(&named, Path::new(super::MAPPED_NAME))?;
        let bytes = self.relocated(code.start, variable);
        let mut options = File::options();
        options.read(true).write(true).custom_flags(libc::O_NONBLOCK);
        let file = options.open(descriptor_path(&named))?;
        if seals.contains(SealFlag::F_SEAL_SEAL) {
            let mut present = vec![0; bytes.len()];
            ensure!(file.read_exact_at(&mut present, 0).is_ok() && present == bytes, OTHER);
            return Ok(());
        }
        file.write_all_at(&bytes, 0)?;
        let all = SealFlag::F_SEAL_SHRINK
            | SealFlag::F_SEAL_GROW
            | SealFlag::F_SEAL_WRITE
            | SealFlag::F_SEAL_SEAL;
        fcntl(&file, FcntlArg::F_ADD_SEALS(all))?;
        Ok(())
    }
}
