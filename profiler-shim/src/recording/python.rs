//! Tells the reader the names and the line table of each Python code object, once.

use core::mem::transmute;
use core::slice;
use core::sync::atomic::Ordering::Relaxed;

use super::connection;
use super::ring::Ring;
use crate::interpreter::Own;
use crate::python::{Code, Description, KnownCode, Layout};
use crate::shared::ring::{BYTES_PER_WORD, kind};

pub const KNOWN_SETS: usize = 1 << 12;

/// The code must be that of one of the thread's frames. Gives `None` if the ring has no room.
#[inline(always)]
pub fn describe(ring: &Ring, layout: &Layout, address: u64, id: u64) -> Option<()> {
    let key = KnownCode::key(ring.control.settings.0.readers.load(Relaxed).into(), id);
    let set = connection()?.known_code.get((key >> (u64::BITS - KNOWN_SETS.ilog2())) as usize)?;
    if !set.contains(key) {
        send(ring, layout, address, id)?;
        set.insert(key);
    }
    Some(())
}

#[cold]
#[inline(never)]
fn send(ring: &Ring, layout: &Layout, address: u64, id: u64) -> Option<()> {
    let mut description = Description::default();
    description.read(&mut Own, layout, address, id)?;
    while let Some(source) = description.next_piece() {
        // SAFETY: the bytes belong to the code, and a `Code` has no padding.
        let (bytes, code) = unsafe {
            let bytes =
                slice::from_raw_parts(source as *const u8, description.code.piece_bytes.into());
            (bytes, transmute::<Code, [u64; 5]>(description.code))
        };
        let word = |index: usize| {
            let bytes = bytes.iter().skip(index * BYTES_PER_WORD).take(BYTES_PER_WORD).enumerate();
            bytes.fold(0, |word, (at, &byte)| word | usize::from(byte) << (8 * at))
        };
        ring.send(kind::PYTHON_CODE, code, (0..bytes.len().div_ceil(BYTES_PER_WORD)).map(word))?;
    }
    Some(())
}
