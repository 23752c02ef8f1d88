//! What the shim would otherwise take from the C library.

use core::arch::asm;
use core::ffi::CStr;
use core::ops::Range;
use core::sync::atomic::Ordering::{AcqRel, Acquire};
use core::sync::atomic::{AtomicU32, AtomicU64};

use crate::sandbox;

pub const PAGE_BYTES: usize = 4096;

pub const ALL_SIGNALS: u64 = u64::MAX;

/// The bits of a page's protection.
pub const READ: usize = 1;
pub const WRITE: usize = 2;
pub const EXECUTE: usize = 4;

const READ_BYTES: isize = 0;
const CLOSE: isize = 3;
pub const STAT: isize = 4;
const MMAP: isize = 9;
const MPROTECT: isize = 10;
const MUNMAP: isize = 11;
const RT_SIGPROCMASK: isize = 14;
const MADVISE: isize = 28;
pub const GETPID: isize = 39;
pub const SOCKET: isize = 41;
pub const CONNECT: isize = 42;
pub const RECVMSG: isize = 47;
pub const FCNTL: isize = 72;
pub const FTRUNCATE: isize = 77;
pub const GETRLIMIT: isize = 97;
pub const GETTID: isize = 186;
const FUTEX: isize = 202;
pub const CLOCK_GETTIME: isize = 228;
const OPENAT: isize = 257;
pub const PPOLL: isize = 271;
pub const MEMFD_CREATE: isize = 319;

/// The values for `madvise`.
pub mod advice {
    pub const NORMAL: usize = 0;
    pub const RANDOM: usize = 1;
    pub const SEQUENTIAL: usize = 2;
    pub const DONTNEED: usize = 4;
    pub const FREE: usize = 8;
    pub const DONTFORK: usize = 10;
    pub const DONTDUMP: usize = 16;
    pub const WIPEONFORK: usize = 18;
    pub const COLD: usize = 20;
    pub const PAGEOUT: usize = 21;
}

pub struct Descriptor(pub usize);

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: it is ours.
        unsafe { call(CLOSE, [self.0]) };
    }
}

/// Private, anonymous, and not counted as committed.
const SPARSE: usize = 0x2 | 0x20 | 0x4000;

/// Returns the negated error number on failure, and leaves `errno` alone.
unsafe fn syscall<const N: usize>(number: isize, arguments: [usize; N]) -> isize {
    let [a, b, c, d, e, f] =
        core::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
    let result;
    // SAFETY: the caller knows what the call does.
    unsafe {
        asm!(
            "syscall",
            inout("rax") number => result,
            in("rdi") a,
            in("rsi") b,
            in("rdx") c,
            in("r10") d, in("r8") e, in("r9") f,
            out("rcx") _,
            out("r11") _,
            options(nostack),
        );
    }
    result
}

/// Gives `None` on failure.
///
/// # Safety
/// The arguments must suit the call.
pub unsafe fn call<const N: usize>(number: isize, arguments: [usize; N]) -> Option<usize> {
    // SAFETY: the caller's promise.
    unsafe { syscall(number, arguments) }.try_into().ok()
}

/// The nanoseconds of a `timespec`.
pub fn ns_of([seconds, ns]: [u64; 2]) -> u64 {
    seconds.wrapping_mul(1_000_000_000).wrapping_add(ns)
}

/// Gives the start of a file. It makes only calls that the loader has made too.
pub fn read_file<'a>(path: &CStr, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    const AT_FDCWD: usize = -100isize as usize;
    const CLOEXEC: usize = 0o2000000;
    // SAFETY: the path and the buffer are valid.
    let bytes = unsafe {
        let file = Descriptor(call(OPENAT, [AT_FDCWD, path.as_ptr() as usize, CLOEXEC])?);
        call(READ_BYTES, [file.0, buffer.as_mut_ptr() as usize, buffer.len()])?
    };
    buffer.get(..bytes)
}

/// For advice that leaves the contents as they are. Tells whether it was taken.
pub fn advise(pages: &Range<usize>, advice: usize) -> bool {
    // SAFETY: no memory changes.
    !sandbox::has_filter() && unsafe { syscall(MADVISE, [pages.start, pages.len(), advice]) == 0 }
}

/// Another thread may fork before the advice is given. So the memory has no access until then, and
/// that child's reader does not take it for the child's own.
fn map_with_advice(bytes: usize, flags: usize, descriptor: usize, advice: usize) -> Option<usize> {
    const NO_ACCESS: usize = 0;
    // SAFETY: the mapping is new.
    unsafe {
        let address = call(MMAP, [0, bytes, NO_ACCESS, flags, descriptor])?;
        let is_usable = call(MADVISE, [address, bytes, advice]).is_some()
            && protect(&(address..address + bytes), READ | WRITE);
        if !is_usable {
            call(MUNMAP, [address, bytes]);
        }
        is_usable.then_some(address)
    }
}

