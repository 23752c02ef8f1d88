//! Finds code that compares a pointer with the address of a function in a GOT slot.

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind,
    Register,
};
use rustc_hash::FxHashMap;

/// How many instructions a loaded address is followed for, and how far before the load that begins.
const MAX_FOLLOWED: usize = 32;
const BYTES_BEFORE: usize = 32;

/// The length of a `mov`, `lea` or `cmp` with a 64-bit register and an address relative to `rip`.
const INSTRUCTION_BYTES: usize = 7;

/// What the address is compared with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Compared {
    /// A variable in some file's data.
    Global,
    Anything,
}

#[derive(Clone, Copy, PartialEq)]
enum Value {
    Function,
    AddressOfGlobal,
    Global,
    Unknown,
}

pub(crate) struct Search<'a> {
    /// Those of the functions.
    pub slots: &'a [u64],
    pub is_slot: &'a dyn Fn(u64) -> bool,
}

impl Search<'_> {
    /// Gives a slot for each comparison in `code`, which is at `start`.
    pub fn find(&self, code: &[u8], start: u64) -> Vec<(u64, Compared)> {
        let at = |offset: usize| start.wrapping_add(offset as u64);
        let address = |offset: usize| relative_address(&code[offset..], at(offset));
        let compares = |offset: usize| {
            let slot = address(offset).filter(|it| self.slots.contains(it))?;
            // The other operand may have been loaded first.
            let mut starts =
                (offset.saturating_sub(BYTES_BEFORE)..=offset).filter(|&it| address(it).is_some());
            let compared = starts.find_map(|first| self.follow(code, start, at(first), at(offset)));
            Some((slot, compared??))
        };
        (0..code.len()).filter_map(compares).collect()
    }

    /// Gives `None` unless the code at `ip` runs straight on to `load`. From there it follows direct
    /// jumps and calls too, since the address may be an argument.
    fn follow(&self, code: &[u8], start: u64, mut ip: u64, load: u64) -> Option<Option<Compared>> {
        let (mut registers, mut factory) = (FxHashMap::default(), InstructionInfoFactory::new());
        let mut followed = 0;
        while followed < MAX_FOLLOWED
            && let Some(rest) = code.get(ip.wrapping_sub(start) as usize..)
        {
            (followed > 0 || ip <= load).then_some(())?;
            followed += usize::from(followed > 0 || ip == load);
            let next = Decoder::with_ip(64, rest, ip, DecoderOptions::NONE).decode();
            let operands = [0, 1].map(|index| self.value(&next, index, &registers));
            if let [Some(Value::Function), Some(other)] | [Some(other), Some(Value::Function)] =
                operands
                && next.mnemonic() == Mnemonic::Cmp
                && followed > 0
            {
                let is_global = other != Value::Unknown;
                return Some(Some(if is_global { Compared::Global } else { Compared::Anything }));
            }
            let used = factory.info(&next).used_registers().iter();
            for written in used.filter(|it| super::is_write(it.access())) {
                registers.remove(&written.register().full_register());
            }
            registers.extend(match (next.mnemonic(), operands) {
                (Mnemonic::Lea, _) if next.is_ip_rel_memory_operand() => {
                    Some((next.op0_register(), Value::AddressOfGlobal))
                }
                (Mnemonic::Mov, [_, Some(value)]) if next.op0_kind() == OpKind::Register => {
                    Some((next.op0_register(), value))
                }
                // A library stores the hook that it is given, and then looks at it.
                (Mnemonic::Mov, [Some(Value::Global), Some(Value::Unknown)]) => {
                    Some((next.op1_register(), Value::Global))
                }
                _ => None,
            });
            ip = match next.flow_control() {
                FlowControl::Next | FlowControl::ConditionalBranch => next.next_ip(),
                FlowControl::Call | FlowControl::UnconditionalBranch if followed > 0 => {
                    next.near_branch_target()
                }
                _ => break,
            };
        }
        (followed > 0).then_some(None)
    }

    /// Gives `None` for a constant.
    fn value(
        &self,
        at: &Instruction,
        index: u32,
        registers: &FxHashMap<Register, Value>,
    ) -> Option<Value> {
        let of = |register| registers.get(&register).copied().unwrap_or(Value::Unknown);
        Some(match (index < at.op_count()).then(|| at.op_kind(index))? {
            OpKind::Register => of(at.op_register(index)),
            OpKind::Memory if at.is_ip_rel_memory_operand() => match at.ip_rel_memory_address() {
                slot if self.slots.contains(&slot) => Value::Function,
                slot if (self.is_slot)(slot) => Value::AddressOfGlobal,
                _ => Value::Global,
            },
            OpKind::Memory if of(at.memory_base()) == Value::AddressOfGlobal => Value::Global,
            OpKind::Memory => Value::Unknown,
            _ => return None,
        })
    }
}

