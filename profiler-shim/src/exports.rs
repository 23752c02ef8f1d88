//! The functions that the shim exports. They are written in assembly so that a forwarded call
//! leaves no frame, and so that an exception from `operator new` never unwinds a Rust frame.

use core::arch::naked_asm;

use crate::next::{self, Function, SAMPLED, UNSAMPLED_MALLOC, UNSAMPLED_REALLOC};
use crate::wrappers::{RECORDED_EXPORTS, Wrapper};
use crate::{c, live, pages, sampler};

/// Preserves the three argument registers across a call. The stack must be aligned as at a
/// function's entry.
macro_rules! keeping_arguments {
    ($($line:literal),*) => {
        concat!(
            "push rdi\n.cfi_adjust_cfa_offset 8\npush rsi\n.cfi_adjust_cfa_offset 8\n",
            "push rdx\n.cfi_adjust_cfa_offset 8\n",
            $($line, "\n",)*
            "pop rdx\n.cfi_adjust_cfa_offset -8\npop rsi\n.cfi_adjust_cfa_offset -8\n",
            "pop rdi\n.cfi_adjust_cfa_offset -8\n",
        )
    };
}

/// Defines an export. It runs `$first`, and then `$sample` with the next definition in `rax`. If
/// sampling is disabled, it jumps to its wrapper for recording, or else straight to that definition.
macro_rules! export {
    ($name:ident, [$($first:expr),*], [$($sample:expr),*], $($operands:tt)*) => {
        #[cfg_attr(all(preload, not(inserted)), unsafe(no_mangle))]
        #[unsafe(naked)]
        #[allow(non_snake_case)]
        unsafe extern "C" fn $name() {
            naked_asm!(
                // This aligns the function's section, so that a fast path is in one cache line.
                ".p2align 6",
                ".cfi_startproc",
                $($first,)*
                "2: mov rax, [rip + {sampled} + 8 * {index}]",
                "test rax, rax",
                "jz 4f",
                $($sample,)*
                "4: lea r11, [rip + {recorded} + {wrapper_bytes} * {index}]",
                "cmp qword ptr [r11], 0",
                "je 5f",
                "jmp [r11]",
                "5:",
                keeping_arguments!("mov edi, {index}", "call {find}"),
                "cmp qword ptr [rip + {sampled} + 8 * {index}], 0",
                "jne 2b",
                "jmp rax",
                ".cfi_endproc",
                sampled = sym SAMPLED,
                recorded = sym RECORDED_EXPORTS,
                wrapper_bytes = const size_of::<Wrapper>(),
                index = const Function::$name as usize,
                find = sym next::find,
                $($operands)*
            )
        }
    };
}

// A known allocator's `malloc` never calls back into the shim, so the fast path can be a jump. A
// thread's countdown stays 0, which forces the slow path, until that function is known.
export!(
    malloc,
    [
        "test rdi, rdi",
        "jz 2f",
        "mov rax, [rip + memprofd_thread@GOTTPOFF]",
        "sub fs:[rax], rdi",
        "jbe 3f",
        "jmp [rip + {next}]",
        "3: mov qword ptr fs:[rax], 0"
    ],
    ["jmp {body}"],
    next = sym UNSAMPLED_MALLOC,
    body = sym c::malloc,
);

macro_rules! c_allocators {
    ($($name:ident)*) => {$(export!($name, [], ["jmp {body}"], body = sym c::$name);)*};
}

// The same for `realloc` of a block that is not sampled.
export!(
    realloc,
    [
        "mov r11, [rip + {next}]",
        "test r11, r11",
        "jz 2f",
        "test rsi, rsi",
        "jz 2f",
        live::test_filter!(),
        "jne 2f",
        "mov rax, [rip + memprofd_thread@GOTTPOFF]",
        "sub fs:[rax], rsi",
        "jbe 3f",
        "jmp r11",
        "3: mov qword ptr fs:[rax], 0"
    ],
    ["jmp {body}"],
    next = sym UNSAMPLED_REALLOC,
    factor = const live::HASH_FACTOR,
    counts = sym live::COUNTS,
    body = sym c::realloc,
);

