//! Tells the kernel where a program's functions begin, which it must know if one is a callback.

use std::collections::BTreeSet;

use aya_obj::generated::{BPF_PSEUDO_CALL, BPF_PSEUDO_FUNC, bpf_func_info, bpf_insn};

use super::preemption::{CALL, LOAD_WIDE_CONSTANT};

/// The verifier follows a static function from each of its calls, and so needs no true type for it.
/// This BTF has three types: `int`, `int ()`, and a static function `memprofd` of that type.
#[rustfmt::skip]
pub const TYPES: [u32; 19] = [
    // The header: the magic number and the version, its size, and where the types and the names are.
    0x0001_eb9f, 24, 0, 40, 40, 12,
    // Each type has a name, a kind, and a size or another type. An integer also has its bits.
    1, 1 << 24, 4, 32,
    0, 13 << 24, 1,
    1, 12 << 24, 2,
    u32::from_le_bytes(*b"\0mem"), u32::from_le_bytes(*b"prof"), u32::from_le_bytes(*b"d\0\0\0"),
];
const FUNCTION_TYPE: u32 = 3;

pub fn starts(program: &[bpf_insn]) -> Vec<bpf_func_info> {
    let names_function = |it: &bpf_insn| {
        matches!(
            (it.code, it.src_reg().into()),
            (CALL, BPF_PSEUDO_CALL) | (LOAD_WIDE_CONSTANT, BPF_PSEUDO_FUNC)
        )
    };
    let references = (1u32..).zip(program).filter(|it| names_function(it.1));
    let starts = references.map(|(next, it)| next.wrapping_add_signed(it.imm)).chain([0]);
    let info = |insn_off| bpf_func_info { insn_off, type_id: FUNCTION_TYPE };
    BTreeSet::from_iter(starts).into_iter().map(info).collect()
}
