//! The records that the kernel programs put in the ring.

use bytemuck::{Pod, Zeroable};

use crate::python::Code;

/// The most stack that one allocation copies. A larger stack is truncated.
pub const MAX_STACK_BYTES: u64 = 256 << 10;

/// The values of [`Header::kind`].
pub mod kind {
    /// An [`Allocation`](super::Allocation), followed by its stack.
    pub const ALLOCATION: u8 = 1;
    /// A [`Release`](super::Release) at the entry of `free`.
    pub const FREE: u8 = 2;
    /// A [`Release`](super::Release) at the entry of `realloc`, which its return settles.
    pub const RESIZE: u8 = 3;
    /// A [`Tick`](super::Tick).
    pub const TICK: u8 = 4;
    /// As `ALLOCATION`, from an allocator whose memory may be a block of another.
    pub const POOLED: u8 = 5;
    /// As `ALLOCATION`, from a USDT probe. The weight is in bytes.
    pub const SAMPLE: u8 = 6;
    /// As `ALLOCATION`, from `mmap`. The weight is 0 where it is a file's, over other memory.
    pub const MAP: u8 = 7;
    /// A [`Range`](super::Range) at the entry of `munmap`.
    pub const UNMAP: u8 = 8;
    /// A [`Range`](super::Range) at the entry of `mremap`.
    pub const REMAP: u8 = 9;
    /// As `ALLOCATION`, at the return of `mremap`.
    pub const REMAPPED: u8 = 10;
    /// A [`Release`](super::Release) at the entry of a call that frees many blocks at once.
    pub const FREE_ALL: u8 = 20;
    /// A [`Release`](super::Release) of no address: any live block may have been freed unseen.
    pub const UNREPORTED_FREES: u8 = 32;
    /// Comes before an allocation on an alternate signal stack, with the same record but the stack
    /// that the signal interrupted.
    pub const INTERRUPTED_STACK: u8 = 11;
    /// A [`PythonStack`](super::PythonStack), followed by its words from the innermost. Each is a
    /// [frame](crate::python::FRAME), or an address in the native frame that runs the frames before it.
    pub const PYTHON_STACK: u8 = 12;
    /// A [`PythonCode`](super::PythonCode), followed by its piece.
    pub const PYTHON_CODE: u8 = 13;
    /// A [`PythonCode`](super::PythonCode) with only an id and an address. The rest was not resident.
    pub const UNREAD_PYTHON_CODE: u8 = 14;
}

/// The bits of [`Release::flags`].
pub mod free_flag {
    /// It seems to come from another function that frees, whose own block has been reported.
    pub const NESTED: u64 = 1;
    /// It is a pool's function.
    pub const POOLED: u64 = 2;
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    pub kind: u8,
    /// The low bits of [`Slot::epoch`](crate::slot::Slot::epoch).
    pub epoch: u8,
    pub cpu: u16,
    /// The value of [`Slot::process`](crate::slot::Slot::process).
    pub process: u32,
    /// `CLOCK_MONOTONIC`.
    pub time_ns: u64,
    /// The thread's id in the host's PID namespace.
    pub thread: u32,
    /// The low bits of the process's count of lost frees. A change marks a gap in the stream.
    pub lost_frees: u32,
}

/// Sent before the allocator runs, since another thread may be handed the address at once.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Release {
    pub header: Header,
    pub address: u64,
    /// The return address of an allocator's `free`, or 0.
    pub caller: u64,
    /// Bits of [`free_flag`].
    pub flags: u64,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Range {
    pub header: Header,
    pub address: u64,
    pub size: u64,
}

/// Sent when the outermost allocator call returns.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Allocation {
    pub header: Header,
    /// 0 when the call returned no block.
    pub address: u64,
    pub size: u64,
    /// How many blocks it stands for. 0 when it was not sampled, and only settles a `realloc`.
    pub weight: u64,
    /// The block that `realloc` was given, or 0.
    pub resized: u64,
    pub caller: Registers,
    /// The address that the first byte after this record was copied from.
    pub stack_base: u64,
    /// 0 when the ring had no room for the stack.
    pub stack_len: u64,
    /// The [`PythonStack::id`] of the thread's Python frames, or 0 if it has none.
    pub python_stack: u64,
}

/// The kernel programs walk Python's frames in this many buffers, and the reader mirrors them.
pub const PYTHON_BUFFERS: u32 = 64;

/// It comes before an allocation, unless it is the last one that its buffer has sent.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct PythonStack {
    pub header: Header,
    /// A hash of the words. Modulo [`PYTHON_BUFFERS`], it is the number of the buffer.
    pub id: u64,
    pub words: u64,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct PythonCode {
    pub header: Header,
    pub code: Code,
}

// SAFETY: it has only integers, and no padding. The shim, which shares it, has no bytemuck.
unsafe impl Zeroable for Code {}
// SAFETY: as above.
unsafe impl Pod for Code {}
const _: () = assert!(size_of::<Code>() == 40);

/// The registers that unwinding starts from.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Registers {
    pub ip: u64,
    pub sp: u64,
    pub bp: u64,
    pub bx: u64,
}

/// A thread as its CPU clock found it, in its own code or in a system call.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Tick {
    pub header: Header,
    /// The CPU time that it stands for.
    pub period_ns: u64,
    /// Not 0 inside a system call.
    pub in_kernel: u64,
    /// Where the kernel's copy loop was reading and writing, if in the process's memory. Else 0.
    pub kernel_pointers: [u64; 2],
    pub user: SavedRegisters,
}

/// The kernel's `struct pt_regs` on x86-64.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct SavedRegisters {
    pub r15: u64,
    pub r14: u64,
    pub r13: u64,
    pub r12: u64,
    pub bp: u64,
    pub bx: u64,
    pub r11: u64,
    pub r10: u64,
    pub r9: u64,
    pub r8: u64,
    pub ax: u64,
    pub cx: u64,
    pub dx: u64,
    pub si: u64,
    pub di: u64,
    pub syscall: u64,
    pub ip: u64,
    pub cs: u64,
    pub flags: u64,
    pub sp: u64,
    pub ss: u64,
}

/// Constants that the loader writes into the kernel programs.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Settings {
    pub ring_bytes: u64,
    /// Where `struct task_struct` keeps the thread pointer.
    pub thread_pointer_offset: u64,
    /// Where `struct task_struct` holds the blocked signals.
    pub blocked_signals_offset: u64,
    /// Where it holds the start and the size of the alternate signal stack.
    pub signal_stack_offsets: [u32; 2],
}
