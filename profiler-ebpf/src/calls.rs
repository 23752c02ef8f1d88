//! Pairs the entry of each thread's outermost allocator call with its return.
//!
//! A depth counter would stick when `longjmp` leaves a call, so the stack decides what is nested.

use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use profiler_common::event::{Registers, kind};
use profiler_common::probe::{NO_ARGUMENT, flag, role};
use profiler_common::slot::THREAD_WORDS;

use crate::frees::{self, LastFree};
use crate::hit::Hit;
use crate::intrinsics::{
    add, forget_memory, load, saturating_mul, set_bits, string_bytes, user_word,
};
use crate::maps::{PROCESSES, THREADS, key, known_process};
use crate::ptrace_stop;
use crate::ring::{self, Block};
use crate::sampling;
use crate::x86_64::{RETURN_ADDRESS_BYTES, is_trampoline};

const MAP_FIXED: u64 = 0x10;
const MAP_ANONYMOUS: u64 = 0x20;
const MREMAP_FIXED: u64 = 2;
/// The position of that argument.
const MREMAP_FLAGS: u8 = 3;

/// An allocator call that has not returned.
#[derive(Clone, Copy)]
#[repr(C)]
struct Call {
    /// Where its return address is. 0 when no call is open.
    sp: u64,
    /// Where it was trapped.
    entry: u64,
    /// Only read for a call that ends at an exit probe.
    return_address: u64,
    size: u64,
    pointer: u64,
    /// Where it stores its block, if it does not return that.
    into: u64,
    role: u8,
    flags: u8,
    /// Deeper heap calls that were taken as part of this one.
    absorbed: u16,
    weight: u32,
}

impl Call {
    #[inline(always)]
    fn is(&self, flag: u16) -> bool {
        u16::from(self.flags) & flag != 0
    }
}

#[repr(C)]
pub struct Thread {
    /// The process and epoch that the calls belong to.
    owner: u64,
    /// The index of that process's slot.
    slot: u64,
    /// Where it was last trapped.
    pub trapped_at: u64,
    /// The highest stack pointer at which it has entered a call since this entry was made, if an
    /// earlier entry may have been evicted. Otherwise the highest number.
    highest_sp: u64,
    call: Call,
    /// A call that may still be open under `call`, as when a signal handler allocates.
    interrupted: Call,
    last_free: LastFree,
    /// What the call that is returning has given. The verifier follows one path from here on, and not
    /// one for each kind of call.
    pub returned: Block,
}

/// A new entry is copied from here, because it would take up much of a program's stack.
// SAFETY: it holds only integers.
static NEW_THREAD: Thread = unsafe { core::mem::zeroed() };

