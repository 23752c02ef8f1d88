//! Turns every wrapped call into records.

use core::ops::Range;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use crate::call::Frame;
use crate::shared::ring::kind;
use crate::shared::specs::Role;
use crate::thread::thread;
use crate::{loader, sampler};

const MAP_FIXED: usize = 0x10;
const MAP_ANONYMOUS: usize = 0x20;
const MAP_FAILED: usize = usize::MAX;

/// The code of the files that have wrapped functions.
static ALLOCATORS: [[AtomicUsize; 2]; 16] = [const { [const { AtomicUsize::new(0) }; 2] }; 16];

pub fn note_allocator(code: Range<usize>) {
    if let Some([start, end]) = ALLOCATORS.iter().find(|it| it[1].load(Relaxed) == 0) {
        start.store(code.start, Relaxed);
        end.store(code.end, Relaxed);
    }
}

/// After a tail call from an allocator, the return address is in the shim.
#[inline(always)]
fn is_in_allocator(address: usize) -> bool {
    let all = ALLOCATORS.iter().map(|[start, end]| start.load(Relaxed)..end.load(Relaxed));
    loader::own_code().contains(&address)
        || all.take_while(|it| it.end != 0).any(|it| it.contains(&address))
}

#[inline(always)]
pub fn before(frame: &mut Frame) {
    let (thread, signature) = (thread(), frame.signature());
    let has_loaded = loader::has_finished_loading();
    if has_loaded || thread.outer_call.get() != 0 || signature.may_throw {
        return before_any(frame, has_loaded);
    }
    // The commonest calls are inside no other, and need few of the steps.
    let (size, freed) = match signature.role {
        Role::Allocate => (0, 0),
        Role::Free => (u64::MAX, frame.pointer()),
        _ => return before_any(frame, false),
    };
    (frame.outer_call, frame.resized, frame.is_ignored) = (0, 0, false);
    frame.outer_size = thread.outer_size.replace(size);
    frame.outer_freed = thread.outer_freed.replace(freed);
    thread.outer_call.set(frame.address());
    if freed != 0 {
        super::free(kind::FREE, freed, frame.return_address);
    }
}

/// Only a thread's outermost call counts. A handler that runs inside it makes calls of its own.
#[inline(never)]
fn before_any(frame: &mut Frame, has_loaded: bool) {
    let (thread, signature, caller) = (thread(), frame.signature(), frame.return_address);
    if has_loaded {
        super::after_loading();
    }
    let pointer = frame.pointer();
    let (outer_size, outer_freed) = (thread.outer_size.get(), thread.outer_freed.get());
    (frame.outer_call, frame.resized) = (thread.outer_call.get(), 0);
    (frame.outer_size, frame.outer_freed) = (outer_size, outer_freed);
    let is_inside = frame.outer_call > frame.address() && is_in_allocator(caller);
    let asked = || frame.size().max((signature.role != Role::Free).into());
    frame.is_ignored =
        is_inside && (asked() >= outer_size || (outer_freed != 0 && pointer == outer_freed));
    // What a failing `new` allocates as its exception is not its block.
    let (mut least_size, mut freed) =
        (if signature.may_throw { frame.size().max(1) } else { 0 }, 0);
    match signature.role {
        Role::Unmap => super::release(kind::UNMAP, |_| [pointer as u64, frame.size()]),
        _ if frame.is_ignored => return,
        Role::Free => {
            (least_size, freed) = (u64::MAX, pointer);
            if pointer != 0 {
                let is_nested = is_inside && outer_freed != 0;
                super::free(
                    if is_nested { kind::NESTED_FREE } else { kind::FREE },
                    pointer,
                    caller,
                );
            }
        }
        Role::Allocate => {}
        Role::Map => least_size = frame.size(),
        _ => before_rare(frame),
    }
    if !matches!(signature.role, Role::Unmap | Role::Control) {
        thread.outer_call.set(frame.address());
        thread.outer_size.set(least_size);
        thread.outer_freed.set(freed);
    }
}

#[inline(never)]
fn before_rare(frame: &mut Frame) {
    let pointer = frame.pointer();
    match frame.signature().role {
        Role::ResizeOrFree if pointer != 0 => {
            super::free(kind::FREE, pointer, frame.return_address)
        }
        Role::Resize | Role::ResizeInPlace => frame.resized = pointer,
        Role::ResizeInto => frame.resized = frame.pointee(),
        Role::Remap => super::release(kind::REMAP, |thread| {
            [pointer as u64, frame.arguments[1] as u64, thread]
        }),
        Role::FreeHeap => super::notice(kind::FREE_ALL),
        Role::Control if frame.resets_arena() => super::notice(kind::FREE_ALL),
        _ => {}
    }
    if frame.resized != 0 {
        super::begin_resize(frame.resized);
    }
}

#[inline(always)]
pub fn after(frame: &Frame) {
    if frame.is_ignored {
        return;
    }
    let (thread, role) = (thread(), frame.signature().role);
    thread.restore_outer_call(frame.outer_call, frame.address());
    thread.outer_size.set(frame.outer_size);
    thread.outer_freed.set(frame.outer_freed);
    if !matches!(role, Role::Free | Role::Unmap | Role::FreeHeap | Role::Control) {
        send_result(frame, role);
    }
}

#[inline(never)]
fn send_result(frame: &Frame, role: Role) {
    let (kind, address, size) = match role {
        Role::Allocate => (kind::ALLOCATION, frame.results[0], frame.size()),
        Role::Map | Role::Remap => {
            let address = if frame.results[0] == MAP_FAILED { 0 } else { frame.results[0] };
            let flags = frame.arguments[3];
            if role == Role::Map && flags & MAP_ANONYMOUS == 0 {
                let is_over_other = address != 0 && flags & MAP_FIXED != 0;
                return if is_over_other {
                    super::release(kind::UNMAP, |_| [address as u64, frame.size()])
                };
            }
            (if role == Role::Map { kind::MAP } else { kind::REMAPPED }, address, frame.size())
        }
        _ => {
            let (address, size) = frame.block();
            // Without a size, it would pass for a call that has freed its block.
            let has_failed = role == Role::ResizeInto && frame.results[0] as i32 != 0;
            (kind::ALLOCATION, address, size.max(has_failed.into()))
        }
    };
    match address {
        0 => super::release(kind, |thread| super::bare(0, size, frame.resized, thread)),
        _ => super::result(kind, address, size, frame.resized, frame.caller()),
    }
    if sampler::misses_frees() {
        super::notice(kind::UNREPORTED_FREES);
    }
}
