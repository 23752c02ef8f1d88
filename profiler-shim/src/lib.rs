//! A preload library that forwards every allocator call, and reports a sample of them through the
//! `otel_memory` USDT probes.
//!
//! It is built as a library, with its exports, only under `--cfg preload`.

#![cfg_attr(not(test), no_std)]
#![cfg_attr(not(preload), allow(dead_code))]

mod c;
mod exports;
mod live;
mod loader;
mod markers;
mod next;
mod poisson;
mod sampler;

#[cfg(preload)]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: the instruction only ends the process.
    unsafe { core::arch::asm!("ud2", options(noreturn)) }
}
