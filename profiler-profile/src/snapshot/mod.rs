//! The stored model of a process's heap. Every other output is computed from it.

mod class;
mod coverage;
mod distribution;
mod evidence;
mod file;
mod growth;
mod histograms;
mod history;
mod merge;
mod model;
mod operator_new;
mod provenance;
mod records;
mod safeguard;
mod stats;
mod view;

pub use class::{Class, ColdRule, MAX_TICK_HZ, UnknownReason};
pub use coverage::{Coverage, GapMargins, Source};
pub use distribution::Distribution;
pub use evidence::{Evidence, FULL_RATE};
pub(crate) use file::{Body, MAGIC, MAX_NAME_BYTES};
pub use file::{EXTENSION, ReadError};
pub use growth::Growth;
pub use histograms::Histograms;
pub use history::{SizeLifetimeHistogram, Timeline};
pub use merge::Merger;
pub use model::*;
pub(crate) use operator_new::is_operator_new;
pub use operator_new::{operator_overloads, operators_new};
pub use provenance::{ImageId, Provenance, RecordingId};
pub use safeguard::Safeguard;
pub use stats::{ContextStats, Uncertainty, margin, scale_mib};
pub use view::{MergedContext, Place, View};
