//! Finds the calls to given functions in a whole section, much faster than a decoder could.

use std::iter::from_fn;

use super::Target;

/// Two bytes of an opcode, and a distance.
const PLACE_BYTES: usize = 6;
const BLOCK_PLACES: usize = u64::BITS as usize;

/// Each place that looks like a call, a long jump or a load from a slot, with its address. Most are
/// parts of other instructions, but those hardly ever lead exactly to a function or to its slot.
pub fn references(code: &[u8], address: u64) -> impl Iterator<Item = (u64, Target)> {
    let places = (0..code.len()).step_by(BLOCK_PLACES).flat_map(|start| {
        let mut left = likely_places(&code[start..]);
        from_fn(move || {
            let index = (left != 0).then(|| start + left.trailing_zeros() as usize);
            left &= left.wrapping_sub(1);
            index
        })
    });
    places.filter_map(move |index| reference_at(code, index, address))
}

/// A bit for each place of a block. It has no branch for a place, so the compiler tests many at once.
fn likely_places(code: &[u8]) -> u64 {
    let Some(bytes) = code.first_chunk::<{ BLOCK_PLACES + 1 }>() else { return u64::MAX };
    let flags: [u8; BLOCK_PLACES] = std::array::from_fn(|at| {
        (leads_to_code(bytes[at], bytes[at + 1]) | leads_to_slot(bytes[at], bytes[at + 1])).into()
    });
    // The product gathers the lowest bits of eight bytes in its highest byte.
    let gather = |word| (u64::from_le_bytes(word).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8;
    u64::from_le_bytes(std::array::from_fn(|at| gather(flags.as_chunks().0[at])))
}

/// `call`, `jmp`, and a conditional jump.
fn leads_to_code(before: u8, last: u8) -> bool {
    (last & 0xfe == 0xe8) | ((before == 0x0f) & (last & 0xf0 == 0x80))
}

/// `call`, `jmp`, and `mov` to any register, relative to the instruction pointer.
fn leads_to_slot(before: u8, last: u8) -> bool {
    ((before == 0xff) & ((last == 0x15) | (last == 0x25)))
        | ((before == 0x8b) & (last & 0xc7 == 0x05))
}

fn reference_at(code: &[u8], index: usize, address: u64) -> Option<(u64, Target)> {
    let &[before, last, distance @ ..] = code.get(index..)?.first_chunk::<PLACE_BYTES>()?;
    let next = address.wrapping_add((index + PLACE_BYTES) as u64);
    let to = next.wrapping_add_signed(i32::from_le_bytes(distance).into());
    let target = match leads_to_code(before, last) {
        true => Target::Code(to),
        false => leads_to_slot(before, last).then_some(Target::Slot(to))?,
    };
    Some((next.wrapping_sub(1), target))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_hide_no_place_at_any_length() {
        let (mut random, mut found) = (fastrand::Rng::with_seed(1), 0);
        let bytes = [0xe8, 0xe9, 0x0f, 0x84, 0xff, 0x15, 0x25, 0x8b, 0x3d, 0];
        for length in 0..300 {
            let code = Vec::from_iter((0..length).map(|_| bytes[random.usize(..bytes.len())]));
            let each = Vec::from_iter((0..length).filter_map(|at| reference_at(&code, at, 4096)));
            assert!(references(&code, 4096).eq(each.iter().copied()), "{code:x?}");
            found += each.len();
        }
        assert!(found > 1000);
    }
}
