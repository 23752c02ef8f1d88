//! Runs a filter on a call that is only partly known. `seccomp_check_filter` in `kernel/seccomp.c`
//! lists the instructions, and `bpf_convert_filter` in `net/core/filter.c` gives their meaning.
//!
//! Every jump goes forward. So one pass takes both sides of each uncertain branch, and where paths
//! meet it keeps what they agree on.

use libc::{
    BPF_A, BPF_ABS, BPF_ADD, BPF_ALU, BPF_AND, BPF_DIV, BPF_IMM, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT,
    BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_LDX, BPF_LEN, BPF_LSH, BPF_MEM, BPF_MISC, BPF_MUL,
    BPF_NEG, BPF_OR, BPF_RET, BPF_RSH, BPF_ST, BPF_STX, BPF_SUB, BPF_TAX, BPF_TXA, BPF_X, BPF_XOR,
    SECCOMP_RET_ACTION_FULL, SECCOMP_RET_ALLOW, SECCOMP_RET_KILL_PROCESS,
};
use profiler_common::seccomp::Instruction;

use super::Call;
use super::word::Word;
use crate::arch::AUDIT_ARCH;

const CLASS: u32 = 0x07;
/// The words of `struct seccomp_data`.
type Data = [Word; 16];

/// The results that `filter` may give. Where an errno is not known, the least one stands for all.
pub fn results(filter: &[Instruction], call: &Call) -> Vec<u32> {
    let data = data_of(call);
    let mut run = Run { arrivals: vec![None; filter.len()], results: Vec::new() };
    let zero = Word::known(0);
    run.go_to(0, Machine { a: zero, x: zero, scratch: [Word::UNKNOWN; _] });
    for (at, &instruction) in filter.iter().enumerate() {
        if let Some(machine) = run.arrivals[at]
            && run.step(machine, instruction, at + 1, &data).is_none()
        {
            // A later kernel may accept more instructions.
            run.finish(Word::UNKNOWN);
        }
    }
    run.results
}

fn data_of(call: &Call) -> Data {
    let mut data = [Word::UNKNOWN; _];
    data[..2].copy_from_slice(&[call.number as u32, AUDIT_ARCH].map(Word::known));
    // The instruction pointer lies between.
    for (words, argument) in data[4..].chunks_mut(2).zip(call.arguments) {
        if let Some(value) = argument {
            words.copy_from_slice(&bytemuck::cast::<u64, [u32; 2]>(value).map(Word::known));
        }
    }
    data
}

#[derive(Clone, Copy)]
struct Machine {
    a: Word,
    x: Word,
    scratch: [Word; libc::BPF_MEMWORDS as usize],
}

impl Machine {
    fn either(self, other: Self) -> Self {
        Self {
            a: self.a.either(other.a),
            x: self.x.either(other.x),
            scratch: std::array::from_fn(|at| self.scratch[at].either(other.scratch[at])),
        }
    }
}

struct Run {
    /// The machine before each instruction that a path has reached.
    arrivals: Vec<Option<Machine>>,
    results: Vec<u32>,
}

impl Run {
    /// Gives `None` for an instruction that seccomp does not have.
    fn step(
        &mut self,
        mut machine: Machine,
        instruction: Instruction,
        mut next: usize,
        data: &Data,
    ) -> Option<()> {
        let (code, index) = (u32::from(instruction.code), instruction.constant as usize);
        let constant = Word::known(instruction.constant);
        let operand = if code & BPF_X == 0 { constant } else { machine.x };
        let length = Word::known(size_of::<libc::seccomp_data>() as u32);
        match (code & CLASS, code & !CLASS) {
            (BPF_LD, BPF_ABS) if index.is_multiple_of(4) => machine.a = *data.get(index / 4)?,
            (BPF_LD, BPF_IMM) => machine.a = constant,
            (BPF_LD, BPF_LEN) => machine.a = length,
            (BPF_LD, BPF_MEM) => machine.a = *machine.scratch.get(index)?,
            (BPF_LDX, BPF_IMM) => machine.x = constant,
            (BPF_LDX, BPF_LEN) => machine.x = length,
            (BPF_LDX, BPF_MEM) => machine.x = *machine.scratch.get(index)?,
            (BPF_ST, 0) => *machine.scratch.get_mut(index)? = machine.a,
            (BPF_STX, 0) => *machine.scratch.get_mut(index)? = machine.x,
            (BPF_MISC, BPF_TAX) => machine.x = machine.a,
            (BPF_MISC, BPF_TXA) => machine.a = machine.x,
            (BPF_ALU, operation) => {
                // A division by 0 ends the filter with the result 0.
                if operation & !BPF_X == BPF_DIV && operand.least == 0 {
                    self.finish(Word::known(0));
                    if operand.most == 0 {
                        return Some(());
                    }
                }
                machine.a = calculate(operation & !BPF_X, machine.a, operand)?;
            }
            (BPF_JMP, BPF_JA) => next += index,
            (BPF_JMP, test) => {
                let holds = match test & !BPF_X {
                    BPF_JEQ => machine.a.equals(operand),
                    BPF_JGT => machine.a.exceeds(operand),
                    BPF_JGE => operand.exceeds(machine.a).map(|is_less| !is_less),
                    BPF_JSET => (machine.a & operand).is_nonzero(),
                    _ => return None,
                };
                let [if_true, if_false] =
                    [instruction.if_true, instruction.if_false].map(|it| next + usize::from(it));
                if holds.is_none() {
                    self.go_to(if_true, machine);
                }
                next = if holds == Some(true) { if_true } else { if_false };
            }
            (BPF_RET, source @ (BPF_K | BPF_A)) => {
                self.finish(if source == BPF_A { machine.a } else { constant });
                return Some(());
            }
            _ => return None,
        }
        self.go_to(next, machine);
        Some(())
    }

    fn go_to(&mut self, at: usize, machine: Machine) {
        match self.arrivals.get_mut(at) {
            Some(arrival) => *arrival = Some(arrival.map_or(machine, |it| it.either(machine))),
            None => self.finish(Word::UNKNOWN),
        }
    }

    fn finish(&mut self, result: Word) {
        if result.unknown_bits() & SECCOMP_RET_ACTION_FULL == 0 {
            self.results.push(result.least);
        } else {
            // One takes precedence over every other filter's result, and the other over none.
            self.results.extend([SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_ALLOW]);
        }
    }
}

fn calculate(operation: u32, a: Word, operand: Word) -> Option<Word> {
    Some(match operation {
        BPF_ADD => a.compute(operand, u32::wrapping_add),
        BPF_SUB => a.compute(operand, u32::wrapping_sub),
        BPF_MUL => a.compute(operand, u32::wrapping_mul),
        BPF_DIV => a.compute(operand, u32::wrapping_div),
        BPF_NEG => Word::known(0).compute(a, u32::wrapping_sub),
        BPF_AND => a & operand,
        BPF_OR => a | operand,
        BPF_XOR => a ^ operand,
        BPF_LSH => a.shift(operand, u32::wrapping_shl),
        BPF_RSH => a.shift(operand, u32::wrapping_shr),
        _ => return None,
    })
}
