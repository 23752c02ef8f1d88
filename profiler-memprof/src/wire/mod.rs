//! What both formats are made of: little-endian words and MemInfoBlocks.

mod input;
pub mod mib;
mod output;

pub use input::Input;
pub use output::{Output, unrepresentable};
