//! Wrappers for the C allocation functions, called once the next definition is known. Pointers are
//! only passed along, so they are plain integers here.

use core::mem::transmute;
use core::sync::atomic::Ordering::Relaxed;

use crate::next::{Function, SAMPLED};
use crate::pages::Call;
use crate::sampler;
use crate::thread::thread;

#[inline(always)]
pub fn pass_on(function: Function, [a, b, c]: [u64; 3]) -> usize {
    let next = SAMPLED[function as usize].load(Relaxed);
    // SAFETY: the export has checked that the entry is set. It is a C function that takes up to
    // three integers and returns one, and it ignores the registers of arguments that it lacks.
    let next = unsafe { transmute::<usize, unsafe extern "C" fn(u64, u64, u64) -> usize>(next) };
    // SAFETY: the arguments are those that the program gave.
    thread().pass_on(|| unsafe { next(a, b, c) })
}

#[inline(always)]
fn allocate(function: Function, arguments: [u64; 3], size: u64) -> usize {
    let call = match function {
        Function::malloc => Call::Plain,
        Function::calloc => Call::Zeroed,
        Function::aligned_alloc | Function::memalign => Call::Aligned,
        _ => Call::Other,
    };
    thread().count(pass_on(function, arguments), size, call)
}

pub extern "C" fn malloc(size: u64) -> usize {
    allocate(Function::malloc, [size, 0, 0], size)
}

/// For a block that is counted already, and a `malloc` that may call the shim's wrappers.
pub extern "C" fn pass_on_malloc(size: u64) -> usize {
    pass_on(Function::malloc, [size, 0, 0])
}

pub extern "C" fn calloc(count: u64, size: u64) -> usize {
    allocate(Function::calloc, [count, size, 0], count.saturating_mul(size))
}

#[inline(always)]
fn resize(function: Function, arguments: [u64; 3], size: u64) -> usize {
    let old = arguments[0] as usize;
    let is_sampled = sampler::begin_resize(old);
    let new = pass_on(function, arguments);
    if is_sampled {
        sampler::end_resize(old, new, size);
    }
    thread().count(new, size, Call::Other)
}

pub extern "C" fn realloc(old: u64, size: u64) -> usize {
    resize(Function::realloc, [old, size, 0], size)
}

pub extern "C" fn reallocarray(old: u64, count: u64, size: u64) -> usize {
    resize(Function::reallocarray, [old, count, size], count.saturating_mul(size))
}

pub unsafe extern "C" fn posix_memalign(into: *mut usize, alignment: u64, size: u64) -> i32 {
    let error = pass_on(Function::posix_memalign, [into as u64, alignment, size]) as i32;
    if error == 0 {
        // SAFETY: the allocator has just written it.
        unsafe { into.write(thread().count(into.read(), size, Call::Aligned)) };
    }
    error
}

pub extern "C" fn aligned_alloc(alignment: u64, size: u64) -> usize {
    allocate(Function::aligned_alloc, [alignment, size, 0], size)
}

pub extern "C" fn memalign(alignment: u64, size: u64) -> usize {
    allocate(Function::memalign, [alignment, size, 0], size)
}

pub extern "C" fn valloc(size: u64) -> usize {
    allocate(Function::valloc, [size, 0, 0], size)
}

pub extern "C" fn pvalloc(size: u64) -> usize {
    allocate(Function::pvalloc, [size, 0, 0], size)
}
