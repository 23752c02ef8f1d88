//! The live sampled blocks. They need no lock, because only a block's owner adds or removes it.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU8, AtomicUsize};

pub const HASH_FACTOR: u32 = 0x61c8_8647;
pub const HASH_SHIFT: u32 = 18;
const BUCKETS: usize = 1 << (32 - HASH_SHIFT);

/// Marks a bucket that has overflowed. It reports every free from then on, so that none is missed.
const OVERFLOWED: u8 = 0x80;

/// Nonzero for a bucket that holds anything. Most frees read nothing else.
pub static COUNTS: [AtomicU8; BUCKETS] = [const { AtomicU8::new(0) }; BUCKETS];
/// Addresses are stored inverted, so that a leak checker does not take them for live pointers.
static ADDRESSES: [[AtomicUsize; 8]; BUCKETS] =
    [const { [const { AtomicUsize::new(0) }; 8] }; BUCKETS];

fn bucket(address: usize) -> (&'static AtomicU8, &'static [AtomicUsize; 8]) {
    let index = ((address as u32).wrapping_mul(HASH_FACTOR) >> HASH_SHIFT) as usize;
    (&COUNTS[index], &ADDRESSES[index])
}

pub fn insert(address: usize) {
    let (count, places) = bucket(address);
    // An entry stays behind if its block is freed with a whole heap.
    if places.iter().any(|place| place.load(Relaxed) == !address) {
        return;
    }
    if places.iter().any(|place| place.compare_exchange(0, !address, Relaxed, Relaxed).is_ok()) {
        count.fetch_add(1, Relaxed);
    } else {
        count.fetch_or(OVERFLOWED, Relaxed);
    }
}

/// Removes the block, and returns whether it may have been sampled.
pub fn remove(address: usize) -> bool {
    let (count, places) = bucket(address);
    if address == 0 || count.load(Relaxed) == 0 {
        return false;
    }
    let Some(place) = places.iter().find(|place| place.load(Relaxed) == !address) else {
        return count.load(Relaxed) & OVERFLOWED != 0;
    };
    count.fetch_sub(1, Relaxed);
    place.store(0, Relaxed);
    true
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::poisson::random;

    #[test]
    fn no_sampled_address_is_missed_and_hardly_another_is_taken_for_one() {
        let mut state = 3;
        let mut addresses =
            |count| Vec::from_iter((0..count).map(|_| (random(&mut state) >> 20 << 4) as usize));
        // A 16 GB heap has about this many samples.
        let usual = addresses(32_000);
        usual.iter().copied().for_each(insert);
        assert!(addresses(100_000).into_iter().filter(|&it| remove(it)).count() < 100);
        let too_many = addresses(300_000);
        too_many.iter().copied().for_each(insert);
        assert!(usual.into_iter().chain(too_many).all(remove));
    }
}
