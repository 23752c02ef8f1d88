//! Inlined frames and source positions from DWARF.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::ensure;
use gimli::{Dwarf, DwarfSections, EndianSlice, LittleEndian, SectionId};
use object::{Object, ObjectSection};

use super::declaration::Declarations;
use super::elf::Elf;
use crate::snapshot::{Frame, SourcePosition};

pub type Reader<'a> = EndianSlice<'a, LittleEndian>;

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

const MAX_DECOMPRESSED_SECTION: u64 = 4 << 30;

/// A file's DWARF sections, decompressed where they have to be.
pub struct DebugSections<'a>(DwarfSections<Cow<'a, [u8]>>);

impl<'a> DebugSections<'a> {
    pub fn load(elf: &'a Elf) -> anyhow::Result<Self> {
        let elf = elf.parse()?;
        let load = |id: SectionId| {
            let section = elf.section_by_name(id.name()).filter(|_| NEEDED_SECTIONS.contains(&id));
            let Some(section) = section else { return Ok(Cow::default()) };
            let data = section.compressed_data()?;
            ensure!(
                data.format == object::CompressionFormat::None
                    || data.uncompressed_size <= MAX_DECOMPRESSED_SECTION,
                "{} is too large to decompress",
                id.name()
            );
            Ok(data.decompress()?)
        };
        DwarfSections::load(load).map(Self)
    }
}

pub struct DebugInfo<'a> {
    lines: addr2line::Context<Reader<'a>>,
    declarations: Declarations<'a>,
}

impl<'a> DebugInfo<'a> {
    pub fn new(sections: &'a DebugSections) -> anyhow::Result<Self> {
        let dwarf: Arc<Dwarf<_>> =
            Arc::new(sections.0.borrow(|section| Reader::new(section, LittleEndian)));
        let lines = addr2line::Context::from_arc_dwarf(dwarf.clone())?;
        Ok(Self { lines, declarations: Declarations::new(dwarf) })
    }

    /// The frames at `address`, innermost first, or `None` unless DWARF describes them all.
    ///
    /// `symbol` names the real function where DWARF has no linkage name for it.
    pub fn frames_at(&mut self, address: u64, symbol: Option<&str>) -> Option<Vec<Frame>> {
        let unit = self.lines.find_dwarf_and_unit(address).skip_all_loads()?;
        // The skeleton of a split unit has lines, but not the functions that they belong to.
        if unit.dwo_id.is_some() {
            return None;
        }
        let mut iter = self.lines.find_frames(address).skip_all_loads().ok()?;
        let found = std::iter::from_fn(|| iter.next().transpose());
        let found = found.collect::<Result<Vec<_>, _>>().ok()?;

        let mut frames = Vec::with_capacity(found.len());
        for (depth, frame) in found.iter().enumerate() {
            let declared = match frame.dw_die_offset {
                Some(entry) => self.declarations.of(unit, entry).ok()?,
                None => Default::default(),
            };
            let symbol = symbol.filter(|_| depth + 1 == found.len());
            let function = match (declared.linkage_name, symbol, declared.name) {
                (Some(linkage_name), ..) => linkage_name.to_string_lossy(),
                // g++ gives a static function no linkage name, and -gmlt gives none to any.
                (_, Some(symbol), _) if symbol.starts_with("_Z") => symbol.into(),
                (.., Some(name)) => name.to_string_lossy(),
                _ => symbol?.into(),
            };
            let at = frame.location.as_ref();
            let source = SourcePosition {
                file: at.and_then(|at| at.file).unwrap_or_default().to_owned(),
                line: at.and_then(|at| at.line).unwrap_or(0),
                column: at.and_then(|at| at.column).unwrap_or(0),
                decl_line: declared.line.unwrap_or(0),
            };
            frames.push(Frame { function: function.into_owned(), source: Some(source) });
        }
        (!frames.is_empty()).then_some(frames)
    }
}
