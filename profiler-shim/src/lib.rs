//! A preload library that forwards every allocator call, and reports a sample of them through the
//! `otel_memory` USDT probes.
//!
//! It is built as a library, with its exports, only under `--cfg preload`. That build links no
//! other code, not even `core`, so it fails if anything can panic.

#![cfg_attr(not(test), no_std)]
#![cfg_attr(not(preload), allow(dead_code))]

mod c;
mod exports;
mod live;
mod loader;
mod markers;
mod next;
mod poisson;
mod rebind;
mod sampler;
mod specs;
mod sys;
mod wrappers;
mod writer;

#[cfg(preload)]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: the instruction only ends the process.
    unsafe { core::arch::asm!("ud2", options(noreturn)) }
}
