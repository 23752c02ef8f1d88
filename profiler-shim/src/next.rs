//! The functions that the process would call without the shim.

use core::mem::transmute;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicUsize};

use crate::loader::{self, File};

use crate::writer::Writer;

macro_rules! functions {
    ($($name:ident)*) => {
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy)]
        #[repr(usize)]
        pub enum Function { $($name),* }

        pub const NAMES: &[&str] = &[$(stringify!($name)),*];
    };
}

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

type Table = [AtomicUsize; NAMES.len()];

/// The next definition of each [`Function`]. Entries are 0 until they have been looked up.
pub static NEXT: Table = [const { AtomicUsize::new(0) }; NAMES.len()];

/// Where a sampled call goes on. It stays 0 if sampling is disabled. The exports then only jump to [`NEXT`].
pub static SAMPLED: Table = [const { AtomicUsize::new(0) }; NAMES.len()];

/// Where the shim's `malloc` jumps for a block that is not sampled.
pub static UNSAMPLED_MALLOC: AtomicUsize = AtomicUsize::new(0);

/// The same for `realloc`. It is 0 unless that function is known not to call back into the shim.
pub static UNSAMPLED_REALLOC: AtomicUsize = AtomicUsize::new(0);

static IS_RESOLVED: AtomicBool = AtomicBool::new(false);

/// Every sanitizer that has an allocator exports this.
const SANITIZER: &str = "__sanitizer_get_allocated_size";

pub fn resolve() {
    if IS_RESOLVED.load(Acquire) {
        return;
    }
    let mut later = loader::files();
    let Some(shim) = later.find(|file| file.is_the_shim()) else { return };
    let look_up = |name| later.clone().find_map(|file| file.function(name, shim.version_of(name)));

    // A sanitizer records each block's stack, in which a frame of ours would hide the caller's.
    let stands_aside = loader::files().any(|file| file.function(SANITIZER, None).is_some());
    if stands_aside {
        // AddressSanitizer exits unless it is the first library that has a name.
        shim.name.set(c"".as_ptr().cast());
    }
    let mut writer = Writer::new(shim);
    for ((name, next), sampled) in NAMES.iter().zip(&NEXT).zip(&SAMPLED) {
        let found = look_up(name);
        // Without the shim, the name would be looked up among a plugin's own libraries, or fail.
        if found.is_none() || stands_aside {
            shim.withdraw(name, &mut writer);
        }
        let address = found.unwrap_or_else(|| substitute(name));
        next.store(address, Relaxed);
        UNSAMPLED_MALLOC.store(NEXT[Function::malloc as usize].load(Relaxed), Relaxed);
        sampled.store(if stands_aside { 0 } else { address }, Relaxed);
    }
    IS_RESOLVED.store(true, Release);
}

/// libstdc++'s forms of `delete` call each other and then `free`, and each call would pass the shim.
/// Unless the program replaces one of those, the first call can go to the next `free` instead.
pub fn shorten_deletes() {
    let is_libstdcxx = |file: &File| file.name().starts_with(b"libstdc++.so");
    let deletes = NAMES.iter().zip(&SAMPLED).filter(|it| it.0.starts_with("_Zd"));
    let replaces_delete = |file: &File| {
        !file.is_the_shim()
            && !is_libstdcxx(file)
            && deletes.clone().any(|it| file.defines(&[it.0]))
    };
    let has_free = loader::files().find(|file| file.defines(&["free"]));
    if has_free.is_some_and(File::is_the_shim) && !loader::files().any(replaces_delete) {
        let free = SAMPLED[Function::free as usize].load(Relaxed);
        deletes.for_each(|(_, sampled)| sampled.store(free, Relaxed));
    }
}

/// The address of the shim's export that forwards to `target`, if there is one.
pub fn export_for(shim: &File, target: usize) -> Option<usize> {
    let mut forwarding = NAMES.iter().zip(&NEXT).filter(|it| it.1.load(Relaxed) == target);
    forwarding.find_map(|(name, _)| shim.function(name, None))
}

/// Picks a fallback for a weak reference that the loader bound before the symbol was hidden. The
/// fallbacks come earlier in the list, so they are already resolved.
fn substitute(name: &str) -> usize {
    let next = |function: Function| NEXT[function as usize].load(Relaxed);
    let address = match name.as_bytes() {
        [b'f', ..] | [b'_', b'Z', b'd', ..] => next(Function::free),
        [b'_', b'Z', b'n', _, b'm', b'S', ..] => aligned_new as *const () as usize,
        [b'_', b'Z', b'n', ..] => next(Function::malloc),
        [b'p', b'v', ..] => next(Function::valloc),
        _ => 0,
    };
    if address == 0 { fail as *const () as usize } else { address }
}

extern "C" fn aligned_new(size: usize, alignment: usize) -> usize {
    let memalign = find(Function::memalign);
    // SAFETY: it is that function, or one that ignores its arguments.
    let memalign = unsafe { transmute::<usize, extern "C" fn(usize, usize) -> usize>(memalign) };
    memalign(alignment, size)
}

extern "C" fn fail() -> usize {
    0
}

/// Finds the next definition, for a call that precedes the constructor or is only forwarded.
pub extern "C" fn find(function: Function) -> usize {
    resolve();
    match NEXT[function as usize].load(Relaxed) {
        0 => fail as *const () as usize,
        address => address,
    }
}
