//! The values of the registers and the stack slots at one instruction, and how it changes them.

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

use super::value::{POSITION, Value};
use crate::snapshot::{ARGUMENT_COUNT, RESULT};

const ARGUMENTS: [Register; ARGUMENT_COUNT] =
    [Register::RDI, Register::RSI, Register::RDX, Register::RCX, Register::R8, Register::R9];

/// More values than this are not followed through the stack.
const MAX_SLOTS: usize = 48;

#[derive(Clone, Default, PartialEq, Eq)]
pub struct State {
    registers: [Value; 16],
    /// The mask of the vector registers whose low word may be the block.
    vectors_with_block: u32,
    /// Only those that hold something of interest, by their addresses.
    slots: Vec<(i32, Value)>,
    /// Whether the zero flag says that the block may be null.
    pub has_tested_block: bool,
}

/// What a function does with memory outside its stack. Each mask is of its arguments.
#[derive(Default)]
pub struct Accesses {
    /// These are pointers, and so no sizes.
    pub pointers: u8,
    /// These point to structures.
    pub structures: u8,
    /// For each way in which the call may give the block, the pointers that it is stored through.
    pub stored_blocks: [u8; 8],
    /// The block's address plus these is stored in the block.
    pub advanced_inside: u8,
    pub advanced_elsewhere: u8,
    /// Which of the first eight words of the first argument's structure get the block.
    pub filled_words: u8,
}

impl State {
    pub fn at_entry() -> Self {
        let mut state = Self::default();
        (0..).zip(ARGUMENTS).for_each(|(index, it)| state[it] = Value::argument(index));
        state[Register::RSP].stack = Some(0);
        state
    }

    pub fn arguments(&self) -> [Value; ARGUMENT_COUNT] {
        ARGUMENTS.map(|it| self[it])
    }

    pub fn stack_pointer(&self) -> Option<i32> {
        self[Register::RSP].stack
    }

    pub fn has_block(&self) -> bool {
        self.vectors_with_block != 0
            || self
                .registers
                .iter()
                .chain(self.slots.iter().map(|it| &it.1))
                .any(|it| it.block != 0)
    }

    /// On the path where the allocation failed, its null is no block.
    pub fn forget_result(&mut self) {
        let slots = self.slots.iter_mut().map(|it| &mut it.1);
        self.registers.iter_mut().chain(slots).for_each(|it| it.block &= !RESULT);
    }

    /// Adds what another path brings. Returns whether that is anything new.
    pub fn join(&mut self, other: &Self) -> bool {
        let mut has_changed = other.vectors_with_block & !self.vectors_with_block != 0;
        self.vectors_with_block |= other.vectors_with_block;
        let mut join = |known: &mut Value, more: Value| {
            has_changed |= std::mem::replace(known, known.or(more)) != *known;
        };
        self.registers.iter_mut().zip(other.registers).for_each(|(known, more)| join(known, more));
        let count = self.slots.len();
        for &(at, more) in &other.slots {
            match self.slots.iter().position(|it| it.0 == at) {
                Some(index) => join(&mut self.slots[index].1, more),
                None => self.set_slot(at, more),
            }
        }
        has_changed || self.slots.len() > count
    }

    pub fn set_slot(&mut self, at: i32, value: Value) {
        self.slots.retain(|it| it.0 != at);
        if value != Value::default() && self.slots.len() < MAX_SLOTS {
            self.slots.push((at, value));
        }
    }

    pub fn slot(&self, at: i32) -> Value {
        self.slots.iter().find(|it| it.0 == at).map(|it| it.1).unwrap_or_default()
    }

    /// GCC keeps values in any register that it knows a local callee to leave alone.
    pub fn return_from_call(&mut self, result: Value, is_local: bool) {
        if !is_local {
            for register in ARGUMENTS.into_iter().chain([Register::R10, Register::R11]) {
                self[register] = Value::default();
            }
        }
        (self[Register::RAX], self.has_tested_block) = (result, false);
    }

