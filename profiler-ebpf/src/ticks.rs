//! Sends a thread's registers each time that its CPU clock ticks.

use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use profiler_common::event::{Tick, kind};
use profiler_common::slot::Slot;

use crate::hit::header;
use crate::intrinsics::{add, load};
use crate::maps::{PROCESSES, SLOTS, THREADS, key, known_process};
use crate::ring;
use crate::x86_64::{self, UserRegisters};

/// `interrupted` may be the kernel's registers.
#[inline(always)]
pub fn tick(interrupted: UserRegisters, period_ns: u64, cookie: u64, is_usdt: bool) -> Option<()> {
    let ids = bpf_get_current_pid_tgid();
    let (slot, process) = owner(key((ids >> 32) as u32, is_usdt), cookie)?;

    add(&slot.work.ticks, 1);
    let user = x86_64::saved_user_registers()?;
    let in_kernel = interrupted.are_the_kernels();
    // Time in a fault or a probe is no access.
    if in_kernel && !x86_64::is_own_system_call(user.syscall) {
        return None;
    }
    // A tick that came due in a trap is delivered just after it.
    // SAFETY: only the thread itself uses its entry.
    if let Some(thread) = unsafe { THREADS.get(key(ids as u32, is_usdt)) }
        && user.ip.wrapping_sub(thread.trapped_at) < x86_64::EMULATED_BYTES
    {
        return None;
    }

    let kernel_pointers = if in_kernel { interrupted.copy_pointers() } else { [0; 2] };
    let header = header(kind::TICK, slot, process, ids as u32);
    if !ring::send(Tick { header, period_ns, in_kernel: in_kernel.into(), kernel_pointers, user }) {
        add(&slot.lost.ticks, 1);
    }
    Some(())
}

/// The slot and the number of the process with this key. A timer's cookie is its slot's index plus
/// one, or 0 if the timer was inherited.
#[inline(always)]
fn owner(key: u32, cookie: u64) -> Option<(&'static Slot, u32)> {
    if let Some(([_, process], slot)) = known_process(key) {
        return Some((slot, process));
    }
    // The process has not called its allocator yet, or its entry was evicted.
    let index = (cookie as u32).checked_sub(1)?;
    let slot = SLOTS.get(index)?;
    let process = load(&slot.process) as u32;
    if process == 0 {
        return None;
    }
    let _ = PROCESSES.insert(key, [index, process], 0);
    Some((slot, process))
}
