//! Decodes basic blocks, and computes the addresses that a block accesses from the registers at one
//! of its instructions.

use std::ops::Range;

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
pub fn system_call_buffer(registers: &SavedRegisters) -> Option<Range<u64>> {
    use libc::{SYS_pread64, SYS_pwrite64, SYS_read, SYS_recvfrom, SYS_sendto, SYS_write};
    [SYS_read, SYS_write, SYS_pread64, SYS_pwrite64, SYS_recvfrom, SYS_sendto]
        .contains(&(registers.syscall as libc::c_long))
        .then(|| registers.si..registers.si.saturating_add(registers.dx))
}

/// System calls that wait or change mappings. They pass addresses around, but copy no buffer.
const COPY_NOTHING: [libc::c_long; 18] = [
    libc::SYS_nanosleep,
    libc::SYS_clock_nanosleep,
    libc::SYS_futex,
    libc::SYS_futex_waitv,
    libc::SYS_pause,
    libc::SYS_sched_yield,
    libc::SYS_restart_syscall,
    libc::SYS_brk,
    libc::SYS_mmap,
    libc::SYS_munmap,
    libc::SYS_mremap,
    libc::SYS_mprotect,
    libc::SYS_madvise,
    libc::SYS_mlock,
    libc::SYS_munlock,
    libc::SYS_clone,
    libc::SYS_clone3,
    libc::SYS_fork,
];