    /// Carries out an instruction that is neither a call nor a jump.
    pub fn step(
        &mut self,
        it: &Instruction,
        accesses: &mut Accesses,
        info: &mut InstructionInfoFactory,
    ) {
        use Mnemonic::*;
        let mnemonic = it.mnemonic();
        if !matches!(mnemonic, Lea | Nop) {
            self.note_pointer(it, accesses);
        }
        let (first, second) = (self.operand(it, 0), self.operand(it, 1));
        let constant = (it.op_count() > 1).then(|| it.try_immediate(1).ok()).flatten();
        let is_twice = it.op_count() == 2
            && it.op0_kind() == OpKind::Register
            && it.op0_register() == it.op1_register();
        if it.rflags_modified() != 0 {
            let is_null_test =
                (mnemonic == Test && is_twice) || (mnemonic == Cmp && constant == Some(0));
            self.has_tested_block = is_null_test && first.block & RESULT != 0;
        }
        let result = match (mnemonic, constant) {
            (Nop | Endbr64 | Cmp | Test | Cdqe, _) => return,
            (Mov | Movzx | Movsx | Movsxd, _) => second,
            (Lea, _) => self.address(it),
            (Xor | Sub | Sbb, _) if is_twice => Value::default(),
            (Add, Some(amount)) => first.offset_by(amount as i64),
            (Sub, Some(amount)) => first.offset_by((amount as i64).wrapping_neg()),
            // The stack's addresses only have to agree with each other, so its alignment and
            // `alloca` are ignored.
            (And | Sub, _) if it.op0_register() == Register::RSP => return,
            (Inc | Dec, _) | (And | Or, Some(_)) => Value { stack: None, ..first.offset_by(0) },
            (Add | Adc, _) => first.plus(second),
            (Sub | Sbb, _) => first.minus(second),
            // Either operand may be the mask that aligns the other.
            (And, _) => Value { advanced: first.advanced | second.advanced, ..first.plus(second) },
            (Mul | Imul | Div | Idiv, _) if it.op_count() == 1 => {
                self[Register::RAX] = self[Register::RAX].or(first).number();
                return self[Register::RDX] = Value::default();
            }
            (Imul | Shlx | Shrx | Sarx, _) if it.op_count() == 3 => {
                second.or(self.operand(it, 2)).number()
            }
            (Imul | Or | Xor | Shl | Shr | Sar | Neg | Not, _) => first.or(second).number(),
            (Bsr | Lzcnt, _) => second.number(),
            (Xchg, _) => {
                self.write(it, 1, first, accesses);
                second
            }
            (Push, _) => {
                self[Register::RSP] = self[Register::RSP].offset_by(-8);
                return self.stack_pointer().into_iter().for_each(|at| self.set_slot(at, first));
            }
            (Pop, _) => self.pop(),
            (Leave, _) => {
                self[Register::RSP] = self[Register::RBP];
                return self[Register::RBP] = self.pop();
            }
            // Compilers gather neighbouring fields in a vector register, and store them together.
            (Movq | Vmovq | Pinsrq, _) if it.op0_register().is_xmm() => {
                let register = 1 << it.op0_register().number();
                if mnemonic != Pinsrq {
                    self.vectors_with_block &= !register;
                    self.vectors_with_block |=
                        if second.block & (RESULT | POSITION) != 0 { register } else { 0 };
                }
                return accesses.advanced_inside |= second.advanced;
            }
            (Movups | Movdqu | Movaps | Vmovups | Vmovdqu, _)
                if it.op0_kind() == OpKind::Memory =>
            {
                if self.vectors_with_block >> it.op1_register().number() & 1 != 0 {
                    self.note_filled_word(it, accesses);
                }
                return self.clear_written(it, info);
            }
            _ if (Cmova..=Cmovs).contains(&mnemonic) => first.or(second),
            _ => return self.clear_written(it, info),
        };
        self.write(it, 0, result, accesses);
    }

    fn pop(&mut self) -> Value {
        let Some(at) = self.stack_pointer() else { return Value::default() };
        let value = self.slot(at);
        self.set_slot(at, Value::default());
        self[Register::RSP] = self[Register::RSP].offset_by(8);
        value
    }

