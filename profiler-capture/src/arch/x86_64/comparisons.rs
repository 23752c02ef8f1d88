//! Finds code that compares a pointer with the address in a GOT slot.

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind,
    Register,
};

/// How many instructions a loaded address is followed for.
const MAX_FOLLOWED: usize = 12;

/// The length of a `mov` or a `cmp` with a 64-bit register and an address relative to `rip`.
const INSTRUCTION_BYTES: usize = 7;

/// Gives one of `slots` that `code`, which is at `start`, compares with something other than 0.
pub(crate) fn compared_slot(code: &[u8], start: u64, slots: &[u64]) -> Option<u64> {
    code.array_windows::<INSTRUCTION_BYTES>().enumerate().find_map(|(offset, bytes)| {
        let &[0x48 | 0x4c, 0x39 | 0x3b | 0x8b, operands, ref distance @ ..] = bytes else {
            return None;
        };
        let ip = start.wrapping_add(offset as u64);
        let distance = i64::from(i32::from_le_bytes(*distance)) + INSTRUCTION_BYTES as i64;
        let slot = ip.wrapping_add_signed(distance);
        (operands & 0xc7 == 0x05 && slots.contains(&slot) && compares(&code[offset..], ip))
            .then_some(slot)
    })
}

fn compares(code: &[u8], ip: u64) -> bool {
    let mut decoder = Decoder::with_ip(64, code, ip, DecoderOptions::NONE);
    let first = decoder.decode();
    if first.mnemonic() == Mnemonic::Cmp {
        return true;
    }
    let (loaded, mut factory) = (first.op0_register(), InstructionInfoFactory::new());
    for next in decoder.into_iter().take(MAX_FOLLOWED) {
        if is_comparison_of(&next, loaded) {
            return true;
        }
        let mut used = factory.info(&next).used_registers().iter();
        let is_lost =
            used.any(|it| it.register().full_register() == loaded && super::is_write(it.access()));
        let goes_on = [FlowControl::Next, FlowControl::ConditionalBranch];
        if is_lost || !goes_on.contains(&next.flow_control()) {
            break;
        }
    }
    false
}

fn is_comparison_of(instruction: &Instruction, register: Register) -> bool {
    let is_value = matches!(instruction.op1_kind(), OpKind::Register | OpKind::Memory);
    instruction.mnemonic() == Mnemonic::Cmp
        && is_value
        && [instruction.op0_register(), instruction.op1_register()].contains(&register)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comparison_is_told_from_a_call_a_store_and_a_test_for_null() {
        let is_found = |opcode: u8, rest: &[u8]| {
            let code = [&[0x48, opcode, 0x05, 0xf9, 0x0f, 0, 0], rest].concat();
            compared_slot(&code, 0x1000, &[0x2000]).is_some()
        };
        let (mov, cmp_rax_rdi) = (0x8b, [0x48, 0x39, 0xc7]);
        assert!(is_found(0x3b, &[]) && is_found(0x39, &[]));
        assert!(is_found(mov, &cmp_rax_rdi));
        assert!(is_found(mov, &[0x55, 0x48, 0x39, 0x47, 0x08]), "cmp [rdi + 8], rax");
        assert!(!is_found(mov, &[0xff, 0xd0, 0x48, 0x39, 0xc7]), "call rax");
        assert!(!is_found(mov, &[0x48, 0x89, 0x07, 0x31, 0xc0, 0x48, 0x39, 0xc7]), "overwritten");
        assert!(!is_found(mov, &[0x48, 0x83, 0xf8, 0x00]), "cmp rax, 0");
        assert_eq!(compared_slot(&[0x48, 0x3b, 0x05, 0, 0, 0, 0], 0x1000, &[0x2000]), None);
    }
}
