//! Wrappers for the functions that the shim must not export, made at start-up. Each has an entry
//! point of its own, and a few bodies serve them all by the function's signature.

use core::arch::naked_asm;
use core::mem::offset_of;
use core::sync::atomic::Ordering::Relaxed;

use crate::next::{Function, NAMES, NEXT, SAMPLED};
use crate::shared::specs::{self, Role, Signature};
use crate::shared::{ENTRY_BYTES, MAX_WRAPPERS};
use crate::{call, exports, inserted, live, recording};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Wrapper {
    /// The entry point jumps there, with this wrapper's address in `r11`.
    body: usize,
    /// The function that is wrapped.
    pub target: usize,
    /// What is to be called in its place.
    pub entry: usize,
    pub signature: Signature,
}

// SAFETY: all zeros is a valid value.
pub static mut WRAPPERS: [Wrapper; MAX_WRAPPERS] = unsafe { core::mem::zeroed() };

/// Where the exports go on while every call is recorded.
// SAFETY: all zeros is a valid value.
pub static mut RECORDED_EXPORTS: [Wrapper; NAMES.len()] = unsafe { core::mem::zeroed() };

/// The allocator's `free`, which takes the place of any other such function for a placed block.
pub fn plain_free() -> Option<&'static Wrapper> {
    let free = NEXT[Function::free as usize].load(Relaxed);
    // SAFETY: these no longer change.
    unsafe { (&raw const WRAPPERS).as_ref() }?.iter().find(|it| it.target == free)
}

/// # Safety
/// The program must have no second thread yet.
pub unsafe fn record_exports() {
    for (index, name) in NAMES.iter().enumerate() {
        let (body, target) = (call::recorded as *const () as usize, NEXT[index].load(Relaxed));
        let Some(signature) = specs::of_export(name) else { continue };
        // SAFETY: the caller's promise.
        unsafe { RECORDED_EXPORTS[index] = Wrapper { body, target, entry: 0, signature } };
        SAMPLED[index].store(0, Relaxed);
    }
}

/// The wrappers that have been made.
pub struct Wrappers {
    count: usize,
    /// A bit for each target, because every relocation of the process is looked up.
    filter: [u64; 64],
}

impl Wrappers {
    /// # Safety
    /// A process may make only one.
    pub unsafe fn new() -> Self {
        Self { count: 0, filter: [0; 64] }
    }

    pub fn all(&self) -> impl Iterator<Item = Wrapper> {
        // SAFETY: these no longer change.
        (0..self.count.min(MAX_WRAPPERS)).map(|index| unsafe { WRAPPERS[index] })
    }

    pub fn around(&self, target: usize) -> Option<Wrapper> {
        let (word, bit) = filter_position(target);
        (self.filter[word] & bit != 0).then(|| self.all().find(|it| it.target == target))?
    }

    /// Returns the entry point, which is `export` if the shim has one for this function.
    pub fn add(
        &mut self,
        target: usize,
        signature: Signature,
        export: Option<usize>,
    ) -> Option<usize> {
        let index = Some(self.count).filter(|&it| it < MAX_WRAPPERS)?;
        let body = body_for(signature);
        let entry = export.unwrap_or(entry_points as *const () as usize + ENTRY_BYTES * index);
        // SAFETY: nothing calls this entry point yet.
        unsafe { WRAPPERS[index] = Wrapper { body, target, entry, signature } };
        let (word, bit) = filter_position(target);
        (self.count, self.filter[word]) = (index + 1, self.filter[word] | bit);
        Some(entry)
    }
}

pub fn body_for(signature: Signature) -> usize {
    (match signature {
        Signature { role: Role::Fork | Role::Clone | Role::Unload, .. } => {
            call::changing_process as *const ()
        }
        Signature {
            role:
                Role::Advise | Role::Prctl | Role::Syscall | Role::Exec | Role::Shell | Role::LoadApart,
            ..
        } => call::observed as *const (),
        _ if !inserted::IS_BUILT && recording::is_exact() => call::recorded as *const (),
        Signature { role: Role::Free | Role::Measure, pointer: 0, .. } => release as *const (),
        Signature { role: Role::Allocate, size: 0, .. } if !inserted::IS_BUILT => {
            allocate as *const ()
        }
        _ => call::call as *const (),
    }) as usize
}

/// Makes the wrapper that an entry point leads to.
///
/// # Safety
/// Nothing may call that entry point yet.
pub unsafe fn set(index: usize, body: usize, target: usize, signature: Signature) {
    let entry = entry_points as *const () as usize + ENTRY_BYTES * index;
    if index < MAX_WRAPPERS {
        // SAFETY: the caller's promise.
        unsafe { WRAPPERS[index] = Wrapper { body, target, entry, signature } };
    }
}

impl Wrapper {
    /// For one that has been [`set`].
    pub fn index(&self) -> usize {
        (self.entry - entry_points as *const () as usize) / ENTRY_BYTES
    }
}

fn filter_position(address: usize) -> (usize, u64) {
    let hash = address.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (hash >> 58, 1 << (hash >> 52 & 63))
}

#[cfg_attr(inserted, unsafe(export_name = "memprofd_entry_points"))]
#[unsafe(naked)]
unsafe extern "C" fn entry_points() {
    naked_asm!(
        ".cfi_startproc",
        ".set .Lmemprofd_offset, 0",
        ".rept {count}",
        "lea r11, [rip + {wrappers} + .Lmemprofd_offset]",
        "jmp [r11]",
        // The two instructions take 10 bytes.
        ".fill {entry_bytes} - 10, 1, 0xcc",
        ".set .Lmemprofd_offset, .Lmemprofd_offset + {size}",
        ".endr",
        ".cfi_endproc",
        count = const MAX_WRAPPERS,
        wrappers = sym WRAPPERS,
        entry_bytes = const ENTRY_BYTES,
        size = const size_of::<Wrapper>(),
    )
}

/// The body for a function that frees or measures its first argument, which is seldom a sampled block.
#[unsafe(naked)]
unsafe extern "C" fn release() {
    naked_asm!(
        ".cfi_startproc",
        live::test_filter!(),
        "jne {call}",
        "jmp [r11 + {target}]",
        ".cfi_endproc",
        factor = const live::HASH_FACTOR,

        counts = sym live::COUNTS,
        call = sym call::call,
        target = const offset_of!(Wrapper, target),
    )
}

/// The body for a function whose first argument is the size of the block that it returns.
#[unsafe(naked)]
unsafe extern "C" fn allocate() {
    naked_asm!(
        ".cfi_startproc",
        "mov rax, [r11 + {target}]",
        "jmp {pass_on}",
        ".cfi_endproc",
        target = const offset_of!(Wrapper, target),
        pass_on = sym exports::pass_on_new,
    )
}
