//! What the live tests share.

mod lab;
mod ledger;
pub mod llvm;
mod process;
mod profile;

pub use lab::{Lab, Recording, memprofd};
pub use ledger::Ledger;
pub use process::{Finished, Process, run};
pub use profile::{Context, Profile};
