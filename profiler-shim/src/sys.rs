//! What the shim would otherwise take from the C library.

use core::arch::asm;
use core::ops::Range;

pub const PAGE_BYTES: usize = 4096;

/// The bits of a page's protection.
pub const READ: usize = 1;
pub const WRITE: usize = 2;
pub const EXECUTE: usize = 4;

/// Returns the negated error number on failure, and leaves `errno` alone.
unsafe fn syscall(number: isize, [a, b, c, d]: [usize; 4]) -> isize {
    let result;
    // SAFETY: the caller knows what the call does.
    unsafe {
        asm!(
            "syscall",
            inout("rax") number => result,
            in("rdi") a,
            in("rsi") b,
            in("rdx") c,
            in("r10") d,
            out("rcx") _,
            out("r11") _,
            options(nostack),
        );
    }
    result
}

/// # Safety
/// The pages must still allow whatever the process does with them.
pub unsafe fn protect(pages: &Range<usize>, protection: usize) -> bool {
    const MPROTECT: isize = 10;
    // SAFETY: the caller's promise.
    unsafe { syscall(MPROTECT, [pages.start, pages.len(), protection, 0]) == 0 }
}

/// Whether the 8 bytes at `address` can be read. The kernel copies a signal mask in before it
/// rejects an invalid request, and hardly any seccomp filter forbids that call.
pub fn is_readable(address: usize) -> bool {
    const RT_SIGPROCMASK: isize = 14;
    const EINVAL: isize = 22;
    // SAFETY: the call fails, and so changes nothing.
    unsafe { syscall(RT_SIGPROCMASK, [usize::MAX, address, 0, 8]) == -EINVAL }
}

// The compiler emits calls to these. Only the start-up and rare paths make any.
#[cfg(preload)]
core::arch::global_asm!(
    ".pushsection .text.memprofd_strings, \"ax\", @progbits",
    ".globl memcpy, memset, memcmp, bcmp, strlen",
    ".hidden memcpy, memset, memcmp, bcmp, strlen",
    ".cfi_startproc",
    "memcpy: mov rax, rdi",
    "mov rcx, rdx",
    "rep movsb",
    "ret",
    "memset: mov r8, rdi",
    "mov eax, esi",
    "mov rcx, rdx",
    "rep stosb",
    "mov rax, r8",
    "ret",
    "bcmp:",
    "memcmp: xor eax, eax",
    "xor r8d, r8d",
    "2: cmp r8, rdx",
    "je 3f",
    "movzx eax, byte ptr [rdi + r8]",
    "movzx ecx, byte ptr [rsi + r8]",
    "inc r8",
    "sub eax, ecx",
    "jz 2b",
    "3: ret",
    "strlen: mov rax, -1",
    "4: inc rax",
    "cmp byte ptr [rdi + rax], 0",
    "jne 4b",
    "ret",
    ".cfi_endproc",
    ".popsection",
);
