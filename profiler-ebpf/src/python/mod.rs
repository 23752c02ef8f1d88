//! Sends a thread's Python frames before its allocation.
//!
//! The loops are `bpf_loop` calls with their state in a [`Scratch`], so the verifier checks each
//! body once.

mod code;
mod memory;
mod scratch;

use aya_ebpf::helpers::generated::bpf_loop;
use profiler_common::event::{Header, kind};
use profiler_common::python::{self, CALL, Frame, LAYOUTS, MAX_FRAMES, Top, UNKNOWN_FRAMES};
use profiler_common::slot::{PythonRuntime, Slot};

use crate::intrinsics::{add, forget_memory, load, opaque, user_word};
use crate::x86_64::{glibc_specific, musl_specific, thread_pointer};
use scratch::{RECENT_FRAMES, Recent, Scratch};

const CONTINUE: u64 = 0;
const STOP: u64 = 1;

/// To read every frame's code at each allocation would double its cost. So code that the thread was
/// running at its last one is read again only in one of this many walks, unless it may be temporary.
const CHECK_EVERY: u64 = 128;

/// The id of a stack that was never sent, for a thread that has found no buffer free.
const NO_BUFFER: u64 = 1;

/// Gives the id of the stack, or 0. Pass that to [`release`] once the allocation is in the ring.
/// `header` is the allocation's. With `sees_every_call`, the thread's last walk was at its last one.
#[inline(never)]
pub fn send_frames(slot: &Slot, header: &Header, sp: u64, sees_every_call: bool) -> u64 {
    let Some(scratch) = Scratch::hold(header.thread) else { return NO_BUFFER };
    scratch.stack.head.header = Header { kind: kind::PYTHON_STACK, ..*header };
    scratch.begin(sees_every_call, load(&slot.lost.stacks));
    scratch.memory.begin(sp);
    forget_memory();
    let has_frames = start(scratch, PythonRuntime(load(&slot.python)));
    if has_frames {
        if scratch.top.call != 0 {
            scratch.stack.push(CALL | scratch.top.call);
        }
        repeat(MAX_FRAMES as u32, scratch, step);
        if scratch.top.frame != 0 {
            scratch.stack.push(UNKNOWN_FRAMES);
        }
    }
    if load(&slot.is_governed) != 0 {
        add(&slot.work.python_steps, scratch.stack.head.words + 4 * scratch.memory.reads);
    }
    if !has_frames {
        scratch.release();
        return 0;
    }
    scratch.send_stack_if_new()
}

#[inline(always)]
pub fn release(id: u64) {
    if id > NO_BUFFER {
        Scratch::release_by_id(id);
    }
}

type Body = extern "C" fn(u64, &mut &mut Scratch) -> u64;

#[inline(always)]
fn repeat(times: u32, mut scratch: &mut Scratch, body: Body) {
    // SAFETY: the helper passes the context on to the body.
    unsafe { bpf_loop(times, body as *mut _, (&raw mut scratch).cast(), 0) };
}

/// Tells whether the thread has any frames.
#[inline(never)]
fn start(scratch: &mut Scratch, runtime: PythonRuntime) -> bool {
    let Some(layout) = LAYOUTS.get(runtime.layout()) else { return false };
    scratch.layout = *layout;
    forget_memory();
    scratch.top.frame = 0;
    // A state that has been freed has no frames.
    if !start_at_known_state(scratch) || scratch.top.frame == 0 {
        // The low half says whether the key has been made.
        let key = user_word(runtime.address() + u64::from(scratch.layout.state_key));
        if key as u32 == 0 {
            return false;
        }
        scratch.state = glibc_specific(key >> 32);
        if !start_at_known_state(scratch) {
            scratch.state = musl_specific(key >> 32);
            start_at_known_state(scratch);
        }
    }
    scratch.top.frame != 0
}

/// Tells whether that is the thread's state.
#[inline(never)]
fn start_at_known_state(scratch: &mut Scratch) -> bool {
    let top =
        Top::read(&mut scratch.memory, &scratch.layout, [scratch.state, thread_pointer()], |_| {
            true
        });
    top.map(|it| scratch.top = it).is_some()
}

extern "C" fn step(_: u64, scratch: &mut &mut Scratch) -> u64 {
    let scratch = &mut **scratch;
    let Some(frame) = Frame::read(&mut scratch.memory, &scratch.layout, scratch.top.frame) else {
        return STOP;
    };
    // It would otherwise take stack during the calls below.
    (scratch.frame, scratch.top.frame) = (frame, frame.previous);
    forget_memory();
    if scratch.frame.code != 0 {
        add_frame(scratch);
    }
    if scratch.frame.native_address != 0 {
        scratch.stack.push(scratch.frame.native_address);
    } else if scratch.top.call != 0 && scratch.frame.kind != 0 {
        scratch.stack.push(CALL | scratch.frame.previous);
    }
    if scratch.top.frame == 0 { STOP } else { CONTINUE }
}

#[inline(always)]
fn add_frame(scratch: &mut Scratch) {
    let index = opaque(scratch.frame.address / 64) as usize % RECENT_FRAMES;
    let Recent { key, serial, checks_left, .. } = scratch.recent[index];
    let was_running = key == Recent::key_of(&scratch.frame) && serial + 1 == scratch.serial;
    let is_due = checks_left != 0 || (scratch.serial + index as u64).is_multiple_of(CHECK_EVERY);
    if !was_running || is_due {
        scratch.last = scratch.recent[index];
        scratch.last.checks_left = checks_left.saturating_sub(1) * u64::from(was_running);
        if !code::identify(scratch) {
            return scratch.stack.push(UNKNOWN_FRAMES);
        }
        scratch.recent[index] = scratch.identified;
    }
    let recent = &mut scratch.recent[index];
    recent.serial = scratch.serial;
    if let Some(word) = python::frame_word(recent.id, recent.bytecode, scratch.frame.instruction) {
        scratch.stack.push(word);
    }
}
