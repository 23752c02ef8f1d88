//! Everything in this crate that depends on the instruction set.
//!
//! Each architecture has one submodule, and all of them export the same names.

#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "x86_64")]
pub use x86_64::*;
