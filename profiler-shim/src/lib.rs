//! A preload library that forwards every allocator call. It keeps a sample of them and reports that
//! through the `otel_memory` USDT probes, or sends them to `memprofd record` through shared memory.
//!
//! It is built as a library, with its exports, only under `--cfg preload`. That build links no
//! other code, not even `core`, so it fails if anything can panic. With `--cfg pages` too, it gives
//! sampled blocks [pages] of their own. With `--cfg inserted` instead, it is the sampler that
//! memprofd puts into a running process, and has neither exports nor a constructor.

#![cfg_attr(not(test), no_std)]
#![cfg_attr(any(not(preload), inserted), allow(dead_code))]

mod c;
mod call;
mod clock;
mod environment;
mod exports;
mod inserted;
mod interpreter;
mod live;
mod loader;
mod markers;
mod next;
mod pages;
mod poisson;
#[allow(dead_code, unused_imports, reason = "the reader uses the rest")]
#[path = "../../profiler-common/src/python/mod.rs"]
mod python;
mod rebind;
mod recording;
mod report;
mod sampler;
mod samples;
mod sandbox;
mod segments;
#[allow(dead_code, reason = "the reader uses the rest")]
#[path = "../../profiler-common/src/shim/mod.rs"]
mod shared;
mod start;
mod sys;
mod thread;
mod unwind;
mod wrappers;
mod writer;

#[cfg(preload)]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: the instruction only ends the process.
    unsafe { core::arch::asm!("ud2", options(noreturn)) }
}
