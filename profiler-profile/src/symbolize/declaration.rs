//! A function's names and declaration line, which DWARF spreads over a chain of entries.

use std::cell::RefCell;
use std::collections::hash_map::Entry;
use std::rc::Rc;
use std::sync::Arc;

use gimli::{AttributeValue, DebugInfoOffset, Dwarf, Unit, UnitHeader, UnitOffset, UnitRef};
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

    /// The declaration of the function, real or inlined, whose entry is at `offset`.
    pub fn of(
        &self,
        first_unit: UnitRef<Reader>,
        mut offset: UnitOffset,
    ) -> gimli::Result<Declaration> {
        let mut found = Declaration::default();
        let mut other_unit: Option<(&Units, Rc<Unit<_>>)> = None;
        for _ in 0..MAX_CHAIN {
            let unit =
                other_unit.as_ref().map_or(first_unit, |(file, it)| it.unit_ref(&file.dwarf));
            let entry = unit.entry(offset)?;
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
            let (file, next) = match origin.or_else(|| entry.attr_value(gimli::DW_AT_specification))
            {
                Some(AttributeValue::UnitRef(next)) => {
                    offset = next;
                    continue;
                }
                // A split file has one unit, and its offsets mean nothing in the main file.
                Some(AttributeValue::DebugInfoRef(next)) if unit.dwo_id.is_some() => {
                    offset = next.to_unit_offset(&unit.header).ok_or(dangling(next))?;
                    continue;
                }
                Some(AttributeValue::DebugInfoRef(next)) => {
                    (other_unit.as_ref().map_or(&self.main, |&(file, _)| file), next)
                }
                Some(AttributeValue::DebugInfoRefSup(next)) => {
                    (self.supplement.as_ref().ok_or(dangling(next))?, next)
                }
                _ => break,
            };
            let (unit, next) = file.resolve(next)?;
            (other_unit, offset) = (Some((file, unit)), next);
        }
        Ok(found)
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
