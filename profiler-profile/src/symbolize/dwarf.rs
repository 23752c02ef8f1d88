//! Inlined frames and source positions from DWARF.
//!
//! A linker leaves in the DWARF of the code that it discards. GNU ld and lld move it to address 0,
//! and gold to its offset in the discarded section, so it overlaps the code that was kept. Only
//! the start of a line sequence shows that reliably, by lying outside the executable sections.

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Context;
use gimli::{Dwarf, Unit, UnitHeader, UnitOffset, UnitRef, UnitType};
use rustc_hash::FxHashMap;

use super::declaration::Declarations;
use super::functions::{self, Function, Functions};
use super::intervals::Intervals;
use super::lines::{self, Position, Sequence};
use super::search::{FoundFile, Search};
use super::sections::{self, Reader};
use super::signature::{Inliners, Scope};
use super::split::{SplitUnit, SplitUnits};
use crate::snapshot::{Frame, SourcePosition};

pub struct DebugInfo<'a> {
    dwarf: Arc<Dwarf<Reader>>,
    code: Intervals<()>,
    units: Vec<CodeUnit>,
    /// Indices into `units`.
    unit_ranges: Intervals<usize>,
    declarations: Declarations,
    split_units: SplitUnits<'a>,
}

/// Its parts are read on first use.
struct CodeUnit {
    header: UnitHeader<Reader>,
    unit: OnceCell<Option<Box<Unit<Reader>>>>,
    lines: OnceCell<Intervals<Sequence>>,
    split: OnceCell<Option<Box<SplitUnit>>>,
    functions: OnceCell<Option<Functions>>,
    inliners: Inliners,
}

/// What a unit has for an address.
struct Found<'a> {
    skeleton: UnitRef<'a, Reader>,
    unit: UnitRef<'a, Reader>,
    sequence: &'a Sequence,
    function: Option<&'a Function>,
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
        let code = Intervals::new(file.elf.code_ranges().into_iter().map(|it| (it, ())).collect());
        let (mut headers, mut units, mut unit_ranges) = (dwarf.units(), vec![], vec![]);
        // It takes long to parse every unit, so those that the file's own table lists can wait.
        let mut listed = listed_ranges(&dwarf).unwrap_or_default();
        while let Some(header) = headers.next()? {
            if !matches!(header.type_(), UnitType::Compilation | UnitType::Skeleton(_)) {
                continue;
            }
            let mut ranges = match listed.remove(&header.offset().0) {
                Some(ranges) => ranges,
                None => own_ranges(&dwarf, header.clone(), &code)?,
            };
            ranges.retain(|range| code.first(range.start).is_some());
            if !ranges.is_empty() {
                unit_ranges.extend(ranges.into_iter().map(|range| (range, units.len())));
                let (unit, lines, split, functions, inliners) = Default::default();
                units.push(CodeUnit { header, unit, lines, split, functions, inliners });
            }
        }
        Ok(Self {
            declarations: Declarations::new(dwarf.clone()),
            split_units: SplitUnits::new(search),
            unit_ranges: Intervals::new(unit_ranges),
            dwarf,
            code,
            units,
        })
    }

    /// The frames at `address`, innermost first, or `None` unless DWARF describes them all.
    ///
    /// `symbol` names the real function where DWARF has no linkage name for it.
    pub fn frames_at(&self, address: u64, symbol: Option<&str>) -> Option<Vec<Frame>> {
        let mut units = self.unit_ranges.containing(address);
        units.find_map(|(_, &index)| self.frames_in(&self.units[index], address, symbol))
    }

    /// The functions of the frames at `address`, in the same order.
    pub fn scopes_at(&self, address: u64) -> Vec<Scope<'_>> {
        let scopes = self.unit_ranges.containing(address).find_map(|(_, &index)| {
            let own = &self.units[index];
            let Found { unit, function, .. } = self.find(own, address)?;
            let (function, declarations, inliners) = (function?, &self.declarations, &own.inliners);
            let inlined = function.inlined_at(unit, address)?.into_iter().rev().map(|it| it.entry);
            let entries = inlined.chain([function.entry]);
            Some(entries.map(|entry| Scope { unit, entry, declarations, inliners }).collect())
        });
        scopes.unwrap_or_default()
    }

    fn find<'s>(&'s self, own: &'s CodeUnit, address: u64) -> Option<Found<'s>> {
        // The skeleton of a split unit has lines, but not the functions that they belong to.
        let parse = || self.dwarf.unit(own.header.clone()).ok().map(Box::new);
        let skeleton = own.unit.get_or_init(parse).as_ref()?.unit_ref(&self.dwarf);
        let read_lines = || lines::sequences(skeleton, &self.code).unwrap_or_default();
        let lines = own.lines.get_or_init(|| Intervals::new(read_lines()));
        let (range, sequence) = lines.first(address)?;
        let unit = match skeleton.dwo_id {
            None => skeleton,
            Some(_) => {
                let load = || self.split_units.load(skeleton).map(Box::new);
                let (dwarf, unit) = own.split.get_or_init(load).as_deref()?;
                unit.unit_ref(dwarf)
            }
        };
        let functions = own.functions.get_or_init(|| Functions::read(unit, lines).ok()).as_ref()?;
        let function = functions.at(address, range, sequence);
        Some(Found { skeleton, unit, sequence, function })
    }

    fn frames_in(&self, own: &CodeUnit, address: u64, symbol: Option<&str>) -> Option<Vec<Frame>> {
        let Found { skeleton, unit, sequence, function } = self.find(own, address)?;
        let from_gcc = is_from_gcc(unit);
        let frame = |entry: Option<UnitOffset>, at: Position, symbol: Option<&str>| {
            let declared = match entry {
                Some(entry) => self.declarations.of(unit, entry).ok()?,
                None => Default::default(),
            };
            let function = match (&declared.linkage_name, symbol, &declared.name) {
                (Some(linkage_name), ..) => String::from_utf8_lossy(linkage_name),
                // g++ gives a static function no linkage name, and -gmlt gives none to any.
                (_, Some(symbol), _) if symbol.starts_with("_Z") => symbol.into(),
                (.., Some(name)) => String::from_utf8_lossy(name),
                _ => symbol?.into(),
            };
            let source = SourcePosition {
                file: at.file.and_then(|it| lines::file_name(skeleton, it)).unwrap_or_default(),
                line: at.line,
                column: at.column,
                decl_line: declared.line.unwrap_or(0),
                from_gcc,
                is_python: false,
            };
            Some(Frame { function: function.into_owned(), source: Some(source) })
        };
        let inlined = function.map_or(Some(vec![]), |it| it.inlined_at(unit, address))?;
        let (mut frames, mut at) = (Vec::new(), sequence.position_at(address));
        for call in inlined.iter().rev() {
            frames.push(frame(Some(call.entry), at, None)?);
            at = call.position;
        }
        frames.push(frame(function.map(|it| it.entry), at, symbol)?);
        Some(frames)
    }
}

