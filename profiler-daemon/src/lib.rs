//! The library behind the `memprofd` binary. `docs/architecture.md` has its modules in the order of the data.

pub mod access;
pub mod allocators;
pub mod commands;
pub mod daemon;
pub mod doctor;
pub mod engine;
pub mod governor;
pub mod heap;
pub mod input;
pub mod llvm_frames;
pub mod matching;
pub mod merge;
pub mod os;
pub mod output;
pub mod probes;
pub mod process;
pub mod report;
pub mod shim;
pub mod signals;
pub mod snapshot;
pub mod symbolize;
pub mod terminal;
pub mod top;
pub mod units;
pub mod unwind;
pub mod verify;