/// Handles an entry, and tells whether a return probe is needed. It is not inlined, so that its
/// variables take no stack while an allocation is sent.
#[inline(never)]
pub fn enter(hit: &Hit) -> bool {
    let (signature, role) = (hit.signature, hit.signature.role);
    let mut pointer = hit.registers.argument(signature.pointer, 0);
    let into = pointer;
    if role == role::RESIZE_THROUGH {
        pointer = user_word(into);
    }
    let copies_string = hit.flags & flag::COPIES_STRING != 0;
    if copies_string && role == role::ALLOCATE && pointer != 0 {
        return false;
    }
    let ends_a_block = matches!(
        role,
        role::FREE | role::RESIZE | role::RESIZE_IN_PLACE | role::RESIZE_THROUGH | role::REPLACE
    );
    // In place, the pointer is also the result.
    if ends_a_block && role != role::RESIZE_IN_PLACE && !sampling::may_be_sampled(hit.slot, pointer)
    {
        pointer = 0;
    }
    if role == role::FREE && pointer == 0 {
        return false;
    }
    let Some(thread) = current_thread(hit) else {
        add(&hit.slot.lost.unpaired_calls, 1);
        return false;
    };

    let sp = hit.registers.sp() + 8 * u64::from(hit.flags >> flag::PUSHED_SHIFT);
    thread.highest_sp = thread.highest_sp.max(sp);
    if role == role::MAP && pointer & (MAP_ANONYMOUS | MAP_FIXED) == 0 {
        return false;
    }
    if thread.call.sp != 0 && !looks_open(&thread.call, sp, hit.registers.ip()) {
        abandon(hit, &mut thread.call);
    }
    let needs_return = role != role::FREE && hit.flags & flag::BY_EXITS == 0;
    if thread.call.sp == sp {
        // A tail call, as from `realloc(NULL, n)` to `malloc`. It may be to another file, where
        // the outer function has no exit probes.
        return needs_return && thread.call.is(flag::BY_EXITS);
    }
    let mut size = hit.registers.argument(signature.size, 0);
    let count = hit.registers.argument(signature.count, 1);
    if role != role::REMAP {
        size = saturating_mul(size, count);
    }
    // What a failing `new` allocates and frees, in a handler or as the exception, is not its block.
    let may_serve_it = !thread.call.is(flag::MAY_THROW) || size >= thread.call.size.max(1);
    if thread.call.sp != 0 && may_serve_it && called_by_allocator(hit, sp) {
        let is_heap_call = !matches!(role, role::MAP | role::REMAP);
        thread.call.absorbed = thread.call.absorbed.saturating_add(is_heap_call.into());
        return false;
    }

    if needs_return && thread.call.sp != 0 && sp > thread.call.sp && !thread.call.is(flag::BY_EXITS)
    {
        // From a signal stack above the open call, a return probe would make the kernel drop that
        // call's, and then kill the thread when it returns: see `cleanup_return_instances`.
        add(&hit.slot.lost.unpaired_calls, 1);
        return false;
    }

    let weight = match role {
        role::FREE => {
            frees::report(hit, &mut thread.last_free, pointer, sp);
            return false;
        }
        role::MAP => u32::from(pointer & MAP_ANONYMOUS != 0),
        role::REMAP => {
            if hit.registers.argument(MREMAP_FLAGS, 0) & MREMAP_FIXED != 0 {
                ptrace_stop::stop_thread(hit);
            }
            ring::send_range(hit, kind::REMAP, pointer, count);
            1
        }
        // It is drawn once its size is known.
        _ if copies_string => {
            // `realpath` also gives null for a missing file, which is no failed allocation.
            size = (signature.pointer == NO_ARGUMENT).into();
            1
        }
        _ => sampling::draw(hit.slot, size),
    };
    if weight == 0 && hit.flags & flag::LEAF != 0 {
        return false;
    }
    if ends_a_block && pointer != 0 {
        ring::send_release(
            hit,
            if role == role::REPLACE { kind::FREE } else { kind::RESIZE },
            pointer,
        );
    }
    if thread.call.sp != 0 {
        if thread.interrupted.sp != 0 {
            abandon(hit, &mut thread.interrupted);
            add(&hit.slot.lost.unpaired_calls, (!thread.interrupted.is(flag::MAY_THROW)).into());
        }
        thread.interrupted = thread.call;
    }
    let return_address = if needs_return { 0 } else { user_word(sp) };
    let (entry, flags) = (hit.registers.ip(), hit.flags as u8);
    thread.call =
        Call { sp, entry, return_address, size, pointer, into, role, flags, absorbed: 0, weight };
    needs_return
}

/// Handles a return probe or, with `is_exit`, a probe on a `ret`. Gives the block to send.
#[inline(always)]
pub fn leave(hit: &Hit, is_exit: bool) -> Option<&'static Block> {
    let thread = current_thread(hit)?;
    let sp = hit.registers.sp() - if is_exit { 0 } else { RETURN_ADDRESS_BYTES };
    if sp > thread.highest_sp {
        thread.highest_sp = u64::MAX;
        add(&hit.slot.lost.evicted_calls, 1);
    }
    if is_exit && thread.call.is(flag::COPIES_STRING) && thread.call.sp == hit.registers.sp() {
        measure_string(hit, &mut thread.call);
    }
    let (call, mut caller) = (&mut thread.call, hit.registers.for_unwinding());
    if is_exit {
        if !call.is(flag::BY_EXITS) {
            return None;
        }
        caller =
            Registers { ip: call.return_address, sp: caller.sp + RETURN_ADDRESS_BYTES, ..caller };
    }
    if call.sp + RETURN_ADDRESS_BYTES != caller.sp {
        // A nested call, or one that began before the probes were on.
        return None;
    }

    let returned = hit.registers.result();
    let result =
        if is_exit { hit.registers.argument(hit.signature.pointer, returned) } else { returned };
    let mapped = if result == u64::MAX { 0 } else { result };
    let block = if call.is(flag::POOLED) { kind::POOLED } else { kind::ALLOCATION };
    let (kind, address, resized) = match call.role {
        role::ALLOCATE_INTO | role::RESIZE_THROUGH => {
            let address = if result as u32 == 0 { user_word(call.into) } else { 0 };
            if result as u32 != 0 {
                // Without a size, it would pass for a call that has freed its block.
                call.size = call.size.max((call.role == role::RESIZE_THROUGH).into());
            }
            (block, address, if call.role == role::RESIZE_THROUGH { call.pointer } else { 0 })
        }
        role::RESIZE => (block, result, call.pointer),
        role::RESIZE_IN_PLACE if result >= call.size => (block, call.pointer, call.pointer),
        role::RESIZE_IN_PLACE => (block, 0, call.pointer),
        role::MAP => (kind::MAP, mapped, 0),
        role::REMAP => (kind::REMAPPED, mapped, call.pointer),
        _ => (block, result, 0),
    };
    let is_wanted = kind != block || call.weight != 0 || resized != 0;
    if kind == block && call.weight != 0 {
        sampling::remember(hit.slot, address);
    }
    thread.returned =
        Block { kind, address, size: call.size, weight: call.weight.into(), resized, caller };
    thread.call = thread.interrupted;
    thread.interrupted.sp = 0;
    forget_memory();
    is_wanted.then_some(&thread.returned)
}