/// The ranges in `.debug_aranges`, by the offsets of their units.
fn listed_ranges(dwarf: &Dwarf<Reader>) -> gimli::Result<FxHashMap<usize, Vec<Range<u64>>>> {
    let (mut headers, mut listed) = (dwarf.debug_aranges.headers(), FxHashMap::default());
    while let Some(header) = headers.next()? {
        let mut entries = header.entries();
        while let Some(entry) = entries.next()? {
            let ranges: &mut Vec<_> = listed.entry(header.debug_info_offset().0).or_default();
            ranges.push(entry.range().begin..entry.range().end);
        }
    }
    Ok(listed)
}

fn own_ranges(
    dwarf: &Dwarf<Reader>,
    header: UnitHeader<Reader>,
    code: &Intervals<()>,
) -> gimli::Result<Vec<Range<u64>>> {
    let Ok(unit) = dwarf.unit(header) else { return Ok(vec![]) };
    let mut ranges = dwarf.unit_ranges(&unit).and_then(functions::collect)?;
    if ranges.is_empty() && !is_partial(&unit) {
        let sequences = lines::sequences(unit.unit_ref(dwarf), code).unwrap_or_default();
        ranges.extend(sequences.into_iter().map(|(range, _)| range));
    }
    Ok(ranges)
}

/// Before DWARF 5, only its tag marks a unit of dwz's, which borrows another unit's line table.
fn is_partial(unit: &Unit<Reader>) -> bool {
    unit.entry(unit.header.root_offset()).is_ok_and(|root| root.tag() == gimli::DW_TAG_partial_unit)
}

fn is_from_gcc(unit: UnitRef<Reader>) -> bool {
    let producer = || {
        let root = unit.entry(unit.header.root_offset()).ok()?;
        unit.attr_string(root.attr_value(gimli::DW_AT_producer)?).ok()
    };
    producer().is_some_and(|name| name.starts_with(b"GNU "))
}
