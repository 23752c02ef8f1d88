//! The inserted sampler's quick bodies of wrappers. Each leaves whatever is special to a general one.

use core::arch::naked_asm;
use core::mem::{offset_of, transmute};

use super::threads::{self, first_choice};
use crate::pages::Call;
use crate::shared::insertion::{Body, Function};
use crate::thread::{Thread, thread};
use crate::wrappers::{self, Wrapper};
use crate::{call, live};

pub fn of(function: Function) -> usize {
    match function.body {
        Body::General => wrappers::body_for(function.signature),
        Body::Malloc => malloc as *const () as usize,
        Body::Calloc => calloc as *const () as usize,
        Body::Realloc => realloc as *const () as usize,
        Body::New | Body::AlignedNew => new as *const () as usize,
    }
}

/// Takes the size in `r9` off the thread's countdown, or jumps to `{slow}` with nothing changed.
macro_rules! count_down {
    () => {
        concat!(
            "test r9, r9; jz {slow}\n",
            first_choice!(),
            "jne {slow}\n",
            "mov rax, [r8]; sub rax, r9; jbe {slow}; mov [r8], rax\n",
        )
    };
}

/// Defines a body for a function with up to three arguments. `$size` puts the size into `r9`.
macro_rules! allocating {
    ($(#[$attribute:meta])* $name:ident, [$($size:expr),*] $($operands:tt)*) => {
        $(#[$attribute])*
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            naked_asm!(
                ".p2align 6",
                ".cfi_startproc",
                $($size,)*
                count_down!(),
                "cmp byte ptr [r8 + {checks}], 0",
                "jne {checked}",
                "jmp [r11 + {target}]",
                ".cfi_endproc",
                slow = sym call::call,
                checked = sym checked,
                checks = const offset_of!(Thread, checks_blocks),
                threads = sym threads::TABLE,
                owner = const threads::OWNER,
                factor = const live::HASH_FACTOR,
                target = const offset_of!(Wrapper, target)
                $($operands)*
            )
        }
    };
}

allocating!(malloc, ["mov r9, rdi"]);
allocating!(calloc, ["mov r9, rdi; imul r9, rsi; jo {slow}"]);
allocating!(realloc, [live::test_filter!(), "jne {slow}", "mov r9, rsi"], counts = sym live::COUNTS);
allocating!(
    #[cfg_attr(inserted, unsafe(export_name = "memprofd_malloc"))]
    first_function,
    ["lea r11, [rip + {wrappers}]", "mov r9, rdi"],
    wrappers = sym wrappers::WRAPPERS
);

#[cfg_attr(inserted, unsafe(export_name = "memprofd_free"))]
#[unsafe(naked)]
unsafe extern "C" fn second_function() {
    naked_asm!(
        ".p2align 6",
        ".cfi_startproc",
        live::test_filter!(),
        "jne 2f",
        "jmp [rip + {wrappers} + {second} + {target}]",
        "2: lea r11, [rip + {wrappers} + {second}]",
        "jmp {slow}",
        ".cfi_endproc",
        slow = sym call::call,
        factor = const live::HASH_FACTOR,
        counts = sym live::COUNTS,
        wrappers = sym wrappers::WRAPPERS,
        second = const size_of::<Wrapper>(),
        target = const offset_of!(Wrapper, target),
    )
}

/// Calls the target, and looks whether its block is one that seems to be live.
#[unsafe(naked)]
unsafe extern "C" fn checked() {
    naked_asm!(
        ".cfi_startproc",
        "push rax",
        ".cfi_adjust_cfa_offset 8",
        "call [r11 + {target}]",
        "pop rcx",
        ".cfi_adjust_cfa_offset -8",
        "mov rdi, rax",
        live::test_filter!(),
        "jne {check}",
        "mov rax, rdi",
        "ret",
        ".cfi_endproc",
        check = sym check,
        factor = const live::HASH_FACTOR,
        counts = sym live::COUNTS,
        target = const offset_of!(Wrapper, target),
    )
}

extern "C" fn check(block: usize) -> usize {
    super::note_new_block(block);
    block
}

/// The unwinder cannot find the sampler, so `operator new` is only ever jumped to.
#[unsafe(naked)]
unsafe extern "C" fn new() {
    naked_asm!(
        ".p2align 6",
        ".cfi_startproc",
        "mov r9, rdi",
        count_down!(),
        "jmp [r11 + {target}]",
        ".cfi_endproc",
        slow = sym slow_new,
        threads = sym threads::TABLE,
        owner = const threads::OWNER,
        factor = const live::HASH_FACTOR,
        target = const offset_of!(Wrapper, target),
    )
}

/// Some forms return the size too.
#[unsafe(naked)]
unsafe extern "C" fn slow_new() {
    naked_asm!(
        ".cfi_startproc",
        "push rdi; push rsi; push rdx; push rcx; push r11",
        ".cfi_adjust_cfa_offset 40",
        "mov rdx, r11",
        "call {substitute}",
        "pop r11; pop rcx; pop rdx; pop rsi; pop rdi",
        ".cfi_adjust_cfa_offset -40",
        "test rax, rax",
        "jz 2f",
        "mov rdx, rdi",
        "ret",
        "2: jmp [r11 + {target}]",
        ".cfi_endproc",
        substitute = sym substitute,
        target = const offset_of!(Wrapper, target),
    )
}

/// Gets a block that may be a sample from the function that `operator new` is built on, which throws
/// nothing. Gives 0 if that fails, and the operator then runs the program's handler.
extern "C" fn substitute(size: usize, alignment: usize, wrapper: &Wrapper) -> usize {
    let Some(function) = super::function(wrapper.index()) else { return 0 };
    let [a, b] = if function.body == Body::AlignedNew { [alignment, size] } else { [size, 0] };
    // SAFETY: it is `memalign` or `malloc`, and those are its arguments.
    let block = thread().pass_on(|| unsafe {
        transmute::<u64, extern "C" fn(usize, usize) -> usize>(function.substitute)(a, b)
    });
    if block != 0 {
        super::note_new_block(block);
        thread().count(block, size as u64, Call::Other);
    }
    block
}
