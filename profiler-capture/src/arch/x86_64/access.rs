//! Decodes basic blocks, and computes the addresses that a block accesses from the registers at one
//! of its instructions.

use iced_x86::{
    FlowControl, Instruction, InstructionInfo, InstructionInfoFactory, Mnemonic, OpAccess, OpKind,
    Register,
};
use profiler_common::event::SavedRegisters;

use super::{decoder, is_write};

/// The values of the general registers, indexed by their numbers in an instruction's encoding.
pub type GeneralRegisters = [u64; 16];

/// A set of general registers, with a bit for each number.
pub type RegisterSet = u16;

/// A longer run of instructions is split, which bounds the work for one tick.
const MAX_BLOCK_INSTRUCTIONS: usize = 64;

/// One iteration of `rep movs` or `rep stos` counts as this many words, because they move more than
/// one word in the time of an ordinary instruction.
const STRING_WORDS: u8 = 2;

pub fn general_registers(r: &SavedRegisters) -> GeneralRegisters {
    [
        r.ax, r.cx, r.dx, r.bx, r.sp, r.bp, r.si, r.di, r.r8, r.r9, r.r10, r.r11, r.r12, r.r13,
        r.r14, r.r15,
    ]
}

/// The buffer that a system call was given to fill or to send. A device may access it by DMA, which
/// no tick would show.
pub fn system_call_buffer(registers: &SavedRegisters) -> Option<u64> {
    use libc::{SYS_pread64, SYS_pwrite64, SYS_read, SYS_recvfrom, SYS_sendto, SYS_write};
    [SYS_read, SYS_write, SYS_pread64, SYS_pwrite64, SYS_recvfrom, SYS_sendto]
        .contains(&(registers.syscall as libc::c_long))
        .then_some(registers.si)
}

pub struct FunctionLayout {
    /// The offsets at which the function's basic blocks start, in order, and then its length.
    pub starts: Vec<u32>,
    /// The registers that are the base of some memory operand.
    pub pointers: RegisterSet,
}

pub fn function_layout(function: &[u8]) -> FunctionLayout {
    let mut starts = vec![0, function.len() as u32];
    let (mut run, mut pointers) = (0, 0);
    for instruction in decoder(function) {
        pointers |= number(instruction.memory_base()).map_or(0, |register| 1 << register);
        run += 1;
        if instruction.flow_control() != FlowControl::Next || run == MAX_BLOCK_INSTRUCTIONS {
            starts.push(instruction.next_ip() as u32);
            run = 0;
        }
        if instruction.near_branch_target() < function.len() as u64 {
            starts.push(instruction.near_branch_target() as u32);
        }
    }
    starts.sort_unstable();
    starts.dedup();
    starts.shrink_to_fit();
    FunctionLayout { starts, pointers }
}

/// The general registers, where their values are known.
type Known = [Option<u64>; 16];

/// `base + index * scale + offset`, with registers by their numbers.
#[derive(Clone, Copy, Default)]
struct Sum {
    base: Option<u8>,
    index: Option<u8>,
    scale: i32,
    offset: i64,
}

impl Sum {
    fn of_operand(base: Register, index: Register, scale: u32, offset: u64) -> Option<Self> {
        let term = |register| match register {
            Register::None => Some(None),
            _ => number(register).map(Some),
        };
        Some(Self {
            base: term(base)?,
            index: term(index)?,
            scale: scale as i32,
            offset: offset as i64,
        })
    }

    fn value(self, known: &Known) -> Option<u64> {
        let term = |register: Option<u8>| register.map_or(Some(0), |at| known[usize::from(at)]);
        let scaled = term(self.index)?.wrapping_mul(i64::from(self.scale) as u64);
        Some(term(self.base)?.wrapping_add(scaled).wrapping_add_signed(self.offset))
    }
}

/// `None` for anything but a general register of 32 or 64 bits.
fn number(register: Register) -> Option<u8> {
    (register.is_gpr64() || register.is_gpr32()).then(|| register.number() as u8)
}

#[derive(Clone, Copy)]
struct Access {
    address: Sum,
    /// This is 2 for a read-modify-write, and otherwise 1.
    times: u8,
    words: u8,
}

#[derive(Clone, Copy)]
enum Effect {
    Unknown,
    Sets {
        register: u8,
        to: Sum,
        mask: u64,
    },
    /// A load such as `node = node->next`. The old value is lost, so the next node is counted
    /// instead.
    Dereferences {
        register: u8,
    },
}

/// What one instruction does to memory and registers.
struct Step {
    offset: u16,
    accesses: [Option<Access>; 2],
    loads: bool,
    writes: RegisterSet,
    effect: Effect,
}

