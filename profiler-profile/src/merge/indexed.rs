//! Merges profiles into an indexed profile, which the compiler reads.

use anyhow::{Context, Result};
use profiler_memprof::class::{Class, Thresholds};
use profiler_memprof::indexed::{Limits, Profile, Schema};
use profiler_memprof::{Field, MemInfoBlock};

use super::Inputs;
use super::promote::promote;
use super::snapshot::sum_for_llvm;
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
    let sum = sum_for_llvm(Inputs { sources: &others, ..inputs })?;
    let view = View::unsorted(&sum);
    let (mut profile, indices) = export::indexed_profile(&view);

    let mut fields = match sum.origin.lacks_size_range {
        true => Schema::default().fields().collect(),
        false => Field::ALL.to_vec(),
    };
    // By context: the sum of the inputs that knew its class.
    let mut known = Vec::new();
    let mut note = |index: usize, mib: &MemInfoBlock| {
        known.resize(known.len().max(index + 1), MemInfoBlock::default());
        (!export::is_unknown(mib)).then(|| known[index].merge(mib));
    };
    if !indexed.is_empty() {
        profile.contexts().enumerate().for_each(|(index, it)| note(index, it.mib));
    }
    for source in &indexed {
        let file = source.bytes()?;
        let reader = import::add_indexed(&file, &mut profile, &mut note)
            .with_context(|| source.cannot_read())?;
        fields.retain(|&field| reader.header().schema.has(field));
        for part in reader.parts_beyond_contexts() {
            log::warn!("{:?} also has {part}; only its contexts are taken", source.path);
        }
    }
    profile.binary_ids.sort();
    let thresholds = sum.capture.cold_rule.thresholds();
    for (index, known) in
        known.iter().enumerate().filter(|it| thresholds.classify(it.1) == Class::Cold)
    {
        keep_cold(profile.mib_mut(index), known);
    }

    let measured_contexts = profile.contexts().len();
    if let Some(limits) = limits {
        profile = promote(&profile, limits, &view, &indices);
    }
    let dropped = view.contexts.iter().zip(&indices).filter(|(_, index)| index.is_none());
    let dropped_bytes =
        dropped.map(|(it, _)| it.stats().mib.total_size).fold(0, u64::saturating_add);
    Ok(Indexed { profile, fields, dropped_bytes, measured_contexts, thresholds })
}

/// The blocks of the inputs that did not know the class get the mean life and density of the others.
fn keep_cold(all: &mut MemInfoBlock, known: &MemInfoBlock) {
    if all.alloc_count > known.alloc_count {
        let for_all = |total: u64| u128::from(total) * u128::from(all.alloc_count);
        let (count, fit) =
            (u128::from(known.alloc_count), |it| u64::try_from(it).unwrap_or(u64::MAX));
        all.total_lifetime_access_density =
            fit(for_all(known.total_lifetime_access_density) / count);
        all.total_lifetime =
            all.total_lifetime.max(fit(for_all(known.total_lifetime).div_ceil(count)));
    }
}
