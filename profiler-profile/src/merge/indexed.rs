//! Merges profiles into an indexed profile, which the compiler reads.

use anyhow::{Context, Result};
use profiler_memprof::Field;
use profiler_memprof::class::Thresholds;
use profiler_memprof::indexed::{Limits, Profile, Schema};

use super::promote::promote;
use super::{Inputs, to_snapshot};
use crate::export;
use crate::import::{self, FileKind, ProfileFile};
use crate::snapshot::View;

pub struct Indexed {
    pub profile: Profile,
    /// The fields that every input has.
    pub fields: Vec<Field>,
    /// The bytes of the contexts that are left out because none of their frames has debug info.
    pub dropped_bytes: u64,
    /// How many contexts there were before any was folded.
    pub measured_contexts: usize,
    pub thresholds: Thresholds,
}

/// Indexed inputs are added directly. Converting them to snapshots would be slower and lose fields.
pub fn to_indexed(inputs: Inputs, limits: Option<Limits>) -> Result<Indexed> {
    let (indexed, others): (Vec<ProfileFile>, Vec<_>) =
        inputs.sources.iter().cloned().partition(|source| source.kind == FileKind::Indexed);
    let sum = to_snapshot(Inputs { sources: &others, ..inputs })?;
    let view = View::new(&sum);
    let (mut profile, indices) = export::indexed_profile(&view);

    let mut fields = match sum.origin.lacks_size_range {
        true => Schema::default().fields().collect(),
        false => Field::ALL.to_vec(),
    };
    for source in &indexed {
        let file = source.bytes()?;
        let reader =
            import::add_indexed(&file, &mut profile).with_context(|| source.cannot_read())?;
        fields.retain(|&field| reader.header().schema.has(field));
        for part in reader.parts_beyond_contexts() {
            log::warn!("{:?} also has {part}; only its contexts are taken", source.path);
        }
    }
    profile.binary_ids.sort();

    let measured_contexts = profile.contexts().len();
    if let Some(limits) = limits {
        profile = promote(&profile, limits, &view, &indices);
    }
    let dropped = view.contexts.iter().zip(&indices).filter(|(_, index)| index.is_none());
    let dropped_bytes =
        dropped.map(|(it, _)| it.stats().mib.total_size).fold(0, u64::saturating_add);
    let thresholds = sum.capture.cold_rule.thresholds();
    Ok(Indexed { profile, fields, dropped_bytes, measured_contexts, thresholds })
}
