//! Everything that is particular to the processor.

use core::ffi::c_void;

use aya_ebpf::bindings::pt_regs;
use aya_ebpf::helpers::bpf_probe_read_kernel;
use aya_ebpf::helpers::generated::{bpf_get_current_task_btf, bpf_task_pt_regs};
use profiler_common::event::{Registers, SavedRegisters};

use crate::intrinsics::{opaque, task_word, user_word};
use crate::maps::SETTINGS;

pub const PAGE_BYTES: u64 = 4096;

/// How far a `ret` moves the stack pointer.
pub const RETURN_ADDRESS_BYTES: u64 = 8;

/// A thread resumes less than this far past a probe, unless the probed instruction jumps.
pub const EMULATED_BYTES: u64 = 7;

/// The target's registers at a hit.
#[derive(Clone, Copy)]
pub struct UserRegisters(*const pt_regs);

// Volatile, so that no two loads become one through a computed pointer, which the verifier refuses.
macro_rules! register {
    ($registers:expr, $name:ident) => {
        // SAFETY: the pointer is the program's context.
        unsafe { (&raw const (*$registers.0).$name).read_volatile() }
    };
}

impl UserRegisters {
    #[inline(always)]
    pub fn new(context: *mut c_void) -> Self {
        Self(context.cast())
    }

    #[inline(always)]
    pub fn ip(self) -> u64 {
        register!(self, rip)
    }

    #[inline(always)]
    pub fn sp(self) -> u64 {
        register!(self, rsp)
    }

    #[inline(always)]
    pub fn result(self) -> u64 {
        register!(self, rax)
    }

    /// The integer argument at `position`, or `absent` for a position that no register holds.
    #[inline(always)]
    pub fn argument(self, position: u8, absent: u64) -> u64 {
        let all = (
            register!(self, rdi),
            register!(self, rsi),
            register!(self, rdx),
            register!(self, rcx),
            register!(self, r8),
            register!(self, r9),
        );
        match position {
            0 => all.0,
            1 => all.1,
            2 => all.2,
            3 => all.3,
            4 => all.4,
            5 => all.5,
            _ => absent,
        }
    }

    /// A word of `struct pt_regs` by its number, or 0 for a number past its end.
    #[inline(always)]
    pub fn word(self, number: u8) -> u64 {
        if usize::from(number) >= size_of::<pt_regs>() / 8 {
            return 0;
        }
        // SAFETY: the task is the current one, and the last helper checks the address.
        unsafe {
            // The same registers as the context, on which the verifier allows no arithmetic.
            let saved = bpf_task_pt_regs(bpf_get_current_task_btf()) as *const u64;
            bpf_probe_read_kernel(saved.wrapping_add(number.into())).unwrap_or(0)
        }
    }

    #[inline(always)]
    pub fn are_the_kernels(self) -> bool {
        register!(self, cs) & 3 == 0
    }

    /// The source and the destination of a string copy, where they are user addresses.
    #[inline(always)]
    pub fn copy_pointers(self) -> [u64; 2] {
        let user = |address: u64| if address >> 56 == 0 { address } else { 0 };
        [user(register!(self, rsi)), user(register!(self, rdi))]
    }

    #[inline(always)]
    pub fn for_unwinding(self) -> Registers {
        Registers {
            ip: self.ip(),
            sp: self.sp(),
            bp: register!(self, rbp),
            bx: register!(self, rbx),
        }
    }
}

/// The registers with which the thread entered the kernel.
#[inline(always)]
pub fn saved_user_registers() -> Option<SavedRegisters> {
    // SAFETY: the task is the current one, and the last helper checks the address.
    unsafe {
        let saved = bpf_task_pt_regs(bpf_get_current_task_btf());
        bpf_probe_read_kernel(saved as *const SavedRegisters).ok()
    }
}

/// Faults have no number, and the kernel's probe trampolines use 335 and 336.
#[inline(always)]
pub fn is_own_system_call(number: u64) -> bool {
    (number as i64) >= 0 && number != 335 && number != 336
}

/// The `fs` base. glibc and musl put it just above a thread's stack.
#[inline(always)]
pub fn thread_pointer() -> u64 {
    task_word(SETTINGS.load().thread_pointer_offset)
}

/// The thread's value of a pthread key under glibc: `specific[key / 32][key % 32].data`.
#[inline(always)]
pub fn glibc_specific(key: u64) -> u64 {
    follow(user_word(thread_pointer() + 0x510 + key / 32 * 8), key % 32 * 16 + 8)
}

/// The same for musl: `tsd[key]`.
#[inline(always)]
pub fn musl_specific(key: u64) -> u64 {
    follow(user_word(thread_pointer() + 0x80), key * 8)
}

/// Under the other library, the first word is usually 0, and a failed read costs a page fault.
#[inline(always)]
fn follow(table: u64, offset: u64) -> u64 {
    if table < PAGE_BYTES { 0 } else { user_word(table + offset) }
}

/// Whether a return address looks like the kernel's return-probe trampoline, which is the start
/// of a page that it maps high up.
#[inline(always)]
pub fn is_trampoline(address: u64) -> bool {
    address.is_multiple_of(PAGE_BYTES) && address >> 40 != 0
}

/// The stack pointer that a signal interrupted when it switched to the alternate stack that ends at
/// `top`, or 0.
///
/// The kernel puts the vector registers there, aligned to 64 bytes and of a size that depends on the
/// processor. Below them is the `ucontext_t`, which points back at them: see `get_sigframe`.
#[inline(never)]
pub fn interrupted_sp(top: u64) -> u64 {
    const MAX_VECTOR_BYTES: u64 = 16 << 10;
    const POINTER_BELOW: u64 = 224;
    const SP_BELOW: u64 = 288;
    let mut bytes = 512;
    while bytes < MAX_VECTOR_BYTES {
        let vectors = (top & !63) - bytes;
        if user_word(vectors - POINTER_BELOW) == vectors {
            return user_word(vectors - SP_BELOW);
        }
        bytes = opaque(bytes + 64);
    }
    0
}
