//! Reports the calls that only free. They get no return probe, so none of them is an open call.

use profiler_common::event::{free_flag, kind};
use profiler_common::probe::{NO_ARGUMENT, flag};

use crate::hit::Hit;
use crate::intrinsics::{short_string_bytes, user_word};
use crate::ring;

/// In jemalloc 5.1 and later, the numbers of `arena`, and of its `reset` and `destroy`.
const MIB_ARENA: u64 = 8;
const MIB_RESET: u64 = 3;
const MIB_DESTROY: u64 = 4;

/// A thread's latest outermost free.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct LastFree {
    /// Where its return address is.
    sp: u64,
    /// Where it was trapped.
    entry: u64,
    return_address: u64,
}

/// Whether a free is nested in another is only a guess, as the end of that one is not seen. So a
/// nested free is sent all the same, and ends its block if that is a known one.
#[inline(always)]
pub fn report(hit: &Hit, last: &mut LastFree, address: u64, sp: u64) {
    let (entry, return_address) = (hit.registers.ip(), user_word(sp));
    let mut flags = if hit.flags & flag::POOLED != 0 { free_flag::POOLED } else { 0 };
    if entry != last.entry && sp <= last.sp && user_word(last.sp) == last.return_address {
        flags |= free_flag::NESTED;
    } else {
        *last = LastFree { sp, entry, return_address };
    }
    ring::send_free(hit, address, return_address, flags);
}

/// Reports a `mallctl` or a `mallctlbymib` that discards all blocks of an arena.
#[inline(always)]
pub fn report_control(hit: &Hit) {
    let name = hit.registers.argument(hit.signature.pointer, 0);
    let discards_arena = if hit.signature.size == NO_ARGUMENT {
        let last_word = user_word((name + short_string_bytes(name)).wrapping_sub(8));
        user_word(name) << 16 == u64::from_le_bytes(*b"\0\0arena.")
            && (last_word == u64::from_le_bytes(*b"destroy\0")
                || last_word >> 8 == u64::from_le_bytes(*b".reset\0\0"))
    } else {
        hit.registers.argument(hit.signature.size, 0) == 3
            && user_word(name) == MIB_ARENA
            && matches!(user_word(name + 16), MIB_RESET | MIB_DESTROY)
    };
    if discards_arena {
        ring::send_release(hit, kind::FREE_ALL, 0);
    }
}
