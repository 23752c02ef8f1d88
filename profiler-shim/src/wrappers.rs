//! Wrappers for the functions that the shim must not export, made at start-up. Each has an entry
//! point of its own, and one body serves them all by the function's signature.

use core::arch::naked_asm;
use core::ffi::CStr;
use core::mem::offset_of;

use crate::sampler::{self, thread};
use crate::specs::{Role, Signature};
use crate::{exports, live};

/// A process with every allocator that memprofd knows needs about 400.
const MAX_WRAPPERS: usize = 512;
const ENTRY_BYTES: usize = 16;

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
static mut WRAPPERS: [Wrapper; MAX_WRAPPERS] = unsafe { core::mem::zeroed() };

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
        let body = match signature {
            Signature { role: Role::Free, pointer: 0, .. } => release as *const (),
            Signature { role: Role::Allocate, size: 0, .. } => allocate as *const (),
            _ => call as *const (),
        } as usize;
        let entry = export.unwrap_or(entry_points as *const () as usize + ENTRY_BYTES * index);
        // SAFETY: nothing calls this entry point yet.
        unsafe { WRAPPERS[index] = Wrapper { body, target, entry, signature } };
        let (word, bit) = filter_position(target);
        (self.count, self.filter[word]) = (index + 1, self.filter[word] | bit);
        Some(entry)
    }
}

fn filter_position(address: usize) -> (usize, u64) {
    let hash = address.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (hash >> 58, 1 << (hash >> 52 & 63))
}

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

/// The body for a function that frees its first argument, which is seldom a sampled block.
#[unsafe(naked)]
unsafe extern "C" fn release() {
    naked_asm!(
        ".cfi_startproc",
        "imul eax, edi, {factor}",
        "shr eax, {shift}",
        "lea r10, [rip + {counts}]",
        "cmp byte ptr [r10 + rax], 0",
        "jne {call}",
        "jmp [r11 + {target}]",
        ".cfi_endproc",
        factor = const live::HASH_FACTOR,
        shift = const live::HASH_SHIFT,
        counts = sym live::COUNTS,
        call = sym call,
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

/// The stack frame of [`call`], which depends on the order of the fields.
#[repr(C)]
struct Frame {
    /// `clone` has a seventh argument.
    stack_argument: usize,
    arguments: [usize; 6],
    wrapper: &'static Wrapper,
    results: [usize; 2],
    /// [`before`] sets the rest for [`after`].
    outer_call: usize,
    /// The sampled block that is being resized, or 0.
    resized: usize,
    parent_seed: u64,
}

const _: () = assert!(size_of::<Frame>() % 16 == 8, "the frame must align the stack");

/// Calls the target between [`before`] and [`after`], so that an exception unwinds no Rust frame.
#[unsafe(naked)]
unsafe extern "C" fn call() {
    naked_asm!(
        ".cfi_startproc",
        ".cfi_personality 0x1b, {personality}",
        "sub rsp, {size}",
        ".cfi_adjust_cfa_offset {size}",
        "mov rax, [rsp + {size} + 8]",
        "mov [rsp], rax",
        "mov [rsp + 8], rdi; mov [rsp + 16], rsi; mov [rsp + 24], rdx",
        "mov [rsp + 32], rcx; mov [rsp + 40], r8; mov [rsp + 48], r9",
        "mov [rsp + 56], r11",
        "mov rdi, rsp",
        "call {before}",
        "mov rdi, [rsp + 8]; mov rsi, [rsp + 16]; mov rdx, [rsp + 24]",
        "mov rcx, [rsp + 32]; mov r8, [rsp + 40]; mov r9, [rsp + 48]",
        "mov r11, [rsp + 56]",
        "call [r11 + {target}]",
        "mov [rsp + 64], rax; mov [rsp + 72], rdx",
        "mov rdi, rsp",
        "call {after}",
        "mov rax, [rsp + 64]; mov rdx, [rsp + 72]",
        "add rsp, {size}",
        ".cfi_adjust_cfa_offset -{size}",
        "ret",
        ".cfi_endproc",
        personality = sym exports::exception_passes,
        size = const size_of::<Frame>(),
        before = sym before,
        after = sym after,
        target = const offset_of!(Wrapper, target),
    )
}

impl Frame {
    fn argument(&self, position: u8) -> Option<usize> {
        self.arguments.get(usize::from(position)).copied()
    }

    fn pointer(&self) -> usize {
        self.argument(self.wrapper.signature.pointer).unwrap_or(0)
    }

    fn size(&self) -> u64 {
        let Signature { size, count, .. } = self.wrapper.signature;
        self.argument(size).unwrap_or(0).saturating_mul(self.argument(count).unwrap_or(1)) as u64
    }

    /// The word that the pointer argument points to, or 0.
    fn pointee(&self) -> usize {
        // SAFETY: the allocator uses the same word.
        unsafe { (self.pointer() as *const usize).as_ref().copied().unwrap_or(0) }
    }

    /// Whether the call's name argument is that of a jemalloc control that frees a whole arena.
    fn names_arena_reset(&self) -> bool {
        // SAFETY: the allocator reads the same string.
        let name = (self.pointer() != 0).then(|| unsafe { text_at(self.pointer()) });
        let control = name.and_then(|it| it.strip_prefix(b"arena."));
        control.is_some_and(|it| it.ends_with(b".reset") || it.ends_with(b".destroy"))
    }
}

/// # Safety
/// A string that ends with a 0 must be there.
unsafe fn text_at(address: usize) -> &'static [u8] {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(address as *const _).to_bytes() }
}

extern "C" fn before(frame: &mut Frame) {
    let begin_resize = |block| if sampler::begin_resize(block) { block } else { 0 };
    frame.resized = 0;
    match frame.wrapper.signature.role {
        // The allocations of fork handlers are the program's own, and not nested ones.
        Role::Fork => return frame.parent_seed = sampler::seed_child(),
        Role::Free | Role::ResizeOrFree => sampler::forget(frame.pointer()),
        Role::Resize | Role::ResizeInPlace => frame.resized = begin_resize(frame.pointer()),
        Role::ResizeInto => frame.resized = begin_resize(frame.pointee()),
        Role::FreeHeap => sampler::forget_any(),
        Role::Control if frame.names_arena_reset() => sampler::forget_any(),
        // The control can now be run by its number, which the shim cannot tell from others.
        Role::LookUpControl if frame.names_arena_reset() => sampler::stop_following(),
        _ => {}
    }
    frame.outer_call = thread().outer_call.replace(&raw const *frame as usize);
}

extern "C" fn after(frame: &Frame) {
    let (role, result) = (frame.wrapper.signature.role, frame.results[0]);
    let is_zero = result as i32 == 0;
    if role == Role::Fork {
        return if !is_zero {
            sampler::seed(frame.parent_seed)
        };
    }
    thread().restore_outer_call(frame.outer_call, &raw const *frame as usize);
    let block = match role {
        Role::Allocate | Role::Resize | Role::ResizeOrFree => result,
        Role::CopyString if frame.pointer() == 0 => result,
        Role::AllocateInto | Role::CopyStringInto | Role::ResizeInto if is_zero => frame.pointee(),
        Role::ResizeInPlace if result as u64 >= frame.size() => frame.pointer(),
        _ => 0,
    };
    if frame.resized != 0 {
        sampler::end_resize(frame.resized, block, frame.size());
    }
    if block != 0 {
        let size = match role {
            // SAFETY: the allocator has just made that string.
            Role::CopyString | Role::CopyStringInto => unsafe { text_at(block).len() as u64 + 1 },
            _ => frame.size(),
        };
        thread().count(block, size);
    }
}
