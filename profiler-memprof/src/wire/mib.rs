//! A MemInfoBlock at LLVM's field widths.

use std::io::{self, Write};

use profiler_common::mib::Width;

use super::{Input, Output};
use crate::error::Result;
use crate::{Field, MemInfoBlock};

/// The values that a file holds for `mib`: 32-bit fields saturate.
///
/// LLVM divides lifetimes and densities by AllocCount. When that saturates, their totals shrink
/// with it, rounded away from cold. Total size and total accesses keep their true values.
pub fn as_stored(mib: &MemInfoBlock) -> MemInfoBlock {
    let mut stored = *mib;
    for &field in Field::ALL {
        stored.set(field, mib.get(field).min(field.width().max()));
    }
    if stored.alloc_count < mib.alloc_count {
        let (kept, count) = (u128::from(stored.alloc_count), u128::from(mib.alloc_count));
        let round_down = |total: u64| (u128::from(total) * kept / count) as u64;
        // A total that saturated is only a lower bound, which must not shrink further.
        let round_up = |total: u64| match total {
            u64::MAX => total,
            _ => (u128::from(total) * kept).div_ceil(count) as u64,
        };
        stored.total_lifetime = round_down(mib.total_lifetime);
        stored.total_access_density = round_up(mib.total_access_density);
        stored.total_lifetime_access_density = round_up(mib.total_lifetime_access_density);
    }
    stored
}

/// Writes one field of a block that went through [`as_stored`].
pub fn write_field(
    out: &mut Output<impl Write>,
    stored: &MemInfoBlock,
    field: Field,
) -> io::Result<()> {
    out.bytes(&stored.get(field).to_le_bytes()[..field.width().bytes()])
}

#[inline]
pub fn read_field(input: &mut Input, mib: &mut MemInfoBlock, field: Field) -> Result<()> {
    let value = match field.width() {
        Width::U32 => input.u32()?.into(),
        Width::U64 => input.u64()?,
    };
    mib.set(field, value);
    Ok(())
}
