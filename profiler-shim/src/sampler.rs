//! Each thread's countdown of bytes until its next sample.

use core::arch::{asm, global_asm};
use core::cell::Cell;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};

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
    /// The sampled block that is being resized, or 0.
    resized: Cell<usize>,
}

/// Varies the seeds of new threads, which may reuse an address.
static THREAD_SEEDS: AtomicU64 = AtomicU64::new(0);

/// Whether a block can be freed at any time without the shim's knowledge.
static MISSES_FREES: AtomicBool = AtomicBool::new(false);

/// Whether a block has been sampled since the last [`forget_any`].
static HAS_NEW_SAMPLES: AtomicBool = AtomicBool::new(false);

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
        self.restore_outer_call(outer, stack_pointer());
        result
    }

    /// An outer call that is not higher on the stack is stale, because `longjmp` abandoned it.
    #[inline(always)]
    pub fn restore_outer_call(&self, outer: usize, own: usize) {
        self.outer_call.set(if outer > own { outer } else { 0 });
    }

    /// An empty block counts as one byte, or it could never be sampled.
    #[inline(always)]
    pub fn count(&self, address: usize, size: u64) -> usize {
        match self.countdown.get().saturating_sub(size.max(1)) {
            0 => sample(address, size),
            left => {
                self.countdown.set(left);
                address
            }
        }
    }

    /// Seeds the thread if it has not drawn yet, and tells whether that was so.
    fn seed_if_new(&self) -> bool {
        let is_new = self.interval.get() == 0;
        if is_new {
            // The address varies the seed between runs.
            let mut number = THREAD_SEEDS.fetch_add(1, Relaxed);
            self.random.set(&raw const *self as u64 ^ poisson::random(&mut number));
        }
        is_new
    }

    fn next_random(&self) -> u64 {
        let mut state = self.random.get();
        let number = poisson::random(&mut state);
        self.random.set(state);
        number
    }

    fn draw(&self) -> u64 {
        self.interval.set(markers::interval());
        poisson::gap(self.next_random(), self.interval.get())
    }
}

pub extern "C" fn count(address: usize, size: u64) -> usize {
    thread().count(address, size)
}

/// Handles a block that has used up the countdown, and returns its address.
#[cold]
fn sample(address: usize, size: u64) -> usize {
    let thread = thread();
    if thread.seed_if_new()
        && let left @ 1.. = thread.draw().saturating_sub(size.max(1))
    {
        thread.countdown.set(left);
        return address;
    }
    let interval = thread.interval.get();
    thread.countdown.set(thread.draw());
    let is_nested = thread.outer_call.get() > stack_pointer();
    if !is_nested {
        thread.outer_call.set(0);
    }
    let is_kept = poisson::is_kept(thread.next_random(), size.max(1), interval);
    if address != 0 && !is_nested && is_kept && markers::is_watched() {
        live::insert(address);
        markers::alloc(address, size, poisson::weight(size.max(1), interval));
        HAS_NEW_SAMPLES.store(true, Relaxed);
        if MISSES_FREES.load(Relaxed) {
            markers::unreported_frees();
        }
    }
    address
}

/// Must run before the allocator frees the block, since another thread may then get the address.
pub extern "C" fn forget(address: usize) {
    if live::remove(address) {
        markers::free(address);
    }
}

/// As [`forget`], for a call that may fail. If it returns `true`, [`end_resize`] must follow.
#[inline(always)]
pub fn begin_resize(address: usize) -> bool {
    let is_sampled = live::remove(address);
    if is_sampled {
        thread().resized.set(address);
        markers::resize(address);
    }
    is_sampled
}

/// No new block for a size other than 0 means that the old one is still there.
#[cold]
pub fn end_resize(old: usize, new: usize, size: u64) {
    thread().resized.set(0);
    if new == 0 && size != 0 {
        live::insert(old);
    }
    markers::resized(old, new, size);
}

/// An exception leaves the allocator.
pub fn abandon_call() {
    thread().outer_call.set(0);
    if let old @ 1.. = thread().resized.get() {
        end_resize(old, 0, 1);
    }
}

/// The allocator is about to free blocks that the call does not name.
pub fn forget_any() {
    if HAS_NEW_SAMPLES.swap(false, Relaxed) {
        markers::unreported_frees();
    }
}

/// From now on, no block may count as live.
pub fn stop_following() {
    MISSES_FREES.store(true, Relaxed);
    forget_any();
}

/// Gives the thread the random state that its child is to inherit, and returns a seed with which
/// the parent goes on. A countdown has no memory, so drawing it again biases nothing.
pub fn seed_child() -> u64 {
    thread().seed_if_new();
    let mut state = thread().random.get();
    seed(poisson::random(&mut state));
    poisson::random(&mut state)
}

pub fn seed(mut state: u64) {
    let thread = thread();
    THREAD_SEEDS.store(poisson::random(&mut state), Relaxed);
    thread.random.set(poisson::random(&mut state));
    thread.countdown.set(thread.draw());
}
