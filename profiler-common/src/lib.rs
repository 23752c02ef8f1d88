//! What two sides of memprofd must agree on, defined once.

#![no_std]

pub mod event;
pub mod mib;
pub mod probe;
pub mod python;
pub mod seccomp;
#[cfg(not(target_arch = "bpf"))]
pub mod shim;
pub mod slot;
