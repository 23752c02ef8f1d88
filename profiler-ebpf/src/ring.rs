//! Writes events to the ring, and counts those that do not fit.

use core::mem::replace;

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::generated::{bpf_ktime_get_ns, bpf_probe_read_user, bpf_ringbuf_output};
use profiler_common::event::{
    Allocation, Header, MAX_STACK_BYTES, Range, Registers, Release, kind,
};
use profiler_common::probe::flag;
use profiler_common::slot::Slot;

use crate::hit::Hit;
use crate::intrinsics::{add, load, opaque, task_word};
use crate::maps::{EVENTS, SETTINGS};
use crate::python;
use crate::x86_64::{PAGE_BYTES, interrupted_sp, thread_pointer};

/// A stack pointer further than this below a known top is on some other stack.
const MAX_STACK_SIZE: u64 = 64 << 20;

/// How much is copied of a stack whose top is unknown, such as a fiber's.
const FOREIGN_STACK_BYTES: u64 = 64 << 10;

/// The reader is woken each time that this much more is waiting, and otherwise by its own timer.
const WAKE_BYTES: u64 = 2 << 20;

const WAIT_ROUNDS: u32 = 188;

/// The kernel's own header on each record.
const RECORD_OVERHEAD: u64 = 8;

const ALLOCATION_BYTES: u64 = size_of::<Allocation>() as u64;

#[inline(always)]
pub fn send_release(hit: &Hit, kind: u8, address: u64) {
    if !send(Release { header: hit.header(kind), address, caller: 0, flags: 0 }) {
        add(&hit.slot.lost.frees, 1);
    }
}

#[inline(always)]
pub fn send_free(hit: &Hit, address: u64, caller: u64, flags: u64) {
    if !send(Release { header: hit.header(kind::FREE), address, caller, flags }) {
        add(&hit.slot.lost.frees, 1);
    }
}

#[inline(always)]
pub fn send_range(hit: &Hit, kind: u8, address: u64, size: u64) {
    if !send(Range { header: hit.header(kind), address, size }) {
        add(&hit.slot.lost.frees, 1);
    }
}

/// The fields of an [`Allocation`] that its call gives.
pub struct Block {
    pub kind: u8,
    pub address: u64,
    pub size: u64,
    pub weight: u64,
    pub resized: u64,
    pub caller: Registers,
}

impl Block {
    #[inline(always)]
    fn needs_stack(&self) -> bool {
        self.address != 0 && self.weight != 0
    }
}

#[inline(always)]
pub fn send_allocation(hit: &Hit, block: &Block) {
    let mut waiting = waiting_bytes();
    if load(&hit.slot.is_governed) == 0 && is_reader_behind(hit.slot, waiting) {
        waiting = wait_for_reader(hit.slot);
    }
    let (header, mut python_stack) = (hit.header(block.kind), 0);
    if load(&hit.slot.python) != 0 && block.needs_stack() {
        let is_sampled = load(&hit.slot.sample_bytes) | u64::from(hit.flags & flag::USDT) != 0;
        python_stack = python::send_frames(hit.slot, &header, block.caller.sp, !is_sampled);
    }
    send_block(hit, block, &header, python_stack, waiting);
    python::release(python_stack);
}

/// It is not inlined, because its variables and those of the Python walk would not both fit in the
/// 512 bytes of a program's stack.
#[inline(never)]
fn send_block(hit: &Hit, block: &Block, &header: &Header, python_stack: u64, waiting: u64) {
    let &Block { address, size, weight, resized, caller, .. } = block;
    let mut event = Allocation {
        header,
        address,
        size,
        weight,
        resized,
        caller,
        stack_base: caller.sp,
        stack_len: 0,
        python_stack,
    };
    let needs_stack = block.needs_stack();
    if needs_stack {
        let end = match signal_stack_top(caller.sp) {
            Some(top) => {
                send_interrupted_stack(hit, &mut event, top);
                top.min(caller.sp + MAX_STACK_BYTES)
            }
            None => stack_end(hit, caller.sp),
        };
        if load(&hit.slot.is_governed) != 0 {
            add(&hit.slot.work.copied_bytes, end - caller.sp);
        }
        if send_with_stack(&event, end, waiting) {
            return;
        }
    }
    if !send(event) {
        add(&hit.slot.lost.allocations, 1);
        if resized != 0 {
            add(&hit.slot.lost.frees, 1);
        }
    } else if needs_stack {
        add(&hit.slot.lost.stacks, 1);
    }
}

