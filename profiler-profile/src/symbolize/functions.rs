//! The code ranges of one unit's functions, and of the calls that were inlined into them.

use std::cell::OnceCell;
use std::ops::Range;

use gimli::{Abbreviation, DebuggingInformationEntry, RangeIter, UnitOffset, UnitRef};

use super::intervals::Intervals;
use super::lines::{Position, Sequence};
use super::sections::Reader;

pub struct Functions {
    all: Vec<Function>,
    /// Indices into `all`.
    ranges: Intervals<usize>,
}

pub struct Function {
    pub entry: UnitOffset,
    /// For each depth of inlining.
    inlined: OnceCell<Option<Vec<Intervals<InlinedCall>>>>,
}

#[derive(Clone, Copy)]
pub struct InlinedCall {
    pub entry: UnitOffset,
    /// Where the caller calls it.
    pub position: Position,
}

impl Functions {
    /// Leaves out the code that no sequence of the unit's `lines` has, as it was discarded.
    pub fn read(unit: UnitRef<Reader>, lines: &Intervals<Sequence>) -> gimli::Result<Self> {
        let (mut entries, mut all, mut ranges) = (unit.entries_raw(None)?, vec![], vec![]);
        while !entries.is_empty() {
            let entry = entries.next_offset();
            let Some(form) = entries.read_abbreviation()? else { continue };
            if form.tag() == gimli::DW_TAG_subprogram && has_code(form) {
                let own = collect(unit.die_ranges(&unit.entry(entry)?)?)?.into_iter();
                let kept = own.filter(|it| {
                    lines.first(it.start).is_some() || lines.first(it.end - 1).is_some()
                });
                ranges.extend(kept.map(|range| (range, all.len())));
                all.push(Function { entry, inlined: OnceCell::new() });
            }
            entries.skip_attributes(form.attributes())?;
        }
        Ok(Self { all, ranges: Intervals::new(ranges) })
    }

    /// `sequence`, which spans `code`, has the address.
    pub fn at(&self, address: u64, code: &Range<u64>, sequence: &Sequence) -> Option<&Function> {
        // A discarded function can overlap kept ones of its own unit, but does not fit their rows.
        let misfit = |range: &Range<u64>| {
            let ends_well = range.end == code.end || sequence.has_row_at(range.end);
            (range.end > code.end, !sequence.has_row_at(range.start), !ends_well)
        };
        let found = self.ranges.containing(address).min_by_key(|(range, _)| misfit(range));
        found.map(|(_, &index)| &self.all[index])
    }
}

impl Function {
    /// Outermost first. `None` if the entries are damaged.
    pub fn inlined_at(&self, unit: UnitRef<Reader>, address: u64) -> Option<Vec<InlinedCall>> {
        let depths = self.inlined.get_or_init(|| inlined_calls(unit, self.entry).ok()).as_ref()?;
        Some(depths.iter().map_while(|calls| Some(*calls.first(address)?.1)).collect())
    }
}

fn inlined_calls(
    unit: UnitRef<Reader>,
    function: UnitOffset,
) -> gimli::Result<Vec<Intervals<InlinedCall>>> {
    let (mut entries, mut by_depth) = (unit.entries_raw(Some(function))?, Vec::<Vec<_>>::new());
    // The depths in the tree of the inlined calls, and of the nested function, that we are in.
    let (mut callers, mut nested_function) = (Vec::new(), None);
    while entries.next_offset() == function || entries.next_depth() > 0 {
        let (entry, depth) = (entries.next_offset(), entries.next_depth());
        let Some(form) = entries.read_abbreviation()? else { continue };
        entries.skip_attributes(form.attributes())?;
        while callers.pop_if(|caller| *caller >= depth).is_some() {}
        nested_function = nested_function.filter(|&nested| nested < depth);
        match form.tag() {
            _ if depth == 0 || nested_function.is_some() => {}
            gimli::DW_TAG_subprogram => nested_function = Some(depth),
            gimli::DW_TAG_inlined_subroutine => {
                let attributes = unit.entry(entry)?;
                let call = InlinedCall { entry, position: call_position(&attributes) };
                by_depth.resize_with(by_depth.len().max(callers.len() + 1), Vec::new);
                let ranges = collect(unit.die_ranges(&attributes)?)?;
                by_depth[callers.len()].extend(ranges.into_iter().map(|range| (range, call)));
                callers.push(depth);
            }
            _ => {}
        }
    }
    Ok(by_depth.into_iter().map(Intervals::new).collect())
}

fn call_position(entry: &DebuggingInformationEntry<Reader>) -> Position {
    let number = |name| entry.attr(name)?.udata_value();
    Position {
        file: number(gimli::DW_AT_call_file),
        line: number(gimli::DW_AT_call_line).unwrap_or(0) as u32,
        column: number(gimli::DW_AT_call_column).unwrap_or(0) as u32,
    }
}

fn has_code(form: &Abbreviation) -> bool {
    let mut names = form.attributes().iter().map(|it| it.name());
    names.any(|name| name == gimli::DW_AT_low_pc || name == gimli::DW_AT_ranges)
}

/// The ranges that are not empty.
pub fn collect(mut ranges: RangeIter<Reader>) -> gimli::Result<Vec<Range<u64>>> {
    let mut all = Vec::new();
    while let Some(range) = ranges.next()? {
        all.extend(Some(range.begin..range.end).filter(|it| !it.is_empty()));
    }
    Ok(all)
}
