//! A file's DWARF sections, decompressed where they have to be.

use std::ops::Deref;
use std::sync::Arc;

use anyhow::{Context, Result};
use gimli::{Dwarf, DwarfPackage, EndianReader, LittleEndian, SectionId};
use memmap2::Mmap;
use object::{CompressionFormat, Object, ObjectSection};

use super::elf::Elf;

pub type Reader = EndianReader<LittleEndian, Bytes>;

/// The sections that frames need. Location lists, large and slow to decompress, are not among them.
const NEEDED_SECTIONS: [SectionId; 10] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];

#[derive(Clone, Debug)]
pub enum Bytes {
    Mapped(Arc<Mmap>),
    Decompressed(Arc<Vec<u8>>),
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Mapped(bytes) => bytes,
            Self::Decompressed(bytes) => bytes,
        }
    }
}

// SAFETY: the bytes lie behind an `Arc` and are never changed, so a move leaves them where they are.
unsafe impl gimli::StableDeref for Bytes {}
// SAFETY: a clone shares that `Arc`.
unsafe impl gimli::CloneStableDeref for Bytes {}

/// `name_of` gives a section's name, which differs in a `.dwo` file.
pub fn load(elf: &Elf, name_of: fn(SectionId) -> Option<&'static str>) -> Result<Dwarf<Reader>> {
    let parsed = elf.parse()?;
    Dwarf::load(|id| section(elf, &parsed, name_of(id).filter(|_| NEEDED_SECTIONS.contains(&id))))
}

/// Loads every section of a `.dwp` file, because its index points into each of them.
pub fn load_package(elf: &Elf) -> Result<DwarfPackage<Reader>> {
    let parsed = elf.parse()?;
    DwarfPackage::load(|id| section(elf, &parsed, id.dwo_name()), owned(vec![]))
}

fn section(elf: &Elf, parsed: &object::File, name: Option<&str>) -> Result<Reader> {
    let Some(section) = name.and_then(|name| parsed.section_by_name(name)) else {
        return Ok(owned(vec![]));
    };
    let range = section.compressed_file_range()?;
    if range.format != CompressionFormat::None {
        return Ok(owned(section.uncompressed_data()?.into_owned()));
    }
    let start = range.offset as usize;
    let end =
        start.checked_add(range.compressed_size as usize).filter(|&end| end <= elf.bytes.len());
    let end = end.context("a section reaches past the end of the file")?;
    Ok(Reader::new(Bytes::Mapped(elf.bytes.clone()), LittleEndian).range(start..end))
}

fn owned(bytes: Vec<u8>) -> Reader {
    Reader::new(Bytes::Decompressed(Arc::new(bytes)), LittleEndian)
}
