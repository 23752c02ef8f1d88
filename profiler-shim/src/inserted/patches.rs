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

fn next() -> Option<Patch<usize>> {
    let index = CONTROL.status.patched.load(Acquire) as usize;
    CONTROL.is_queued.get(index).filter(|it| it.load(Acquire) != 0)?;
    let Patch { address, old, new, protection, unloadable } = CONTROL.patches.get(index)?;
    let [address, old, new, protection, unloadable] =
        [address, old, new, protection, unloadable].map(|it| it.load(Relaxed) as usize);
    Some(Patch { address, old, new, protection, unloadable })
}

pub extern "C" fn apply_queued() {
    let status = &CONTROL.status;
    let may_go_on = || status.patcher.load(Relaxed) == 0 && !sandbox::has_filter();
    let Some(first) = next().filter(|_| may_go_on()) else { return };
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
    let mut page = OpenPage::default();
    while let Some(patch) = next() {
        if patch.unloadable != 0 && lock.is_none() {
            lock = LoaderLock::try_take();
        }
        if patch.unloadable != 0 && lock.is_none() {
            break;
        }
        let is_its_file = |file: &loader::File| file.dynamic as usize == patch.unloadable;
        if patch.address != 0 && (patch.unloadable == 0 || loader::files().any(is_its_file)) {
            status.failed.fetch_add((!page.apply(patch)).into(), Relaxed);
        }
        status.patched.fetch_add(1, Release);
    }
    drop(page);
    status.patcher.store(0, Release);
}

/// The page of the latest patch, which is writable.
#[derive(Default)]
struct OpenPage {
    start: usize,
    /// Its own protection, if that is to be restored.
    protection: Option<usize>,
}

impl OpenPage {
    /// Tells whether the word could be written.
    fn apply(&mut self, Patch { address, old, new, protection, .. }: Patch<usize>) -> bool {
        let start = address & !(PAGE_BYTES - 1);
        if start != self.start {
            *self = Self::default();
            let protection = (!sys::is_writable(address)).then_some(protection);
            // SAFETY: the page only gains a permission.
            let opens = |own| unsafe { sys::protect(&(start..start + PAGE_BYTES), own | WRITE) };
            if !protection.is_none_or(opens) {
                return false;
            }
            (self.start, self.protection) = (start, protection);
        }
        // SAFETY: the word is aligned and writable, and a wrapper behaves as its target does.
        let word = unsafe { AtomicU64::from_ptr(address as *mut u64) };
        let _has_changed_since = word.compare_exchange(old as u64, new as u64, SeqCst, Relaxed);
        true
    }
}

impl Drop for OpenPage {
    fn drop(&mut self) {
        if let Some(own) = self.protection {
            // SAFETY: that is the protection that it had.
            unsafe { sys::protect(&(self.start..self.start + PAGE_BYTES), own) };
        }
    }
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