impl Step {
    fn new(instruction: &Instruction, info: &InstructionInfo) -> Self {
        let writes = (info.used_registers().iter())
            .filter(|used| is_write(used.access()))
            .filter_map(|used| number(used.register().full_register()))
            .fold(0, |mask, register| mask | 1 << register);
        // The stack, globals and thread-local data are not the heap.
        let mut on_heap = info.used_memory().iter().filter(|used| {
            used.base() != Register::RSP
                && (used.base() != Register::None || used.index() != Register::None)
                && !matches!(used.segment(), Register::FS | Register::GS)
        });
        let loads = on_heap.clone().any(|used| used.access() != OpAccess::Write);
        let accesses = std::array::from_fn(|_| {
            let used = on_heap.next()?;
            let words = match instruction.is_string_instruction() {
                true => STRING_WORDS,
                false => (used.memory_size().size() / 8).clamp(1, 8) as u8,
            };
            let address =
                Sum::of_operand(used.base(), used.index(), used.scale(), used.displacement())?;
            let times = if used.access() == OpAccess::ReadWrite { 2 } else { 1 };
            Some(Access { address, times, words })
        });
        let effect = effect(instruction).unwrap_or(Effect::Unknown);
        Self { offset: instruction.ip() as u16, accesses, loads, writes, effect }
    }

    fn forget_written(&self, known: &mut Known) {
        for (register, value) in known.iter_mut().enumerate() {
            value.take_if(|_| self.writes >> register & 1 != 0);
        }
    }

    fn run(&self, known: &mut Known) {
        let before = *known;
        self.forget_written(known);
        if let Effect::Sets { register, to, mask } = self.effect {
            known[usize::from(register)] = to.value(&before).map(|value| value & mask);
        }
    }

    fn undo(&self, known: &mut Known) {
        let after = *known;
        self.forget_written(known);
        match self.effect {
            Effect::Dereferences { register } => {
                known[usize::from(register)] = after[usize::from(register)]
            }
            Effect::Sets { register, to: to @ Sum { base: Some(base), .. }, mask } => {
                let rest = Sum { base: None, ..to }.value(known);
                let solved = after[usize::from(register)].zip(rest);
                let base = &mut known[usize::from(base)];
                *base = base.or(solved.map(|(sum, rest)| sum.wrapping_sub(rest) & mask));
            }
            _ => {}
        }
    }
}

/// Models the arithmetic that loops do on their pointers and indices. `None` for anything else.
fn effect(instruction: &Instruction) -> Option<Effect> {
    let register = number(instruction.op0_register())?;
    let source = number(instruction.op1_register());
    let immediate = instruction.try_immediate(1).ok().map(|value| value as i64);
    let plus = |offset| Sum { base: Some(register), offset, ..Sum::default() };
    let to = match (instruction.mnemonic(), source, immediate) {
        (Mnemonic::Lea, ..) => Sum::of_operand(
            instruction.memory_base(),
            instruction.memory_index(),
            instruction.memory_index_scale(),
            instruction.memory_displacement64(),
        )?,
        (Mnemonic::Mov | Mnemonic::Movsxd, base @ Some(_), _) => Sum { base, ..Sum::default() },
        (Mnemonic::Mov, ..)
            if instruction.op1_kind() == OpKind::Memory
                && instruction.op0_register().is_gpr64()
                && number(instruction.memory_base()) == Some(register) =>
        {
            return Some(Effect::Dereferences { register });
        }
        (Mnemonic::Inc, ..) => plus(1),
        (Mnemonic::Dec, ..) => plus(-1),
        (Mnemonic::Add, _, Some(amount)) => plus(amount),
        (Mnemonic::Sub, _, Some(amount)) => plus(amount.wrapping_neg()),
        (Mnemonic::Add, index @ Some(_), _) => Sum { index, scale: 1, ..plus(0) },
        (Mnemonic::Sub, index @ Some(_), _) => Sum { index, scale: -1, ..plus(0) },
        (Mnemonic::Shl, _, Some(bits @ 0..31)) => {
            Sum { index: Some(register), scale: 1 << bits, ..Sum::default() }
        }
        _ => return None,
    };
    let mask = if instruction.op0_register().is_gpr64() { u64::MAX } else { u32::MAX.into() };
    Some(Effect::Sets { register, to, mask })
}

pub struct BasicBlock(Vec<Step>);

impl BasicBlock {
    pub fn decode(code: &[u8]) -> Self {
        let mut factory = InstructionInfoFactory::new();
        let step = |instruction| Step::new(&instruction, factory.info(&instruction));
        Self(decoder(code).into_iter().take(MAX_BLOCK_INSTRUCTIONS).map(step).collect())
    }

    /// The number of instructions.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The index of the instruction that starts at this byte of the block, if there is one.
    pub fn position_of(&self, offset: u64) -> Option<usize> {
        self.0.iter().position(|step| u64::from(step.offset) == offset)
    }