/// The address that such an instruction at the start of `code` refers to.
#[inline]
fn relative_address(code: &[u8], ip: u64) -> Option<u64> {
    let &[0x48 | 0x4c, 0x39 | 0x3b | 0x8b | 0x8d, operands, ref distance @ ..] =
        code.first_chunk::<INSTRUCTION_BYTES>()?
    else {
        return None;
    };
    let distance = i64::from(i32::from_le_bytes(*distance)) + INSTRUCTION_BYTES as i64;
    (operands & 0xc7 == 0x05).then(|| ip.wrapping_add_signed(distance))
}

#[cfg(test)]
mod tests {
    use super::*;

    const FUNCTION: u32 = 0x2000;
    const SLOT_OF_GLOBAL: u32 = 0x2008;
    const GLOBAL: u32 = 0x3000;

    enum Part {
        /// An opcode and its register, with that address.
        Relative(u8, u8, u32),
        Other(&'static [u8]),
    }

    fn compared(parts: &[Part]) -> Option<Compared> {
        let mut code = Vec::new();
        for part in parts {
            match *part {
                Part::Relative(opcode, register, address) => {
                    let distance = address - code.len() as u32 - INSTRUCTION_BYTES as u32;
                    code.extend(
                        [0x48, opcode, register << 3 | 5].into_iter().chain(distance.to_le_bytes()),
                    );
                }
                Part::Other(bytes) => code.extend(bytes),
            }
        }
        let search =
            Search { slots: &[FUNCTION.into()], is_slot: &|it| it == u64::from(SLOT_OF_GLOBAL) };
        search.find(&code, 0).first().map(|it| it.1)
    }

    #[test]
    fn a_comparison_is_told_from_other_uses_and_by_its_other_operand() {
        use Compared::{Anything, Global};
        use Part::{Other, Relative};
        let ([mov, cmp], [rax, rdi]) = ([0x8b, 0x3b], [0, 7]);
        let load = || Relative(mov, rax, FUNCTION);
        let [with_rdi, with_field] = [&[0x48, 0x39, 0xc7][..], &[0x48, 0x39, 0x47, 0x08]];
        assert_eq!(compared(&[Relative(cmp, rdi, FUNCTION)]), Some(Anything));
        assert_eq!(compared(&[load(), Other(with_rdi)]), Some(Anything));
        assert_eq!(
            compared(&[Relative(mov, rdi, GLOBAL), load(), Other(with_field)]),
            Some(Anything)
        );

        let call_after_ret = Other(&[0xe8, 1, 0, 0, 0, 0xc3]);
        assert_eq!(compared(&[load(), call_after_ret, Other(with_rdi)]), Some(Anything));

        assert_eq!(compared(&[load(), Relative(cmp, rax, GLOBAL)]), Some(Global));
        assert_eq!(compared(&[load(), Relative(0x89, rdi, GLOBAL), Other(with_rdi)]), Some(Global));
        assert_eq!(compared(&[Relative(mov, rdi, GLOBAL), load(), Other(with_rdi)]), Some(Global));
        assert_eq!(
            compared(&[Relative(mov, rdi, SLOT_OF_GLOBAL), load(), Other(with_field)]),
            Some(Global)
        );

        assert_eq!(compared(&[load(), Other(&[0xff, 0xd0]), Other(with_rdi)]), None, "call rax");
        assert_eq!(
            compared(&[load(), Other(&[0x31, 0xc0]), Other(with_rdi)]),
            None,
            "xor eax, eax"
        );
        assert_eq!(compared(&[load(), Other(&[0x48, 0x83, 0xf8, 0x00])]), None, "cmp rax, 0");
    }
}