/// Those of the kernel's `rsi` and `rdi` at a tick that may be the position of a copy.
pub fn copy_positions(kernel: [u64; 2], user: &SavedRegisters) -> impl Iterator<Item = u64> {
    let may_copy = !COPY_NOTHING.contains(&(user.syscall as libc::c_long));
    let buffer = system_call_buffer(user);
    let is_position = move |&(address, left_over): &(u64, u64)| match &buffer {
        Some(buffer) => buffer.contains(&address),
        None => may_copy && address != 0 && address != left_over,
    };
    kernel.into_iter().zip([user.si, user.di]).filter(is_position).map(|(address, _)| address)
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

/// A value that was computed from the registers of a tick.
#[derive(Clone, Copy, Default)]
struct Value {
    number: u64,
    /// The registers of the tick that went into it.
    inputs: RegisterSet,
    /// Set if it rests on a guess: the pointer to a list's next node, which replaced a lost one.
    next_node: Option<u64>,
}

impl Value {
    fn map(self, change: impl FnOnce(u64) -> u64) -> Self {
        Self { number: change(self.number), ..self }
    }

    fn combine(self, other: Self, how: fn(u64, u64) -> u64) -> Self {
        Self {
            number: how(self.number, other.number),
            inputs: self.inputs | other.inputs,
            next_node: self.next_node.or(other.next_node),
        }
    }
}

/// The general registers, where their values are known.
type Known = [Option<Value>; 16];

/// A memory operand whose address could be computed.
pub struct Operand {
    pub address: u64,
    /// How many accesses it makes.
    pub times: u32,
    /// Their width.
    pub words: u32,
    /// The registers of the tick that gave the address.
    pub inputs: RegisterSet,
    /// Set if the address is a guess, which holds only within the node that this points to.
    pub next_node: Option<u64>,
}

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

    fn value(self, known: &Known) -> Option<Value> {
        let term = |register: Option<u8>| {
            register.map_or(Some(Value::default()), |at| known[usize::from(at)])
        };
        let scaled = term(self.index)?.map(|it| it.wrapping_mul(i64::from(self.scale) as u64));
        let sum = term(self.base)?.combine(scaled, u64::wrapping_add);
        Some(sum.map(|it| it.wrapping_add_signed(self.offset)))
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

/// How an instruction's result fills its register.
#[derive(Clone, Copy)]
enum Width {
    Full,
    ZeroExtended,
    SignExtended,
}

impl Width {
    fn extend(self, value: u64) -> u64 {
        match self {
            Self::Full => value,
            Self::ZeroExtended => u64::from(value as u32),
            Self::SignExtended => i64::from(value as i32) as u64,
        }
    }
}

#[derive(Clone, Copy)]
enum Effect {
    Unknown,
    Sets {
        register: u8,
        to: Sum,
        width: Width,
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
        if let Effect::Sets { register, to, width } = self.effect {
            known[usize::from(register)] = to.value(&before).map(|it| it.map(|n| width.extend(n)));
        }
    }

    fn undo(&self, known: &mut Known) {
        let after = *known;
        self.forget_written(known);
        match self.effect {
            Effect::Dereferences { register } => {
                let guess = |next: Value| Value { next_node: Some(next.number), ..next };
                known[usize::from(register)] = after[usize::from(register)].map(guess);
            }
            Effect::Sets { register, to: to @ Sum { base: Some(base), .. }, width } => {
                let rest = Sum { base: None, ..to }.value(known);
                let solved = after[usize::from(register)].zip(rest);
                let base = &mut known[usize::from(base)];
                let solved = solved.map(|(sum, rest)| sum.combine(rest, u64::wrapping_sub));
                *base = base.or(solved.map(|it| it.map(|number| width.extend(number))));
            }
            _ => {}
        }
    }

    /// The registers that it gives a value that does not follow from their old one.
    fn replaces(&self) -> RegisterSet {
        match self.effect {
            Effect::Dereferences { .. } => 0,
            Effect::Sets { register, to, .. } if to.base == Some(register) => 0,
            _ => self.writes,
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
    let width = match instruction.mnemonic() {
        _ if !instruction.op0_register().is_gpr64() => Width::ZeroExtended,
        Mnemonic::Movsxd => Width::SignExtended,
        _ => Width::Full,
    };
    Some(Effect::Sets { register, to, width })
}

pub struct BasicBlock(Vec<Step>);

impl BasicBlock {
    pub fn decode(code: &[u8]) -> Self {
        let mut factory = InstructionInfoFactory::new();
        let step = |instruction| Step::new(&instruction, factory.info(&instruction));
        let instructions = decoder(code).into_iter().take(MAX_BLOCK_INSTRUCTIONS);
        let mut steps: Vec<Step> = instructions.map(step).collect();
        // A register that is also filled from elsewhere does not walk a list. What it loads through
        // itself is another kind of object, as when a hash table's bucket gives a node.
        let replaced = steps.iter().fold(0, |set, step| set | step.replaces());
        for step in &mut steps {
            if let Effect::Dereferences { register } = step.effect
                && replaced >> register & 1 != 0
            {
                step.effect = Effect::Unknown;
            }
        }
        Self(steps)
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

    /// Calls `visit` with each operand whose address can be computed. `registers` holds the values
    /// just before the instruction at `position`.
    pub fn for_each_access(
        &self,
        position: usize,
        registers: &GeneralRegisters,
        mut visit: impl FnMut(Operand),
    ) {
        let mut visit_step = |step: &Step, known: &Known| {
            for access in step.accesses.iter().flatten() {
                if let Some(Value { number, inputs, next_node }) = access.address.value(known) {
                    let (times, words) = (access.times.into(), access.words.into());
                    visit(Operand { address: number, times, words, inputs, next_node });
                }
            }
        };
        let (done, ahead) = self.0.split_at(position);
        let at_tick: Known = std::array::from_fn(|at| {
            Some(Value { number: registers[at], inputs: 1 << at, next_node: None })
        });
        let mut known = at_tick;
        for step in done.iter().rev() {
            step.undo(&mut known);
            visit_step(step, &known);
        }
        known = at_tick;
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
        block.for_each_access(position, &registers, |it| {
            found.push((it.address, it.times, it.words))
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
    fn what_a_bucket_holds_does_not_substitute_for_the_table() {
        let load_rax_from_global: &[u8] = &[0x48, 0x8b, 0x05, 0, 0, 0, 0];
        let load_rax_from_rax_rcx_8: &[u8] = &[0x48, 0x8b, 0x04, 0xc8];
        let code = [load_rax_from_global, load_rax_from_rax_rcx_8, LOAD_RDI_FROM_RAX];
        assert_eq!(accesses(&code, 2, &[(RAX, 0x2000), (RCX, 500)]), [(0x2000, 1, 1)]);
    }

    #[test]
    fn an_operand_tells_its_registers_and_whether_it_is_a_guess() {
        let load_rax_from_rax_64: &[u8] = &[0x48, 0x8b, 0x40, 0x40];
        let block = BasicBlock::decode(&[load_rax_from_rax_64, INC_AT_RDI_RCX_4].concat());
        let mut found = Vec::new();
        block.for_each_access(1, &[0x100; 16], |it| {
            found.push((it.address, it.inputs, it.next_node))
        });
        assert_eq!(found, [(0x140, 1 << RAX, Some(0x100)), (0x500, 1 << RDI | 1 << RCX, None)]);
    }

    #[test]
    fn a_negative_index_of_32_bits_keeps_its_sign() {
        let extend_eax_to_rcx: &[u8] = &[0x48, 0x63, 0xc8];
        let registers = [(RAX, 0xffff_fffe), (RDI, 0x1008)];
        assert_eq!(
            accesses(&[extend_eax_to_rcx, INC_AT_RDI_RCX_4], 0, &registers),
            [(0x1000, 2, 1)]
        );
    }

    #[test]
    fn only_what_may_be_the_position_of_a_copy_is_taken_from_the_kernel() {
        let positions = |call: libc::c_long, kernel| {
            let (syscall, si, di, dx) = (call as u64, 0x1000, 0x5000, 0x100);
            let user = SavedRegisters { syscall, si, di, dx, ..SavedRegisters::default() };
            Vec::from_iter(copy_positions(kernel, &user))
        };
        assert_eq!(positions(libc::SYS_getppid, [0x1000, 0x5000]), [0; 0]);
        assert_eq!(positions(libc::SYS_futex, [0x5000, 0x9000]), [0; 0]);
        assert_eq!(positions(libc::SYS_writev, [0x9000, 0]), [0x9000]);
        assert_eq!(positions(libc::SYS_write, [0x1000, 0x5000]), [0x1000]);
        assert_eq!(positions(libc::SYS_read, [0x1100, 0x10ff]), [0x10ff]);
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
