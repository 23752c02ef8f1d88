//! Reads the [rings](profiler_common::shim::ring) in which the shim sends its calls or samples.

pub mod clock;
mod decoder;
mod memory;
mod offline;
mod stacks;

pub use decoder::{Consumer, Decoder, Pause, Request};
pub use memory::SharedRing;
pub use offline::snapshot_of_ring;
