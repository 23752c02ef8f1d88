//! The few parts of an ELF file that probing and unwinding need.
//!
//! The file is read, never mapped: its owner could truncate it and kill us with `SIGBUS`.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Result, ensure};
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym};
use object::{LittleEndian as LE, ReadCache};

use super::files::descriptor_path;
use crate::snapshot::Segment;

/// No table that is larger than this is read.
const LARGEST_TABLE: u64 = 256 << 20;

/// A part of the file.
pub type Section = Segment;

pub struct ElfFile {
    pub file: Arc<File>,
    pub build_id: Vec<u8>,
    /// The executable segments.
    pub segments: Vec<Segment>,
    pub eh_frame: Option<Section>,
}

/// A function that the file defines.
pub struct Function<'a> {
    pub name: &'a [u8],
    pub code: Section,
}

impl ElfFile {
    pub fn read(file: File) -> Result<Self> {
        let data = &ReadCache::new(&file);
        let header = FileHeader64::<LE>::parse(data)?;
        ensure!(header.e_machine(LE) == elf::EM_X86_64, "it is not x86-64 code");

        let (mut build_id, mut segments) = (Vec::new(), Vec::new());
        for program in header.program_headers(LE, data)? {
            let part = Segment {
                file_offset: program.p_offset(LE),
                vaddr: program.p_vaddr(LE),
                size: program.p_memsz(LE),
            };
            match program.p_type(LE) {
                elf::PT_LOAD if program.p_flags(LE) & elf::PF_X != 0 => segments.push(part),
                elf::PT_NOTE if program.p_filesz(LE) <= LARGEST_TABLE => {
                    let notes = program.notes(LE, data).ok().flatten().into_iter().flatten();
                    for note in notes.map_while(Result::ok) {
                        if note.name() == b"GNU" && note.n_type(LE) == elf::NT_GNU_BUILD_ID {
                            build_id = note.desc().to_vec();
                        }
                    }
                }
                _ => {}
            }
        }
        // The loader ignores section headers, so a file with damaged ones still runs.
        let eh_frame = header.sections(LE, data).ok().and_then(|sections| {
            let (_, section) = sections.section_by_name(LE, b".eh_frame")?;
            let (file_offset, size) = section.file_range(LE)?;
            Some(Section { file_offset, vaddr: section.sh_addr(LE), size })
        });
        Ok(Self { file: Arc::new(file), build_id, segments, eh_frame })
    }

    pub fn bytes(&self, section: Section) -> Result<Vec<u8>> {
        ensure!(section.size <= LARGEST_TABLE, "a table of {} bytes is too large", section.size);
        let mut bytes = vec![0; section.size as usize];
        self.file.read_exact_at(&mut bytes, section.file_offset)?;
        Ok(bytes)
    }

    /// Visits the functions of both symbol tables.
    pub fn for_each_function(&self, mut visit: impl FnMut(Function<'_>)) -> Result<()> {
        // Opened again, because the reader moves the file's position.
        let data = &ReadCache::new(File::open(descriptor_path(&self.file))?);
        let sections = FileHeader64::<LE>::parse(data)?.sections(LE, data)?;
        let contents = |section: &elf::SectionHeader64<LE>| {
            let (file_offset, size) = section.file_range(LE).unwrap_or_default();
            self.bytes(Section { file_offset, vaddr: 0, size })
        };
        for kind in [elf::SHT_DYNSYM, elf::SHT_SYMTAB] {
            let Some(table) = sections.iter().find(|section| section.sh_type(LE) == kind) else {
                continue;
            };
            ensure!(table.sh_size(LE) <= LARGEST_TABLE, "its symbol table is too large");
            let names = contents(sections.section(table.link(LE))?)?;
            let names = object::StringTable::new(names.as_slice(), 0, names.len() as u64);
            for symbol in table.data_as_array::<elf::Sym64<LE>, _>(LE, data)? {
                if symbol.st_type() != elf::STT_FUNC || symbol.is_undefined(LE) {
                    continue;
                }
                let (vaddr, size) = (symbol.st_value(LE), symbol.st_size(LE));
                if let (Ok(name), Some(file_offset)) =
                    (symbol.name(LE, names), self.offset_of(vaddr))
                {
                    visit(Function { name, code: Section { file_offset, vaddr, size } });
                }
            }
        }
        Ok(())
    }

    /// Where the file holds the code at `vaddr`.
    pub fn offset_of(&self, vaddr: u64) -> Option<u64> {
        self.segments.iter().find_map(|segment| {
            let inside = vaddr.checked_sub(segment.vaddr)?;
            (inside < segment.size).then(|| segment.file_offset.wrapping_add(inside))
        })
    }
}
