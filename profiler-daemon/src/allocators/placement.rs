//! Chooses the instruction of a function that is cheapest to probe.
//!
//! The kernel emulates a few instructions and single-steps the rest, at a second trap that can
//! cost twenty times the first under a hypervisor.

use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, OpAccess,
    Register,
};
use profiler_common::probe::Signature;

const ARGUMENTS: [Register; 6] =
    [Register::RDI, Register::RSI, Register::RDX, Register::RCX, Register::R8, Register::R9];

/// The offset in `function` of the first emulated instruction that runs exactly once a call, with
/// the arguments and the stack pointer as they were at entry. Without one, the entry.
pub fn cheapest_offset(function: &[u8], signature: Signature) -> u64 {
    let needed: Vec<Register> = [signature.size, signature.count, signature.pointer]
        .iter()
        .filter_map(|&position| ARGUMENTS.get(usize::from(position)).copied())
        .chain([Register::RSP])
        .collect();
    let instructions = || Decoder::new(64, function, DecoderOptions::NONE).into_iter();
    // From here on, an instruction may be in a loop.
    let first_join = instructions()
        .map(|instruction| instruction.near_branch_target())
        .filter(|&target| target != 0)
        .min()
        .unwrap_or(u64::MAX);

    let mut info = InstructionInfoFactory::new();
    for instruction in instructions().take_while(|instruction| instruction.ip() < first_join) {
        if is_emulated(&instruction) {
            return instruction.ip();
        }
        let overwrites = info.info(&instruction).used_registers().iter().any(|used| {
            !matches!(used.access(), OpAccess::Read | OpAccess::CondRead)
                && needed.contains(&used.register().full_register())
        });
        if overwrites || instruction.flow_control() != FlowControl::Next {
            break;
        }
    }
    0
}

/// Whether a probe at the start of `code` costs a single step.
pub fn is_stepped(code: &[u8]) -> bool {
    !is_emulated(&Decoder::new(64, code, DecoderOptions::NONE).decode())
}

/// As `branch_setup_xol_ops` and `push_setup_xol_ops` of `arch/x86/kernel/uprobes.c` decide.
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

    fn offset(parts: &[&[u8]]) -> u64 {
        let free =
            Signature { role: role::FREE, size: NO_ARGUMENT, count: NO_ARGUMENT, pointer: 0 };
        cheapest_offset(&parts.concat(), free)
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
