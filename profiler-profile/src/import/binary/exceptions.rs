//! What a binary's exception tables say: where its functions are, and which calls have a landing pad.

use std::collections::BTreeMap;
use std::ops::Range;

use gimli::{DwEhPe, EndianSlice, LittleEndian, Pointer, Reader, constants};

use crate::code::{section, unwindable_functions};

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

#[derive(Default)]
pub struct ExceptionTables {
    /// The address and the size of each function that can be unwound.
    pub functions: Vec<(u64, u64)>,
    /// The ends of the ranges of code that have a landing pad, by their starts.
    guarded: BTreeMap<u64, u64>,
}

impl ExceptionTables {
    /// Leaves out what it cannot parse, as the tables only explain why a call has no hint.
    pub fn read(file: &object::File) -> Self {
        let mut tables = Self::default();
        let (lsdas_address, lsdas) = section(file, ".gcc_except_table").unwrap_or_default();
        unwindable_functions(file, |fde| {
            tables.functions.push((fde.initial_address(), fde.len()));
            if let Some(Pointer::Direct(lsda)) = fde.lsda()
                && let Some(lsda) = lsdas.get(lsda.wrapping_sub(lsdas_address) as usize..)
            {
                let ranges = guarded_ranges(Bytes::new(lsda, LittleEndian), fde.len());
                let absolute = |offset| fde.initial_address().saturating_add(offset);
                let ranges = ranges.into_iter().flatten();
                tables.guarded.extend(ranges.map(|it| (absolute(it.start), absolute(it.end))));
            }
        });
        tables
    }

    pub fn has_landing_pad(&self, address: u64) -> bool {
        self.guarded.range(..=address).next_back().is_some_and(|(_, &end)| address < end)
    }
}

/// Reads the call-site table of a language-specific data area. Offsets count from the function.
fn guarded_ranges(mut lsda: Bytes, function_size: u64) -> gimli::Result<Vec<Range<u64>>> {
    let landing_pad_base = DwEhPe(lsda.read_u8()?);
    if !landing_pad_base.is_absent() {
        number(&mut lsda, landing_pad_base)?;
    }
    let type_table = DwEhPe(lsda.read_u8()?);
    if !type_table.is_absent() {
        lsda.read_uleb128()?;
    }
    let encoding = DwEhPe(lsda.read_u8()?);
    let length = lsda.read_uleb128()?;
    let mut table = lsda.split(length as usize)?;

    let (mut ranges, mut end) = (Vec::new(), 0);
    // Entries are sorted. The table of a split function runs on into that of its next part.
    while !table.is_empty() && end < function_size {
        let (start, size) = (number(&mut table, encoding)?, number(&mut table, encoding)?);
        let (landing_pad, _action) = (number(&mut table, encoding)?, table.read_uleb128()?);
        if start < end || size == 0 {
            break;
        }
        end = start.saturating_add(size).min(function_size);
        ranges.extend((landing_pad != 0).then_some(start..end));
    }
    Ok(ranges)
}

fn number(bytes: &mut Bytes, encoding: DwEhPe) -> gimli::Result<u64> {
    match encoding.format() {
        constants::DW_EH_PE_uleb128 => bytes.read_uleb128(),
        constants::DW_EH_PE_udata4 | constants::DW_EH_PE_sdata4 => bytes.read_u32().map(u64::from),
        constants::DW_EH_PE_absptr | constants::DW_EH_PE_udata8 | constants::DW_EH_PE_sdata8 => {
            bytes.read_u64()
        }
        _ => Err(gimli::Error::UnknownPointerEncoding(encoding)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_call_sites_with_a_landing_pad_are_guarded() {
        let lsda = [0xff, 0xff, 1, 12, 0, 8, 0, 0, 8, 5, 40, 0, 20, 5, 44, 1];
        let read = |bytes| guarded_ranges(Bytes::new(bytes, LittleEndian), 64);
        assert_eq!(read(&lsda), Ok(vec![8..13, 20..25]));
        assert!((0..lsda.len()).all(|cut| read(&lsda[..cut]).is_err()));
    }
}
