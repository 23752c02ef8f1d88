//! What the program that reads seccomp filters shares with its caller.

use bytemuck::{Pod, Zeroable};

/// The kernel's `BPF_MAXINSNS`.
pub const MAX_INSTRUCTIONS: usize = 4096;

/// An instruction of classic BPF, the kernel's `struct sock_filter`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Instruction {
    pub code: u16,
    pub if_true: u8,
    pub if_false: u8,
    pub constant: u32,
}

/// Where this kernel's structures hold their members.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Offsets {
    pub task_flags: u64,
    pub task_syscall_work: u64,
    pub task_mode: u64,
    pub task_filter: u64,
    pub task_signal: u64,
    pub task_thread_node: u64,
    pub signal_thread_head: u64,
    pub filter_prev: u64,
    pub filter_prog: u64,
    pub prog_orig_prog: u64,
    pub orig_len: u64,
    pub orig_filter: u64,
}

/// The state of one walk over a process's threads. The program hands over one filter at a time,
/// each thread's newest first.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Walk {
    pub offsets: Offsets,
    /// The address of the newest filter of the thread that the walk has come to.
    pub newest: u64,
    /// The address of its filter that is to be copied next, or 0 after the oldest.
    pub next: u64,
    /// How many of its filters have been copied.
    pub depth: u64,
    /// Counts the copies of all threads' filters.
    pub copies: u64,
    /// The [`found`] bits.
    pub found: u64,
    pub length: u64,
    pub instructions: [Instruction; MAX_INSTRUCTIONS],
}

pub mod found {
    /// The kernel ends a walk early if the thread that it has come to exits.
    pub const LAST_THREAD: u64 = 1 << 0;
    pub const STRICT_MODE: u64 = 1 << 1;
    pub const USER_DISPATCH: u64 = 1 << 2;
    pub const UNKNOWN_MODE: u64 = 1 << 3;
    /// The kernel has kept only the translation of a filter.
    pub const NO_ORIGINAL: u64 = 1 << 4;
    pub const UNREADABLE: u64 = 1 << 5;
}
