//! Everything between a live process and its snapshot.

mod access;
pub mod allocators;
pub mod arch;
pub mod engine;
pub mod governor;
pub mod heap;
pub mod probes;
pub mod process;
mod unwind;
