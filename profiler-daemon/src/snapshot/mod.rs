//! The one stored model of a process's heap. Every other output is a function of it.

mod distribution;
mod file;
mod model;
mod operator_new;
mod records;
mod view;

pub use distribution::Distribution;
pub use file::{EXTENSION, FORMAT_VERSION, ReadError};
pub use model::*;
pub use view::{MergedContext, Place, View};
