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

pub struct Inputs<'a> {
    /// From [`crate::import::find`].
    pub sources: &'a [ProfileFile],
    pub reader: &'a mut Reader,
    /// Receives the strictest cold rule among the recordings, and returns the rule to use.
    pub cold_rule: &'a dyn Fn(ColdRule) -> ColdRule,
}
