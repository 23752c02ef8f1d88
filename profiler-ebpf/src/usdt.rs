//! Reads the USDT probes at which a process reports the samples that it chose.

use profiler_common::event::kind;
use profiler_common::probe::{Operand, role};

use crate::calls;
use crate::hit::Hit;
use crate::intrinsics::{add, user_bytes};
use crate::maps::OPERANDS;
use crate::ring::{self, Block};

/// Gives the block to send.
#[inline(never)]
pub fn read(hit: &Hit) -> Option<&'static Block> {
    let role = hit.signature.role;
    if role == role::UNREPORTED_FREES {
        ring::send_release(hit, kind::UNREPORTED_FREES, 0);
        return None;
    }
    let number = u16::from_le_bytes([hit.signature.size, hit.signature.count]);
    let [pointer, second, third] = OPERANDS.get(number.into())?;
    let address = value(hit, pointer);
    if address == 0 {
        return None;
    }
    // Ticks find their process through it.
    let thread = calls::current_thread(hit);
    if matches!(role, role::SAMPLED_FREE | role::SAMPLED_RESIZE) {
        let kind = if role == role::SAMPLED_FREE { kind::FREE } else { kind::RESIZE };
        ring::send_release(hit, kind, address);
        return None;
    }
    let Some(thread) = thread else {
        add(&hit.slot.lost.unpaired_calls, 1);
        return None;
    };
    let (second, third, kind) = (value(hit, second), value(hit, third), kind::SAMPLE);
    let mut caller = hit.registers.for_unwinding();
    // Unwinding takes it for a return address, and steps back.
    caller.ip += 1;
    thread.returned = match role {
        role::SAMPLED_RESIZED => {
            Block { kind, address: second, size: third, weight: 0, resized: address, caller }
        }
        _ => Block { kind, address, size: second, weight: third.max(1), resized: 0, caller },
    };
    Some(&thread.returned)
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
