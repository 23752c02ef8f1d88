//! The few parts of an ELF file that probing and unwinding need.
//!
//! The file is read, never mapped: its owner could truncate it and kill us with `SIGBUS`.

use std::ffi::CStr;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, SectionTable, Sym};
use object::{LittleEndian as LE, ReadCache, ReadRef};
use rustc_hash::FxHashMap;

use crate::arch::{self, PAGE_BYTES};
use crate::file::reopen;
use crate::snapshot::Segment;

/// Larger tables are not read.
const MAX_TABLE: u64 = 256 << 20;

/// Linkers emit only a few dozen segments and sections.
const MAX_SEGMENTS: usize = 256;
const MAX_SECTIONS: usize = 4096;

const MAX_NOTES: u64 = 64 << 10;
const MAX_BUILD_ID: usize = 64;

/// No symbol that we look for is longer than this.
const MAX_NAME: usize = 1024;

/// A part of the file.
pub type Section = Segment;

pub struct ElfFile {
    pub file: Arc<File>,
    pub build_id: Vec<u8>,
    /// The executable segments.
    pub segments: Vec<Segment>,
    /// The writable segments.
    pub writable: Vec<Segment>,
    /// The address of the dynamic section.
    pub dynamic: Option<u64>,
    /// The writable segments, without their zero-filled tails.
    data_segments: Vec<Segment>,
    /// All loaded segments, without their zero-filled tails.
    loaded: Vec<Segment>,
    pub eh_frame: Option<Section>,
}

/// A function, a variable or a label that the file defines.
pub struct Symbol<'a> {
    pub name: &'a [u8],
    pub vaddr: u64,
    pub size: u64,
    /// False for an IFUNC, whose address is that of its resolver.
    pub is_function: bool,
    pub linkage: Linkage,
}

/// A definition in the dynamic symbol table.
pub struct Export {
    pub name: Vec<u8>,
    pub vaddr: u64,
    pub size: u64,
    /// False for an IFUNC.
    pub is_function: bool,
    /// Where the table has its `vaddr`.
    pub value_vaddr: u64,
}

/// How far a symbol is visible, from the narrowest to the widest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Linkage {
    /// In one source file. lld also lists a symbol so that a version script has hidden.
    Static,
    /// It is local, but may have been global before the link.
    Local,
    Global,
    /// It is in the dynamic symbol table.
    Exported,
}

/// A GOT slot, which the dynamic loader fills with an address.
pub enum Import<T> {
    /// The slot of a symbol: the caller's class for its name, and its address if this file defines
    /// it.
    Named(T, Option<u64>),
    /// The slot of an IFUNC, with the address of its resolver.
    Resolved(u64),
}

type Header = FileHeader64<LE>;

impl ElfFile {
    pub fn read(file: File) -> Result<Self> {
        let data = &ReadCache::new(&file);
        let header = Header::parse(data)?;
        ensure!(header.e_machine(LE) == arch::ELF_MACHINE, "it is not {} code", arch::NAME);
        ensure!(header.phnum(LE, data)? <= MAX_SEGMENTS, "it has over {MAX_SEGMENTS} segments");

        let (mut build_id, mut segments, mut data_segments) = (vec![], vec![], vec![]);
        let (mut loaded, mut writable, mut dynamic) = (Vec::new(), Vec::new(), None);
        for program in header.program_headers(LE, data)? {
            let part = Segment {
                file_offset: program.p_offset(LE),
                vaddr: program.p_vaddr(LE),
                size: program.p_memsz(LE),
            };
            let in_file = Segment { size: program.p_filesz(LE), ..part };
            if program.p_type(LE) == elf::PT_LOAD {
                loaded.push(in_file);
            }
            match program.p_type(LE) {
                elf::PT_LOAD if program.p_flags(LE) & elf::PF_X != 0 => segments.push(part),
                elf::PT_LOAD if program.p_flags(LE) & elf::PF_W != 0 => {
                    data_segments.push(in_file);
                    writable.push(part);
                }
                elf::PT_DYNAMIC => dynamic = Some(part.vaddr),
                elf::PT_NOTE if in_file.size <= MAX_NOTES => {
                    let notes = program.notes(LE, data).ok().flatten().into_iter().flatten();
                    for note in notes.map_while(Result::ok) {
                        if note.name() == b"GNU"
                            && note.n_type(LE) == elf::NT_GNU_BUILD_ID
                            && note.desc().len() <= MAX_BUILD_ID
                        {
                            build_id = note.desc().to_vec();
                        }
                    }
                }
                _ => {}
            }
        }
        // The loader ignores section headers, so a file with damaged ones still runs.
        let eh_frame = find_section(data, ".eh_frame");
        Ok(Self {
            file: Arc::new(file),
            build_id,
            segments,
            writable,
            dynamic,
            data_segments,
            loaded,
            eh_frame,
        })
    }

