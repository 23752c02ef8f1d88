//! The live sampled blocks. They need no lock, because only a block's owner adds or removes it.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU8, AtomicU16, AtomicUsize};

use crate::inserted;
use crate::samples::{self, Sample};

pub const HASH_FACTOR: u32 = 0x61c8_8647;
const FILTER_BYTES: usize = 1 << 16;
const BUCKETS: usize = FILTER_BYTES / 4;

/// Compares the entry of [`COUNTS`] for the address in `rdi` with 0. It changes `rax` and `r10`.
#[cfg(not(inserted))]
macro_rules! test_filter {
    () => {
        concat!(
            "mov rax, rdi; shr rax, 20; imul eax, eax, {factor}; add eax, edi; shr eax, 4\n",
            "movzx eax, ax; lea r10, [rip + {counts}]; cmp byte ptr [r10 + rax], 0\n",
        )
    };
}
/// The same in one of two tables, which begins at the offset that is also its mask.
#[cfg(inserted)]
macro_rules! test_filter {
    () => {
        concat!(
            "mov rax, rdi; shr rax, 20; imul eax, eax, {factor}; add eax, edi; shr eax, 4\n",
            "mov r10d, [rip + {counts}]; and eax, r10d; add eax, r10d\n",
            "lea r10, [rip + {counts}]; cmp byte ptr [r10 + rax], 0\n",
        )
    };
}
pub(crate) use test_filter;

/// An inserted sampler also has a small table, which stays in the cache. It uses that while it has
/// few live samples, as it does in a process that allocates fast. The first bytes hold the mask.
const SMALL_MASK: usize = 0xfff;
const FEW_SAMPLES: usize = 128;
const LARGE_START: usize = if inserted::IS_BUILT { FILTER_BYTES - 1 } else { 0 };
static SAMPLES: AtomicUsize = AtomicUsize::new(0);

/// Marks an entry whose bucket has overflowed. It reports every free from then on, so that none is missed.
const OVERFLOWED: u8 = 0x80;

struct Bucket {
    /// They are inverted, so that a leak checker does not take them for live pointers.
    addresses: [AtomicUsize; 8],
    samples: [AtomicU16; 8],
}

/// Counts the blocks by a hash of their addresses. Most frees read nothing else.
pub static COUNTS: [AtomicU8; LARGE_START + FILTER_BYTES] = [const { AtomicU8::new(0) }; _];

static BLOCKS: [Bucket; BUCKETS] = [const {
    Bucket {
        addresses: [const { AtomicUsize::new(0) }; 8],
        samples: [const { AtomicU16::new(0) }; 8],
    }
}; BUCKETS];

fn index(address: usize) -> usize {
    // Neighbouring blocks have neighbouring entries, so that few of them take room in the cache.
    let moved = ((address >> 20) as u32).wrapping_mul(HASH_FACTOR).wrapping_add(address as u32);
    (moved >> 4) as usize % FILTER_BYTES
}

fn bucket(address: usize) -> (&'static AtomicU8, &'static Bucket) {
    (&COUNTS[LARGE_START + index(address)], &BLOCKS[index(address) % BUCKETS])
}

/// A count may wrap around, but not while the small table is in use.
fn count_in_small_table(address: usize, change: isize) {
    if inserted::IS_BUILT {
        COUNTS[SMALL_MASK + (index(address) & SMALL_MASK)].fetch_add(change as u8, Relaxed);
        let is_small = SAMPLES.fetch_add(change as usize, Relaxed) < FEW_SAMPLES;
        // The masks differ in one byte. Every free reads it, so it is written only to change it.
        let mask = (if is_small { SMALL_MASK } else { LARGE_START } as u16).to_le_bytes();
        for (place, byte) in COUNTS.iter().zip(mask).filter(|it| it.0.load(Relaxed) != it.1) {
            place.store(byte, Relaxed);
        }
    }
}

/// `sample` is 0 for a block that only a reader follows.
pub fn insert(address: usize, sample: Sample) {
    // An entry stays behind if its block is freed with a whole heap.
    remove(address).into_iter().for_each(samples::remove);
    let (count, bucket) = bucket(address);
    let mut places = bucket.addresses.iter().zip(&bucket.samples);
    if let Some(place) =
        places.find(|it| it.0.compare_exchange(0, !address, Acquire, Relaxed).is_ok())
    {
        place.1.store(sample, Relaxed);
        count.fetch_add(1, Relaxed);
        count_in_small_table(address, 1);
    } else {
        count.fetch_or(OVERFLOWED, Relaxed);
        // Only the large table knows of this.
        SAMPLES.fetch_add(FEW_SAMPLES, Relaxed);
        count_in_small_table(address, 0);
        (sample != 0).then(samples::note_loss);
        samples::remove(sample);
    }
}

#[inline(always)]
pub fn contains(address: usize) -> bool {
    let (count, bucket) = bucket(address);
    count.load(Relaxed) != 0 && bucket.addresses.iter().any(|it| it.load(Relaxed) == !address)
}

/// Removes the block. Gives `None` if it cannot have been sampled.
#[inline(always)]
pub fn remove(address: usize) -> Option<Sample> {
    let (count, bucket) = bucket(address);
    if address == 0 || count.load(Relaxed) == 0 {
        return None;
    }
    let mut places = bucket.addresses.iter().zip(&bucket.samples);
    let Some((place, sample)) = places.find(|it| it.0.load(Relaxed) == !address) else {
        return (count.load(Relaxed) & OVERFLOWED != 0).then_some(0);
    };
    let sample = sample.load(Relaxed);
    count.fetch_sub(1, Relaxed);
    count_in_small_table(address, -1);
    place.store(0, Release);
    Some(sample)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::poisson::random;

    #[test]
    fn no_sampled_address_is_missed_and_hardly_another_is_taken_for_one() {
        let (mut state, insert, remove) = (3, |it| insert(it, 0), |it| remove(it).is_some());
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
