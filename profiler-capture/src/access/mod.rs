//! Turns the registers of a tick (a CPU-clock sample) into the addresses that the thread was
//! accessing.
//!
//! The timer interrupt lands after a slow load, not on it. So we decode the whole basic block, and
//! take every address in it that can still be computed from the registers.

mod blocks;

use profiler_common::event::Tick;

use crate::arch::access::{
    GeneralRegisters, Operand, RegisterSet, copy_positions, general_registers, system_call_buffer,
};
use crate::heap::{AddressSource, SampledAddress};
use crate::unwind::{AddressSpace, Code};
use blocks::BlockCache;
use profiler_profile::snapshot::FULL_RATE;

/// How many instructions a thread typically runs in a second.
const INSTRUCTIONS_PER_SECOND: f64 = 3e9;

/// The typical rate when the tick follows a load, so that the thread was probably waiting for
/// memory.
const STALLED_INSTRUCTIONS_PER_SECOND: f64 = 1e9;

/// An upper bound on the rate. Tight loops were measured at 8e9.
const MAX_INSTRUCTIONS_PER_SECOND: f64 = 1.5e10;

/// How many 8-byte words the kernel copies in a second: typically, and at most.
const KERNEL_WORDS_PER_SECOND: (f64, f64) = (2e9, 5e9);

/// The assumed access rate, typically and at most, of a block that a register points into but no
/// nearby instruction uses. Ticks miss such accesses when they overlap with a cache miss on another
/// block. They were measured at 1.5e8 a second.
const HIDDEN_ACCESSES_PER_SECOND: (f64, f64) = (3e7, 1e9);

/// What the code around a tick does with the registers.
#[derive(Clone, Copy)]
struct RegisterUse {
    /// Its function uses these as pointers.
    pointers: RegisterSet,
    /// These gave an operand's address, which says where they lead. Their own value may lie in
    /// another block, since compilers bias pointers.
    in_operands: RegisterSet,
}

#[derive(Default)]
pub struct Sampler {
    /// The CPU time that the current tick represents.
    period_s: f64,
    blocks: BlockCache,
    addresses: Vec<SampledAddress>,
}

impl Sampler {
    pub fn addresses(&mut self, tick: &Tick, space: &AddressSpace) -> &[SampledAddress] {
        self.addresses.clear();
        self.period_s = tick.period_ns as f64 * 1e-9;
        if tick.in_kernel != 0 {
            self.add_system_call(tick);
            return &self.addresses;
        }
        let registers = general_registers(&tick.user);
        let usage = match space.code_at(tick.user.ip) {
            Code::Probe => return &[],
            Code::File { module, offset } => self.add_operands(&registers, space, module, offset),
            Code::Other => None,
        };
        let (typical, most) = HIDDEN_ACCESSES_PER_SECOND;
        // Code that could not be decoded may access any register's target at the full rate.
        let busy_s = usage.map_or(1.0, |_| most / FULL_RATE) * self.period_s;
        for (number, &address) in registers.iter().enumerate() {
            if usage.is_some_and(|it| it.in_operands >> number & 1 != 0) {
                continue;
            }
            let is_used = usage.is_some_and(|it| it.pointers >> number & 1 != 0);
            let accesses = if is_used { (typical * self.period_s) as u64 } else { 0 };
            let source = AddressSource::Register;
            self.addresses.push(SampledAddress { address, source, accesses, busy_s });
        }
        &self.addresses
    }

    /// Adds the memory operands of the basic block. Returns `None` if the code could not be decoded.
    fn add_operands(
        &mut self,
        registers: &GeneralRegisters,
        space: &AddressSpace,
        module: u32,
        offset: u64,
    ) -> Option<RegisterUse> {
        let loaded = &space.modules()[module as usize];
        let (block, position, pointers) = self.blocks.around(module, loaded, offset)?;
        // LLVM counts one access for each load or store, but one for every 8 bytes that a libc
        // function such as `memcpy` touches.
        let name = loaded.path().file_name().unwrap_or_default();
        let is_libc = name.as_encoded_bytes().starts_with(b"libc.so");
        let rate = match block.follows_load(position) {
            true => STALLED_INSTRUCTIONS_PER_SECOND,
            false => INSTRUCTIONS_PER_SECOND,
        };
        let instruction_s = self.period_s / block.len() as f64;
        let word_busy_s = MAX_INSTRUCTIONS_PER_SECOND / FULL_RATE * instruction_s;
        let mut in_operands = 0;
        block.for_each_access(position, registers, |operand| {
            let Operand { address, times, words, inputs, next_node } = operand;
            let source = next_node.map_or(AddressSource::Operand, AddressSource::NextNode);
            in_operands |= if next_node.is_none() { inputs } else { 0 };
            let counted = times * if is_libc { words } else { 1 };
            let accesses = (rate * instruction_s * f64::from(counted)) as u64;
            let busy_s = word_busy_s * f64::from(times * words);
            self.addresses.push(SampledAddress { address, source, accesses, busy_s });
        });
        Some(RegisterUse { pointers, in_operands })
    }

    fn add_system_call(&mut self, tick: &Tick) {
        let (typical, most) = KERNEL_WORDS_PER_SECOND;
        let (words, busy_s) = ((typical * self.period_s) as u64, most / FULL_RATE * self.period_s);
        let source = AddressSource::Kernel;
        let sampled = |address, accesses| SampledAddress { address, source, accesses, busy_s };
        let positions = copy_positions(tick.kernel_pointers, &tick.user);
        self.addresses.extend(positions.map(|address| sampled(address, words)));
        let buffer = system_call_buffer(&tick.user).filter(|buffer| !buffer.is_empty());
        self.addresses.extend(buffer.map(|buffer| sampled(buffer.start, 0)));
    }
}
