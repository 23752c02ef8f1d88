//! A MemInfoBlock at LLVM's field widths.

use std::borrow::Cow;
use std::io::{self, Write};

use profiler_common::mib::Width;

use super::{Input, Output};
use crate::error::Result;
use crate::{Field, MemInfoBlock};

/// Limits AllocCount to the 32 bits that a file has for it.
///
/// LLVM divides lifetimes and densities by AllocCount. When that saturates, their totals are scaled
/// down with it, and rounded toward not cold. Total size and total accesses keep their true values.
#[inline]
pub fn with_stored_count(mib: &MemInfoBlock) -> Cow<'_, MemInfoBlock> {
    let alloc_count = saturated(mib, Field::AllocCount);
    if alloc_count == mib.alloc_count {
        return Cow::Borrowed(mib);
    }
    let (kept, count) = (u128::from(alloc_count), u128::from(mib.alloc_count));
    let round_down = |total: u64| (u128::from(total) * kept / count) as u64;
    // A total that saturated is only a lower bound, which must not shrink further.
    let round_up = |total: u64| match total {
        u64::MAX => total,
        _ => (u128::from(total) * kept).div_ceil(count) as u64,
    };
    Cow::Owned(MemInfoBlock {
        alloc_count,
        total_lifetime: round_down(mib.total_lifetime),
        total_access_density: round_up(mib.total_access_density),
        total_lifetime_access_density: round_up(mib.total_lifetime_access_density),
        ..*mib
    })
}

#[inline]
pub fn saturated(mib: &MemInfoBlock, field: Field) -> u64 {
    mib.get(field).min(field.width().max())
}

/// Writes one field of a block that went through [`with_stored_count`].
#[inline]
pub fn write_field(
    out: &mut Output<impl Write>,
    mib: &MemInfoBlock,
    field: Field,
) -> io::Result<()> {
    match field.width() {
        Width::U32 => out.u32(saturated(mib, field) as u32),
        Width::U64 => out.u64(mib.get(field)),
    }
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
