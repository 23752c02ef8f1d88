//! What a function's DWARF says about its parameters, its result and where it was inlined.

use std::cell::OnceCell;

use gimli::{AttributeValue, DebuggingInformationEntry, UnitOffset, UnitRef};
use rustc_hash::FxHashMap;

use super::declaration::{Declarations, EntryRef};
use super::sections::Reader;
use crate::snapshot::WRAPPER_CALLERS;

/// This stops cycles of origins or of types.
const MAX_CHAIN: usize = 16;
const MAX_PARAMETERS: usize = 32;

const SIZE_NAMES: [&str; 6] = ["n", "nb", "s", "l", "num", "amount"];
const SIZE_NAME_PARTS: [&str; 9] =
    ["siz", "sz", "len", "byte", "count", "cnt", "nmemb", "nelem", "cap"];

#[derive(Default)]
pub struct Signature {
    /// `None` unless the result is a pointer.
    pub result: Option<Pointee>,
    pub has_integer: bool,
    /// Whether an integer is named like a size.
    pub has_size: bool,
    pub has_string: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pointee {
    Void,
    Byte,
    Other,
}

/// For each function that a unit has inlined, the first few functions that it was inlined into.
pub type Inliners = OnceCell<FxHashMap<Origin, Vec<Origin>>>;

/// Whether an entry is in the supplementary file, and its offset in the section.
type Origin = (bool, usize);

/// One frame's function, inlined or real.
pub struct Scope<'a> {
    pub unit: UnitRef<'a, Reader>,
    pub entry: UnitOffset,
    pub declarations: &'a Declarations,
    pub inliners: &'a Inliners,
}

impl<'a> Scope<'a> {
    pub fn signature(&self) -> Option<Signature> {
        let mut function = self.declarations.entry(self.unit, self.entry);
        let (mut signature, mut has_parameters) = (Signature::default(), false);
        for _ in 0..MAX_CHAIN {
            let origin = function.follow(gimli::DW_AT_abstract_origin);
            // An instance lists only the parameters that are left, and without their types.
            if origin.is_none() && !std::mem::replace(&mut has_parameters, true) {
                add_parameters(&function, &mut signature)?;
            }
            if let Some(result) = function.follow(gimli::DW_AT_type) {
                signature.result = plain_type(result).and_then(|it| pointee(&it));
                break;
            }
            match origin.or_else(|| function.follow(gimli::DW_AT_specification)) {
                Some(next) => function = next,
                None => break,
            }
        }
        Some(signature)
    }

    /// How many of the unit's functions this one was inlined into, up to what a wrapper needs.
    pub fn inlining_functions(&self) -> u32 {
        let inliners = self.inliners.get_or_init(|| inliners(self.unit).unwrap_or_default());
        let own = self.unit.entry(self.entry).map(|it| origin(self.unit, &it));
        own.ok().and_then(|it| inliners.get(&it)).map_or(0, |it| it.len() as u32)
    }
}

fn add_parameters(function: &EntryRef, signature: &mut Signature) -> Option<()> {
    let unit = function.unit();
    let mut tree = unit.entries_tree(Some(function.offset)).ok()?;
    let mut children = tree.root().ok()?.children();
    for _ in 0..MAX_PARAMETERS {
        let Some(child) = children.next().ok()? else { break };
        let entry = child.entry();
        if entry.tag() != gimli::DW_TAG_formal_parameter {
            continue;
        }
        let parameter = function.sibling(entry.offset());
        let Some(kind) = parameter.follow(gimli::DW_AT_type).and_then(plain_type) else { continue };
        signature.has_string |= pointee(&kind) == Some(Pointee::Byte);
        if kind.read()?.tag() == gimli::DW_TAG_base_type && byte_size(&kind) >= Some(4) {
            let name = entry.attr_value(gimli::DW_AT_name).and_then(|it| unit.attr_string(it).ok());
            let name =
                name.map(|it| String::from_utf8_lossy(&it).to_lowercase()).unwrap_or_default();
            signature.has_integer = true;
            signature.has_size |= SIZE_NAMES.contains(&name.trim_matches('_'))
                || SIZE_NAME_PARTS.iter().any(|part| name.contains(part));
        }
    }
    Some(())
}

/// Without its aliases and qualifiers. `None` for `void`.
fn plain_type(mut kind: EntryRef) -> Option<EntryRef> {
    use gimli::{DW_TAG_const_type, DW_TAG_restrict_type, DW_TAG_typedef, DW_TAG_volatile_type};
    for _ in 0..MAX_CHAIN {
        if ![DW_TAG_typedef, DW_TAG_const_type, DW_TAG_volatile_type, DW_TAG_restrict_type]
            .contains(&kind.read()?.tag())
        {
            break;
        }
        kind = kind.follow(gimli::DW_AT_type)?;
    }
    Some(kind)
}

fn pointee(kind: &EntryRef) -> Option<Pointee> {
    (kind.read()?.tag() == gimli::DW_TAG_pointer_type).then_some(())?;
    Some(match kind.follow(gimli::DW_AT_type).and_then(plain_type) {
        None => Pointee::Void,
        Some(it) if it.read()?.tag() == gimli::DW_TAG_base_type && byte_size(&it) == Some(1) => {
            Pointee::Byte
        }
        Some(_) => Pointee::Other,
    })
}

fn byte_size(kind: &EntryRef) -> Option<u64> {
    kind.read()?.attr(gimli::DW_AT_byte_size)?.udata_value()
}

/// The same for every instance of a function.
fn origin(unit: UnitRef<Reader>, entry: &DebuggingInformationEntry<Reader>) -> Origin {
    let in_section = |offset: UnitOffset| (false, unit.header.offset().0.wrapping_add(offset.0));
    match entry.attr_value(gimli::DW_AT_abstract_origin) {
        Some(AttributeValue::UnitRef(offset)) => in_section(offset),
        Some(AttributeValue::DebugInfoRef(offset)) => (false, offset.0),
        Some(AttributeValue::DebugInfoRefSup(offset)) => (true, offset.0),
        _ => in_section(entry.offset()),
    }
}

fn inliners(unit: UnitRef<Reader>) -> gimli::Result<FxHashMap<Origin, Vec<Origin>>> {
    let (mut entries, mut all) = (unit.entries_raw(None)?, FxHashMap::<_, Vec<_>>::default());
    // The functions that we are in, with their depths in the tree.
    let mut callers = Vec::<(isize, Origin)>::new();
    while !entries.is_empty() {
        let (entry, depth) = (entries.next_offset(), entries.next_depth());
        let Some(form) = entries.read_abbreviation()? else { continue };
        entries.skip_attributes(form.attributes())?;
        let is_inlined = form.tag() == gimli::DW_TAG_inlined_subroutine;
        if is_inlined || form.tag() == gimli::DW_TAG_subprogram {
            while callers.pop_if(|caller| caller.0 >= depth).is_some() {}
            let own = origin(unit, &unit.entry(entry)?);
            if let Some(&(_, caller)) = callers.last().filter(|it| is_inlined && it.1 != own) {
                let known = all.entry(own).or_default();
                if known.len() < WRAPPER_CALLERS as usize && !known.contains(&caller) {
                    known.push(caller);
                }
            }
            callers.push((depth, own));
        }
    }
    Ok(all)
}
