//! Folds contexts into shorter ones, and pools the access evidence of those that had too little.

use profiler_memprof::MemInfoBlock;
use profiler_memprof::indexed::{Fold, Limits, Profile, Promoted};

use crate::export::mib_for_llvm;
use crate::snapshot::{Capture, Class, ContextStats, Reason, View};

/// `indices` maps each of the view's contexts to its index in `profile`.
pub fn promote(
    profile: &Profile,
    limits: Limits,
    view: &View,
    indices: &[Option<usize>],
) -> Profile {
    let mut recorded = vec![Vec::new(); profile.contexts().len()];
    for (context, index) in view.contexts.iter().zip(indices) {
        if let Some(index) = *index {
            recorded[index].push(context.stats());
        }
    }
    let capture = &view.snapshot.capture;
    let mut promoted = Promoted::new(profile);
    for fold in limits.folds(profile) {
        let sum = fold.sum(profile, &capture.cold_rule.thresholds());
        promoted.add(&fold, &cold_by_evidence(&fold, &recorded, &sum, capture).unwrap_or(sum));
    }
    promoted.to_profile()
}

/// The statistics of a fold, if the pooled evidence of its members proves it cold.
fn cold_by_evidence(
    fold: &Fold,
    recorded: &[Vec<&ContextStats>],
    sum: &MemInfoBlock,
    capture: &Capture,
) -> Option<MemInfoBlock> {
    let mut pool = ContextStats::default();
    for stats in fold.members().iter().flat_map(|&member| &recorded[member]) {
        may_be_pooled(stats, capture).then(|| pool.merge(stats))?;
    }
    // Blocks from indexed files count in the sum, but have no evidence.
    let is_cold = pool.mib.alloc_count == sum.alloc_count && pool.class(capture) == Class::Cold;
    is_cold.then(|| mib_for_llvm(&pool, capture, true))
}

/// True if the context is cold, or is old enough and never seen accessed but has too little
/// evidence.
fn may_be_pooled(stats: &ContextStats, capture: &Capture) -> bool {
    match stats.reason(capture) {
        Reason::Untouched(_) | Reason::FewAccesses(_) => true,
        Reason::TooFewTicks { .. } | Reason::TooFewSamples | Reason::TooFewReadings { .. } => {
            let is_touched = stats.pages.as_ref().is_some_and(|it| it.touched_seconds > 0.0);
            let mean_lifetime_ms = stats.mib.total_lifetime / stats.mib.alloc_count.max(1);
            stats.evidence.ticks == 0
                && !is_touched
                && mean_lifetime_ms >= capture.cold_rule.lifetime_ms
        }
        _ => false,
    }
}
