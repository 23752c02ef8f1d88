//! The body of a wrapper that looks at a call's arguments and results.

use core::arch::naked_asm;
use core::ffi::CStr;
use core::mem::offset_of;

use crate::shared::ring::kind;
use crate::shared::specs::{Role, Signature};
use crate::thread::thread;
use crate::unwind::{Cursor, cache};
use crate::wrappers::{self, Wrapper};
use crate::{exports, inserted, pages, recording, sampler, samples, sandbox};

/// In jemalloc 5.1 and later, the numbers of `arena`, and of its `reset` and `destroy`.
const MIB_ARENA: usize = 8;
const MIB_RESET: usize = 3;
const MIB_DESTROY: usize = 4;

const SYS_MADVISE: usize = 28;
const SYS_CLONE: usize = 56;
const SYS_FORK: usize = 57;
const SYS_CLONE3: usize = 435;

/// The stack frame of [`call`], which depends on the order of the first fields and the last.
#[repr(C)]
pub struct Frame {
    /// `clone` has a seventh argument.
    stack_argument: usize,
    pub arguments: [usize; 6],
    wrapper: &'static Wrapper,
    pub results: [usize; 2],
    /// The caller's `rbp` and `rbx`.
    bases: [usize; 2],
    /// These are set before the call, for afterwards.
    pub outer_call: usize,
    pub outer_size: u64,
    /// The followed block that is being resized, or 0.
    pub resized: usize,
    parent_seed: u64,
    interrupted_ring: [usize; 2],
    pub outer_freed: usize,
    pub is_ignored: bool,
    alignment: usize,
    pub return_address: usize,
}

const FRAME_BYTES: usize = offset_of!(Frame, return_address);
const _: () = assert!(FRAME_BYTES % 16 == 8, "the frame must align the stack");

/// Stores the argument registers in a [`Frame`], calls `before`, and loads them again.
macro_rules! enter {
    () => {
        concat!(
            "sub rsp, {size}\n.cfi_adjust_cfa_offset {size}\n",
            "mov [rsp + 8], rdi; mov [rsp + 16], rsi; mov [rsp + 24], rdx\n",
            "mov [rsp + 32], rcx; mov [rsp + 40], r8; mov [rsp + 48], r9\n",
            "mov [rsp + 56], r11\n",
            "mov rdi, rsp\ncall {before}\n",
            "mov rdi, [rsp + 8]; mov rsi, [rsp + 16]; mov rdx, [rsp + 24]\n",
            "mov rcx, [rsp + 32]; mov r8, [rsp + 40]; mov r9, [rsp + 48]\n",
            "mov r11, [rsp + 56]\n",
        )
    };
}

