//! Keeps a uprobe program's stack on the stack of the thread that it runs for.
//!
//! From Linux 6.13, the kernel gives a program one private stack for each CPU. But a uprobe program
//! can be preempted, and the next thread on that CPU then overwrites its stack, which crashes the
//! kernel. If any function of a program has a tail call, none of them gets a private stack: see
//! `check_max_stack_depth` in `kernel/bpf/verifier.c`.

use std::mem::offset_of;
use std::os::fd::{AsRawFd, BorrowedFd};

use aya_obj::generated::{BPF_PSEUDO_MAP_FD, bpf_insn};
use profiler_common::event::SavedRegisters;

const LOAD_WORD: u8 = 0x79;
pub const LOAD_WIDE_CONSTANT: u8 = 0x18;
const JUMP_IF_NOT_EQUAL: u8 = 0x55;
const SET: u8 = 0xb7;
pub const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;
const TAIL_CALL_HELPER: i32 = 12;

/// Prepends to `program` a tail call into the empty array `programs`. The call is made only for a
/// probe at address 0. That never happens, but the verifier cannot prove it and so keeps the call.
pub fn on_threads_stack(program: &[bpf_insn], programs: BorrowedFd<'_>) -> Vec<bpf_insn> {
    let instruction = |code, destination, source, off, imm| bpf_insn {
        code,
        _bitfield_align_1: [],
        _bitfield_1: bpf_insn::new_bitfield_1(destination, source),
        off,
        imm,
    };
    let tail_call = [
        instruction(LOAD_WIDE_CONSTANT, 2, BPF_PSEUDO_MAP_FD as u8, 0, programs.as_raw_fd()),
        instruction(0, 0, 0, 0, 0),
        instruction(SET, 3, 0, 0, 0),
        instruction(CALL, 0, 0, 0, TAIL_CALL_HELPER),
        instruction(SET, 0, 0, 0, 0),
        instruction(EXIT, 0, 0, 0, 0),
    ];
    let skip_it = [
        instruction(LOAD_WORD, 0, 1, offset_of!(SavedRegisters, ip) as i16, 0),
        instruction(JUMP_IF_NOT_EQUAL, 0, 0, tail_call.len() as i16, 0),
    ];
    // Jumps and calls are relative, so the program can move.
    [&skip_it[..], &tail_call, program].concat()
}