c_allocators!(calloc reallocarray posix_memalign aligned_alloc memalign valloc pvalloc);

macro_rules! releasers {
    ($($name:ident)*) => {$(
        export!(
            $name,
            [
                live::test_filter!(),
                "jne 3f"
            ],
            ["jmp rax", "3:", keeping_arguments!("call {forget}"), "test al, al", "jz 2b", "jmp [rip + {sampled} + 8 * {free}]"],
            free = const Function::free as usize,
            factor = const live::HASH_FACTOR,

            counts = sym live::COUNTS,
            forget = sym sampler::forget,
        );
    )*};
}

releasers! {
    free free_sized free_aligned_sized
    _ZdlPv _ZdaPv
    _ZdlPvm _ZdaPvm
    _ZdlPvRKSt9nothrow_t _ZdaPvRKSt9nothrow_t
    _ZdlPvSt11align_val_t _ZdaPvSt11align_val_t
    _ZdlPvmSt11align_val_t _ZdaPvmSt11align_val_t
    _ZdlPvSt11align_val_tRKSt9nothrow_t _ZdaPvSt11align_val_tRKSt9nothrow_t
}

macro_rules! forms_of_new {
    ($($name:ident)*) => {$(export!($name, [], ["jmp {body}"], body = sym pass_on_new);)*};
}

forms_of_new! {
    _Znwm _Znam
    _ZnwmRKSt9nothrow_t _ZnamRKSt9nothrow_t
    _ZnwmSt11align_val_t _ZnamSt11align_val_t
    _ZnwmSt11align_val_tRKSt9nothrow_t _ZnamSt11align_val_tRKSt9nothrow_t
}

/// Does the work of [`crate::thread::Thread::pass_on`] and then `count`, for the function in `rax`, whose
/// first argument is the size. It keeps all arguments, and a second result in `rdx`.
#[unsafe(naked)]
pub unsafe extern "C" fn pass_on_new() {
    naked_asm!(
        ".p2align 6",
        ".cfi_startproc",
        // A 32-bit offset from here.
        ".cfi_personality 0x1b, {personality}",
        "sub rsp, 24",
        ".cfi_adjust_cfa_offset 24",
        "mov r11, [rip + memprofd_thread@GOTTPOFF]",
        "mov r10, fs:[r11 + 8]",
        "cmp r10, rsp",
        "ja 2f",
        "xor r10d, r10d",
        "2: mov [rsp], r10",
        "mov [rsp + 8], rdi",
        ".if {places}",
        "mov [rsp + 16], rax",
        ".endif",
        "mov fs:[r11 + 8], rsp",
        "call rax",
        "mov r11, [rip + memprofd_thread@GOTTPOFF]",
        "mov rcx, [rsp]",
        "mov rsi, [rsp + 8]",
        "mov fs:[r11 + 8], rcx",
        "test rsi, rsi",
        "jz 5f",
        "sub fs:[r11], rsi",
        "jbe 4f",
        "3: add rsp, 24",
        ".cfi_adjust_cfa_offset -24",
        "ret",
        ".cfi_adjust_cfa_offset 24",
        "4: mov qword ptr fs:[r11], 0",
        "5: mov [rsp], rdx",
        "mov rdi, rax",
        "mov rdx, [rsp + 16]",
        "call {count}",
        "mov rdx, [rsp]",
        "jmp 3b",
        ".cfi_endproc",
        personality = sym exception_passes,
        count = sym sampler::count,
        places = const pages::IS_BUILT as u8,
    )
}

/// The unwinder calls this for a frame of the shim's assembly. It needs no runtime of our own.
pub extern "C" fn exception_passes(_version: i32, actions: i32) -> i32 {
    const CLEANUP_PHASE: i32 = 2;
    const CONTINUE_UNWIND: i32 = 8;
    if actions & CLEANUP_PHASE != 0 {
        sampler::abandon_call();
    }
    CONTINUE_UNWIND
}
