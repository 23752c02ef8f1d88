//! Adds up profiles of any kind, with one of them in memory at a time.

mod indexed;
mod promote;
mod raw;
mod snapshot;

pub use indexed::{Indexed, to_indexed};
pub use raw::to_raw;
pub use snapshot::to_snapshot;

use crate::import::{ProfileFile, Reader};
use crate::snapshot::ColdRule;

/// What is to be merged.
pub struct Inputs<'a> {
    /// From [`crate::import::find`].
    pub sources: &'a [ProfileFile],
    pub reader: &'a mut Reader,
    /// Gives the rule to go by, from the strictest of the recordings'.
    pub cold_rule: &'a dyn Fn(ColdRule) -> ColdRule,
}
