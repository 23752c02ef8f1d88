//! The library behind the `memprofd` binary. `docs/architecture.md` has its modules in the order of the data.

pub mod commands;
pub mod daemon;
pub mod doctor;
pub mod shim;
pub mod signals;
pub mod top;
pub mod units;
