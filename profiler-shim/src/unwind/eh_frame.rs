//! Finds the entry of a module's `.eh_frame` that describes an address.

use core::ops::Range;

use super::input::Input;
use super::modules::Module;

/// Four-byte offsets from the index's own start, which is what every linker writes.
const USUAL_TABLE: u8 = 0x3b;

/// lld lists an empty function in place of a real one at the same address, which follows it.
const ENTRIES_AFTER_EMPTY: usize = 16;

/// A CIE's id, its version and the first letter of its augmentation, which follow its length.
const CIE_START: [u8; 6] = [0, 0, 0, 0, 1, b'z'];

/// Only so much of a segment's end is searched, since that is repeated for each new address.
const SEARCHED_BYTES: usize = 4 << 20;

/// An FDE, with what its CIE adds.
pub struct Entry {
    pub code: Range<usize>,
    pub common: Common,
    pub instructions: Input,
}

pub struct Common {
    pub code_factor: usize,
    pub data_factor: isize,
    pub is_signal_frame: bool,
    pub instructions: Input,
    encoding: u8,
    has_augmentation_data: bool,
}

pub fn find(module: &Module, address: usize) -> Option<Entry> {
    if module.unwind_index().is_none() {
        return module.constants().find_map(|bytes| search(module, bytes, address));
    }
    let mut section = Input(module.bytes_from(look_up(module, address)?)?);
    for attempt in 0..ENTRIES_AFTER_EMPTY {
        let length = section.u32()?;
        match parse_entry(module, section.take(length as usize)?) {
            Some(entry) if entry.code.contains(&address) => return Some(entry),
            Some(entry) if attempt == 0 && !entry.code.is_empty() => break,
            _ => {}
        }
    }
    None
}

/// For a file without an index, such as `musl-gcc` links. Its section headers are not in memory.
fn search(module: &Module, segment: &'static [u8], address: usize) -> Option<Entry> {
    let tail = segment.get(segment.len().saturating_sub(SEARCHED_BYTES)..)?;
    let first = tail.get(4..)?.array_windows().position(|it| *it == CIE_START)?;
    let mut section = Input(tail.get(first..)?);
    loop {
        let length = section.u32().filter(|&it| it != 0)?;
        let entry = parse_entry(module, section.take(length as usize)?);
        if entry.as_ref().is_some_and(|it| it.code.contains(&address)) {
            return entry;
        }
    }
}

/// The address of the last entry that starts at or before `address`.
fn look_up(module: &Module, address: usize) -> Option<usize> {
    let base = module.unwind_index()?;
    let mut index = Input(module.bytes_from(base)?);
    let [1, section_encoding, count_encoding, USUAL_TABLE] = index.array()? else { return None };
    index.pointer(section_encoding)?;
    let count = index.pointer(count_encoding)?;
    let rows = index.0.as_chunks::<8>().0.get(..count)?;
    let column = |row: &[u8; 8], index: u32| {
        base.wrapping_add((u64::from_le_bytes(*row) >> (32 * index)) as i32 as usize)
    };
    let after = rows.partition_point(|row| column(row, 0) <= address);
    Some(column(rows.get(after.checked_sub(1)?)?, 1))
}

fn parse_entry(module: &Module, mut body: Input) -> Option<Entry> {
    let (here, distance) = (body.address(), body.u32().filter(|&it| it != 0)?);
    let common = parse_common(Input(module.bytes_from(here.wrapping_sub(distance as usize))?))?;
    let (start, size) = (body.pointer(common.encoding)?, body.pointer(common.encoding & 0xf)?);
    if common.has_augmentation_data {
        body.block()?;
    }
    Some(Entry { code: start..start.wrapping_add(size), common, instructions: body })
}

fn parse_common(mut section: Input) -> Option<Common> {
    let length = section.u32()?;
    let mut body = section.take(length as usize)?;
    let [0, 0, 0, 0, 1 | 3] = body.array()? else { return None };
    let letters = body.take(body.0.iter().position(|&it| it == 0)?)?.0;
    let (_nul, code_factor, data_factor) = (body.u8()?, body.unsigned()?, body.signed()?);
    let _return_address_register = body.unsigned()?;
    let has_augmentation_data = letters.first() == Some(&b'z');
    let mut data = if has_augmentation_data { body.block()? } else { Input(&[]) };
    let (mut encoding, mut is_signal_frame) = (0, false);
    for letter in letters {
        match letter {
            b'z' => {}
            b'R' => encoding = data.u8()?,
            b'L' => _ = data.u8()?,
            b'P' => _ = data.u8().and_then(|encoding| data.pointer(encoding))?,
            b'S' => is_signal_frame = true,
            _ => return None,
        }
    }
    let instructions = body;
    Some(Common {
        code_factor,
        data_factor,
        is_signal_frame,
        instructions,
        encoding,
        has_augmentation_data,
    })
}
