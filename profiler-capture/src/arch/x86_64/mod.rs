//! x86-64: its registers, its instructions, and how Linux probes them.

pub(crate) mod access;
pub(crate) mod comparisons;
pub(crate) mod exits;
mod hazards;
pub(crate) mod padding;
pub(crate) mod placement;
pub mod ptrace;
pub(crate) mod stub;
pub(crate) mod unwind;
pub(crate) mod usdt;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, OpAccess};

pub use hazards::Hazards;

pub(crate) const PAGE_BYTES: u64 = 4096;
pub(crate) const MAX_INSTRUCTION_BYTES: u64 = 15;

/// The structures and members that lead from the kernel's `task_struct` to the thread pointer.
pub(crate) const THREAD_POINTER_PATH: &[(&str, &str)] =
    &[("task_struct", "thread"), ("thread_struct", "fsbase")];

/// `AUDIT_ARCH_X86_64`, by which a seccomp filter knows a native system call.
pub(crate) const AUDIT_ARCH: u32 = 0xc000_003e;

/// Other tools put the architecture into the names of their symbols and programs.
pub(crate) const LIBUNWIND_STEP: &[u8] = b"_ULx86_64_step";
pub(crate) const VALGRIND_SUFFIX: &str = "-amd64-linux";
pub(crate) const QEMU_USER: &str = "qemu-x86_64";

/// The kernel's name for the clock that [`counter`] reads.
pub(crate) const COUNTER_NAME: &str = "tsc";

pub(crate) fn counter() -> u64 {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { std::arch::x86_64::_rdtsc() }
}

#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: it is only a hint.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}

/// The registers that keep their values across a call.
pub(crate) fn callee_saved(all: &profiler_common::event::SavedRegisters) -> [u64; 6] {
    [all.bx, all.bp, all.r12, all.r13, all.r14, all.r15]
}

/// Whether there is a quick instruction that gives the number of the CPU.
pub(crate) fn has_rdpid() -> bool {
    use std::arch::x86_64::__cpuid_count;
    static ANSWER: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        __cpuid_count(0, 0).eax >= 7 && __cpuid_count(7, 0).ecx >> 22 & 1 != 0
    });
    *ANSWER
}

/// Returns its argument. The kernel emulates the first instruction, so a probe there costs one trap.
#[unsafe(naked)]
pub(crate) extern "C" fn emulated_dummy(size: usize) -> usize {
    std::arch::naked_asm!("push rdi", "pop rax", "ret")
}

/// Returns its argument. The kernel single-steps the first instruction.
#[unsafe(naked)]
pub(crate) extern "C" fn stepped_dummy(size: usize) -> usize {
    std::arch::naked_asm!("mov rax, rdi", "ret")
}

/// The addresses of the decoded instructions are their offsets in `code`.
fn decoder(code: &[u8]) -> Decoder<'_> {
    Decoder::new(64, code, DecoderOptions::NONE)
}

fn is_call(instruction: &Instruction) -> bool {
    matches!(instruction.flow_control(), FlowControl::Call | FlowControl::IndirectCall)
}

fn is_write(access: OpAccess) -> bool {
    !matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess)
}

/// The caller's registers, as a probe would find them on a return to it.
#[cfg(test)]
#[inline(always)]
pub(crate) fn own_registers() -> profiler_common::event::Registers {
    // SAFETY: zeros are a valid context, and nothing ever switches back to it.
    let saved = unsafe {
        let mut context: libc::ucontext_t = std::mem::zeroed();
        libc::getcontext(&mut context);
        context.uc_mcontext.gregs
    };
    let [ip, sp, bp, bx] = [libc::REG_RIP, libc::REG_RSP, libc::REG_RBP, libc::REG_RBX]
        .map(|index| saved[index as usize] as u64);
    profiler_common::event::Registers { ip, sp, bp, bx }
}
