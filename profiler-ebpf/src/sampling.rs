//! Samples allocations by their bytes, and tells which frees may be of a sampled block.
//!
//! Each block is drawn on its own, with a chance in proportion to its size: Poisson sampling. The
//! chance is exactly one in a whole number, so that its weight needs no rounding.

use aya_ebpf::helpers::generated::bpf_get_prandom_u32;
use profiler_common::slot::{Slot, filter_position};

use crate::intrinsics::{load, set_bits};

/// How many blocks this one stands for. 0 when it is not sampled.
#[inline(always)]
pub fn draw(slot: &Slot, size: u64) -> u32 {
    let sample_bytes = load(&slot.sample_bytes);
    if size >= sample_bytes {
        return 1;
    }
    let weight = sample_bytes / size.max(1);
    // SAFETY: the helper takes no arguments.
    let random = u64::from(unsafe { bpf_get_prandom_u32() });
    if (random * weight) >> 32 == 0 { weight as u32 } else { 0 }
}

#[inline(always)]
pub fn remember(slot: &Slot, address: u64) {
    if load(&slot.sample_bytes) != 0 {
        let (word, bit) = filter_position(address);
        set_bits(&slot.sampled[word], bit);
    }
}

#[inline(always)]
pub fn may_be_sampled(slot: &Slot, address: u64) -> bool {
    let (word, bit) = filter_position(address);
    load(&slot.sample_bytes) == 0 || load(&slot.sampled[word]) & bit != 0
}
