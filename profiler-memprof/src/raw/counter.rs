//! The histogram counter of version 5: a 4-bit exponent above a 12-bit mantissa.

const MANTISSA_BITS: u32 = 12;
const MAX_MANTISSA: u64 = (1 << MANTISSA_BITS) - 1;

/// The largest count that can be stored.
pub const MAX: u64 = MAX_MANTISSA << 15;

/// Exact up to 4095; larger counts are rounded up, and saturate at [`MAX`].
pub fn encode(count: u64) -> u16 {
    let (mut mantissa, mut exponent) = (count.min(MAX), 0);
    while mantissa > MAX_MANTISSA {
        mantissa = mantissa.div_ceil(2);
        exponent += 1;
    }
    exponent << MANTISSA_BITS | mantissa as u16
}

/// The count that a stored counter stands for.
pub fn decode(stored: u16) -> u64 {
    (u64::from(stored) & MAX_MANTISSA) << (stored >> MANTISSA_BITS)
}
