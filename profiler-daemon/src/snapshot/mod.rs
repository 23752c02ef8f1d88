//! The one stored model of a process's heap. Every other output is a function of it.

mod distribution;
mod model;

pub use distribution::Distribution;
pub use model::*;