/// Past three quarters of the ring, the reader is taken to be stuck, and not worth waiting for.
#[inline(always)]
fn is_reader_behind(slot: &Slot, waiting: u64) -> bool {
    let eighth = SETTINGS.load().ring_bytes / 8;
    // From a quarter of the ring, or from 0 for a backlog. A second branch would cost the verifier.
    let least = (2 * eighth) & load(&slot.is_backlogged).wrapping_sub(1);
    waiting.wrapping_sub(least) < 6 * eighth - least
}

/// Slows the thread down while the reader is behind, by a third of a millisecond at most. Gives
/// the bytes that are waiting then.
#[inline(never)]
fn wait_for_reader(slot: &Slot) -> u64 {
    for _ in 0..WAIT_ROUNDS {
        // These programs cannot sleep. Each branch costs the verifier far more time than a call
        // does, so a round is a long run of calls.
        macro_rules! eight_times {
            ($it:expr) => {
                [$it, $it, $it, $it, $it, $it, $it, $it]
            };
        }
        // SAFETY: the helper takes no arguments.
        let _ = unsafe { eight_times!(eight_times!(bpf_ktime_get_ns())) };
        if !is_reader_behind(slot, waiting_bytes()) {
            break;
        }
    }
    waiting_bytes()
}

#[inline(always)]
pub fn send<T: 'static>(event: T) -> bool {
    let flags = wake_flags(waiting_bytes(), size_of::<T>() as u64);
    let Some(mut entry) = EVENTS.reserve::<T>(0) else { return false };
    entry.write(event);
    entry.submit(flags);
    true
}

/// Sends a record that describes a stack, unless the ring has no room for stacks.
///
/// # Safety
/// That many bytes must be in the map's value, from `record` on.
#[inline(always)]
pub unsafe fn send_copy<T>(record: *const T, bytes: u64) -> bool {
    let (waiting, ring) = (waiting_bytes(), (&raw const EVENTS).cast_mut().cast());
    // SAFETY: the caller's promise.
    has_room_for_stack(waiting, bytes)
        && unsafe { bpf_ringbuf_output(ring, record as _, bytes, wake_flags(waiting, bytes)) } == 0
}

/// The last eighth of the ring is kept for events without stacks, so that totals and live bytes
/// outlast a burst.
#[inline(always)]
fn has_room_for_stack(waiting: u64, bytes: u64) -> bool {
    waiting + bytes <= SETTINGS.load().ring_bytes / 8 * 7
}

#[inline(always)]
fn waiting_bytes() -> u64 {
    EVENTS.query(BPF_RB_AVAIL_DATA.into())
}

#[inline(always)]
fn wake_flags(waiting: u64, record: u64) -> u64 {
    let step = WAKE_BYTES.min(SETTINGS.load().ring_bytes / 8);
    // `step` is a power of two, so this asks whether the record crosses a multiple of it.
    let crosses = waiting ^ (waiting + record + RECORD_OVERHEAD) >= step;
    u64::from(if crosses { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP })
}

/// Where the copy of the stack at `sp` ends.
#[inline(always)]
fn stack_end(hit: &Hit, sp: u64) -> u64 {
    let mut used = load(&hit.slot.main_stack_top).wrapping_sub(sp);
    if used > MAX_STACK_SIZE {
        used = thread_pointer().wrapping_sub(sp);
    }
    if used > MAX_STACK_SIZE {
        used = FOREIGN_STACK_BYTES;
    }
    sp + used.clamp(8, MAX_STACK_BYTES)
}