    /// Opens a program or shared object that the user gave.
    pub fn open_linked(path: &Path) -> Result<Self> {
        ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
        let elf = Self::read(File::open(path)?).context(format!(
            "it is no {} ELF file; for a script, name its interpreter",
            arch::NAME
        ))?;
        ensure!(!elf.segments.is_empty(), "it is not a linked program or shared object");
        Ok(elf)
    }

    /// Opens the file again, because a reader moves the file position.
    fn reader(&self) -> Result<ReadCache<File>> {
        Ok(ReadCache::new(reopen(&self.file)?))
    }

    pub fn section(&self, name: &str) -> Option<Section> {
        find_section(&self.reader().ok()?, name)
    }

    /// The address and the size of a section, whose contents a debug file need not have.
    pub fn addresses_of(&self, name: &str) -> Option<(u64, u64)> {
        let data = &self.reader().ok()?;
        let (_, section) = sections(data).ok()?.section_by_name(LE, name.as_bytes())?;
        Some((section.sh_addr(LE), section.sh_size(LE)))
    }

    pub fn bytes(&self, section: Section) -> Result<Vec<u8>> {
        ensure!(section.size <= MAX_TABLE, "a table of {} bytes is too large", section.size);
        let mut bytes = vec![0; section.size as usize];
        self.file.read_exact_at(&mut bytes, section.file_offset)?;
        Ok(bytes)
    }

    /// Reads up to `max_bytes` of code, starting at `vaddr`.
    pub fn code(&self, vaddr: u64, max_bytes: u64) -> Option<Vec<u8>> {
        let (file_offset, left) = locate(&self.segments, vaddr)?;
        self.bytes(Section { file_offset, vaddr, size: left.min(max_bytes) }).ok()
    }

    /// Reads what the file has for a loaded segment at `vaddr`.
    pub fn read_at(&self, vaddr: u64, into: &mut [u8]) -> Option<()> {
        let (file_offset, _) =
            locate(&self.loaded, vaddr).filter(|it| it.1 >= into.len() as u64)?;
        self.file.read_exact_at(into, file_offset).ok()
    }

