//! Reads words of the running thread's stack, and never faults.

use core::ops::Range;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use crate::inserted;
use crate::sys::{self, PAGE_BYTES};
use crate::thread::{Thread, stack_pointer, thread, thread_pointer};

/// The kernel keeps twice this much free of other mappings below the main stack.
const MAIN_STACK_BYTES: usize = 64 << 20;

/// glibc and musl keep the range of a thread's stack among this many bytes after the thread
/// pointer, in a structure at the top of that range.
const GLIBC_THREAD_BYTES: usize = 0x780;
const MAX_BYTES_ABOVE_THREAD: usize = 16 << 10;

/// The stack pointer with which the program started.
static MAIN_TOP: AtomicUsize = AtomicUsize::new(0);

/// The preloaded shim must call this on the main thread.
pub fn note_main(top: usize) {
    MAIN_TOP.store(top, Relaxed);
    thread().stack.set([top.saturating_sub(MAIN_STACK_BYTES), top]);
}

pub fn is_top_of_main(sp: usize) -> bool {
    // The entry code may have aligned the stack, or skipped the loader's own arguments.
    sp.abs_diff(MAIN_TOP.load(Relaxed)) <= 32
}

/// Where the thread's own stack may be. It is empty if that is unknown.
#[inline(always)]
pub fn of(thread: &Thread) -> Range<usize> {
    if inserted::IS_BUILT {
        // Its `Thread` may have been that of an earlier thread, with another stack.
        let top = MAIN_TOP.load(Relaxed);
        let (main, [start, end]) = (top.saturating_sub(MAIN_STACK_BYTES)..top, search_descriptor());
        return if main.contains(&stack_pointer()) { main } else { start..end };
    }
    if thread.stack.get()[1] == 0 {
        thread.stack.set(search_descriptor());
    }
    let [start, end] = thread.stack.get();
    start..end
}

/// The offsets differ between versions, so this looks for a start and a size that fit.
#[cold]
fn search_descriptor() -> [usize; 2] {
    let pointer = thread_pointer();
    let in_page = PAGE_BYTES - pointer % PAGE_BYTES;
    let bytes = if crate::loader::is_glibc() { GLIBC_THREAD_BYTES } else { in_page.min(256) };
    let pairs = (pointer..pointer + bytes - 8).step_by(8);
    // SAFETY: the words are in the C library's structure, or in its page.
    let mut pairs = pairs.map(|at| unsafe { (at as *const [usize; 2]).read_volatile() });
    let fits = |&[start, size]: &[usize; 2]| {
        let above = start.wrapping_add(size).wrapping_sub(pointer);
        (PAGE_BYTES..pointer).contains(&start) && size < start && above <= MAX_BYTES_ABOVE_THREAD
    };
    [pairs.find(fits).map_or(pointer, |it| it[0]), pointer]
}

pub struct Stack {
    /// The addresses at which a word is known to be readable.
    known: Range<usize>,
    own: Range<usize>,
    /// Whether all reads so far were of the thread's own stack.
    pub is_own: bool,
}

impl Stack {
    #[inline(always)]
    pub fn above(thread: &Thread, sp: usize) -> Self {
        let own = of(thread);
        let is_own = own.contains(&sp);
        Self { known: sp..if is_own { own.end - 7 } else { sp }, own, is_own }
    }

    /// The walk goes on where a signal has interrupted the thread, perhaps on another stack.
    #[inline(always)]
    pub fn resume_at(&mut self, sp: usize) {
        // After an overflow, that may be in the guard page.
        if self.own.contains(&sp) && !self.known.contains(&sp) && sys::is_readable(sp) {
            self.known = sp..self.own.end - 7;
        }
    }

    #[inline(always)]
    pub fn word(&mut self, address: usize) -> Option<usize> {
        let is_readable = self.known.contains(&address) || self.ask_kernel(address);
        // SAFETY: it can be read.
        is_readable.then(|| unsafe { (address as *const usize).read_unaligned() })
    }

    /// A fiber's stack may be unmapped at any time, so the answer holds only for this walk.
    #[inline(always)]
    fn ask_kernel(&mut self, address: usize) -> bool {
        core::hint::cold_path();
        self.is_own = false;
        let page = address & !(PAGE_BYTES - 1);
        // A read below the main stack would make it grow.
        let is_readable = !self.own.contains(&address) && sys::is_readable(address);
        if is_readable {
            self.known = page..page + PAGE_BYTES - 7;
        }
        is_readable
    }
}
