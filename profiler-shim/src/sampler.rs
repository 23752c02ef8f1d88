//! Each thread's countdown of bytes until its next sample.

use core::arch::{asm, global_asm};
use core::cell::Cell;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use crate::{live, markers, poisson};

/// A thread's state. It starts as zeros and needs no teardown. The assembly depends on the offsets
/// of the first two fields.
#[repr(C)]
pub struct Thread {
    /// A block is sampled when its size is at least this.
    pub countdown: Cell<u64>,
    /// The stack pointer of the call being forwarded, or 0. Deeper calls are nested in that one.
    pub outer_call: Cell<usize>,
    /// The interval from which the countdown was drawn, or 0 before the first draw.
    interval: Cell<u64>,
    random: Cell<u64>,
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

#[inline(always)]
fn stack_pointer() -> usize {
    let pointer;
    // SAFETY: it only reads a register.
    unsafe { asm!("mov {}, rsp", out(reg) pointer, options(nomem, nostack, preserves_flags)) };
    pointer
}

impl Thread {
    /// Calls the next allocator, which may call back into the shim.
    #[inline(always)]
    pub fn pass_on<T>(&self, call: impl FnOnce() -> T) -> T {
        let outer = self.outer_call.replace(stack_pointer());
        let result = call();
        // An outer call that is not higher on the stack is stale, because `longjmp` abandoned it.
        self.outer_call.set(if outer > stack_pointer() { outer } else { 0 });
        result
    }

    #[inline(always)]
    pub fn count(&self, address: usize, size: u64) -> usize {
        match self.countdown.get().saturating_sub(size) {
            0 => sample(address, size),
            left => {
                self.countdown.set(left);
                address
            }
        }
    }

    fn draw(&self) -> u64 {
        let mut state = self.random.get();
        self.interval.set(markers::interval());
        let gap = poisson::gap(poisson::random(&mut state), self.interval.get());
        self.random.set(state);
        gap
    }
}

/// Handles a block that has used up the countdown, and returns its address.
#[cold]
pub extern "C" fn sample(address: usize, size: u64) -> usize {
    static THREADS: AtomicU64 = AtomicU64::new(0);
    let thread = thread();
    if thread.interval.get() == 0 {
        // The address varies the seed between runs. The counter covers threads that reuse an
        // address.
        let mut number = THREADS.fetch_add(1, Relaxed);
        thread.random.set(&raw const *thread as u64 ^ poisson::random(&mut number));
        if let left @ 1.. = thread.draw().saturating_sub(size) {
            thread.countdown.set(left);
            return address;
        }
    }
    let interval = thread.interval.get();
    thread.countdown.set(thread.draw());
    let is_nested = thread.outer_call.get() > stack_pointer();
    if !is_nested {
        thread.outer_call.set(0);
    }
    if address != 0 && !is_nested && markers::is_watched() {
        live::insert(address);
        markers::alloc(address, size, poisson::weight(size, interval));
    }
    address
}

/// Must run before the allocator frees the block, since another thread may then get the address.
pub extern "C" fn forget(address: usize) {
    if live::remove(address) {
        markers::free(address);
    }
}
