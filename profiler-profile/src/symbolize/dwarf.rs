//! Inlined frames and source positions from DWARF.

use std::sync::Arc;

use anyhow::Context;
use gimli::{DwarfFileType, UnitRef};

use super::declaration::Declarations;
use super::search::{FoundFile, Search};
use super::sections::{self, Reader};
use super::split::SplitUnits;
use crate::snapshot::{Frame, SourcePosition};

pub struct DebugInfo<'a> {
    lines: addr2line::Context<Reader>,
    declarations: Declarations,
    split_units: SplitUnits<'a>,
}

impl<'a> DebugInfo<'a> {
    pub fn new(file: &FoundFile, search: &'a Search<'a>) -> anyhow::Result<Self> {
        let load = |file: &FoundFile| sections::load(&file.elf, |id| Some(id.name()));
        let mut dwarf = load(file)?;
        if let Some(link) = file.elf.supplement_link() {
            let supplement = search.supplement(file, link).with_context(|| {
                format!("its supplement {:?} is missing", String::from_utf8_lossy(link.0))
            })?;
            dwarf.set_sup(load(&supplement)?);
        }
        let dwarf = Arc::new(dwarf);
        Ok(Self {
            lines: addr2line::Context::from_arc_dwarf(dwarf.clone())?,
            declarations: Declarations::new(dwarf),
            split_units: SplitUnits::new(search),
        })
    }

    /// The frames at `address`, innermost first, or `None` unless DWARF describes them all.
    ///
    /// `symbol` names the real function where DWARF has no linkage name for it.
    pub fn frames_at(&self, address: u64, symbol: Option<&str>) -> Option<Vec<Frame>> {
        let unit = self.split_units.complete(self.lines.find_dwarf_and_unit(address))?;
        // The skeleton of a split unit has lines, but not the functions that they belong to.
        if unit.dwo_id.is_some() && unit.dwarf.file_type != DwarfFileType::Dwo {
            return None;
        }
        let from_gcc = is_from_gcc(unit);
        let mut iter = self.split_units.complete(self.lines.find_frames(address)).ok()?;
        let found = std::iter::from_fn(|| iter.next().transpose());
        let found = found.collect::<Result<Vec<_>, _>>().ok()?;

        let mut frames = Vec::with_capacity(found.len());
        for (depth, frame) in found.iter().enumerate() {
            let declared = match frame.dw_die_offset {
                Some(entry) => self.declarations.of(unit, entry).ok()?,
                None => Default::default(),
            };
            let symbol = symbol.filter(|_| depth + 1 == found.len());
            let function = match (&declared.linkage_name, symbol, &declared.name) {
                (Some(linkage_name), ..) => String::from_utf8_lossy(linkage_name),
                // g++ gives a static function no linkage name, and -gmlt gives none to any.
                (_, Some(symbol), _) if symbol.starts_with("_Z") => symbol.into(),
                (.., Some(name)) => String::from_utf8_lossy(name),
                _ => symbol?.into(),
            };
            let at = frame.location.as_ref();
            let source = SourcePosition {
                file: at.and_then(|at| at.file).unwrap_or_default().to_owned(),
                line: at.and_then(|at| at.line).unwrap_or(0),
                column: at.and_then(|at| at.column).unwrap_or(0),
                decl_line: declared.line.unwrap_or(0),
                from_gcc,
            };
            frames.push(Frame { function: function.into_owned(), source: Some(source) });
        }
        (!frames.is_empty()).then_some(frames)
    }
}

fn is_from_gcc(unit: UnitRef<Reader>) -> bool {
    let producer = || {
        let root = unit.entry(unit.header.root_offset()).ok()?;
        unit.attr_string(root.attr_value(gimli::DW_AT_producer)?).ok()
    };
    producer().is_some_and(|name| name.starts_with(b"GNU "))
}
