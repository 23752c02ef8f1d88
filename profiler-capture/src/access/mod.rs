//! Turns the registers of a tick (a CPU-clock sample) into the addresses that the thread was
//! accessing.
//!
//! The timer interrupt lands after a slow load, not on it. So we decode the whole basic block, and
//! take every address in it that can still be computed from the registers.

mod blocks;

use profiler_common::event::Tick;

use crate::arch::access::{GeneralRegisters, RegisterSet, general_registers, system_call_buffer};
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
        let pointers = match space.code_at(tick.user.ip) {
            Code::Probe => return &[],
            Code::File { module, offset } => self.add_operands(&registers, space, module, offset),
            Code::Other => None,
        };
        let (typical, most) = HIDDEN_ACCESSES_PER_SECOND;
        // Code that could not be decoded may access any register's target at the full rate.
        let busy_s = pointers.map_or(1.0, |_| most / FULL_RATE) * self.period_s;
        for (number, &address) in registers.iter().enumerate() {
            let is_used = pointers.is_some_and(|mask| mask >> number & 1 != 0);
            let accesses = if is_used { (typical * self.period_s) as u64 } else { 0 };
            let source = AddressSource::Register;
            self.addresses.push(SampledAddress { address, source, accesses, busy_s });
        }
        &self.addresses
    }

    /// Adds the memory operands of the basic block. Returns the registers that its function uses as
    /// pointers, or `None` if the code could not be decoded.
    fn add_operands(
        &mut self,
        registers: &GeneralRegisters,
        space: &AddressSpace,
        module: u32,
        offset: u64,
    ) -> Option<RegisterSet> {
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
        let source = AddressSource::Operand;
        block.for_each_access(position, registers, |address, times, words| {
            let counted = times * if is_libc { words } else { 1 };
            let accesses = (rate * instruction_s * f64::from(counted)) as u64;
            let busy_s = word_busy_s * f64::from(times * words);
            self.addresses.push(SampledAddress { address, source, accesses, busy_s });
        });
        Some(pointers)
    }

    fn add_system_call(&mut self, tick: &Tick) {
        let (typical, most) = KERNEL_WORDS_PER_SECOND;
        let (words, busy_s) = ((typical * self.period_s) as u64, most / FULL_RATE * self.period_s);
        let source = AddressSource::Kernel;
        let sampled = |address, accesses| SampledAddress { address, source, accesses, busy_s };
        self.addresses.extend(tick.kernel_pointers.map(|address| sampled(address, words)));
        self.addresses.extend(system_call_buffer(&tick.user).map(|address| sampled(address, 0)));
    }
}
