//! Turns a tick's registers into the addresses that the thread was working on.
//!
//! A tick lands after the slow load, not on it. So the whole basic block is decoded, and each of
//! its addresses that the registers still give is taken.

mod blocks;
mod x86_64;

use profiler_common::event::Tick;

use crate::heap::{Sign, Touch};
use crate::unwind::{AddressSpace, Code};
use blocks::Blocks;

/// What a thread typically runs in a second.
const INSTRUCTIONS_PER_SECOND: f64 = 3e9;

/// The same, where the tick follows a load and so is probably waiting for memory.
const STALLED_INSTRUCTIONS_PER_SECOND: f64 = 1e9;

/// How many 8-byte words the kernel copies in a second.
const KERNEL_WORDS_PER_SECOND: f64 = 1e9;

/// The share of a tick that a block is taken to have been busy, at most, when a register points
/// into it but no instruction nearby uses it. Its accesses may hide behind another's cache miss.
const HELD_SHARE: f64 = 0.5;

pub struct Sampler {
    period_s: f64,
    blocks: Blocks,
    touches: Vec<Touch>,
}

impl Sampler {
    pub fn new(hz: u32) -> Self {
        Self {
            period_s: 1.0 / f64::from(hz.max(1)),
            blocks: Blocks::default(),
            touches: Vec::new(),
        }
    }

    pub fn touches(&mut self, tick: &Tick, space: &AddressSpace) -> &[Touch] {
        self.touches.clear();
        if tick.in_kernel != 0 {
            self.add_system_call(tick);
            return &self.touches;
        }
        let registers = x86_64::general_registers(&tick.user);
        match space.code_at(tick.user.ip) {
            Code::Probe => return &[],
            Code::File { module, offset } => self.add_operands(&registers, space, module, offset),
            Code::Other => {}
        }
        let busy_s = HELD_SHARE * self.period_s;
        let held = |address| Touch { address, sign: Sign::Held, accesses: 0, busy_s };
        self.touches.extend(registers.map(held));
        &self.touches
    }

    fn add_operands(
        &mut self,
        registers: &[u64; 16],
        space: &AddressSpace,
        module: u32,
        offset: u64,
    ) {
        let loaded = &space.modules()[module as usize];
        let Some((block, position)) = self.blocks.around(module, loaded, offset) else { return };
        // LLVM counts one for a load or a store, but one for each 8 bytes of a call to libc.
        let is_libc = loaded
            .path
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"libc.so"));
        let pace = match block.follows_load(position) {
            true => STALLED_INSTRUCTIONS_PER_SECOND,
            false => INSTRUCTIONS_PER_SECOND,
        };
        let instruction_s = self.period_s / block.len() as f64;
        block.for_each_access(position, registers, |address, times, words| {
            let counted = times * if is_libc { words } else { 1 };
            self.touches.push(Touch {
                address,
                sign: Sign::Operand,
                accesses: (pace * instruction_s * f64::from(counted)) as u64,
                busy_s: instruction_s * f64::from(times * words),
            });
        });
    }

    fn add_system_call(&mut self, tick: &Tick) {
        let touch = |address, accesses| Touch {
            address,
            sign: Sign::Kernel,
            accesses,
            busy_s: self.period_s,
        };
        let words = (KERNEL_WORDS_PER_SECOND * self.period_s) as u64;
        self.touches.extend(tick.kernel_pointers.map(|address| touch(address, words)));
        self.touches
            .extend(x86_64::system_call_buffer(&tick.user).map(|address| touch(address, 0)));
    }
}