    /// Visits the definitions in both symbol tables.
    pub fn for_each_symbol(&self, mut visit: impl FnMut(Symbol<'_>)) -> Result<()> {
        [elf::SHT_DYNSYM, elf::SHT_SYMTAB].into_iter().try_for_each(|kind| {
            // GNU ld lists the symbols that it has made local under a file without a name.
            let mut is_in_source_file = false;
            self.visit_table(kind, |name, symbol| {
                if symbol.st_type() == elf::STT_FILE {
                    is_in_source_file = !name.is_empty();
                }
                let linkage = match (symbol.st_bind(), symbol.st_visibility()) {
                    (elf::STB_LOCAL, elf::STV_DEFAULT) if is_in_source_file => Linkage::Static,
                    (elf::STB_LOCAL, _) => Linkage::Local,
                    _ if kind == elf::SHT_DYNSYM => Linkage::Exported,
                    _ => Linkage::Global,
                };
                let is_function = symbol.st_type() == elf::STT_FUNC;
                let is_wanted = is_function
                    || [elf::STT_OBJECT, elf::STT_GNU_IFUNC, elf::STT_NOTYPE]
                        .contains(&symbol.st_type());
                if is_wanted && !symbol.is_undefined(LE) {
                    let (vaddr, size) = (symbol.st_value(LE), symbol.st_size(LE));
                    visit(Symbol { name, vaddr, size, is_function, linkage });
                }
            })
        })
    }

    /// Whether the dynamic symbol table defines a name that `is_wanted` accepts.
    pub fn exports_any(&self, is_wanted: impl Fn(&[u8]) -> bool) -> bool {
        let mut is_found = false;
        let visit = |name: &[u8], symbol: &elf::Sym64<LE>| {
            is_found |= !symbol.is_undefined(LE) && is_wanted(name);
        };
        self.visit_table(elf::SHT_DYNSYM, visit).is_ok() && is_found
    }

    pub fn exports(&self) -> Result<Vec<Export>> {
        let table = self.section(".dynsym").map_or(0, |it| it.vaddr);
        let (mut all, mut value_vaddr) = (Vec::new(), table.wrapping_add(8));
        self.visit_table(elf::SHT_DYNSYM, |name, symbol| {
            let (vaddr, size) = (symbol.st_value(LE), symbol.st_size(LE));
            let is_function = symbol.st_type() == elf::STT_FUNC;
            if table != 0 && !symbol.is_undefined(LE) {
                all.push(Export { name: name.to_vec(), vaddr, size, is_function, value_vaddr });
            }
            value_vaddr = value_vaddr.wrapping_add(size_of_val(symbol) as u64);
        })?;
        Ok(all)
    }

    /// The file's GOT slots, keyed by their addresses.
    pub fn imports<T: Copy>(
        &self,
        mut classify: impl FnMut(&[u8]) -> T,
    ) -> Result<FxHashMap<u64, Import<T>>> {
        let mut symbols = Vec::new();
        self.visit_table(elf::SHT_DYNSYM, |name, symbol| {
            let is_own = symbol.st_type() == elf::STT_FUNC && !symbol.is_undefined(LE);
            symbols.push((classify(name), is_own.then(|| symbol.st_value(LE))));
        })?;
        let mut imports = FxHashMap::default();
        for table in [".rela.plt", ".rela.dyn"].into_iter().filter_map(|name| self.section(name)) {
            for entry in self.bytes(table)?.chunks_exact(24) {
                let [word, info, addend]: [u64; 3] = bytemuck::pod_read_unaligned(entry);
                let import = match (info as u32, symbols.get((info >> 32) as usize)) {
                    (arch::RELOC_IRELATIVE, _) => Import::Resolved(addend),
                    (arch::RELOC_JUMP_SLOT | arch::RELOC_GLOB_DAT, Some(&(class, own))) => {
                        Import::Named(class, own)
                    }
                    _ => continue,
                };
                imports.insert(word, import);
            }
        }
        Ok(imports)
    }

    fn visit_table(&self, kind: u32, mut visit: impl FnMut(&[u8], &elf::Sym64<LE>)) -> Result<()> {
        let data = &self.reader()?;
        let sections = sections(data)?;
        let Some(table) = sections.iter().find(|section| section.sh_type(LE) == kind) else {
            return Ok(());
        };
        ensure!(table.sh_size(LE) <= MAX_TABLE, "its symbol table is too large");
        let (file_offset, size) =
            sections.section(table.link(LE))?.file_range(LE).unwrap_or_default();
        let names = self.bytes(Section { file_offset, vaddr: 0, size })?;
        for symbol in table.data_as_array::<elf::Sym64<LE>, _>(LE, data)? {
            visit(name_at(&names, symbol.st_name(LE).into()).unwrap_or_default(), symbol);
        }
        Ok(())
    }

    /// For each tag, such as `DT_NEEDED`, the names in its dynamic section that have it.
    pub fn dynamic_names<const N: usize>(&self, tags: [i64; N]) -> [Vec<String>; N] {
        let read = |name| self.section(name).and_then(|it| self.bytes(it).ok()).unwrap_or_default();
        let (entries, names) = (read(".dynamic"), read(".dynstr"));
        let entries = entries.chunks_exact(16).map(bytemuck::pod_read_unaligned::<[u64; 2]>);
        let name = |[_, at]: [u64; 2]| Some(String::from_utf8_lossy(name_at(&names, at)?).into());
        tags.map(|tag| {
            let tagged = entries.clone().filter(|it| it[0] == tag as u64);
            tagged.take(MAX_SECTIONS).filter_map(name).collect()
        })
    }

    /// Whether several segments map the page of this file offset.
    pub fn maps_twice(&self, offset: u64) -> bool {
        segments_with_page_of(&self.loaded, offset) > 1
    }

    /// Whether several writable segments map the page of this file offset.
    pub fn maps_twice_as_data(&self, offset: u64) -> bool {
        segments_with_page_of(&self.data_segments, offset) > 1
    }

    /// The file offset of the code at `vaddr`.
    pub fn offset_of(&self, vaddr: u64) -> Option<u64> {
        Some(locate(&self.segments, vaddr)?.0)
    }

    /// The file offset of the initial value of the variable at `vaddr`.
    pub fn data_offset_of(&self, vaddr: u64) -> Option<u64> {
        Some(locate(&self.data_segments, vaddr)?.0)
    }
}

fn segments_with_page_of(segments: &[Segment], offset: u64) -> usize {
    let pages = segments.iter().filter(|it| it.size > 0).map(|it| {
        it.file_offset / PAGE_BYTES..=it.file_offset.saturating_add(it.size - 1) / PAGE_BYTES
    });
    pages.filter(|pages| pages.contains(&(offset / PAGE_BYTES))).count()
}

/// The name that starts at `offset` in a string table.
fn name_at(names: &[u8], offset: u64) -> Option<&[u8]> {
    let rest = names.get(offset as usize..)?;
    Some(CStr::from_bytes_until_nul(&rest[..rest.len().min(MAX_NAME)]).ok()?.to_bytes())
}

/// The file offset of `vaddr`, and how much of its segment follows.
fn locate(segments: &[Segment], vaddr: u64) -> Option<(u64, u64)> {
    segments.iter().find_map(|segment| {
        let inside = vaddr.checked_sub(segment.vaddr).filter(|&inside| inside < segment.size)?;
        Some((segment.file_offset.wrapping_add(inside), segment.size - inside))
    })
}

fn sections<'a, R: ReadRef<'a>>(data: R) -> Result<SectionTable<'a, Header, R>> {
    let header = Header::parse(data)?;
    ensure!(header.shnum(LE, data)? <= MAX_SECTIONS, "it has over {MAX_SECTIONS} sections");
    Ok(header.sections(LE, data)?)
}

fn find_section<'a>(data: impl ReadRef<'a>, name: &str) -> Option<Section> {
    let sections = sections(data).ok()?;
    let (_, section) = sections.section_by_name(LE, name.as_bytes())?;
    let (file_offset, size) = section.file_range(LE)?;
    Some(Section { file_offset, vaddr: section.sh_addr(LE), size })
}
