//! How numbers and a target's text are shown to people.

pub mod palette;
pub mod wording;
