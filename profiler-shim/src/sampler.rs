//! Each thread's count of bytes to its next sample.

use core::arch::{asm, global_asm};
use core::cell::Cell;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use crate::{live, markers, poisson};

/// Starts as zeros, and needs no teardown. The assembly knows where the first two fields are.
#[repr(C)]
pub struct Thread {
    /// A block is sampled when its size is at least this.
    pub countdown: Cell<u64>,
    /// The stack pointer of a call that is being passed on, or 0. Deeper ones are part of it.
    pub outer_call: Cell<usize>,
    /// That with which the countdown was drawn. 0 before the first.
    interval: Cell<u64>,
    random: Cell<u64>,
}

// Stable Rust has no thread-locals without std. A preloaded library's are at a fixed distance from
// the thread pointer, so reaching them calls nothing.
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
    // SAFETY: this is the thread's own copy, which outlives its calls. Zeros are a valid one.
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
    /// Makes a call of the next allocator, which may come back through the shim.
    #[inline(always)]
    pub fn pass_on<T>(&self, call: impl FnOnce() -> T) -> T {
        let outer = self.outer_call.replace(stack_pointer());
        let result = call();
        // One that is not above was left by `longjmp`.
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

/// A block has used up the countdown. Returns its address.
#[cold]
pub extern "C" fn sample(address: usize, size: u64) -> usize {
    static THREADS: AtomicU64 = AtomicU64::new(0);
    let thread = thread();
    if thread.interval.get() == 0 {
        // The address differs between runs, and a new thread may have that of an old one.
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

/// Comes before the allocator frees the block, since another thread may then be handed it.
pub extern "C" fn forget(address: usize) {
    if live::remove(address) {
        markers::free(address);
    }
}
