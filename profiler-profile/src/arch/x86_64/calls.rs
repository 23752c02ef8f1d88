//! Finds calls and their constant arguments in machine code.

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess,
    OpKind, Register,
};
use rustc_hash::{FxHashMap, FxHashSet};

const ARGUMENTS: [Register; 4] = [Register::RDI, Register::RSI, Register::RDX, Register::RCX];

/// The low byte of each of the first arguments, where it is known.
pub type Constants = [Option<u8>; ARGUMENTS.len()];

/// A call, or a jump that may be a tail call.
pub struct OutgoingCall {
    pub last_byte: u64,
    pub target: Target,
    pub is_jump: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Target {
    Code(u64),
    /// The address of a pointer to the code.
    Slot(u64),
    Unknown,
}

pub fn outgoing_calls(code: &[u8], address: u64) -> impl Iterator<Item = OutgoingCall> {
    let inside = address..address.saturating_add(code.len() as u64);
    let mut loaded = LoadedSlots::default();
    instructions(code, address).filter_map(move |instruction| {
        let target = loaded.follow(&instruction).map_or(target(&instruction), Target::Slot);
        let is_jump = match (instruction.flow_control(), target) {
            (FlowControl::Call, Target::Code(_)) | (FlowControl::IndirectCall, _) => false,
            (FlowControl::IndirectBranch, Target::Slot(_)) => true,
            (_, Target::Code(to)) if !inside.contains(&to) => true,
            _ => return None,
        };
        Some(OutgoingCall { last_byte: last_byte(&instruction), target, is_jump })
    })
}

/// With `-fno-plt`, the compiler keeps the address of a function that is called twice in a
/// register. This tracks the GOT slot that each register was last loaded from.
#[derive(Default)]
struct LoadedSlots([Option<u64>; 16]);

impl LoadedSlots {
    /// Updates the registers. For a call or jump through a register, returns that register's slot.
    fn follow(&mut self, instruction: &Instruction) -> Option<u64> {
        let register = Some(instruction.op0_register()).filter(|register| register.is_gpr())?;
        let slot = &mut self.0[register.full_register().number()];
        match instruction.mnemonic() {
            Mnemonic::Call | Mnemonic::Jmp => return *slot,
            Mnemonic::Mov if instruction.is_ip_rel_memory_operand() => {
                *slot = Some(instruction.ip_rel_memory_address());
            }
            // An epilogue's pops are ignored, because the code after it is reached by a jump from
            // before it.
            Mnemonic::Pop | Mnemonic::Push | Mnemonic::Cmp | Mnemonic::Test => {}
            _ => *slot = None,
        }
        None
    }
}

/// The GOT slot that a PLT entry jumps through.
pub fn slot_of_stub(code: &[u8], address: u64) -> Option<u64> {
    let first = instructions(code, address).find(|it| it.mnemonic() != Mnemonic::Endbr64)?;
    match (first.flow_control(), target(&first)) {
        (FlowControl::IndirectBranch, Target::Slot(slot)) => Some(slot),
        _ => None,
    }
}

/// The constant arguments of each call and jump, keyed by the address of its last byte. An argument
/// counts as constant only if a single path leads from its assignment to the call.
pub fn constant_arguments(code: &[u8], address: u64) -> FxHashMap<u64, Constants> {
    let joins: FxHashSet<u64> =
        instructions(code, address).map(|it| it.near_branch_target()).collect();
    let (mut found, mut constants) = (FxHashMap::default(), Constants::default());
    let (mut info, mut previous) = (InstructionInfoFactory::new(), Instruction::default());
    let position =
        |register: Register| ARGUMENTS.iter().position(|&it| it == register.full_register());
    for instruction in instructions(code, address) {
        if joins.contains(&instruction.ip()) {
            constants = Constants::default();
        }
        if instruction.flow_control() != FlowControl::Next {
            found.insert(last_byte(&instruction), constants);
            if instruction.flow_control() != FlowControl::ConditionalBranch {
                constants = Constants::default();
            }
        }
        for used in info.info(&instruction).used_registers() {
            let is_written = !matches!(used.access(), OpAccess::Read | OpAccess::CondRead);
            if let (true, Some(at)) = (is_written, position(used.register())) {
                constants[at] = constant(&instruction, &previous);
            }
        }
        previous = instruction;
    }
    found
}

/// The constant that an instruction loads. Code that is optimized for size uses a push and a pop.
fn constant(instruction: &Instruction, previous: &Instruction) -> Option<u8> {
    let value = match (instruction.mnemonic(), previous.mnemonic()) {
        (Mnemonic::Mov, _) => instruction.try_immediate(1).ok(),
        (Mnemonic::Pop, Mnemonic::Push) => previous.try_immediate(0).ok(),
        (Mnemonic::Xor, _) => {
            (instruction.op0_register() == instruction.op1_register()).then_some(0)
        }
        _ => None,
    };
    value.map(|value| value as u8)
}

pub(super) fn instructions(code: &[u8], address: u64) -> impl Iterator<Item = Instruction> {
    Decoder::with_ip(64, code, address, DecoderOptions::NONE).into_iter()
}

fn target(instruction: &Instruction) -> Target {
    match instruction.op0_kind() {
        OpKind::NearBranch64 => Target::Code(instruction.near_branch_target()),
        OpKind::Memory if instruction.is_ip_rel_memory_operand() => {
            Target::Slot(instruction.ip_rel_memory_address())
        }
        _ => Target::Unknown,
    }
}

pub(super) fn last_byte(instruction: &Instruction) -> u64 {
    instruction.next_ip().wrapping_sub(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MOV_ESI_128: [u8; 5] = [0xbe, 0x80, 0, 0, 0];
    const CALL_FAR_AWAY: [u8; 5] = [0xe8, 0, 0x10, 0, 0];

    fn second_argument(parts: &[&[u8]]) -> Option<u8> {
        let code = [&parts.concat(), &CALL_FAR_AWAY[..]].concat();
        constant_arguments(&code, 0x1000)[&(0xfff + code.len() as u64)][1]
    }

    #[test]
    fn a_constant_counts_only_where_nothing_else_can_reach_the_call() {
        let (push_1_pop_rsi, inc_esi, jump_over_it) = ([0x6a, 1, 0x5e], [0xff, 0xc6], [0x74, 5]);
        assert_eq!(second_argument(&[&MOV_ESI_128]), Some(128));
        assert_eq!(second_argument(&[&push_1_pop_rsi]), Some(1));
        assert_eq!(second_argument(&[&MOV_ESI_128, &inc_esi]), None);
        assert_eq!(second_argument(&[&MOV_ESI_128, &CALL_FAR_AWAY]), None);
        assert_eq!(second_argument(&[&jump_over_it, &MOV_ESI_128]), None);
    }
}
