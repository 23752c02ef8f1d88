//! The contexts whose live bytes keep growing.

use super::sites;
use crate::snapshot::{Growth, View};
use crate::terminal::wording::{bytes, duration};

pub struct Suspect {
    /// An index into [`View::contexts`].
    pub context: usize,
    pub site: String,
    pub growth: Growth,
}

/// The fastest first.
pub fn suspects(view: &View) -> Vec<Suspect> {
    let growing = view.contexts.iter().enumerate().filter_map(|(index, context)| {
        let growth = context.stats().growth(&view.snapshot.capture)?;
        Some(Suspect { context: index, site: sites::name(view, context), growth })
    });
    let mut suspects: Vec<_> = growing.collect();
    suspects.sort_by(|a, b| b.growth.bytes_per_second.total_cmp(&a.growth.bytes_per_second));
    suspects
}

impl Suspect {
    pub(super) fn rate(&self) -> String {
        let Growth { bytes_per_second, age_seconds, unconfirmed_seconds } = self.growth;
        let (rate, age) = (bytes(bytes_per_second as u64), duration(age_seconds * 1e6));
        match unconfirmed_seconds > 0.0 {
            true => format!(
                "{rate} a second for {age}, until a gap {} ago",
                duration(unconfirmed_seconds * 1e6)
            ),
            false => format!("{rate} a second for {age}"),
        }
    }
}
