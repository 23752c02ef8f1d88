//! The one stored model of a process's heap. Every other output is a function of it.

mod class;
mod distribution;
mod evidence;
mod file;
mod histograms;
mod model;
mod operator_new;
mod records;
mod view;

pub use class::{Class, ColdRule, Doubt, MAX_TICK_HZ};
pub use distribution::Distribution;
pub use evidence::{Evidence, FULL_RATE};
pub use file::{EXTENSION, FORMAT_VERSION, ReadError};
pub use histograms::Histograms;
pub use model::*;
pub use view::{MergedContext, Place, View};
