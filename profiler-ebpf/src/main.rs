//! The kernel programs. They pair each outermost allocator call with its return, and send it to
//! the ring with a copy of the stack. Clock ticks go into the same ring.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod calls;
mod frees;
mod hit;
mod intrinsics;
mod maps;
mod ptrace_stop;
mod python;
mod ring;
mod sampling;
mod ticks;
mod usdt;
mod x86_64;

use core::ffi::c_void;

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::{bpf_get_attach_cookie, bpf_get_func_ip};
use aya_ebpf::macros::{perf_event, uprobe, uretprobe};
use aya_ebpf::programs::{PerfEventContext, ProbeContext, RetProbeContext};
use profiler_common::event::kind;
use profiler_common::probe::{flag, role};

use crate::hit::Hit;
use crate::intrinsics::{add, load};
use crate::ring::Block;

#[uprobe]
fn on_entry(context: ProbeContext) -> u32 {
    if let Some(hit) = Hit::new(context.regs.cast(), true) {
        dispatch(&hit);
    }
    0
}

#[uretprobe]
fn on_return(context: RetProbeContext) -> u32 {
    if let Some(hit) = Hit::new(context.regs.cast(), false) {
        send_result(&hit);
    }
    0
}

/// The same for a perf link. Before Linux 6.13 its return probe also fires in every other process
/// that traps at the same instruction: see `uretprobe_perf_func`.
#[uretprobe]
fn on_perf_return(context: RetProbeContext) -> u32 {
    let context = context.regs.cast();
    if calls::last_slot() == Some(hit::cookie(context).slot.into())
        && let Some(hit) = Hit::new(context, false)
    {
        send_result(&hit);
    }
    0
}

/// An entry and a return for a function with a result, on a session link, where the entry decides
/// whether the return is probed.
///
/// It is written out because aya's macro discards the result.
#[unsafe(no_mangle)]
#[unsafe(link_section = "uprobe")]
fn on_session(context: *mut c_void) -> u32 {
    const PROBE_RETURN: u32 = 0;
    const SKIP_RETURN: u32 = 1;

    // Only at the entry is the thread on the probed instruction. `bpf_session_is_return` would
    // say the same, but aya cannot link kernel functions.
    // SAFETY: `context` is the program's own.
    let is_entry = x86_64::UserRegisters::new(context).ip() == unsafe { bpf_get_func_ip(context) };
    let Some(hit) = Hit::new(context, is_entry) else { return SKIP_RETURN };
    if !is_entry {
        send_result(&hit);
    } else if calls::enter(&hit) {
        return PROBE_RETURN;
    } else if load(&hit.slot.is_governed) != 0 {
        add(&hit.slot.work.declined_returns, 1);
    }
    SKIP_RETURN
}

#[inline(always)]
fn send_result(hit: &Hit) {
    if let Some(block) = calls::leave(hit, false) {
        ring::send_allocation(hit, block);
    }
}

#[inline(always)]
fn dispatch(hit: &Hit) {
    let (signature, mut block) = (hit.signature, None);
    match signature.role {
        role::EXIT => block = leave_at_exit(hit),
        role::UNMAP => {
            let argument = |position| hit.registers.argument(position, 0);
            ring::send_range(
                hit,
                kind::UNMAP,
                argument(signature.pointer),
                argument(signature.size),
            );
        }
        role::FREE_ALL => ring::send_release(hit, kind::FREE_ALL, 0),
        role::CONTROL => frees::report_control(hit),
        role::LOAD => ptrace_stop::stop_thread(hit),
        role::TRACE => ptrace_stop::stop_thread_if_attaching(hit),
        role::SEMAPHORE => {}
        _ if hit.flags & flag::USDT != 0 => block = usdt::read(hit),
        _ => _ = calls::enter(hit),
    }
    if let Some(block) = block {
        ring::send_allocation(hit, block);
        if hit.signature.role == role::SAMPLED_WITHOUT_FREE {
            ring::send_release(hit, kind::UNREPORTED_FREES, 0);
        }
    }
}

/// It is not inlined, so that its variables take no stack while the block is sent.
#[inline(never)]
fn leave_at_exit(hit: &Hit) -> Option<&'static Block> {
    calls::leave(hit, true)
}

#[perf_event]
fn on_tick(context: PerfEventContext) -> u32 {
    tick(&context, false)
}

/// The same for the timers that go with USDT probes.
#[perf_event]
fn on_usdt_tick(context: PerfEventContext) -> u32 {
    tick(&context, true)
}

#[inline(always)]
fn tick(context: &PerfEventContext, is_usdt: bool) -> u32 {
    // The context begins with the interrupted registers.
    // SAFETY: the pointer is the program's context.
    let period_ns = unsafe { (*context.ctx).sample_period };
    // SAFETY: as above.
    let cookie = unsafe { bpf_get_attach_cookie(context.as_ptr()) };
    ticks::tick(x86_64::UserRegisters::new(context.as_ptr()), period_ns, cookie, is_usdt);
    0
}

/// Does nothing: the cost of a bare trap, which benchmarks compare with.
#[uprobe]
fn on_nothing(_context: ProbeContext) -> u32 {
    0
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects a program that can get here.
    loop {}
}