/// Defines a body that calls the target between two functions, so that an exception unwinds no
/// Rust frame.
macro_rules! body {
    ($(#[$doc:meta])* $name:ident, $before:path, $after:path) => {
        $(#[$doc])*
        #[unsafe(naked)]
        pub unsafe extern "C" fn $name() {
            naked_asm!(
                ".cfi_startproc",
                ".cfi_personality 0x1b, {personality}",
                enter!(),
                "mov rax, [rsp + {size} + 8]",
                "mov [rsp], rax",
                "call [r11 + {target}]",
                "mov [rsp + 64], rax; mov [rsp + 72], rdx",
                "mov [rsp + 80], rbp; mov [rsp + 88], rbx",
                "mov rdi, rsp",
                "call {after}",
                "mov rax, [rsp + 64]; mov rdx, [rsp + 72]",
                "add rsp, {size}",
                ".cfi_adjust_cfa_offset -{size}",
                "ret",
                ".cfi_endproc",
                personality = sym exports::exception_passes,
                size = const FRAME_BYTES,
                before = sym $before,
                after = sym $after,
                target = const offset_of!(Wrapper, target),
            )
        }
    };
}

body!(
    /// For an allocator's function while the shim samples.
    call, before_sampled, after_sampled
);
body!(
    /// For an allocator's function while every call is recorded.
    recorded, before_recorded, after_recorded
);
body!(
    /// For a function that forks or unloads. What the program allocates inside it is not nested.
    changing_process, before_change, after_change
);

/// For a function that may install a seccomp filter, give advice, run a program or load a library. It leaves no
/// frame, since such a function can have many arguments, look at its caller, or return on another stack.
#[unsafe(naked)]
pub unsafe extern "C" fn observed() {
    naked_asm!(
        ".cfi_startproc",
        enter!(),
        "add rsp, {size}",
        ".cfi_adjust_cfa_offset -{size}",
        // A variadic function is told here that it has no arguments in vector registers.
        "xor eax, eax",
        "jmp [r11 + {target}]",
        ".cfi_endproc",
        size = const FRAME_BYTES,
        before = sym observe,
        target = const offset_of!(Wrapper, target),
    )
}

impl Frame {
    #[inline(always)]
    pub fn address(&self) -> usize {
        &raw const *self as usize
    }

    #[inline(always)]
    pub fn signature(&self) -> Signature {
        self.wrapper.signature
    }

    #[inline(always)]
    pub fn caller(&self) -> Cursor {
        let sp = self.address() + size_of::<Self>();
        // SAFETY: they are fields. Read as one vector, they would wait for the two stores to retire.
        let bases = [0, 1].map(|index| unsafe { (&raw const self.bases[index]).read_volatile() });
        Cursor { pc: self.return_address.wrapping_sub(1), sp, bases }
    }

    #[inline(always)]
    fn argument(&self, position: u8) -> Option<usize> {
        self.arguments.get(usize::from(position)).copied()
    }

    #[inline(always)]
    pub fn pointer(&self) -> usize {
        self.argument(self.signature().pointer).unwrap_or(0)
    }

    #[inline(always)]
    pub fn size(&self) -> u64 {
        let Signature { size, count, .. } = self.signature();
        self.argument(size).unwrap_or(0).saturating_mul(self.argument(count).unwrap_or(1)) as u64
    }

    /// The word that the pointer argument points to, or 0.
    pub fn pointee(&self) -> usize {
        // SAFETY: the allocator uses the same word.
        unsafe { (self.pointer() as *const usize).as_ref().copied().unwrap_or(0) }
    }

    /// The block that the call has given, or 0, and its size.
    pub fn block(&self) -> (usize, u64) {
        let (role, result) = (self.signature().role, self.results[0]);
        let is_zero = result as i32 == 0;
        let block = match role {
            Role::Allocate | Role::Resize | Role::ResizeOrFree => result,
            Role::CopyString if self.pointer() == 0 => result,
            Role::AllocateInto | Role::CopyStringInto | Role::ResizeInto if is_zero => {
                self.pointee()
            }
            Role::ResizeInPlace if result as u64 >= self.size() => self.pointer(),
            _ => 0,
        };
        let is_string = matches!(role, Role::CopyString | Role::CopyStringInto) && block != 0;
        // SAFETY: the allocator has just made that string.
        (block, if is_string { unsafe { text_at(block).len() as u64 + 1 } } else { self.size() })
    }

    /// Whether the call names a jemalloc control that frees a whole arena. One that names it by
    /// number has their count as its size.
    pub fn resets_arena(&self) -> bool {
        // SAFETY: the allocator reads the same string or numbers.
        unsafe {
            match self.size() {
                _ if self.pointer() == 0 => false,
                0 if self.argument(self.signature().size).is_none() => {
                    let control = text_at(self.pointer()).strip_prefix(b"arena.");
                    control.is_some_and(|it| it.ends_with(b".reset") || it.ends_with(b".destroy"))
                }
                3 => matches!(
                    *(self.pointer() as *const [usize; 3]),
                    [MIB_ARENA, _, MIB_RESET | MIB_DESTROY]
                ),
                _ => false,
            }
        }
    }
}

/// # Safety
/// A string that ends with a 0 must be there.
unsafe fn text_at(address: usize) -> &'static [u8] {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(address as *const _).to_bytes() }
}

extern "C" fn before_sampled(frame: &mut Frame) {
    let begin_resize = |block| if sampler::begin_resize(block) { block } else { 0 };
    frame.resized = 0;
    match frame.signature().role {
        Role::Free if sampler::forget(frame.pointer()) && !frame.signature().has_result => {
            frame.wrapper = wrappers::plain_free().unwrap_or(frame.wrapper);
        }
        Role::ResizeOrFree => _ = sampler::forget(frame.pointer()),
        Role::Resize | Role::ResizeInPlace => frame.resized = begin_resize(frame.pointer()),
        Role::ResizeInto => frame.resized = begin_resize(frame.pointee()),
        Role::FreeHeap => sampler::forget_any(),
        Role::Control if frame.resets_arena() => sampler::forget_any(),
        _ => {}
    }
    frame.outer_call = thread().outer_call.replace(frame.address());
}

extern "C" fn after_sampled(frame: &mut Frame) {
    thread().restore_outer_call(frame.outer_call, frame.address());
    let (block, size) = frame.block();
    if frame.resized != 0 {
        sampler::end_resize(frame.resized, block, size);
    }
    if block != 0 {
        inserted::IS_BUILT.then(|| inserted::note_new_block(block));
        thread().count(block, size, pages::Call::Other);
    }
    if pages::IS_BUILT && frame.signature().role == Role::Measure {
        frame.results[0] = pages::usable_size(frame.pointer(), frame.results[0]);
    }
}

extern "C" fn before_recorded(frame: &mut Frame) {
    recording::calls::before(frame);
}

extern "C" fn after_recorded(frame: &Frame) {
    recording::calls::after(frame);
}

extern "C" fn before_change(frame: &mut Frame) {
    if frame.signature().role == Role::Unload {
        recording::around_unloading(kind::CODE_MAPPED);
    } else {
        recording::programs::before_fork();
        frame.interrupted_ring = recording::interrupted_ring();
        pages::note_fork();
        frame.parent_seed = if recording::is_exact() { 0 } else { sampler::seed_child() };
    }
}

extern "C" fn after_change(frame: &Frame) {
    if frame.signature().role == Role::Unload {
        cache::clear();
        samples::forget_unloaded_frames();
        recording::around_unloading(kind::CODE_UNMAPPED);
    } else if frame.results[0] as i32 == 0 {
        recording::after_fork(frame.interrupted_ring);
        pages::after_fork();
        inserted::IS_BUILT.then(inserted::threads::after_fork);
    } else {
        (!recording::is_exact()).then(|| sampler::seed(frame.parent_seed));
        if frame.signature().role == Role::Fork {
            recording::programs::after_fork(frame.results[0] as i32);
        }
    }
}

extern "C" fn observe(frame: &Frame) {
    let ([a, b, c, d, ..], signature) = (frame.arguments, frame.signature());
    match signature.role {
        Role::Exec => {
            recording::programs::before_exec(frame.pointer(), frame.argument(signature.size))
        }
        Role::Shell => recording::programs::before_exec(c"/bin/sh".as_ptr() as usize, None),
        Role::LoadApart if frame.pointer() == 0 => {}
        Role::LoadApart => recording::notice(kind::NEW_NAMESPACE),
        Role::Advise => pages::note_advice(a, b, c),
        role => {
            match (role, a) {
                (Role::Syscall, SYS_MADVISE) => pages::note_advice(b, c, d),
                (Role::Syscall, SYS_CLONE | SYS_FORK | SYS_CLONE3) => pages::note_fork(),
                _ => {}
            }
            sandbox::note_call(role, [a, b, c, d]);
        }
    }
}
