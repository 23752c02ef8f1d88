//! What Rust's core library lacks on the BPF target.

use core::arch::asm;
use core::sync::atomic::AtomicU64;

use aya_ebpf::helpers::bpf_probe_read_user;

/// LLVM cannot select an atomic load for the BPF versions that Linux 6.1 runs.
#[inline(always)]
pub fn load(word: &AtomicU64) -> u64 {
    // SAFETY: a valid, aligned word, which the processor reads whole.
    unsafe { word.as_ptr().read_volatile() }
}

#[inline(always)]
pub fn add(counter: &AtomicU64, amount: u64) {
    // SAFETY: an atomic add on a valid, aligned word.
    unsafe { asm!("lock *(u64 *)({0} + 0) += {1}", in(reg) counter.as_ptr(), in(reg) amount) };
}

#[inline(always)]
pub fn set_bits(word: &AtomicU64, bits: u64) {
    // SAFETY: an atomic or on a valid, aligned word.
    unsafe { asm!("lock *(u64 *)({0} + 0) |= {1}", in(reg) word.as_ptr(), in(reg) bits) };
}

/// Hides a value from the optimiser, so that a check written for the verifier stays as written.
#[inline(always)]
pub fn opaque(mut value: u64) -> u64 {
    // SAFETY: the assembly is only a comment.
    unsafe { asm!("/* {0} */", inout(reg) value, options(nomem, nostack)) };
    value
}

/// A word of the target's memory, or 0 where it is not resident.
#[inline(always)]
pub fn user_word(address: u64) -> u64 {
    // SAFETY: the helper checks the address.
    unsafe { bpf_probe_read_user(address as *const u64) }.unwrap_or(0)
}

/// `u64::saturating_mul` needs a 128-bit product, which BPF does not have.
#[inline(always)]
pub fn saturating_mul(a: u64, b: u64) -> u64 {
    if (a | b) >> 32 != 0 && a != 0 && b > opaque(u64::MAX / a) { u64::MAX } else { a * b }
}
