//! The C functions that allocate. Pointers are only passed along, so they are plain numbers here.

use core::arch::naked_asm;
use core::mem::transmute;

use crate::next::{self, Function, NEXT};
use crate::sampler::{self, thread};

const ENOMEM: i32 = 12;

/// The next `malloc` never comes back through the shim, so the usual call is a jump. A thread's
/// countdown is 0 until that function is known.
#[cfg_attr(preload, unsafe(no_mangle))]
#[unsafe(naked)]
unsafe extern "C" fn malloc(size: u64) -> usize {
    naked_asm!(
        ".cfi_startproc",
        "mov rax, [rip + memprofd_thread@GOTTPOFF]",
        "sub fs:[rax], rdi",
        "jbe {sampled}",
        "jmp [rip + {next} + 8 * {index}]",
        ".cfi_endproc",
        sampled = sym sampled_malloc,
        next = sym NEXT,
        index = const Function::malloc as usize,
    )
}

extern "C" fn sampled_malloc(size: u64) -> usize {
    thread().countdown.set(0);
    allocate(Function::malloc, [size, 0, 0], size)
}

/// `None` while the loader is being asked for the function, when it takes a failure well.
#[inline(always)]
fn pass_on(function: Function, [a, b, c]: [u64; 3]) -> Option<usize> {
    // SAFETY: it is 0 or a C function that takes up to three integers and returns one. It ignores
    // the registers of arguments that it does not have.
    let next = unsafe {
        transmute::<usize, Option<unsafe extern "C" fn(u64, u64, u64) -> usize>>(next::address(
            function,
        ))
    }?;
    // SAFETY: the arguments are those that the program gave.
    Some(thread().pass_on(|| unsafe { next(a, b, c) }))
}

#[inline(always)]
fn allocate(function: Function, arguments: [u64; 3], size: u64) -> usize {
    let Some(address) = pass_on(function, arguments) else {
        // SAFETY: the C library gives each thread a valid `errno`.
        unsafe { next::__errno_location().write(ENOMEM) };
        return 0;
    };
    thread().count(address, size)
}

#[cfg_attr(preload, unsafe(no_mangle))]
extern "C" fn calloc(count: u64, size: u64) -> usize {
    allocate(Function::calloc, [count, size, 0], count.saturating_mul(size))
}

/// The markers cannot take a free back, so a sampled block that fails to grow counts as freed.
#[cfg_attr(preload, unsafe(no_mangle))]
extern "C" fn realloc(old: u64, size: u64) -> usize {
    sampler::forget(old as usize);
    allocate(Function::realloc, [old, size, 0], size)
}

#[cfg_attr(preload, unsafe(no_mangle))]
extern "C" fn reallocarray(old: u64, count: u64, size: u64) -> usize {
    sampler::forget(old as usize);
    allocate(Function::reallocarray, [old, count, size], count.saturating_mul(size))
}

#[cfg_attr(preload, unsafe(no_mangle))]
unsafe extern "C" fn posix_memalign(into: *mut usize, alignment: u64, size: u64) -> i32 {
    let error = pass_on(Function::posix_memalign, [into as u64, alignment, size])
        .map_or(ENOMEM, |it| it as i32);
    if error == 0 {
        // SAFETY: the allocator has just written it.
        thread().count(unsafe { into.read() }, size);
    }
    error
}

#[cfg_attr(preload, unsafe(no_mangle))]
extern "C" fn aligned_alloc(alignment: u64, size: u64) -> usize {
    allocate(Function::aligned_alloc, [alignment, size, 0], size)
}

#[cfg_attr(preload, unsafe(no_mangle))]
extern "C" fn memalign(alignment: u64, size: u64) -> usize {
    allocate(Function::memalign, [alignment, size, 0], size)
}

#[cfg_attr(preload, unsafe(no_mangle))]
extern "C" fn valloc(size: u64) -> usize {
    allocate(Function::valloc, [size, 0, 0], size)
}

#[cfg_attr(preload, unsafe(no_mangle))]
extern "C" fn pvalloc(size: u64) -> usize {
    allocate(Function::pvalloc, [size, 0, 0], size)
}
