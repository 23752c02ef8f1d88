//! The arithmetic of Poisson sampling. `core` has neither logarithm nor exponential, and the
//! process may have no libm.

use core::f64::consts::LN_2;

/// SplitMix64.
pub fn random(state: &mut u64) -> u64 {
    *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let z = (*state ^ *state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ z >> 31
}

/// No gap is drawn from a wider interval, or a thread would take long to notice that its interval has
/// narrowed. [`is_kept`] drops the samples that are too many.
const WIDEST_DRAW: u64 = 1 << 20;

/// Draws the number of bytes up to and including the next sampling point.
pub fn gap(random: u64, interval: u64) -> u64 {
    let uniform = ((random >> 11) + 1) as f64 / (1u64 << 53) as f64;
    (-ln(uniform) * interval.min(WIDEST_DRAW) as f64) as u64 + 1
}

/// Whether a block with a sampling point in it is a sample. The weights are as the inverse chances.
pub fn is_kept(random: u64, size: u64, interval: u64) -> bool {
    interval <= WIDEST_DRAW || random % weight(size, interval).max(1) < weight(size, WIDEST_DRAW)
}

/// The bytes that a sample represents: the block's size divided by its chance of being sampled.
///
/// The convention's weight, which is the interval times the number of sampling points, has the same
/// mean. But it varies even for a block so large that it is always sampled.
pub fn weight(size: u64, interval: u64) -> u64 {
    if size / 40 >= interval {
        return size;
    }
    // 1 - e^-x: by its series for a small part of x, then doubled with 1 - e^-2y = p(2 - p).
    let y = size as f64 / interval as f64 / 4096.0;
    let chance = (0..12).fold(y * (1.0 - y / 2.0 * (1.0 - y / 3.0)), |p, _| p * (2.0 - p));
    (size as f64 / chance + 0.5) as u64
}

/// The natural logarithm of a positive, normal number.
fn ln(x: f64) -> f64 {
    let exponent = (x.to_bits() >> 52) as i64 - 1023;
    let mantissa = f64::from_bits(x.to_bits() & ((1 << 52) - 1) | 1f64.to_bits());
    let z = (mantissa - 1.0) / (mantissa + 1.0);
    let series = (0..10).rev().fold(0.0, |sum, term| sum * z * z + 1.0 / f64::from(2 * term + 1));
    exponent as f64 * LN_2 + 2.0 * z * series
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_functions_agree_with_the_standard_librarys() {
        for x in [1e-16, 0.001, 0.4999, 0.5, 0.99, 1.0] {
            assert!((ln(x) - x.ln()).abs() < 1e-9, "{x}");
        }
        for size in [1, 64, 100_000, 524_288, 3_000_000, 20_000_000, 1 << 40] {
            let exact = size as f64 / -(-(size as f64) / 524_288.0).exp_m1();
            assert!((weight(size, 524_288) as f64 - exact).abs() <= 1.0, "{size}");
        }
    }

    #[test]
    fn a_wide_interval_has_short_gaps_and_weights_that_still_add_up() {
        let (mut state, interval) = (7, 8 << 20);
        assert!(gap(0, 1 << 30) < 40 << 20);
        for size in [200_000, 1 << 20, 8 << 20, 1 << 30] {
            let mut is_sampled = || {
                gap(random(&mut state), interval) <= size
                    && is_kept(random(&mut state), size, interval)
            };
            let sampled = (0..400_000).filter(|_| is_sampled()).count() as u64;
            let ratio = (sampled * weight(size, interval)) as f64 / (400_000 * size) as f64;
            assert!((ratio - 1.0).abs() < 0.04, "{size}: {ratio}");
        }
    }

    #[test]
    fn the_weights_add_up_to_the_bytes_for_every_size() {
        let mut state = 7;
        for size in [1, 30, 64, 200, 5000] {
            let sampled = (0..400_000).filter(|_| gap(random(&mut state), 64) <= size).count();
            let ratio = (sampled as u64 * weight(size, 64)) as f64 / (400_000 * size) as f64;
            assert!((ratio - 1.0).abs() < 0.04, "{size}: {ratio}");
        }
    }
}
