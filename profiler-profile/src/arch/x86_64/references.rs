//! Finds the calls to given functions in a whole section, much faster than a decoder could.

use super::Target;

/// Each place that looks like a call, a long jump or a load from a slot, with its address. Most are
/// parts of other instructions, but those hardly ever lead exactly to a function or to its slot.
pub fn references(code: &[u8], address: u64) -> impl Iterator<Item = (u64, Target)> {
    code.array_windows().enumerate().filter_map(move |(index, &[before, last, a, b, c, d])| {
        let target = match (before, last) {
            // `call`, `jmp`, and a conditional jump.
            (_, 0xe8 | 0xe9) | (0x0f, 0x80..=0x8f) => Target::Code,
            (0xff, 0x15 | 0x25) => Target::Slot,
            // `mov` to any register, relative to the instruction pointer.
            (0x8b, _) if last & 0xc7 == 0x05 => Target::Slot,
            _ => return None,
        };
        let next = address.wrapping_add(index as u64 + 6);
        let distance = i32::from_le_bytes([a, b, c, d]);
        Some((next.wrapping_sub(1), target(next.wrapping_add_signed(distance.into()))))
    })
}