/// The size goes straight into the map, so that the verifier follows one path from here on, and not
/// one for each length.
#[inline(never)]
fn measure_string(hit: &Hit, call: &mut Call) {
    let copy = match call.role {
        role::ALLOCATE_INTO => user_word(call.into),
        _ => hit.registers.argument(hit.signature.pointer, hit.registers.result()),
    };
    if copy != 0 {
        // SAFETY: a valid, aligned word.
        let size = unsafe {
            (&raw mut call.size).write_volatile(string_bytes(copy));
            (&raw const call.size).read_volatile()
        };
        call.weight = if size == 0 { 0 } else { sampling::draw(hit.slot, size) };
        add(&hit.slot.lost.unpaired_calls, (size == 0).into());
    }
}

/// The call was left by `longjmp`, an exception, or an exit that has no probe.
#[inline(always)]
fn abandon(hit: &Hit, call: &mut Call) {
    // Any calls that it absorbed may have been real ones, made after it was left.
    let absorbed = if call.is(flag::MAY_THROW) { 0 } else { call.absorbed.into() };
    add(&hit.slot.lost.unpaired_calls, absorbed + u64::from(call.is(flag::OPEN_ENDED)));
    call.sp = 0;
}

#[inline(always)]
pub fn current_thread(hit: &Hit) -> Option<&'static mut Thread> {
    let is_usdt = hit.flags & flag::USDT != 0;
    let id = key(hit.thread, is_usdt);
    let entry = THREADS.get_ptr_mut(id).or_else(|| {
        THREADS.insert(id, &NEW_THREAD, 0).ok()?;
        THREADS.get_ptr_mut(id)
    })?;
    // SAFETY: only the thread itself uses its entry.
    let thread = unsafe { &mut *entry };
    let owner = load(&hit.slot.epoch) << 32 | u64::from(hit.process);
    if thread.owner != owner {
        (thread.owner, thread.slot) = (owner, hit.slot_index.into());
        thread.call.sp = 0;
        thread.interrupted.sp = 0;
        let word = &hit.slot.threads[hit.thread as usize / 64 % THREAD_WORDS];
        let bit = 1 << (hit.thread % 64);
        thread.highest_sp = if load(word) & bit == 0 { u64::MAX } else { 0 };
        set_bits(word, bit);
        let _ = PROCESSES.insert(
            key((bpf_get_current_pid_tgid() >> 32) as u32, is_usdt),
            [hit.slot_index, hit.process],
            0,
        );
    }
    thread.trapped_at = hit.registers.ip();
    Some(thread)
}

/// The slot under which the running thread last entered a call, or its process if the thread's entry
/// was evicted.
#[inline(always)]
pub fn last_slot() -> Option<u64> {
    let ids = bpf_get_current_pid_tgid();
    // SAFETY: only the thread itself uses its entry.
    if let Some(thread) = unsafe { THREADS.get(ids as u32) } {
        return Some(thread.slot);
    }
    known_process((ids >> 32) as u32).map(|([index, _], _)| index.into())
}

/// An open call lies above the stack pointer, and its return address is as it was left: the
/// kernel's, or its own. The latter is also so when the same call is made again. An alternate signal
/// stack may lie anywhere.
#[inline(always)]
fn looks_open(call: &Call, sp: u64, ip: u64) -> bool {
    (sp <= call.sp || ring::signal_stack_top(sp).is_some()) && {
        let address = user_word(call.sp);
        let is_repeated = sp == call.sp && ip == call.entry;
        is_trampoline(address)
            || (call.is(flag::BY_EXITS) && address == call.return_address && !is_repeated)
    }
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
