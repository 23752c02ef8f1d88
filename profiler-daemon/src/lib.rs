//! The library behind the `memprofd` binary. Data flows through the modules in one direction:
//!
//! `allocators` → `probes` → `engine` → `unwind` and `access` → `heap` → `snapshot` → `symbolize` → `output` and `report`

pub mod access;
pub mod allocators;
pub mod commands;
pub mod daemon;
pub mod doctor;
pub mod engine;
pub mod governor;
pub mod heap;
pub mod input;
pub mod matching;
pub mod merge;
pub mod output;
pub mod probes;
pub mod process;
pub mod report;
pub mod shim;
pub mod signals;
pub mod snapshot;
pub mod symbolize;
pub mod top;
pub mod units;
pub mod unwind;
