//! The one stored model of a process's heap. Every other output is a function of it.

mod class;
mod coverage;
mod distribution;
mod evidence;
mod file;
mod histograms;
mod history;
mod merge;
mod model;
mod operator_new;
mod origin;
mod records;
mod safeguard;
mod stats;
mod view;

pub use class::{Class, ColdRule, Doubt, MAX_TICK_HZ};
pub use coverage::{Coverage, Source};
pub use distribution::Distribution;
pub use evidence::{Evidence, FULL_RATE};
pub use file::{Body, EXTENSION, FORMAT_VERSION, MAGIC, MAX_NAME_BYTES, ReadError};
pub use histograms::Histograms;
pub use history::{Growth, SizeLifetimeHistogram, Timeline};
pub use merge::Merger;
pub use model::*;
pub use operator_new::{is_operator_new, operator_overloads, operators_new};
pub use origin::{Image, Origin, Recording};
pub use safeguard::Safeguard;
pub use stats::{ContextStats, Uncertainty, scale_mib};
pub use view::{MergedContext, Place, View};
