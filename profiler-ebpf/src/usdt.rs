//! Reads the `otel_memory` USDT probes, at which a process reports the samples that it chose.

use profiler_common::event::kind;
use profiler_common::probe::{Operand, role};

use crate::calls;
use crate::hit::Hit;
use crate::intrinsics::user_bytes;
use crate::maps::OPERANDS;
use crate::ring::{self, Block};

#[inline(always)]
pub fn read(hit: &Hit) -> Option<()> {
    let number = u16::from_le_bytes([hit.signature.size, hit.signature.count]);
    let [pointer, size, weight] = OPERANDS.get(number.into())?;
    let address = value(hit, pointer);
    if address == 0 {
        return None;
    }
    // Ticks find their process through it.
    calls::current_thread(hit);
    if hit.signature.role == role::SAMPLED_FREE {
        ring::send_release(hit, kind::FREE, address);
    } else {
        let (size, weight) = (value(hit, size), value(hit, weight));
        let mut here = hit.registers.for_unwinding();
        // Unwinding takes it for a return address, and steps back.
        here.ip += 1;
        let block = Block { kind: kind::SAMPLE, address, size, weight: weight.max(1), resized: 0 };
        ring::send_allocation(hit, &block, &here);
    }
    Some(())
}

#[inline(never)]
fn value(hit: &Hit, operand: &Operand) -> u64 {
    let indexed = hit.registers.word(operand.index).wrapping_mul(operand.scale.into());
    let sum = hit
        .registers
        .word(operand.base)
        .wrapping_add(indexed)
        .wrapping_add_signed(operand.displacement);
    match operand.is_memory {
        0 => sum & u64::MAX.wrapping_shr(64u32.wrapping_sub(8 * operand.bytes)),
        _ => user_bytes(sum, operand.bytes),
    }
}
