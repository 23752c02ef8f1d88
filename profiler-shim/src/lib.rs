//! A preload library that passes every allocator call on, and reports a sample of them at the
//! `otel_memory` USDT markers.
//!
//! It is built as a library, with its exports, only under `--cfg preload`.

#![cfg_attr(not(test), no_std)]
#![cfg_attr(not(preload), allow(dead_code))]

mod c;
mod live;
mod markers;
mod next;
mod operators;
mod poisson;
mod sampler;

#[cfg(preload)]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    unsafe extern "C" {
        safe fn abort() -> !;
    }
    abort()
}
