//! The maps and constants that the loader knows by name.
//!
//! None is per CPU: a uprobe program can be preempted by another thread's on the same CPU.

use aya_ebpf::Global;
use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, LruHashMap, RingBuf};
use profiler_common::event::Settings;
use profiler_common::probe::{MAX_OPERAND_SETS, Operands};
use profiler_common::python::KnownCode;
use profiler_common::slot::{MAX_PROCESSES, Slot};

use crate::calls::Thread;
use crate::intrinsics::load;

#[unsafe(no_mangle)]
pub static SETTINGS: Global<Settings> = Global::new(Settings {
    ring_bytes: 0,
    thread_pointer_offset: 0,
    blocked_signals_offset: 0,
    signal_stack_offsets: [0; 2],
});

/// One ring for all CPUs, so that a free is always read before the reuse of its address.
/// The loader sets its size.
#[map]
pub static EVENTS: RingBuf = RingBuf::with_byte_size(0, 0);

#[map]
pub static SLOTS: Array<Slot> = Array::with_max_entries(MAX_PROCESSES, BPF_F_MMAPABLE);

#[map]
pub static OPERANDS: Array<Operands> = Array::with_max_entries(MAX_OPERAND_SETS, 0);

/// The key of a thread or a process. Its USDT probes and its allocator may be attached at the same
/// time, and each then needs an entry of its own. An id has at most 22 bits.
#[inline(always)]
pub fn key(id: u32, is_usdt: bool) -> u32 {
    id | u32::from(is_usdt) << 31
}

/// Entries are never deleted, which is cheaper for a call: those of dead threads age out. So can
/// that of a thread that is blocked in a call, which is then counted when it returns.
#[map]
pub static THREADS: LruHashMap<u32, Thread> = LruHashMap::with_max_entries(16384, 0);

/// Each process's slot and number, by its id in the host's PID namespace. A new thread inherits
/// its timer without the cookie, so its ticks go by this.
#[map]
pub static PROCESSES: LruHashMap<u32, [u32; 2]> =
    LruHashMap::with_max_entries(4 * MAX_PROCESSES, 0);

/// The entry of [`PROCESSES`] with its slot, unless the slot has passed to another process.
#[inline(always)]
pub fn known_process(key: u32) -> Option<([u32; 2], &'static Slot)> {
    // SAFETY: the value is copied at once, and checked against the slot.
    let [index, process] = *unsafe { PROCESSES.get(key) }?;
    let slot = SLOTS.get(index).filter(|slot| load(&slot.process) == u64::from(process))?;
    Some(([index, process], slot))
}

pub const KNOWN_PYTHON_CODE_BITS: u32 = 15;

#[map]
pub static KNOWN_PYTHON_CODE: Array<KnownCode> =
    Array::with_max_entries(1 << KNOWN_PYTHON_CODE_BITS, 0);

pub const STRING_PIECE_BYTES: usize = 256 << 10;

/// Where a string is copied to find its length. Nothing reads it, so all threads can share it.
#[map]
pub static STRING_SCRATCH: Array<[u8; STRING_PIECE_BYTES]> = Array::with_max_entries(1, 0);
