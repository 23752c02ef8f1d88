//! Sends a thread's Python frames before its allocation.
//!
//! The loops are `bpf_loop` calls with their state in a [`Scratch`], so the verifier checks each
//! body once.

mod code;
mod memory;
mod scratch;

use aya_ebpf::helpers::generated::bpf_loop;
use profiler_common::event::{Header, kind};
use profiler_common::python::{self, Frame, LAYOUTS, MAX_FRAMES, UNKNOWN_FRAMES, Walk};
use profiler_common::slot::{PythonRuntime, Slot};

use crate::intrinsics::{add, forget_memory, load, opaque, user_word};
use crate::ring;
use crate::x86_64::{glibc_specific, musl_specific, thread_pointer};
use scratch::{RECENT_FRAMES, Recent, Scratch};

const CONTINUE: u64 = 0;
const STOP: u64 = 1;

#[repr(C)]
struct NoFrames(Header, [u64; 2]);

/// `header` is that of the allocation. With `sees_every_call`, the thread's last record was of its
/// last allocation.
#[inline(never)]
pub fn send_frames(slot: &Slot, header: &Header, sp: u64, sees_every_call: bool) {
    let Some(scratch) = Scratch::hold(header.thread) else {
        ring::send(NoFrames(Header { kind: kind::PYTHON_STACK, ..*header }, [1, UNKNOWN_FRAMES]));
        return;
    };
    scratch.stack.header = Header { kind: kind::PYTHON_STACK, ..*header };
    scratch.begin(sp, sees_every_call);
    forget_memory();
    if start(scratch, PythonRuntime(load(&slot.python))) {
        repeat(MAX_FRAMES as u32, scratch, step);
        if scratch.walk.next != 0 {
            scratch.stack.push(UNKNOWN_FRAMES);
        }
        scratch.stack.send();
    }
    if load(&slot.is_governed) != 0 {
        add(&slot.work.python_steps, scratch.stack.count + scratch.memory.reads);
    }
    scratch.release();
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
    scratch.walk.next = 0;
    if scratch.state_place == 0 || !start_at_known_place(scratch) {
        // The low half says whether the key has been made.
        let key = user_word(runtime.address() + u64::from(scratch.layout.state_key));
        if key as u32 == 0 {
            return false;
        }
        scratch.state_place = glibc_specific(key >> 32);
        if !start_at_known_place(scratch) {
            scratch.state_place = musl_specific(key >> 32);
            start_at_known_place(scratch);
        }
    }
    scratch.walk.next != 0
}

/// Tells whether the thread's state is there.
#[inline(never)]
fn start_at_known_place(scratch: &mut Scratch) -> bool {
    let thread = [user_word(scratch.state_place), thread_pointer()];
    let walk = Walk::start(&mut scratch.memory, &scratch.layout, thread, |_| true);
    walk.map(|it| scratch.walk = it).is_some()
}

extern "C" fn step(_: u64, scratch: &mut &mut Scratch) -> u64 {
    let scratch = &mut **scratch;
    let Some(frame) = scratch.walk.step(&mut scratch.memory, &scratch.layout) else { return STOP };
    scratch.frame = frame;
    forget_memory();
    if scratch.frame.code != 0 {
        add_frame(scratch);
    }
    if scratch.frame.native_address != 0 {
        scratch.stack.push(scratch.frame.native_address);
    }
    if scratch.walk.next == 0 { STOP } else { CONTINUE }
}

#[inline(always)]
fn add_frame(scratch: &mut Scratch) {
    let Frame { address, code, instruction, .. } = scratch.frame;
    let index = opaque(address / 64) as usize % RECENT_FRAMES;
    // Code that the thread was running at its last allocation has not been replaced since, because
    // to compile or load other code allocates.
    let Recent { code: old_code, serial, .. } = scratch.recent[index];
    if old_code != code || serial + 1 != scratch.serial {
        if !code::identify(scratch) {
            return scratch.stack.push(UNKNOWN_FRAMES);
        }
        scratch.recent[index] = scratch.identified;
    }
    let recent = &mut scratch.recent[index];
    recent.serial = scratch.serial;
    if let Some(word) = python::frame_word(recent.id, recent.bytecode, instruction) {
        scratch.stack.push(word);
    }
}