    pub fn follows_load(&self, position: usize) -> bool {
        self.0[..position].last().is_some_and(|step| step.loads)
    }

    /// Calls `visit` with each address that can be computed, the number of accesses, and their
    /// width in words. `registers` holds the values just before the instruction at `position`.
    pub fn for_each_access(
        &self,
        position: usize,
        registers: &GeneralRegisters,
        mut visit: impl FnMut(u64, u32, u32),
    ) {
        let mut visit_step = |step: &Step, known: &Known| {
            for access in step.accesses.iter().flatten() {
                if let Some(address) = access.address.value(known) {
                    visit(address, access.times.into(), access.words.into());
                }
            }
        };
        let (done, ahead) = self.0.split_at(position);
        let mut known = registers.map(Some);
        for step in done.iter().rev() {
            step.undo(&mut known);
            visit_step(step, &known);
        }
        known = registers.map(Some);
        for step in ahead {
            visit_step(step, &known);
            step.run(&mut known);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RAX: usize = 0;
    const RCX: usize = 1;
    const RDI: usize = 7;

    const LOAD_RAX_FROM_RDI_8: &[u8] = &[0x48, 0x8b, 0x47, 0x08];
    const LOAD_RAX_FROM_RAX: &[u8] = &[0x48, 0x8b, 0x00];
    const LOAD_RDI_FROM_RAX: &[u8] = &[0x48, 0x8b, 0x38];
    const ADD_RDI_16: &[u8] = &[0x48, 0x83, 0xc7, 0x10];
    const INC_AT_RDI_RCX_4: &[u8] = &[0xff, 0x04, 0x8f];
    const LOAD_YMM0_FROM_RDI: &[u8] = &[0xc5, 0xfe, 0x6f, 0x07];

    fn accesses(code: &[&[u8]], position: usize, values: &[(usize, u64)]) -> Vec<(u64, u32, u32)> {
        let (mut registers, mut found) = ([0; 16], Vec::new());
        values.iter().for_each(|&(register, value)| registers[register] = value);
        let block = BasicBlock::decode(&code.concat());
        block.for_each_access(position, &registers, |address, times, words| {
            found.push((address, times, words))
        });
        found.sort_unstable();
        found
    }

    #[test]
    fn a_pointer_that_moves_gives_the_same_addresses_at_every_instruction() {
        let code = [LOAD_RAX_FROM_RDI_8, ADD_RDI_16, INC_AT_RDI_RCX_4, LOAD_YMM0_FROM_RDI];
        let expected = [(0x1008, 1, 1), (0x1010, 1, 4), (0x101c, 2, 1)];
        for (position, rdi) in [0x1000, 0x1000, 0x1010, 0x1010].into_iter().enumerate() {
            assert_eq!(accesses(&code, position, &[(RDI, rdi), (RCX, 3)]), expected);
        }
    }

    #[test]
    fn an_overwritten_or_not_yet_loaded_pointer_gives_no_address() {
        let code = [LOAD_RAX_FROM_RDI_8, LOAD_RDI_FROM_RAX, ADD_RDI_16];
        let registers = [(RAX, 0x2000), (RDI, 0x1000)];
        assert_eq!(accesses(&code, 0, &registers), [(0x1008, 1, 1)]);
        assert_eq!(accesses(&code, 2, &registers), [(0x2000, 1, 1)]);
    }

    #[test]
    fn in_a_list_the_next_node_substitutes_for_the_current_one() {
        assert_eq!(
            accesses(&[LOAD_RAX_FROM_RAX, ADD_RDI_16], 1, &[(RAX, 0x2000)]),
            [(0x2000, 1, 1)]
        );
    }

    #[test]
    fn the_stack_globals_and_address_arithmetic_are_no_heap_accesses() {
        let push_rax: &[u8] = &[0x50];
        let load_global: &[u8] = &[0x48, 0x8b, 0x05, 0, 0, 0, 0];
        let lea_from_rdi: &[u8] = &[0x48, 0x8d, 0x47, 0x08];
        let long_nop: &[u8] = &[0x0f, 0x1f, 0x40, 0x00];
        assert_eq!(
            accesses(&[push_rax, load_global, lea_from_rdi, long_nop], 0, &[(RDI, 0x1000)]),
            []
        );
    }

    #[test]
    fn blocks_end_at_branches_and_at_their_targets() {
        let jump_back_to_the_load: &[u8] = &[0x75, 0xf6];
        let code = [ADD_RDI_16, LOAD_RAX_FROM_RDI_8, ADD_RDI_16, jump_back_to_the_load, &[0xc3]];
        assert_eq!(function_layout(&code.concat()).starts, [0, 4, 14, 15]);
    }
}
