//! Replaces the words that memprofd has found. Only a store from inside the process is sure to be
//! seen in one piece, and only here can a library be kept from being unloaded meanwhile.
//!
//! Nothing here waits. What cannot be done now stays queued for a later call.

use core::arch::naked_asm;
use core::mem::{offset_of, transmute};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU64};

use super::CONTROL;
use crate::shared::insertion::{Control, Patch};
use crate::sys::{self, PAGE_BYTES, WRITE};
use crate::{loader, sandbox};

static HAS_STARTED: AtomicBool = AtomicBool::new(false);

/// The stub jumps here in place of an allocator's function, whose address is in `rax`.
#[cfg_attr(inserted, unsafe(export_name = "memprofd_enter"))]
#[unsafe(naked)]
unsafe extern "C" fn enter() {
    naked_asm!(
        ".cfi_startproc",
        "lea r11, [rip + {control}]",
        "mov r10, [r11 + {patched}]",
        "cmp byte ptr [r11 + r10 + {is_queued}], 0",
        "jne 2f",
        "jmp rax",
        "2: push rax; push rdi; push rsi; push rdx; push rcx; push r8; push r9",
        ".cfi_adjust_cfa_offset 56",
        "call {apply}",
        "pop r9; pop r8; pop rcx; pop rdx; pop rsi; pop rdi; pop rax",
        ".cfi_adjust_cfa_offset -56",
        "jmp rax",
        ".cfi_endproc",
        control = sym CONTROL,
        patched = const offset_of!(Control<u64, u8>, status.patched),
        is_queued = const offset_of!(Control<u64, u8>, is_queued),
        apply = sym apply_queued,
    )
}

fn queued(index: usize) -> Option<Patch<usize>> {
    CONTROL.is_queued.get(index).filter(|it| it.load(Acquire) != 0)?;
    let Patch { address, old, new, protection, unloadable } = CONTROL.patches.get(index)?;
    let [address, old, new, protection, unloadable] =
        [address, old, new, protection, unloadable].map(|it| it.load(Relaxed) as usize);
    Some(Patch { address, old, new, protection, unloadable })
}

pub extern "C" fn apply_queued() {
    let status = &CONTROL.status;
    let may_go_on = || status.patcher.load(Relaxed) == 0 && !sandbox::has_filter();
    let next = || status.patched.load(Acquire) as usize;
    let Some(first) = queued(next()).filter(|_| may_go_on()) else { return };
    // This comes first, so that a busy loader costs the other threads no system call.
    let mut lock = if first.unloadable == 0 { None } else { LoaderLock::try_take() };
    if first.unloadable != 0 && lock.is_none() {
        return;
    }
    // SAFETY: it has no arguments.
    let process = unsafe { sys::call(sys::GETPID, []) }.unwrap_or(1) as u64;
    if status.patcher.compare_exchange(0, process, Acquire, Relaxed).is_err() {
        return;
    }
    if !HAS_STARTED.load(Relaxed) {
        // SAFETY: no patch has been applied.
        unsafe { super::start() };
        HAS_STARTED.store(true, Relaxed);
    }
    // The pages come first, and then their words in one go, since the program may compare two of those.
    loop {
        let (first, mut pages) = (next(), OpenPages::default());
        let end = first
            + (first..).map_while(queued).take_while(|&it| pages.prepare(it, &mut lock)).count();
        if end == first {
            break;
        }
        (first..end).filter_map(queued).for_each(|patch| pages.apply(patch));
        status.patched.store(end as u64, Release);
    }
    status.patcher.store(0, Release);
}

/// Pages that can be written, each with its own protection if that is to be restored.
#[derive(Default)]
struct OpenPages([(usize, Option<usize>); 32]);

impl OpenPages {
    fn has(&self, address: usize) -> bool {
        address != 0 && self.0.iter().any(|it| it.0 == address & !(PAGE_BYTES - 1))
    }

    /// Opens the patch's page if it should be. Tells whether the patch's turn has come.
    fn prepare(&mut self, patch: Patch<usize>, lock: &mut Option<LoaderLock>) -> bool {
        if patch.unloadable != 0 {
            if lock.is_none() {
                *lock = LoaderLock::try_take();
            }
            if lock.is_none() || !is_still_loaded(patch) {
                return lock.is_some();
            }
        }
        if patch.address == 0 || self.has(patch.address) {
            return true;
        }
        let Some(free) = self.0.iter_mut().find(|it| it.0 == 0) else { return false };
        let start = patch.address & !(PAGE_BYTES - 1);
        if sys::is_writable(patch.address) {
            *free = (start, None);
        // SAFETY: the page only gains a permission.
        } else if unsafe { sys::protect(&(start..start + PAGE_BYTES), patch.protection | WRITE) } {
            // This takes the fault for a private copy now.
            sys::is_writable(patch.address);
            *free = (start, Some(patch.protection));
        } else {
            CONTROL.status.failed.fetch_add(1, Relaxed);
        }
        true
    }

    fn apply(&self, Patch { address, old, new, .. }: Patch<usize>) {
        if self.has(address) {
            // SAFETY: the word is aligned and writable, and a wrapper behaves as its target does.
            let word = unsafe { AtomicU64::from_ptr(address as *mut u64) };
            let _has_changed_since = word.compare_exchange(old as u64, new as u64, SeqCst, Relaxed);
        }
    }
}

impl Drop for OpenPages {
    fn drop(&mut self) {
        for (start, own) in self.0.iter().filter_map(|it| Some((it.0, it.1?))) {
            // SAFETY: that is the protection that it had.
            unsafe { sys::protect(&(start..start + PAGE_BYTES), own) };
        }
    }
}

/// The loader's lock must be held.
fn is_still_loaded(patch: Patch<usize>) -> bool {
    loader::files().any(|file| file.dynamic as usize == patch.unloadable)
}

/// While this is held, no file is half loaded, and none is unloaded.
struct LoaderLock(usize);

impl LoaderLock {
    fn try_take() -> Option<Self> {
        let (mutex, try_lock) = (CONTROL.setup.loader_lock.load(Relaxed), &CONTROL.setup.try_lock);
        let lock = (mutex != 0 && Self::call(try_lock, mutex as usize) == 0)
            .then(|| Self(mutex as usize))?;
        // The mutex is recursive, and this very call may come from within the loader.
        // SAFETY: that is its count.
        let depth = unsafe { (mutex as *const u32).add(1).read_volatile() };
        let is_outside = depth == u32::from(try_lock.load(Relaxed) != 0);
        // A fork frees the lock in the child, whatever state the list was in.
        (is_outside && loader::is_list_consistent()).then_some(lock)
    }

    fn call(function: &AtomicU64, mutex: usize) -> i32 {
        match function.load(Relaxed) {
            0 => 0,
            // SAFETY: it is a function of the C library that takes a mutex, and leaves `errno` alone.
            address => unsafe { transmute::<u64, extern "C" fn(usize) -> i32>(address)(mutex) },
        }
    }
}

impl Drop for LoaderLock {
    fn drop(&mut self) {
        Self::call(&CONTROL.setup.unlock, self.0);
    }
}
