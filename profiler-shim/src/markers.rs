//! The USDT probes, in the format of `<sys/sdt.h>`, and their semaphores.

use core::arch::{asm, global_asm};
use core::sync::atomic::AtomicU16;
use core::sync::atomic::Ordering::Relaxed;

use crate::{pages, shared};

pub const DEFAULT_INTERVAL: u64 = if pages::IS_BUILT { shared::pages::INTERVAL } else { 512 << 10 };

// The kernel increments a semaphore for each of its probes that is attached. For that, the
// semaphore must be in the file's data.
#[unsafe(link_section = ".probes")]
static ALLOC: AtomicU16 = AtomicU16::new(0);
#[unsafe(link_section = ".probes")]
static FREE: AtomicU16 = AtomicU16::new(0);
#[unsafe(link_section = ".probes")]
static WIDER: AtomicU16 = AtomicU16::new(0);
#[unsafe(link_section = ".probes")]
static NARROWER: AtomicU16 = AtomicU16::new(0);

#[unsafe(link_section = ".probes")]
static RING: AtomicU16 = AtomicU16::new(0);

macro_rules! marker {
    ($($words:literal),*) => {
        concat!("770: nop\n", note!($($words),*))
    };
}

/// Describes the instruction of the last `marker!`.
macro_rules! note {
    ($provider:literal, $name:literal, $semaphore:literal, $arguments:literal) => {
        concat!(
            ".pushsection .note.stapsdt, \"\", @note\n",
            ".balign 4\n",
            ".long 8, 772f - 771f, 3\n",
            ".asciz \"stapsdt\"\n",
            "771: .quad 770b, memprofd_marker_base, ",
            $semaphore,
            "\n",
            ".asciz \"",
            $provider,
            "\", \"",
            $name,
            "\", \"",
            $arguments,
            "\"\n",
            "772: .balign 4\n",
            ".popsection\n",
        )
    };
}

// These probes never run. A profiler sets the sampling interval by how many it attaches to,
// asks for a ring by the first of the last three, and forbids one by the other two.
global_asm!(
    ".pushsection .stapsdt.base, \"aR\", @progbits",
    ".globl memprofd_marker_base",
    ".hidden memprofd_marker_base",
    "memprofd_marker_base: .byte 0",
    ".popsection",
    ".pushsection .text.memprofd_interval, \"axR\", @progbits",
    ".rept 11",
    marker!("memprofd", "wider", "{wider}", ""),
    ".endr",
    ".rept 13",
    marker!("memprofd", "narrower", "{narrower}", ""),
    ".endr",
    ".rept 3",
    marker!("memprofd", "ring", "{ring}", ""),
    ".endr",
    ".popsection",
    ring = sym RING,
    wider = sym WIDER,
    narrower = sym NARROWER,
    options(att_syntax),
);

/// The sampling interval that the reader has chosen.
pub fn interval() -> u64 {
    DEFAULT_INTERVAL << WIDER.load(Relaxed).min(11) >> NARROWER.load(Relaxed).min(13)
}

pub fn is_watched() -> bool {
    ALLOC.load(Relaxed) != 0
}

/// Whether a reader would rather have a ring, and no second one has come.
pub fn is_ring_wanted() -> bool {
    RING.load(Relaxed) == 1 && is_watched()
}

#[inline(never)]
pub fn alloc(address: usize, size: u64, weight: u64) {
    // SAFETY: the only instruction is a nop.
    unsafe {
        asm!(
            marker!("otel_memory", "alloc", "{semaphore}", "8@%rdi 8@%rsi 8@%rdx"),
            semaphore = sym ALLOC,
            in("rdi") address,
            in("rsi") size,
            in("rdx") weight,
            options(att_syntax, nostack, preserves_flags),
        );
    }
}

#[inline(never)]
pub fn free(address: usize) {
    if FREE.load(Relaxed) != 0 {
        // SAFETY: the only instruction is a nop.
        unsafe {
            asm!(
                marker!("otel_memory", "free", "{semaphore}", "8@%rdi"),
                semaphore = sym FREE,
                in("rdi") address,
                options(att_syntax, nostack, preserves_flags),
            );
        }
    }
}

/// Other readers see a free here. memprofd waits for [`resized`], since the call may fail.
#[inline(never)]
pub fn resize(address: usize) {
    if FREE.load(Relaxed) != 0 {
        // SAFETY: the only instruction is a nop.
        unsafe {
            asm!(
                marker!("memprofd", "resize", "{semaphore}", "8@%rdi"),
                note!("otel_memory", "free", "{semaphore}", "8@%rdi"),
                semaphore = sym FREE,
                in("rdi") address,
                options(att_syntax, nostack, preserves_flags),
            );
        }
    }
}

#[inline(never)]
pub fn resized(old: usize, new: usize, size: u64) {
    // SAFETY: the only instruction is a nop.
    unsafe {
        asm!(
            marker!("memprofd", "resized", "0", "8@%rdi 8@%rsi 8@%rdx"),
            in("rdi") old,
            in("rsi") new,
            in("rdx") size,
            options(att_syntax, nostack, preserves_flags),
        );
    }
}

/// Any sampled block may have been freed.
#[inline(never)]
pub fn unreported_frees() {
    // SAFETY: the only instruction is a nop.
    unsafe {
        asm!(
            marker!("memprofd", "unreported", "0", ""),
            options(att_syntax, nostack, preserves_flags)
        );
    }
}
