//! The task iterator that copies seccomp filters. It is an object of its own, so that nothing else
//! has to load it.
//!
//! A thread's filters can be eight times the size of an iterator's buffer. So each run copies one
//! filter into a map, and asks the kernel to come back to the same thread at the next `read`.

#![no_std]
#![no_main]

use core::ffi::c_void;

use aya_ebpf::helpers::{bpf_probe_read_kernel, generated};
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use profiler_common::seccomp::{Instruction, MAX_INSTRUCTIONS, Walk, found};

const NEXT_THREAD: u32 = 0;
const SAME_THREAD: u32 = 1;

/// Where `struct bpf_iter__task` holds the task.
const CONTEXT_TASK: u64 = 8;
const PF_EXITING: u32 = 4;
const SYSCALL_WORK_USER_DISPATCH: u64 = 1 << 5;

const MODE_DISABLED: u32 = 0;
const MODE_STRICT: u32 = 1;
const MODE_FILTER: u32 = 2;
/// A filter is killing the thread.
const MODE_DEAD: u32 = 3;

#[map]
static WALK: Array<Walk> = Array::with_max_entries(1, 0);

#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
fn read_filters(context: *mut c_void) -> u32 {
    let Some(walk) = WALK.get_ptr_mut(0) else { return NEXT_THREAD };
    // SAFETY: each walk has a map of its own, which its caller leaves alone during a run.
    let walk = unsafe { &mut *walk };
    visit(walk, context as u64).unwrap_or_else(|cause| {
        walk.found |= cause;
        NEXT_THREAD
    })
}

/// An error is one of the [`found`] bits.
#[inline(always)]
fn visit(walk: &mut Walk, context: u64) -> Result<u32, u64> {
    let task: u64 = read(context + CONTEXT_TASK)?;
    if task == 0 {
        return Ok(NEXT_THREAD);
    }
    // A thread that is exiting makes no more calls.
    let mut newest = 0;
    if read::<u32>(task + walk.offsets.task_flags)? & PF_EXITING == 0 {
        note_modes(walk, task)?;
        newest = read(task + walk.offsets.task_filter)?;
    }
    // Threads mostly share their filters, which are then copied once.
    if newest != walk.newest {
        (walk.newest, walk.next, walk.depth) = (newest, newest, 0);
    }
    if walk.next != 0 {
        let copied = copy_next(walk);
        // Nothing keeps a filter from being freed, but its thread lets go of it first.
        if read::<u64>(task + walk.offsets.task_filter)? == newest {
            copied?;
            walk.depth += 1;
            walk.copies += 1;
        } else {
            (walk.newest, walk.next) = (0, 0);
        }
        return Ok(SAME_THREAD);
    }
    let list = read::<u64>(task + walk.offsets.task_signal)? + walk.offsets.signal_thread_head;
    if read::<u64>(task + walk.offsets.task_thread_node)? == list {
        walk.found |= found::LAST_THREAD;
    }
    Ok(NEXT_THREAD)
}

#[inline(always)]
fn note_modes(walk: &mut Walk, task: u64) -> Result<(), u64> {
    match read(task + walk.offsets.task_mode)? {
        MODE_DISABLED | MODE_FILTER | MODE_DEAD => {}
        MODE_STRICT => walk.found |= found::STRICT_MODE,
        _ => return Err(found::UNKNOWN_MODE),
    }
    if read::<u64>(task + walk.offsets.task_syscall_work)? & SYSCALL_WORK_USER_DISPATCH != 0 {
        walk.found |= found::USER_DISPATCH;
    }
    Ok(())
}

#[inline(always)]
fn copy_next(walk: &mut Walk) -> Result<(), u64> {
    let program: u64 = read(walk.next + walk.offsets.filter_prog)?;
    let original: u64 = read(program + walk.offsets.prog_orig_prog)?;
    if original == 0 {
        return Err(found::NO_ORIGINAL);
    }
    let source: u64 = read(original + walk.offsets.orig_filter)?;
    walk.length = read::<u16>(original + walk.offsets.orig_len)?.into();
    // SAFETY: the word is valid. Reading it anew makes the check below one on the very register
    // that the verifier then sees in the call.
    let length = unsafe { (&raw const walk.length).read_volatile() };
    if length > MAX_INSTRUCTIONS as u64 {
        return Err(found::UNREADABLE);
    }
    let bytes = length as u32 * size_of::<Instruction>() as u32;
    let copy = walk.instructions.as_mut_ptr().cast();
    // SAFETY: the helper checks the source, and the copy has room.
    if unsafe { generated::bpf_probe_read_kernel(copy, bytes, source as *const _) } != 0 {
        return Err(found::UNREADABLE);
    }
    walk.next = read(walk.next + walk.offsets.filter_prev)?;
    Ok(())
}

#[inline(always)]
fn read<T>(address: u64) -> Result<T, u64> {
    // SAFETY: the helper checks the address, and only numbers are read.
    unsafe { bpf_probe_read_kernel(address as *const T) }.map_err(|_| found::UNREADABLE)
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects a program that can get here.
    loop {}
}
