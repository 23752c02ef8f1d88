//! A function's names and declaration line, which DWARF spreads over a chain of entries.

use std::cell::RefCell;
use std::collections::hash_map::Entry;
use std::rc::Rc;
use std::sync::Arc;

use gimli::{
    AttributeValue, DebugInfoOffset, DebuggingInformationEntry, DwAt, Dwarf, Unit, UnitHeader,
    UnitOffset, UnitRef,
};
use rustc_hash::FxHashMap;

use super::sections::Reader;

/// Real chains have three entries: instance, abstract origin and specification. This stops cycles.
const MAX_CHAIN: usize = 16;

/// Each attribute comes from the first entry of the chain that has it.
#[derive(Default)]
pub struct Declaration {
    pub linkage_name: Option<Reader>,
    pub name: Option<Reader>,
    pub line: Option<u32>,
}

pub struct Declarations {
    main: Units,
    /// The supplementary file that dwz made.
    supplement: Option<Units>,
}

impl Declarations {
    pub fn new(dwarf: Arc<Dwarf<Reader>>) -> Self {
        Self { supplement: dwarf.sup.clone().map(Units::new), main: Units::new(dwarf) }
    }

    pub fn entry<'a>(&'a self, unit: UnitRef<'a, Reader>, offset: UnitOffset) -> EntryRef<'a> {
        EntryRef { files: self, first_unit: unit, other_unit: None, offset }
    }

    /// The declaration of the function, real or inlined, whose entry is at `offset`.
    pub fn of(&self, unit: UnitRef<Reader>, offset: UnitOffset) -> gimli::Result<Declaration> {
        let (mut found, mut at) = (Declaration::default(), self.entry(unit, offset));
        for _ in 0..MAX_CHAIN {
            let unit = at.unit();
            let entry = unit.entry(at.offset)?;
            let string = |name| unit.attr_string(entry.attr_value(name)?).ok();
            let line = || entry.attr(gimli::DW_AT_decl_line)?.udata_value()?.try_into().ok();
            found = Declaration {
                linkage_name: (found.linkage_name)
                    .or_else(|| string(gimli::DW_AT_linkage_name))
                    .or_else(|| string(gimli::DW_AT_MIPS_linkage_name)),
                name: found.name.or_else(|| string(gimli::DW_AT_name)),
                line: found.line.or_else(line),
            };
            if found.linkage_name.is_some() && found.line.is_some() {
                break;
            }
            let origin = entry.attr_value(gimli::DW_AT_abstract_origin);
            match at.resolve(origin.or_else(|| entry.attr_value(gimli::DW_AT_specification)))? {
                Some(next) => at = next,
                None => break,
            }
        }
        Ok(found)
    }
}

/// An entry, which references may have led to in another unit or file.
#[derive(Clone)]
pub struct EntryRef<'a> {
    files: &'a Declarations,
    first_unit: UnitRef<'a, Reader>,
    other_unit: Option<(&'a Units, Rc<Unit<Reader>>)>,
    pub offset: UnitOffset,
}

impl EntryRef<'_> {
    pub fn unit(&self) -> UnitRef<'_, Reader> {
        self.other_unit.as_ref().map_or(self.first_unit, |(file, it)| it.unit_ref(&file.dwarf))
    }

    pub fn read(&self) -> Option<DebuggingInformationEntry<Reader>> {
        self.unit().entry(self.offset).ok()
    }

    /// Another entry of the same unit.
    pub fn sibling(&self, offset: UnitOffset) -> Self {
        Self { offset, ..self.clone() }
    }

    /// The entry that an attribute refers to.
    pub fn follow(&self, attribute: DwAt) -> Option<Self> {
        self.resolve(self.read()?.attr_value(attribute)).ok()?
    }

    fn resolve(&self, reference: Option<AttributeValue<Reader>>) -> gimli::Result<Option<Self>> {
        let (file, next) = match reference {
            Some(AttributeValue::UnitRef(next)) => return Ok(Some(self.sibling(next))),
            // A split file has one unit, and its offsets mean nothing in the main file.
            Some(AttributeValue::DebugInfoRef(next)) if self.unit().dwo_id.is_some() => {
                let offset = next.to_unit_offset(&self.unit().header).ok_or(dangling(next))?;
                return Ok(Some(self.sibling(offset)));
            }
            Some(AttributeValue::DebugInfoRef(next)) => {
                (self.other_unit.as_ref().map_or(&self.files.main, |&(file, _)| file), next)
            }
            Some(AttributeValue::DebugInfoRefSup(next)) => {
                (self.files.supplement.as_ref().ok_or(dangling(next))?, next)
            }
            _ => return Ok(None),
        };
        let (unit, offset) = file.resolve(next)?;
        Ok(Some(Self { other_unit: Some((file, unit)), offset, ..*self }))
    }
}

/// The units of one file, each parsed on first use. LTO and dwz make references across units.
struct Units {
    dwarf: Arc<Dwarf<Reader>>,
    /// In the order of their offsets.
    headers: Vec<UnitHeader<Reader>>,
    /// By index into `headers`.
    parsed: RefCell<FxHashMap<usize, Rc<Unit<Reader>>>>,
}

impl Units {
    fn new(dwarf: Arc<Dwarf<Reader>>) -> Self {
        let mut headers = dwarf.units();
        let headers = std::iter::from_fn(|| headers.next().ok()?).collect();
        Self { dwarf, headers, parsed: RefCell::default() }
    }

    fn resolve(&self, target: DebugInfoOffset) -> gimli::Result<(Rc<Unit<Reader>>, UnitOffset)> {
        let after = self.headers.partition_point(|header| header.offset().0 <= target.0);
        let index = after.checked_sub(1).ok_or(dangling(target))?;
        let header = &self.headers[index];
        let offset = target.to_unit_offset(header).ok_or(dangling(target))?;
        let unit = match self.parsed.borrow_mut().entry(index) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => new.insert(Rc::new(self.dwarf.unit(header.clone())?)).clone(),
        };
        Ok((unit, offset))
    }
}

fn dangling(target: DebugInfoOffset) -> gimli::Error {
    gimli::Error::NoEntryAtGivenOffset(target.0 as u64)
}
