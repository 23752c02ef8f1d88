//! A function's names and declaration line, which DWARF spreads over a chain of entries.

use std::collections::hash_map::Entry;
use std::rc::Rc;
use std::sync::Arc;

use gimli::{AttributeValue, DebugInfoOffset, Dwarf, Unit, UnitHeader, UnitOffset, UnitRef};
use rustc_hash::FxHashMap;

use super::dwarf::Reader;

/// Real chains have three entries: instance, abstract origin, specification. Cycles end here.
const MAX_CHAIN: usize = 16;

/// Each attribute comes from the first entry of the chain that has it.
#[derive(Default)]
pub struct Declaration<'a> {
    pub linkage_name: Option<Reader<'a>>,
    pub name: Option<Reader<'a>>,
    pub line: Option<u32>,
}

pub struct Declarations<'a> {
    dwarf: Arc<Dwarf<Reader<'a>>>,
    /// In the order of their offsets.
    headers: Vec<UnitHeader<Reader<'a>>>,
    /// The units that references have led into, as LTO's do, by index into `headers`.
    units: FxHashMap<usize, Rc<Unit<Reader<'a>>>>,
}

impl<'a> Declarations<'a> {
    pub fn new(dwarf: Arc<Dwarf<Reader<'a>>>) -> Self {
        let mut headers = dwarf.units();
        let headers = std::iter::from_fn(|| headers.next().ok()?).collect();
        Self { dwarf, headers, units: FxHashMap::default() }
    }

    /// The declaration of the function, real or inlined, whose entry is at `offset`.
    pub fn of(
        &mut self,
        first_unit: UnitRef<Reader<'a>>,
        mut offset: UnitOffset,
    ) -> gimli::Result<Declaration<'a>> {
        let mut found = Declaration::default();
        let mut other_unit: Option<Rc<Unit<_>>> = None;
        for _ in 0..MAX_CHAIN {
            let unit = other_unit.as_deref().unwrap_or(first_unit.unit);
            let entry = unit.entry(offset)?;
            let string = |name| self.dwarf.attr_string(unit, entry.attr_value(name)?).ok();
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
            match origin.or_else(|| entry.attr_value(gimli::DW_AT_specification)) {
                Some(AttributeValue::UnitRef(next)) => offset = next,
                Some(AttributeValue::DebugInfoRef(next)) => {
                    let (unit, next) = self.resolve(next)?;
                    (other_unit, offset) = (Some(unit), next);
                }
                _ => break,
            }
        }
        Ok(found)
    }

    fn resolve(
        &mut self,
        target: DebugInfoOffset,
    ) -> gimli::Result<(Rc<Unit<Reader<'a>>>, UnitOffset)> {
        let dangling = gimli::Error::NoEntryAtGivenOffset(target.0 as u64);
        let after = self.headers.partition_point(|header| header.offset().0 <= target.0);
        let index = after.checked_sub(1).ok_or(dangling)?;
        let header = self.headers[index];
        let offset = target.to_unit_offset(&header).ok_or(dangling)?;
        let unit = match self.units.entry(index) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(Rc::new(self.dwarf.unit(header)?)),
        };
        Ok((unit.clone(), offset))
    }
}
