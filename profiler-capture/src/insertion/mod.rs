//! Puts the sampler into a running process, without stopping a thread or calling the loader.
//!
//! The process is whole after every single write, so memprofd may die at any of them, and the next
//! one goes on from there. `docs/insertion.md` describes the steps.

mod bootstrap;
mod checks;
mod control;
mod force;
mod functions;
mod image;
mod loader;
mod memory;
mod plan;
mod refusal;
mod slots;
mod steps;

pub(crate) use control::Control;
pub use plan::{Insertion, Verdict};
pub use refusal::Refusal;

/// The path of the sampler's file, as `/proc/PID/maps` gives it.
pub const MAPPED_NAME: &str = "/memfd:memprofd-sampler";
