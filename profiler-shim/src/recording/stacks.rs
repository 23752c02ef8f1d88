//! The slots in which threads keep their last stacks.
//!
//! A thread holds a slot only during one call, so nothing has to be released when it exits, and a
//! signal handler simply takes another. It usually gets the same one again.

use core::cell::UnsafeCell;
use core::iter::empty;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, compiler_fence};

use super::python;
use super::ring::{Patience, Ring};
use crate::interpreter::{self, last::LastFrames};
use crate::shared::end;
use crate::shared::ring::{STACK_SLOTS, StackChange};
use crate::sys;
use crate::thread::{self, Thread};
use crate::unwind::Cursor;
use crate::unwind::reuse::LastStack;

const NAP_NS: u64 = 1_000_000;

#[repr(C, align(128))]
struct Slot {
    is_held: AtomicU32,
    /// Whether the reader has its stack.
    is_sent: UnsafeCell<bool>,
}

#[repr(C)]
struct Stack {
    native: LastStack,
    python: LastFrames,
}

/// The addresses of the slots' stacks, or 0. A child keeps them, since a signal handler may have forked
/// in the middle of a walk.
static STACKS: [AtomicU64; STACK_SLOTS] = [const { AtomicU64::new(0) }; STACK_SLOTS];

/// Maps the first few. The rest follow on demand, because a program may limit its address space.
pub fn reserve(count: usize) -> Option<()> {
    STACKS.iter().take(count).try_for_each(|it| map(it).map(drop))
}

#[cold]
fn map(place: &AtomicU64) -> Option<usize> {
    sys::map_once(place, size_of::<Stack>())
}

type Held<'a> = (u8, &'a Slot, *mut Stack);

/// All zeros is a valid value.
pub struct Slots {
    /// Whether they were all held for so long that nobody waits for one again.
    are_stuck: AtomicBool,
    all: [Slot; STACK_SLOTS],
}

impl Slots {
    /// Sends a record that ends with the stack from `start` outwards.
    #[inline(always)]
    pub fn send(
        &self,
        ring: &Ring,
        thread: &Thread,
        kind: u8,
        [a, b, c]: [u64; 3],
        start: Cursor,
    ) -> Option<u64> {
        // No slot is held for long, and no stack is walked in vain.
        ring.head_with_room(8)?;
        let number = thread.number.get();
        let Some((index, slot, stack)) =
            self.try_to_hold(thread.stack_slot.get()).or_else(|| self.hold_any(thread))
        else {
            let change =
                StackChange { thread: number, slot: STACK_SLOTS as u8, end: end::NO_ROOM, kept: 0 };
            ring.control.lost_stacks.fetch_add(1, Relaxed);
            return ring.send(kind, [a, b, c, change.pack()], [start.pc].into_iter());
        };
        // SAFETY: the thread holds the slot.
        let (is_sent, stack) = unsafe { (&mut *slot.is_sent.get(), &mut *stack) };
        // In a new child, another thread may have left it half written.
        if !*is_sent {
            stack.native.clear();
            stack.python.clear();
        }
        let kept = stack.native.update(thread, start);
        let change =
            StackChange { thread: number, slot: index, end: stack.native.end, kept: kept as u16 };
        let values = [a, b, c, change.pack()];
        // A record of a constant length is quicker to write.
        let new_frames = stack.native.frames_from(kept).len();
        let end = match new_frames {
            _ if interpreter::was_ever_found() => {
                stack.send_with_python(ring, thread, kind, values)
            }
            0 => ring.send(kind, values, empty()),
            _ => ring.send(kind, values, stack.native.frames_from(kept)),
        };
        *is_sent = end.is_some();
        slot.is_held.store(0, Release);
        end
    }

    #[inline(always)]
    fn try_to_hold(&self, index: u8) -> Option<Held<'_>> {
        let slot = self.all.get(usize::from(index))?;
        let was_held = match thread::is_alone() {
            true => (slot.is_held.load(Relaxed), slot.is_held.store(1, Relaxed)).0,
            false => slot.is_held.swap(1, Acquire),
        };
        compiler_fence(SeqCst);
        (was_held == 0).then_some(())?;
        let place = STACKS.get(usize::from(index))?;
        let Some(stack) =
            Some(place.load(Relaxed) as usize).filter(|&it| it != 0).or_else(|| map(place))
        else {
            slot.is_held.store(0, Release);
            return None;
        };
        Some((index, slot, stack as *mut Stack))
    }

    /// Holders run on without us, unless they are stopped in a signal handler or have left by one.
    #[cold]
    fn hold_any(&self, thread: &Thread) -> Option<Held<'_>> {
        let mut patience = Patience::new();
        loop {
            // The lowest slots are the likeliest to have their memory already.
            let mut others = 0..STACK_SLOTS as u8;
            if let Some(held) = others.find_map(|index| self.try_to_hold(index)) {
                thread.stack_slot.set(held.0);
                return Some(held);
            }
            if self.are_stuck.load(Relaxed) || patience.is_over() {
                self.are_stuck.store(true, Relaxed);
                return None;
            }
            sys::wait(&self.all[0].is_held, 1, NAP_NS);
        }
    }
}

impl Stack {
    /// The last of the values is the change of the native frames alone.
    #[inline(never)]
    fn send_with_python(
        &mut self,
        ring: &Ring,
        thread: &Thread,
        kind: u8,
        values: [u64; 4],
    ) -> Option<u64> {
        let ([a, b, c, _], change) = (values, StackChange::unpack(values[3]));
        let describe = |layout: &_, address, id| _ = python::describe(ring, layout, address, id);
        let start = self.python.update(thread, &self.native, change.kept.into(), describe);
        let (kept, words) = self.python.words_from(&self.native, start);
        ring.send(kind, [a, b, c, StackChange { kept: kept as u16, ..change }.pack()], words)
    }
}
