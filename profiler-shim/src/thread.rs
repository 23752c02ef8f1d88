//! What the shim keeps for each thread.

use core::arch::{asm, global_asm};
use core::cell::Cell;

use crate::inserted;
use crate::samples::Sample;

/// It starts as zeros and needs no teardown. The assembly depends on the offsets of the first two
/// fields.
#[repr(C)]
pub struct Thread {
    /// A block is sampled when its size is at least this.
    pub countdown: Cell<u64>,
    /// The stack pointer of the call being forwarded, or 0. Deeper calls are nested in that one.
    pub outer_call: Cell<usize>,
    /// The interval from which the countdown was drawn, or 0 before the first draw.
    pub interval: Cell<u64>,
    pub random: Cell<u64>,
    /// The sampled block that is being resized, or 0.
    pub resized: Cell<(usize, Sample)>,
    /// The same, if it is a placed block.
    pub resized_placed: Cell<usize>,
    /// Whether an inserted sampler looks at each new block until the next sample.
    pub checks_blocks: Cell<bool>,

    /// The start and the end of its stack, or zeros before the first walk.
    pub stack: Cell<[usize; 2]>,
    /// The rest is for recording.
    /// The least size of a block that may be the one that the outer call returns.
    pub outer_size: Cell<u64>,
    /// 0 before its first record.
    pub number: Cell<u32>,
    /// The block that the outer call frees, or 0.
    pub outer_freed: Cell<usize>,
    pub stack_slot: Cell<u8>,
    /// How many of its records are in the making. A signal handler can add one.
    pub open_records: Cell<u8>,
}

// Stable Rust has no thread-locals without std. Those of a preloaded library are at a fixed offset
// from the thread pointer, so accessing them needs no function call.
global_asm!(
    ".pushsection .tbss, \"awT\", @nobits",
    ".balign 8",
    ".globl memprofd_thread",
    ".hidden memprofd_thread",
    ".type memprofd_thread, @tls_object",
    "memprofd_thread: .zero {size}",
    ".popsection",
    size = const size_of::<Thread>(),
);

#[inline(always)]
pub fn thread() -> &'static Thread {
    if inserted::IS_BUILT {
        return inserted::threads::own();
    }
    let address: *const Thread;
    // SAFETY: this is the thread's own copy, which outlives its calls. All zeros is a valid value.
    unsafe {
        asm!(
            "mov {0}, fs:[0]",
            "add {0}, [rip + memprofd_thread@GOTTPOFF]",
            out(reg) address,
            options(pure, readonly, nostack),
        );
        &*address
    }
}

/// The C library's structure for the thread is there.
#[inline(always)]
pub fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: the word at the thread pointer is that pointer itself.
    unsafe { asm!("mov {}, fs:[0]", out(reg) pointer, options(pure, readonly, nostack)) };
    pointer
}

#[inline(always)]
pub fn stack_pointer() -> usize {
    let pointer;
    // SAFETY: it only reads a register.
    unsafe { asm!("mov {}, rsp", out(reg) pointer, options(nomem, nostack, preserves_flags)) };
    pointer
}

/// Whether glibc knows this to be the only thread. Its own `malloc` then takes no lock either.
#[inline(always)]
pub fn is_alone() -> bool {
    let flag: *const u8;
    // SAFETY: it is null, or the address of that variable.
    unsafe {
        asm!(".weak __libc_single_threaded", "mov {}, [rip + __libc_single_threaded@GOTPCREL]", out(reg) flag, options(pure, readonly, nostack));
        !flag.is_null() && flag.read_volatile() != 0
    }
}

impl Thread {
    /// Calls the next allocator, which may call back into the shim.
    #[inline(always)]
    pub fn pass_on<T>(&self, call: impl FnOnce() -> T) -> T {
        let outer = self.outer_call.replace(stack_pointer());
        let result = call();
        self.restore_outer_call(outer, stack_pointer());
        result
    }

    /// An outer call that is not higher on the stack is stale, because `longjmp` abandoned it.
    #[inline(always)]
    pub fn restore_outer_call(&self, outer: usize, own: usize) {
        self.outer_call.set(if outer > own { outer } else { 0 });
    }
}
