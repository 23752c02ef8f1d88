//! What both formats are made of: little-endian words and MemInfoBlocks.

pub mod mib;
mod output;

pub use output::{Output, unrepresentable};
