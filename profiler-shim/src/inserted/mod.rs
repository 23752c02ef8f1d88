//! The build that memprofd inserts into a running process. No loader knows of it, so it has no
//! thread-locals, and memprofd tells it what to wrap and which words to replace.

mod bodies;
mod patches;
pub mod threads;

use core::arch::asm;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU8, AtomicU64};

use crate::shared::insertion::{Control, Function, MISSED_FREE};
use crate::thread::thread;
use crate::unwind::{modules, stack};
use crate::{clock, live, report, sampler, wrappers};

pub const IS_BUILT: bool = cfg!(inserted);

/// Until a free has been missed, new blocks are checked in one of this many gaps between samples.
const CHECKED_SHARE: u64 = 8;

#[cfg_attr(inserted, unsafe(link_section = ".bss.memprofd_control"))]
// SAFETY: all zeros is a valid value.
static CONTROL: Control<AtomicU64, AtomicU8> = unsafe { core::mem::zeroed() };

pub fn files_of_start() -> usize {
    CONTROL.setup.files_of_start.load(Relaxed) as usize
}

fn function(index: usize) -> Option<Function> {
    let words = CONTROL.functions.get(index)?.each_ref().map(|it| it.load(Relaxed));
    // SAFETY: memprofd has packed them, or they are zeros.
    Some(unsafe { Function::unpack(words) })
}

/// Does the work of a constructor. A child that was forked in the middle of it does it again.
///
/// # Safety
/// Nothing may lead to a wrapper yet.
unsafe fn start() {
    clock::find();
    stack::note_main(CONTROL.setup.main_stack_top.load(Relaxed) as usize);
    // SAFETY: the caller's promise.
    unsafe {
        modules::note_permanent();
        for index in 0..CONTROL.setup.function_count.load(Relaxed) as usize {
            let Some(it) = function(index) else { return };
            wrappers::set(index, bodies::of(it), it.target as usize, it.signature);
        }
    }
}

/// The program may hold an address of `free` from before the insertion, in a register or on its heap.
/// A sampled block that is handed out again has been freed through one, and must not pass for a leak.
#[inline(always)]
pub fn note_new_block(address: usize) {
    if live::contains(address) {
        CONTROL.status.missed_frees.fetch_add(1, Relaxed);
        report::free(address | MISSED_FREE as usize);
        sampler::forget(address);
    }
}

/// Keeps the flags of the floating-point unit, which sampling would set.
#[inline(always)]
pub fn around_sample<T>(sample: impl FnOnce() -> T) -> T {
    let mut flags = 0u32;
    // SAFETY: it writes those four bytes.
    unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut flags, options(nostack, preserves_flags)) };
    let result = sample();
    // SAFETY: only the flags for exceptions can have changed.
    unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const flags, options(nostack)) };
    let (thread, has_missed) = (thread(), CONTROL.status.missed_frees.load(Relaxed) != 0);
    thread.checks_blocks.set(has_missed || thread.next_random().is_multiple_of(CHECKED_SHARE));
    // The stub is no longer called by now, and memprofd may have found more words.
    if CONTROL.status.is_ready.load(Relaxed) != 0 {
        patches::apply_queued();
    }
    result
}
