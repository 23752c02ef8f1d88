//! Stops a thread for `record` as it begins a call that `record` must see in time: one that loads or
//! unloads a library, moves memory over other memory, or traces a thread.

use aya_ebpf::helpers::generated::bpf_send_signal_thread;
use profiler_common::slot::STOP_SIGNAL;

use crate::hit::Hit;
use crate::intrinsics::{add, load, task_word};
use crate::maps::SETTINGS;

/// Of a debugger's many calls, only these need a thread that has no tracer.
#[inline(always)]
pub fn stop_thread_if_attaching(hit: &Hit) {
    const TRACEME: u32 = 0;
    const ATTACH: u32 = 16;
    const SEIZE: u32 = 0x4206;
    if matches!(hit.registers.argument(hit.signature.pointer, 0) as u32, TRACEME | ATTACH | SEIZE) {
        stop_thread(hit);
    }
}

/// The tracer sees the signal first, and takes it away. A blocked one would stay pending.
#[inline(always)]
pub fn stop_thread(hit: &Hit) {
    let blocked = || task_word(SETTINGS.load().blocked_signals_offset) >> (STOP_SIGNAL - 1) & 1;
    // SAFETY: the helper takes no pointers.
    let send = || unsafe { bpf_send_signal_thread(STOP_SIGNAL) };
    if load(&hit.slot.is_traced) != 0 && blocked() == 0 && send() == 0 {
        add(&hit.slot.stop_signals, 1);
    }
}