/// A forked child does not get the mapping.
pub fn map_shared(descriptor: usize, bytes: usize) -> Option<usize> {
    const MAP_SHARED: usize = 1;
    map_with_advice(bytes, MAP_SHARED, descriptor, advice::DONTFORK)
}

pub fn map_wiped_on_fork(bytes: usize) -> Option<usize> {
    map_with_advice(bytes, SPARSE, usize::MAX, advice::WIPEONFORK)
}

/// For memory of which little is used. Huge pages would make the rest resident too.
/// The address is put into `place`, unless another thread has been first.
pub fn map_once(place: &AtomicU64, bytes: usize) -> Option<usize> {
    /// From Linux 6.7 it turns huge pages off. An inherited filter might kill for `madvise`.
    const MAP_STACK: usize = 0x2_0000;
    if place.load(Acquire) == 0 && !sandbox::has_filter() {
        // SAFETY: the mapping is new.
        unsafe {
            let address = call(MMAP, [0, bytes, READ | WRITE, SPARSE | MAP_STACK, usize::MAX])?;
            if place.compare_exchange(0, address as u64, AcqRel, Acquire).is_err() {
                call(MUNMAP, [address, bytes]);
            }
        }
    }
    Some(place.load(Acquire) as usize).filter(|&it| it != 0)
}

/// It does nothing if something is mapped there.
pub fn map_zeros_at(address: usize, bytes: usize) {
    const MAP_FIXED_NOREPLACE: usize = 0x10_0000;
    // SAFETY: it replaces nothing.
    unsafe { call(MMAP, [address, bytes, READ | WRITE, SPARSE | MAP_FIXED_NOREPLACE, usize::MAX]) };
}

/// Sleeps while the word has that value. It may return at any time.
pub fn wait(word: &AtomicU32, value: u32, ns: u64) {
    const FUTEX_WAIT: usize = 0;
    if sandbox::has_filter() {
        return (0..100).for_each(|_| core::hint::spin_loop());
    }
    let timeout = [0, ns];
    // SAFETY: both pointers are valid.
    unsafe {
        call(
            FUTEX,
            [word.as_ptr() as usize, FUTEX_WAIT, value as usize, &raw const timeout as usize],
        )
    };
}

pub fn wake(word: &AtomicU32) {
    const FUTEX_WAKE: usize = 1;
    if !sandbox::has_filter() {
        // SAFETY: the pointer is valid.
        unsafe { call(FUTEX, [word.as_ptr() as usize, FUTEX_WAKE, 1]) };
    }
}

/// # Safety
/// The pages must still allow whatever the process does with them.
pub unsafe fn protect(pages: &Range<usize>, protection: usize) -> bool {
    // SAFETY: the caller's promise.
    unsafe { syscall(MPROTECT, [pages.start, pages.len(), protection]) == 0 }
}

/// Signals for this thread wait until `work` has returned. It is given the thread's own mask.
pub fn without_signals<T>(work: impl FnOnce(u64) -> T) -> T {
    const SIG_SETMASK: usize = 2;
    let swap_mask = |new: u64| {
        let mut old = 0u64;
        let arguments = [SIG_SETMASK, &raw const new as usize, &raw mut old as usize, 8];
        // SAFETY: both masks are valid.
        unsafe { call(RT_SIGPROCMASK, arguments) }.map(|_| old)
    };
    let old = swap_mask(ALL_SIGNALS);
    let outcome = work(old.unwrap_or(ALL_SIGNALS));
    old.and_then(swap_mask);
    outcome
}

/// Has the kernel add 0 to the aligned word at `address`, in one step.
pub fn is_writable(address: usize) -> bool {
    const FUTEX_WAKE_OP_PRIVATE: usize = 5 | 128;
    /// The comparison that would wake a waiter is with a value that hardly any word has.
    const ADD_ZERO: usize = 1 << 28 | 0x7ff;
    let unused = 0u32;
    let arguments = [&raw const unused as usize, FUTEX_WAKE_OP_PRIVATE, 0, 0, address, ADD_ZERO];
    // SAFETY: no value changes.
    unsafe { call(FUTEX, arguments) }.is_some()
}

/// Whether the 8 bytes at `address` can be read. The kernel copies a signal mask in before it
/// rejects an invalid request, and hardly any seccomp filter forbids that call.
#[inline(never)]
pub fn is_readable(address: usize) -> bool {
    const EINVAL: isize = 22;
    // SAFETY: the call fails, and so changes nothing.
    !sandbox::has_filter()
        && unsafe { syscall(RT_SIGPROCMASK, [usize::MAX, address, 0, 8]) == -EINVAL }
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