    fn clear_written(&mut self, it: &Instruction, info: &mut InstructionInfoFactory) {
        let info = info.info(it);
        if let (OpKind::Memory, OpAccess::Write) = (it.op0_kind(), info.op0_access())
            && let Some(at) = self.address(it).stack
        {
            let written = at..at.saturating_add(it.memory_size().size() as i32);
            self.slots.retain(|it| !written.contains(&it.0));
        }
        for used in info.used_registers() {
            if used.register().is_gpr()
                && !matches!(used.access(), OpAccess::Read | OpAccess::CondRead)
            {
                self[used.register()] = Value::default();
            }
        }
    }

    /// With an index, either register may be the pointer.
    fn note_pointer(&self, it: &Instruction, accesses: &mut Accesses) {
        if it.memory_base().is_gpr64() && it.memory_index() == Register::None {
            let pointers = self[it.memory_base()].copy;
            accesses.pointers |= pointers;
            if it.memory_displacement64() != 0 || it.memory_size().size() > 8 {
                accesses.structures |= pointers;
            }
        }
    }

    fn note_filled_word(&self, it: &Instruction, accesses: &mut Accesses) {
        let is_in_first = self.register(it.memory_base()).copy & 1 != 0;
        if is_in_first && it.memory_index() == Register::None && it.memory_displacement64() < 64 {
            accesses.filled_words |= 1 << (it.memory_displacement64() / 8);
        }
    }

    fn register(&self, register: Register) -> Value {
        match register {
            _ if register.is_gpr64() => self[register],
            _ if register.is_gpr() => self[register].narrowed(),
            _ => Value::default(),
        }
    }

    fn address(&self, it: &Instruction) -> Value {
        let (base, index) = (self.register(it.memory_base()), self.register(it.memory_index()));
        match (it.memory_index(), it.memory_index_scale()) {
            (Register::None, _) => base.offset_by(it.memory_displacement64() as i64),
            (_, 1) => base.plus(index),
            _ => base.plus(index.number()),
        }
    }

    fn operand(&self, it: &Instruction, operand: u32) -> Value {
        match (operand < it.op_count()).then(|| it.op_kind(operand)) {
            Some(OpKind::Register) => self.register(it.op_register(operand)),
            Some(OpKind::Memory) => {
                let base = self.register(it.memory_base());
                let field =
                    Value { is_field: base.is_field || base.arguments() != 0, ..Value::default() };
                let value = self.address(it).stack.map_or(field, |at| self.slot(at));
                if it.memory_size().size() == 8 { value } else { value.narrowed() }
            }
            _ => Value::default(),
        }
    }

    fn write(&mut self, it: &Instruction, operand: u32, value: Value, accesses: &mut Accesses) {
        let register = it.op_register(operand);
        match it.op_kind(operand) {
            OpKind::Register if register.is_gpr64() => self[register] = value,
            OpKind::Register if register.is_gpr() => self[register] = value.narrowed(),
            OpKind::Memory => self.store(it, value, accesses),
            _ => {}
        }
    }

    fn store(&mut self, it: &Instruction, value: Value, accesses: &mut Accesses) {
        let address = self.address(it);
        if let Some(at) = address.stack {
            return self.set_slot(at, value);
        }
        if value.block & (RESULT | POSITION) != 0 {
            self.note_filled_word(it, accesses);
        }
        match address.block & RESULT {
            0 => accesses.advanced_elsewhere |= value.advanced,
            _ => accesses.advanced_inside |= value.advanced,
        }
        if it.memory_index() == Register::None && it.memory_displacement64() == 0 {
            let pointers = self.register(it.memory_base()).copy;
            let ways = (0..8).filter(|way| value.block >> way & 1 != 0);
            ways.for_each(|way| accesses.stored_blocks[way] |= pointers);
        }
    }
}

impl std::ops::Index<Register> for State {
    type Output = Value;

    fn index(&self, register: Register) -> &Value {
        &self.registers[register.full_register().number()]
    }
}

impl std::ops::IndexMut<Register> for State {
    fn index_mut(&mut self, register: Register) -> &mut Value {
        &mut self.registers[register.full_register().number()]
    }
}
