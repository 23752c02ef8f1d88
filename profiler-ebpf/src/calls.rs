//! Pairs the entry of each thread's outermost allocator call with its return.
//!
//! A depth counter would stick when `longjmp` leaves a call, so the stack decides what is nested.

use aya_ebpf::EbpfContext;
use aya_log_ebpf::debug;
use bytemuck::Zeroable;
use profiler_common::event::kind;
use profiler_common::probe::{flag, role};

use crate::hit::Hit;
use crate::intrinsics::{add, load, saturating_mul, user_word};
use crate::maps::{PROCESSES, THREADS};
use crate::x86_64::{RETURN_ADDRESS_BYTES, is_trampoline};
use crate::{ring, sampling};

/// An allocator call that has not returned.
#[derive(Clone, Copy)]
#[repr(C)]
struct Call {
    /// Where its return address is. 0 when no call is open.
    sp: u64,
    size: u64,
    pointer: u64,
    role: u16,
    /// Deeper calls that were taken as part of this one.
    absorbed: u16,
    weight: u32,
}

#[repr(C)]
pub struct Thread {
    /// The process and epoch that the calls belong to.
    owner: u64,
    /// Where it was last trapped.
    pub trapped_at: u64,
    call: Call,
    /// A call that may still be open under `call`, as when a signal handler allocates.
    interrupted: Call,
}

// SAFETY: it holds only integers.
unsafe impl Zeroable for Thread {}

/// Handles an entry, and tells whether its return is needed.
#[inline(always)]
pub fn enter(hit: &Hit) -> bool {
    let signature = hit.signature;
    let mut pointer = hit.registers.argument(signature.pointer, 0);
    if signature.role != role::ALLOCATE_INTO && !sampling::may_be_sampled(hit.slot, pointer) {
        pointer = 0;
    }
    if signature.role == role::FREE && pointer == 0 {
        return false;
    }
    let Some(thread) = current_thread(hit) else {
        add(&hit.slot.lost.unpaired_calls, 1);
        debug!(hit, "no room for the state of thread {}", hit.pid());
        return false;
    };

    let sp = hit.registers.sp();
    if thread.call.sp != 0 && !looks_open(&thread.call, sp) {
        // Any calls that it absorbed may have been real ones, made after it was left.
        add(&hit.slot.lost.unpaired_calls, thread.call.absorbed.into());
        thread.call.sp = 0;
    }
    if thread.call.sp == sp {
        // A tail call, as from `realloc(NULL, n)` to `malloc`.
        return false;
    }
    if thread.call.sp != 0 && called_by_allocator(hit, sp) {
        thread.call.absorbed = thread.call.absorbed.saturating_add(1);
        return false;
    }

    if signature.role == role::FREE {
        ring::send_release(hit, kind::FREE, pointer);
        return false;
    }
    let size = hit.registers.argument(signature.size, 0);
    let size = saturating_mul(size, hit.registers.argument(signature.count, 1));
    let weight = sampling::draw(hit.slot, size);
    if weight == 0 && hit.flags & flag::LEAF != 0 {
        return false;
    }
    if signature.role == role::RESIZE && pointer != 0 {
        ring::send_release(hit, kind::RESIZE, pointer);
    }
    if thread.call.sp != 0 {
        if thread.interrupted.sp != 0 {
            add(&hit.slot.lost.unpaired_calls, 1);
        }
        thread.interrupted = thread.call;
    }
    thread.call = Call { sp, size, pointer, role: signature.role.into(), absorbed: 0, weight };
    true
}

#[inline(always)]
pub fn leave(hit: &Hit) {
    let Some(thread) = current_thread(hit) else { return };
    let call = thread.call;
    if call.sp + RETURN_ADDRESS_BYTES != hit.registers.sp() {
        // A nested call, or one that began before the probes were on.
        return;
    }
    thread.call = thread.interrupted;
    thread.interrupted.sp = 0;

    let result = hit.registers.result();
    let (address, resized) = match call.role as u8 {
        role::ALLOCATE_INTO if result as u32 == 0 => (user_word(call.pointer), 0),
        role::ALLOCATE_INTO => (0, 0),
        role::RESIZE => (result, call.pointer),
        _ => (result, 0),
    };
    if call.weight != 0 {
        sampling::remember(hit.slot, address);
    } else if resized == 0 {
        return;
    }
    ring::send_allocation(hit, address, call.size, call.weight.into(), resized);
}

#[inline(always)]
fn current_thread(hit: &Hit) -> Option<&'static mut Thread> {
    let id = hit.pid();
    let entry = THREADS.get_ptr_mut(id).or_else(|| {
        THREADS.insert(id, Thread::zeroed(), 0).ok()?;
        THREADS.get_ptr_mut(id)
    })?;
    // SAFETY: only the thread itself uses its entry.
    let thread = unsafe { &mut *entry };
    let owner = load(&hit.slot.epoch) << 32 | u64::from(hit.process);
    if thread.owner != owner {
        thread.owner = owner;
        thread.call.sp = 0;
        thread.interrupted.sp = 0;
        let _ = PROCESSES.insert(hit.tgid(), [hit.slot_index, hit.process], 0);
    }
    thread.trapped_at = hit.registers.ip();
    Some(thread)
}

/// An open call lies above the stack pointer, and its return address is still the kernel's.
#[inline(always)]
fn looks_open(call: &Call, sp: u64) -> bool {
    sp <= call.sp && is_trampoline(user_word(call.sp))
}

/// A call left by `longjmp` can look open for long, so a nested call must also come from the
/// allocator's own code.
#[inline(always)]
fn called_by_allocator(hit: &Hit, sp: u64) -> bool {
    let caller = user_word(sp);
    // Where a nested call was followed by a tail call, the kernel has replaced the address.
    is_trampoline(caller)
        || hit
            .slot
            .allocator_code
            .iter()
            .any(|[start, end]| (load(start)..load(end)).contains(&caller))
}
