//! Folds contexts, and pools the evidence of those that had too little of it.

use profiler_memprof::MemInfoBlock;
use profiler_memprof::indexed::{Fold, Limits, Profile, Promoted};

use crate::export::mib_for_llvm;
use crate::snapshot::{Capture, Class, ContextStats, UnknownReason, View};

/// `indices` gives the context in `profile` of each of the view's.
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

/// The pool's statistics, where together its members prove to be cold.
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
    // Blocks from indexed files are in the sum alone, and have no evidence.
    let is_cold = pool.mib.alloc_count == sum.alloc_count && pool.class(capture) == Class::Cold;
    is_cold.then(|| mib_for_llvm(&pool, capture, true))
}

/// Cold, or lacking nothing but evidence: old enough, and never seen accessed.
fn may_be_pooled(stats: &ContextStats, capture: &Capture) -> bool {
    match stats.class(capture) {
        Class::Cold => !stats.is_imported(),
        Class::Unknown(UnknownReason::TooLittleEvidence { .. }) => {
            let mean_lifetime_ms = stats.mib.total_lifetime / stats.mib.alloc_count.max(1);
            stats.evidence.ticks == 0 && mean_lifetime_ms >= capture.cold_rule.lifetime_ms
        }
        _ => false,
    }
}