/// The end of the thread's alternate signal stack, if `sp` is on it.
#[inline(always)]
pub fn signal_stack_top(sp: u64) -> Option<u64> {
    let [start, size] = SETTINGS.load().signal_stack_offsets;
    let (start, size) = (task_word(start.into()), task_word(size.into()));
    (sp.wrapping_sub(start) < size).then_some(start.wrapping_add(size))
}

/// Without this copy, the allocation's stack is truncated at the signal.
#[inline(always)]
fn send_interrupted_stack(hit: &Hit, event: &mut Allocation, signal_stack_top: u64) {
    let sp = interrupted_sp(signal_stack_top);
    if sp != 0 {
        let base = sp & !(PAGE_BYTES - 1);
        let len = (stack_end(hit, sp) - base).next_multiple_of(PAGE_BYTES);
        add(&hit.slot.work.copied_bytes, len);
        let kind = replace(&mut event.header.kind, kind::INTERRUPTED_STACK);
        copy_stack::<true>(event, base, len, waiting_bytes());
        event.header.kind = kind;
    }
}

enum Copy {
    Sent,
    NoRoom,
    Unreadable,
}

#[inline(always)]
fn send_with_stack(event: &Allocation, end: u64, waiting: u64) -> bool {
    let sp = event.caller.sp;
    let outcome = match copy_stack::<false>(event, sp, end - sp, waiting) {
        // One page that was never touched fails the whole read.
        Copy::Unreadable => {
            let base = sp & !(PAGE_BYTES - 1);
            copy_stack::<true>(event, base, (end - base).next_multiple_of(PAGE_BYTES), waiting)
        }
        outcome => outcome,
    };
    matches!(outcome, Copy::Sent)
}

#[inline(never)]
fn copy_stack<const BY_PAGES: bool>(event: &Allocation, base: u64, len: u64, waiting: u64) -> Copy {
    if !has_room_for_stack(waiting, len) {
        return Copy::NoRoom;
    }

    // A reservation's size must be a constant. The verifier follows each way out of this loop on
    // its own, and sees one on each.
    let len = opaque(len);
    let mut capacity = if BY_PAGES { 2 * PAGE_BYTES } else { 512 };
    while capacity < len {
        if capacity > MAX_STACK_BYTES + PAGE_BYTES {
            return Copy::NoRoom;
        }
        capacity = opaque(capacity + if BY_PAGES { capacity } else { capacity / 32 * 8 });
    }
    let Some(mut entry) = EVENTS.reserve_bytes((ALLOCATION_BYTES + capacity) as usize, 0) else {
        return Copy::NoRoom;
    };
    let record = entry.as_mut_ptr().cast::<Allocation>();
    // SAFETY: the reservation is aligned to 8, and holds the record and `capacity` more bytes.
    let read = |offset: u64, bytes: u64| unsafe {
        let into = record.add(1).byte_add(offset as usize);
        bpf_probe_read_user(into.cast(), bytes as u32, (base + offset) as *const _) == 0
    };
    if BY_PAGES {
        let mut offset = 0;
        while offset < capacity && offset < len {
            // The helper fills a page that it cannot read with zeros.
            read(offset, PAGE_BYTES);
            offset = opaque(offset + PAGE_BYTES);
        }
    } else {
        let bytes = opaque(len);
        if bytes > capacity || !read(0, bytes) {
            entry.discard(BPF_RB_NO_WAKEUP.into());
            return Copy::Unreadable;
        }
    }
    // SAFETY: as above.
    unsafe { record.write(Allocation { stack_base: base, stack_len: len, ..*event }) };
    entry.submit(wake_flags(waiting, ALLOCATION_BYTES + capacity));
    Copy::Sent
}
