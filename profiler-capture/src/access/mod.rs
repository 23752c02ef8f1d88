//! Turns a tick's registers into the addresses that the thread was working on.
//!
//! A tick lands after the slow load, not on it. So the whole basic block is decoded, and each of
//! its addresses that the registers still give is taken.

mod blocks;

use profiler_common::event::Tick;

use crate::arch::access::{GeneralRegisters, RegisterSet, general_registers, system_call_buffer};
use crate::heap::{AddressSource, SampledAddress};
use crate::unwind::{AddressSpace, Code};
use blocks::Blocks;
use profiler_profile::snapshot::FULL_RATE;

/// What a thread typically runs in a second.
const INSTRUCTIONS_PER_SECOND: f64 = 3e9;

/// The same, where the tick follows a load and so is probably waiting for memory.
const STALLED_INSTRUCTIONS_PER_SECOND: f64 = 1e9;

/// The most that a thread runs in a second. Tight loops were measured at 8e9.
const MAX_INSTRUCTIONS_PER_SECOND: f64 = 1.5e10;

/// The 8-byte words that the kernel copies in a second: typically, and at most.
const KERNEL_WORDS_PER_SECOND: (f64, f64) = (2e9, 5e9);

/// The accesses a second to a block that a register points into, while no instruction nearby uses
/// it: typically, and at most. They hide behind another block's cache miss, and were measured at
/// 1.5e8.
const HIDDEN_ACCESSES_PER_SECOND: (f64, f64) = (3e7, 1e9);

#[derive(Default)]
pub struct Sampler {
    /// Of the tick at hand.
    period_s: f64,
    blocks: Blocks,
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
        // Code that was not decoded may do anything with its registers.
        let busy_s = pointers.map_or(1.0, |_| most / FULL_RATE) * self.period_s;
        for (number, &address) in registers.iter().enumerate() {
            let is_used = pointers.is_some_and(|mask| mask >> number & 1 != 0);
            let accesses = if is_used { (typical * self.period_s) as u64 } else { 0 };
            self.addresses.push(SampledAddress {
                address,
                source: AddressSource::Held,
                accesses,
                busy_s,
            });
        }
        &self.addresses
    }

    /// Returns the registers that the function uses as pointers, a bit for each.
    fn add_operands(
        &mut self,
        registers: &GeneralRegisters,
        space: &AddressSpace,
        module: u32,
        offset: u64,
    ) -> Option<RegisterSet> {
        let loaded = &space.modules()[module as usize];
        let (block, position, pointers) = self.blocks.around(module, loaded, offset)?;
        // LLVM counts one for a load or a store, but one for each 8 bytes of a call to libc.
        let is_libc = loaded
            .path()
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"libc.so"));
        let pace = match block.follows_load(position) {
            true => STALLED_INSTRUCTIONS_PER_SECOND,
            false => INSTRUCTIONS_PER_SECOND,
        };
        let instruction_s = self.period_s / block.len() as f64;
        block.for_each_access(position, registers, |address, times, words| {
            let counted = times * if is_libc { words } else { 1 };
            self.addresses.push(SampledAddress {
                address,
                source: AddressSource::Operand,
                accesses: (pace * instruction_s * f64::from(counted)) as u64,
                busy_s: MAX_INSTRUCTIONS_PER_SECOND / FULL_RATE
                    * instruction_s
                    * f64::from(times * words),
            });
        });
        Some(pointers)
    }

    fn add_system_call(&mut self, tick: &Tick) {
        let (typical, most) = KERNEL_WORDS_PER_SECOND;
        let (words, busy_s) = ((typical * self.period_s) as u64, most / FULL_RATE * self.period_s);
        let sampled = |address, accesses| SampledAddress {
            address,
            source: AddressSource::Kernel,
            accesses,
            busy_s,
        };
        self.addresses.extend(tick.kernel_pointers.map(|address| sampled(address, words)));
        self.addresses.extend(system_call_buffer(&tick.user).map(|address| sampled(address, 0)));
    }
}
