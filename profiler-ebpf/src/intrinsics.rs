//! What Rust's core library lacks on the BPF target.

use core::arch::asm;
use core::sync::atomic::AtomicU64;

use aya_ebpf::helpers::{bpf_probe_read_user, generated};

use crate::maps::{STRING_PIECE_BYTES, STRING_SCRATCH};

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

#[inline(always)]
pub fn swap(word: &AtomicU64, mut value: u64) -> u64 {
    // SAFETY: an atomic exchange on a valid, aligned word.
    unsafe { asm!("{1} = xchg_64({0} + 0, {1})", in(reg) word.as_ptr(), inout(reg) value) };
    value
}

/// Hides a value from the optimiser, so that a check written for the verifier stays as written.
#[inline(always)]
pub fn opaque(mut value: u64) -> u64 {
    // SAFETY: the assembly is only a comment.
    unsafe { asm!("/* {0} */", inout(reg) value, options(nomem, nostack)) };
    value
}

/// Makes the optimiser read from a map again what it has just written there.
#[inline(always)]
pub fn forget_memory() {
    // SAFETY: the assembly is only a comment.
    unsafe { asm!("/* */", options(nostack)) };
}

/// A word of the target's memory, or 0 where it is not resident.
#[inline(always)]
pub fn user_word(address: u64) -> u64 {
    // SAFETY: the helper checks the address.
    unsafe { bpf_probe_read_user(address as *const u64) }.unwrap_or(0)
}

/// The same for a number of up to 8 bytes.
#[inline(always)]
pub fn user_bytes(address: u64, bytes: u32) -> u64 {
    let (mut value, bytes) = (0u64, opaque(bytes.into()));
    if bytes <= 8 {
        // SAFETY: the helper checks the address, and writes at most 8 bytes.
        unsafe {
            generated::bpf_probe_read_user(
                (&raw mut value).cast(),
                bytes as u32,
                address as *const _,
            )
        };
    }
    value
}

/// The bytes of a string in the target's memory with its end, or 0 where that is not found.
#[inline(always)]
pub fn string_bytes(address: u64) -> u64 {
    const PIECES: u64 = 64;
    let Some(scratch) = STRING_SCRATCH.get_ptr_mut(0) else { return 0 };
    // The helper always ends what it has copied with a 0.
    let step = STRING_PIECE_BYTES as u64 - 1;
    for piece in 0..PIECES {
        let from = (address + piece * step) as *const _;
        // SAFETY: the helper checks the address, and the scratch has this size.
        let copied = unsafe {
            generated::bpf_probe_read_user_str(scratch.cast(), STRING_PIECE_BYTES as u32, from)
        };
        match copied {
            ..=0 => return 0,
            _ if copied as u64 <= step => return piece * step + copied as u64,
            _ => {}
        }
    }
    0
}

/// The same for a string of under 32 bytes. A longer one gives 32.
#[inline(always)]
pub fn short_string_bytes(address: u64) -> u64 {
    let Some(scratch) = STRING_SCRATCH.get_ptr_mut(0) else { return 0 };
    // SAFETY: the helper checks the address, and the scratch is larger.
    unsafe { generated::bpf_probe_read_user_str(scratch.cast(), 32, address as *const _) }.max(0)
        as u64
}

/// A word of the thread's `struct task_struct`. The offset must be a setting, which the verifier
/// knows as a constant.
#[inline(always)]
pub fn task_word(offset: u64) -> u64 {
    // SAFETY: the verifier checks the offset against the kernel's types.
    unsafe { generated::bpf_get_current_task_btf().byte_add(offset as usize).cast::<u64>().read() }
}

/// `u64::saturating_mul` needs a 128-bit product, which BPF does not have.
#[inline(always)]
pub fn saturating_mul(a: u64, b: u64) -> u64 {
    if (a | b) >> 32 != 0 && a != 0 && b > opaque(u64::MAX / a) { u64::MAX } else { a * b }
}
