//! The library behind the `memprofd` binary. `docs/architecture.md` has its modules in the order of the data.

pub mod commands;
pub mod daemon;
mod doctor;
mod own_labels;
pub mod shim;
mod signals;
mod sink;
mod top;
mod units;
