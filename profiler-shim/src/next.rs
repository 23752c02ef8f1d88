//! The functions that the process would call without the shim.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr::null;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicUsize};

use crate::sampler::thread;

macro_rules! functions {
    ($($name:ident)*) => {
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy)]
        #[repr(usize)]
        pub enum Function { $($name),* }

        const NAMES: &[&str] = &[$(concat!(stringify!($name), "\0")),*];
    };
}

// Those that `dlsym` itself may call come first.
functions! {
    malloc calloc realloc free reallocarray posix_memalign aligned_alloc
    memalign valloc pvalloc free_sized free_aligned_sized
    _Znwm _Znam
    _ZnwmRKSt9nothrow_t _ZnamRKSt9nothrow_t
    _ZnwmSt11align_val_t _ZnamSt11align_val_t
    _ZnwmSt11align_val_tRKSt9nothrow_t _ZnamSt11align_val_tRKSt9nothrow_t
    _ZdlPv _ZdaPv
    _ZdlPvm _ZdaPvm
    _ZdlPvRKSt9nothrow_t _ZdaPvRKSt9nothrow_t
    _ZdlPvSt11align_val_t _ZdaPvSt11align_val_t
    _ZdlPvmSt11align_val_t _ZdaPvmSt11align_val_t
    _ZdlPvSt11align_val_tRKSt9nothrow_t _ZdaPvSt11align_val_tRKSt9nothrow_t
}

const FIRST_OPERATOR: usize = Function::_Znwm as usize;

/// By [`Function`]. 0 until it is found.
pub static NEXT: [AtomicUsize; NAMES.len()] = [const { AtomicUsize::new(0) }; NAMES.len()];
static IS_RESOLVED: AtomicBool = AtomicBool::new(false);

const RTLD_NEXT: *mut c_void = usize::MAX as *mut c_void;
const RTLD_LAZY_NOLOAD: c_int = 1 | 4;

unsafe extern "C" {
    fn dlsym(handle: *mut c_void, name: *const c_char) -> usize;
    fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
    fn dladdr(address: usize, info: *mut [*const c_char; 4]) -> c_int;
    safe fn dlerror() -> *const c_char;
    pub safe fn __errno_location() -> *mut c_int;
}

/// At the start, so that no later call disturbs `dlerror`. An earlier constructor may come first.
#[cfg_attr(preload, used, unsafe(link_section = ".init_array"))]
static CONSTRUCTOR: extern "C" fn() = resolve;

extern "C" fn resolve() {
    if !IS_RESOLVED.load(Acquire) {
        unnoticed(|| {
            look_up(RTLD_NEXT, 0);
            for sized in [Function::free_sized, Function::free_aligned_sized] {
                let free = NEXT[Function::free as usize].load(Relaxed);
                let _ = NEXT[sized as usize].compare_exchange(0, free, Relaxed, Relaxed);
            }
            IS_RESOLVED.store(true, Release);
        });
    }
}

/// Does nothing when the loader has called back into the shim.
fn unnoticed(work: impl FnOnce()) {
    if !thread().is_resolving.replace(true) {
        // SAFETY: the C library gives each thread a valid `errno`.
        let errno = unsafe { __errno_location().read() };
        work();
        // The first call takes the message of a missing function, and the second frees it.
        let _ = (dlerror(), dlerror());
        // SAFETY: as above.
        unsafe { __errno_location().write(errno) };
        thread().is_resolving.set(false);
    }
}

fn look_up(handle: *mut c_void, from: usize) {
    for (name, next) in NAMES.iter().zip(&NEXT).skip(from) {
        // SAFETY: the handle is valid, and the name ends with a 0.
        let _ = next.compare_exchange(
            0,
            unsafe { dlsym(handle, name.as_ptr().cast()) },
            Relaxed,
            Relaxed,
        );
    }
}

/// 0 where there is none, or none is known yet.
#[inline(always)]
pub fn address(function: Function) -> usize {
    let next = &NEXT[function as usize];
    if next.load(Relaxed) == 0 {
        resolve();
    }
    next.load(Relaxed)
}

/// The same for a function that cannot fail. A C program may have loaded C++ code by `dlopen`,
/// whose runtime only that code can see. It then stays loaded.
pub extern "C" fn find(function: Function, caller: usize) -> usize {
    extern "C" fn nothing() -> usize {
        0
    }
    if address(function) == 0 && function as usize >= FIRST_OPERATOR {
        unnoticed(|| {
            let mut callers_file = [null(); 4];
            // SAFETY: the array has the layout of `Dl_info`, whose first field is the file's name.
            unsafe { dladdr(caller, &raw mut callers_file) };
            let runtimes = [c"libstdc++.so.6", c"libc++abi.so.1"].map(CStr::as_ptr);
            for name in runtimes.into_iter().chain([callers_file[0]]).filter(|name| !name.is_null())
            {
                // SAFETY: the name ends with a 0.
                let handle = unsafe { dlopen(name, RTLD_LAZY_NOLOAD) };
                if !handle.is_null() && address(function) == 0 {
                    look_up(handle, FIRST_OPERATOR);
                }
            }
        });
    }
    match address(function) {
        0 => nothing as *const () as usize,
        address => address,
    }
}
