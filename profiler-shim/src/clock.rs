//! Reads clocks through the vDSO.

use core::mem::transmute;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use crate::{loader, sys};

pub const MONOTONIC: usize = 1;
/// The coarse clocks need neither a system call nor the processor's counter, which a sandbox may
/// forbid. They advance every few milliseconds.
pub const REALTIME_COARSE: usize = 5;
pub const MONOTONIC_COARSE: usize = 6;

static IN_VDSO: AtomicUsize = AtomicUsize::new(0);

pub fn find() {
    let function =
        loader::files_of_start().find_map(|it| it.function("__vdso_clock_gettime", None));
    IN_VDSO.store(function.unwrap_or(0), Relaxed);
}

pub fn ns(clock: usize) -> u64 {
    let mut time = [0u64; 2];
    // SAFETY: both write a `timespec`.
    unsafe {
        match IN_VDSO.load(Relaxed) {
            0 => _ = sys::call(sys::CLOCK_GETTIME, [clock, &raw mut time as usize]),
            function => {
                _ = transmute::<usize, extern "C" fn(usize, &mut [u64; 2]) -> i32>(function)(
                    clock, &mut time,
                )
            }
        }
    }
    sys::ns_of(time)
}
