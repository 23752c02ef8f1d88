//! Chooses the instruction of a function that is cheapest to probe.
//!
//! The kernel emulates a few instructions and single-steps the rest. A single step takes a second
//! trap, which under a hypervisor can cost twenty times as much as the first.

use iced_x86::{Code, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, Register};
use profiler_common::probe::Signature;

use super::{decoder, is_call, is_write};

const ARGUMENTS: [Register; 6] =
    [Register::RDI, Register::RSI, Register::RDX, Register::RCX, Register::R8, Register::R9];

/// An instruction that runs exactly once in each call, while the arguments still have their values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    /// The distance in bytes from the start of the function.
    pub offset: u64,
    /// How many words the function has pushed by then.
    pub pushed: u8,
    is_emulated: bool,
}

/// Picks among the instructions at which the return address is still on top of the stack, which a
/// return probe requires. It takes the first that is emulated, or else the first of them all.
pub fn preferred(function: &[u8], signature: Signature) -> Position {
    cheapest(candidates(function, signature).into_iter().filter(|it| it.pushed == 0))
        .unwrap_or_default()
}

/// Picks a position other than the preferred one, if there is any. A return probe that is linked
/// for one process also fires in every other process that traps at the same instruction.
pub fn avoiding_return_probes(function: &[u8], signature: Signature) -> Position {
    let preferred = preferred(function, signature);
    cheapest(candidates(function, signature).into_iter().filter(|&it| it != preferred))
        .unwrap_or(preferred)
}

fn cheapest(candidates: impl Iterator<Item = Position>) -> Option<Position> {
    candidates.min_by_key(|position| !position.is_emulated)
}

fn candidates(function: &[u8], signature: Signature) -> Vec<Position> {
    let needed: Vec<Register> = [signature.size, signature.count, signature.pointer]
        .iter()
        .filter_map(|&position| ARGUMENTS.get(usize::from(position)).copied())
        .chain([Register::RSP])
        .collect();
    let instructions = || decoder(function).into_iter();
    // Instructions from the first branch target on may be inside a loop.
    let first_join = instructions()
        .map(|instruction| instruction.near_branch_target())
        .filter(|&target| target != 0)
        .min()
        .unwrap_or(u64::MAX);

    let (mut info, mut candidates, mut pushed) = (InstructionInfoFactory::new(), Vec::new(), 0);
    for instruction in instructions().take_while(|instruction| instruction.ip() < first_join) {
        // Some kernels mishandle a probed call when the thread has a shadow stack, and some rewrite
        // or refuse a long nop.
        let is_long_nop = instruction.mnemonic() == Mnemonic::Nop && instruction.len() > 1;
        // A `ret` is left out too, because it may get an exit probe.
        if !is_call(&instruction) && !is_long_nop && instruction.mnemonic() != Mnemonic::Ret {
            let is_emulated = is_emulated(&instruction);
            candidates.push(Position { offset: instruction.ip(), pushed, is_emulated });
        }
        if instruction.code() == Code::Push_r64 && pushed < u8::MAX {
            pushed += 1;
            continue;
        }
        let mut used = info.info(&instruction).used_registers().iter();
        let overwrites =
            used.any(|it| is_write(it.access()) && needed.contains(&it.register().full_register()));
        if overwrites || instruction.flow_control() != FlowControl::Next {
            break;
        }
    }
    candidates
}

/// Whether a probe at the start of `code` costs a single step.
pub fn is_stepped(code: &[u8]) -> bool {
    !is_emulated(&decoder(code).decode())
}

/// Mirrors `branch_setup_xol_ops` and `push_setup_xol_ops` in `arch/x86/kernel/uprobes.c`.
fn is_emulated(instruction: &Instruction) -> bool {
    instruction.is_jcc_short_or_near()
        || instruction.is_jmp_short_or_near()
        || instruction.is_call_near()
        || (instruction.code() == Code::Push_r64 && instruction.len() <= 2)
        || (instruction.code() == Code::Nopd && instruction.len() == 1)
}

#[cfg(test)]
mod tests {
    use profiler_common::probe::{NO_ARGUMENT, role};

    use super::*;

    const ENDBR64: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
    const TEST_RDI: &[u8] = &[0x48, 0x85, 0xff];
    const PUSH_RBX: &[u8] = &[0x53];
    const RET: &[u8] = &[0xc3];

    const FREE: Signature =
        Signature { role: role::FREE, size: NO_ARGUMENT, count: NO_ARGUMENT, pointer: 0 };

    fn offset(parts: &[&[u8]]) -> u64 {
        preferred(&parts.concat(), FREE).offset
    }

    #[test]
    fn a_call_or_a_long_nop_is_not_taken() {
        let (call, nop) = (&[0xe8, 0, 1, 0, 0], &[0x0f, 0x1f, 0x44, 0, 0]);
        assert_eq!(offset(&[ENDBR64, call, RET]), 0);
        assert_eq!(offset(&[nop, TEST_RDI, RET]), 5);
    }

    #[test]
    fn the_position_that_avoids_return_probes_differs_and_knows_its_pushes() {
        let clear = |parts: &[&[u8]]| {
            let position = avoiding_return_probes(&parts.concat(), FREE);
            (position.offset, position.pushed)
        };
        assert_eq!(clear(&[PUSH_RBX, TEST_RDI, PUSH_RBX, RET]), (4, 1));
        assert_eq!(clear(&[TEST_RDI, &[0x74, 0x01], PUSH_RBX, RET]), (0, 0));
    }

    #[test]
    fn the_first_emulated_instruction_is_taken() {
        assert_eq!(offset(&[PUSH_RBX, RET]), 0);
        assert_eq!(offset(&[ENDBR64, PUSH_RBX, RET]), 4);
        assert_eq!(offset(&[ENDBR64, TEST_RDI, &[0x74, 0x01], PUSH_RBX, RET]), 7);
    }

    #[test]
    fn a_lost_argument_or_a_moved_stack_forces_the_entry() {
        let (xor_edi, xor_esi, sub_rsp) = (&[0x31, 0xff], &[0x31, 0xf6], &[0x48, 0x83, 0xec, 0x08]);
        assert_eq!(offset(&[xor_edi, PUSH_RBX, RET]), 0);
        assert_eq!(offset(&[sub_rsp, PUSH_RBX, RET]), 0);
        assert_eq!(offset(&[xor_esi, PUSH_RBX, RET]), 2);
    }

    #[test]
    fn an_instruction_in_a_loop_or_past_a_return_is_not_taken() {
        assert_eq!(offset(&[ENDBR64, TEST_RDI, &[0x75, 0xfb], RET]), 0);
        assert_eq!(offset(&[RET, PUSH_RBX]), 0);
    }
}
