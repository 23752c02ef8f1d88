//! Makes a ring for a reader that has attached to the probes, and has asked for one.
//!
//! A trap costs far more than a record. Still, a process with few samples is spared the ring.

use core::sync::atomic::Ordering::{Relaxed, Release};

use crate::shared::ring::{CONTROL_BYTES, Control, SAMPLE_RING_BYTES, SAMPLE_RING_NAME, VERSION};
use crate::sys::{self, Descriptor};

const BYTES: usize = CONTROL_BYTES + SAMPLE_RING_BYTES;

/// Returns the address and the size of the ring's memory. It is closed until a reader opens it.
pub fn make_ring() -> Option<(usize, usize)> {
    const RLIMIT_FSIZE: usize = 1;
    const CLOEXEC_AND_SEALING: usize = 3;
    const F_ADD_SEALS: usize = 1033;
    const SEAL_SHRINK_GROW_AND_SEAL: usize = 7;
    let mut limit = [0usize; 2];
    // SAFETY: the pointers are valid, the descriptor is new, and the mapping holds only atomics.
    unsafe {
        // To pass this limit would raise a signal.
        sys::call(sys::GETRLIMIT, [RLIMIT_FSIZE, &raw mut limit as usize])
            .filter(|_| limit[0] >= BYTES)?;
        let name = SAMPLE_RING_NAME.as_ptr() as usize;
        let file = Descriptor(sys::call(sys::MEMFD_CREATE, [name, CLOEXEC_AND_SEALING])?);
        sys::call(sys::FTRUNCATE, [file.0, BYTES])?;
        sys::call(sys::FCNTL, [file.0, F_ADD_SEALS, SEAL_SHRINK_GROW_AND_SEAL])?;
        let address = sys::map_shared(file.0, BYTES)?;
        let settings = &(*(address as *const Control)).settings.0;
        settings.is_closed.store(1, Relaxed);
        settings.sample_bytes.store(u64::MAX, Relaxed);
        settings.version.store(VERSION, Release);
        Some((address, BYTES))
    }
}
