//! Keeps each thread's state in a table, under the thread's pointer.
//!
//! Nothing tells of a thread's exit, so a new thread inherits the state of one that had the same
//! pointer, and takes another's place if there is no room. A countdown has no memory, so that biases
//! nothing. No field leads to memory, so two threads that share an entry for a moment harm nothing.

use core::mem::offset_of;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU64, AtomicUsize};

use crate::live::HASH_FACTOR;
use crate::thread::{Thread, thread_pointer};

const ENTRIES: usize = 1 << 12;

/// A thread's entry is one of this many, from its first choice on.
const CHOICES: usize = 8;

#[repr(C, align(128))]
pub struct Entry {
    thread: Thread,
    owner: AtomicUsize,
}

// SAFETY: see the top of this file.
unsafe impl Sync for Entry {}

pub const OWNER: usize = offset_of!(Entry, owner);
const _: () = assert!(size_of::<Entry>() == 1 << 7 && ENTRIES == 1 << 12, "as in `first_choice`");

// SAFETY: all zeros is a valid value.
pub static TABLE: [Entry; ENTRIES] = unsafe { core::mem::zeroed() };

/// A bit for each entry that has an owner, so that a fork need not touch the others' pages.
static IN_USE: [AtomicU64; ENTRIES / 64] = [const { AtomicU64::new(0) }; ENTRIES / 64];
static EVICTIONS: AtomicUsize = AtomicUsize::new(0);

/// Puts the address of the thread's first choice into `r8`, and compares that entry's owner with
/// the thread. It changes `rax` and `r10`.
macro_rules! first_choice {
    () => {
        concat!(
            "mov r10, fs:[0]; imul eax, r10d, {factor}; shr eax, 20; shl eax, 7\n",
            "lea r8, [rip + {threads}]; add r8, rax; cmp [r8 + {owner}], r10\n",
        )
    };
}
pub(super) use first_choice;

#[inline(always)]
pub fn own() -> &'static Thread {
    let pointer = thread_pointer();
    let first = ((pointer as u32).wrapping_mul(HASH_FACTOR) >> 20) as usize;
    match &TABLE[first % ENTRIES] {
        entry if entry.owner.load(Relaxed) == pointer => &entry.thread,
        _ => search(pointer, first),
    }
}

#[inline(never)]
fn search(pointer: usize, first: usize) -> &'static Thread {
    let mut choices = (first..first + CHOICES).map(|it| it % ENTRIES);
    if let Some(index) = choices.clone().find(|&it| TABLE[it].owner.load(Relaxed) == pointer) {
        return &TABLE[index].thread;
    }
    let takes =
        |&it: &usize| TABLE[it].owner.compare_exchange(0, pointer, Relaxed, Relaxed).is_ok();
    // In turn, so that two threads that are both alive do not evict each other for ever.
    let evicted = || first + EVICTIONS.fetch_add(1, Relaxed) % CHOICES;
    let index = choices.find(takes).unwrap_or_else(evicted) % ENTRIES;
    TABLE[index].owner.store(pointer, Relaxed);
    IN_USE[index / 64].fetch_or(1 << (index % 64), Relaxed);
    forget_calls(&TABLE[index].thread);
    &TABLE[index].thread
}

fn forget_calls(thread: &Thread) {
    thread.outer_call.set(0);
    thread.resized.take();
    thread.open_records.set(0);
}

/// Call this in a new child. Its threads will get the pointers of its parent's, which may have been
/// in the middle of a call, and must not draw the same numbers.
pub fn after_fork() {
    let is_in_use =
        |&it: &usize| IN_USE[it / 64 % IN_USE.len()].load(Relaxed) >> (it % 64) & 1 != 0;
    for index in (0..ENTRIES).filter(is_in_use) {
        let Entry { thread, owner } = &TABLE[index];
        if owner.load(Relaxed) != thread_pointer() {
            forget_calls(thread);
            thread.interval.set(0);
            thread.countdown.set(0);
        }
    }
}
