//! Chooses the instruction of a function that is cheapest to probe.
//!
//! The kernel emulates a few instructions and single-steps the rest, at a second trap that can
//! cost twenty times the first under a hypervisor.

use iced_x86::{Code, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, Register};
use profiler_common::probe::Signature;

use super::{decoder, is_call, is_write};

const ARGUMENTS: [Register; 6] =
    [Register::RDI, Register::RSI, Register::RDX, Register::RCX, Register::R8, Register::R9];

/// An instruction that runs exactly once a call, with the arguments as they were at entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// In the function.
    pub offset: u64,
    /// How many words the function has pushed by then.
    pub pushed: u8,
    is_emulated: bool,
}

/// The first emulated instruction at which the return address is still on top of the stack, as a
/// return probe needs. Without one, the first that will do at all.
pub fn usual(function: &[u8], signature: Signature) -> Place {
    cheapest(places(function, signature).into_iter().filter(|it| it.pushed == 0))
        .unwrap_or_default()
}

/// A place other than the usual one, if there is any. A return probe that is linked for one process
/// also fires in every other that traps at the same instruction.
pub fn clear_of_return_probes(function: &[u8], signature: Signature) -> Place {
    let usual = usual(function, signature);
    cheapest(places(function, signature).into_iter().filter(|&it| it != usual)).unwrap_or(usual)
}

fn cheapest(places: impl Iterator<Item = Place>) -> Option<Place> {
    places.min_by_key(|place| !place.is_emulated)
}

fn places(function: &[u8], signature: Signature) -> Vec<Place> {
    let needed: Vec<Register> = [signature.size, signature.count, signature.pointer]
        .iter()
        .filter_map(|&position| ARGUMENTS.get(usize::from(position)).copied())
        .chain([Register::RSP])
        .collect();
    let instructions = || decoder(function).into_iter();
    // From here on, an instruction may be in a loop.
    let first_join = instructions()
        .map(|instruction| instruction.near_branch_target())
        .filter(|&target| target != 0)
        .min()
        .unwrap_or(u64::MAX);

    let (mut info, mut places, mut pushed) = (InstructionInfoFactory::new(), Vec::new(), 0);
    for instruction in instructions().take_while(|instruction| instruction.ip() < first_join) {
        // Some kernels mishandle a call beside a shadow stack, and rewrite or refuse a long nop.
        let is_long_nop = instruction.mnemonic() == Mnemonic::Nop && instruction.len() > 1;
        // A `ret` may get a probe of its own, as an exit.
        if !is_call(&instruction) && !is_long_nop && instruction.mnemonic() != Mnemonic::Ret {
            let is_emulated = is_emulated(&instruction);
            places.push(Place { offset: instruction.ip(), pushed, is_emulated });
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
    places
}

/// Whether a probe at the start of `code` costs a single step.
pub fn is_stepped(code: &[u8]) -> bool {
    !is_emulated(&decoder(code).decode())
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

    const FREE: Signature =
        Signature { role: role::FREE, size: NO_ARGUMENT, count: NO_ARGUMENT, pointer: 0 };

    fn offset(parts: &[&[u8]]) -> u64 {
        usual(&parts.concat(), FREE).offset
    }

    #[test]
    fn a_call_or_a_long_nop_is_not_taken() {
        let (call, nop) = (&[0xe8, 0, 1, 0, 0], &[0x0f, 0x1f, 0x44, 0, 0]);
        assert_eq!(offset(&[ENDBR64, call, RET]), 0);
        assert_eq!(offset(&[nop, TEST_RDI, RET]), 5);
    }

    #[test]
    fn the_place_clear_of_return_probes_is_another_and_knows_its_pushes() {
        let clear = |parts: &[&[u8]]| {
            let place = clear_of_return_probes(&parts.concat(), FREE);
            (place.offset, place.pushed)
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
