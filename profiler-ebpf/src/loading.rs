//! Holds a thread for `record` as it calls `dlopen`, so that a new allocator is probed in time.

use aya_ebpf::helpers::generated::bpf_send_signal_thread;
use profiler_common::slot::HOLD_SIGNAL;

use crate::hit::Hit;
use crate::intrinsics::{add, load, task_word};
use crate::maps::SETTINGS;

/// The tracer sees the signal first, and takes it away. A blocked one would stay pending.
#[inline(always)]
pub fn hold(hit: &Hit) {
    let blocked = || task_word(SETTINGS.load().blocked_signals_offset) >> (HOLD_SIGNAL - 1) & 1;
    // SAFETY: the helper takes no pointers.
    let send = || unsafe { bpf_send_signal_thread(HOLD_SIGNAL) };
    if load(&hit.slot.is_traced) != 0 && blocked() == 0 && send() == 0 {
        add(&hit.slot.holds, 1);
    }
}
