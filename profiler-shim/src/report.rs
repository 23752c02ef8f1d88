//! Tells the reader of each sample and of its end: through a ring where there is one, and otherwise
//! by the USDT probes. `record` has no probes, so what its ring does not take is counted as lost.

use core::iter::empty;

use crate::samples::{self, Sample};
use crate::shared::ring::kind;

use crate::{interpreter, markers, recording};

pub fn is_watched() -> bool {
    recording::is_on() || markers::is_watched()
}

/// Whether [`alloc`] has use for a stack.
pub fn wants_stack() -> bool {
    recording::with_sample_ring(|_, _| Some(())).is_some()
}

pub fn alloc(address: usize, size: u64, weight: u64, stack: Sample) {
    let sent = recording::with_sample_ring(|ring, _| {
        let (end, frames) = samples::stack(stack)?;
        if let Some(interpreter) = interpreter::current() {
            let describe =
                |(at, id)| recording::python::describe(ring, &interpreter.layout, at, id);
            samples::python_code(stack).try_for_each(describe)?;
        }
        ring.send(kind::SAMPLE, [address as u64, size, weight, end], frames)
    });
    if sent.is_none() {
        recording::count_loss(|control| &control.lost_allocations);
        markers::alloc(address, size, weight);
        recording::note_trap();
    }
}

pub fn free(address: usize) {
    let sent =
        recording::with_sample_ring(|ring, _| ring.send(kind::FREE, [address as u64, 0], empty()));
    if sent.is_none() {
        recording::count_loss(|control| &control.lost_frees);
        markers::free(address);
    }
}

pub fn begin_resize(address: usize) {
    let sent = recording::with_sample_ring(|ring, thread| {
        ring.send(kind::RESIZE, [address as u64, thread], empty())
    });
    if sent.is_none() {
        recording::count_loss(|control| &control.lost_frees);
        markers::resize(address);
    }
}

pub fn end_resize(old: usize, new: usize, size: u64) {
    let sent = recording::with_sample_ring(|ring, thread| {
        ring.send(kind::ALLOCATION, recording::bare(new, size, old, thread), empty())
    });
    if sent.is_none() {
        recording::count_loss(|control| &control.lost_frees);
        markers::resized(old, new, size);
    }
}

/// Any sampled block may have been freed.
pub fn unreported_frees() {
    markers::unreported_frees();
    if recording::is_on() {
        recording::notice(kind::UNREPORTED_FREES);
    }
}
