//! Chooses the access densities in MemProf files so that LLVM classifies each context as we do.

use std::hash::Hash;

use profiler_common::mib::MemInfoBlock;
use profiler_memprof::class::Thresholds;
use rustc_hash::FxHashMap;

use crate::snapshot::{Capture, Class, ContextStats, MergedContext, Reason, View};

/// It is too high for cold and too low for hot, and marks a context for a later merge.
const UNKNOWN_DENSITY: f64 = 998.0;

/// Whether memprofd wrote this for a context whose class it did not know.
pub fn is_unknown(mib: &MemInfoBlock) -> bool {
    mib.total_lifetime_access_density
        == mib.alloc_count.saturating_mul(100 * UNKNOWN_DENSITY as u64)
}

/// The MemInfoBlock of each of a view's contexts.
///
/// LLVM cannot tell apart contexts that have the same `identity`, and may keep just one of them. A
/// context is therefore written as cold only if all contexts with its identity are cold.
pub fn mibs_for_llvm<'a, I: Hash + Eq>(
    view: &'a View,
    identity: impl Fn(&'a MergedContext) -> I,
) -> impl Iterator<Item = MemInfoBlock> {
    let capture = &view.snapshot.capture;
    let cold: Vec<bool> = view.contexts.iter().map(|it| it.stats().is_cold(capture)).collect();
    let contexts = || view.contexts.iter().zip(&cold);
    let mut all_cold: FxHashMap<I, bool> =
        contexts().filter(|it| *it.1).map(|(context, _)| (identity(context), true)).collect();
    if !all_cold.is_empty() {
        for (context, _) in contexts().filter(|it| !*it.1) {
            all_cold.entry(identity(context)).and_modify(|cold| *cold = false);
        }
    }
    view.contexts.iter().zip(cold).map(move |(context, is_cold)| {
        let is_cold = is_cold && all_cold[&identity(context)];
        mib_for_llvm(context.stats(), capture, is_cold)
    })
}

/// LLVM has no "unknown" class, and classifies by the mean lifetime access density. We store an
/// upper bound in that field, so that the mean over merged contexts is an upper bound too.
pub fn mib_for_llvm(stats: &ContextStats, capture: &Capture, is_cold: bool) -> MemInfoBlock {
    if stats.is_imported() {
        return stats.mib;
    }
    let llvm = Thresholds::default();
    let hot = f64::from(llvm.hot_density);
    let bound = stats.evidence.density_bound().filter(|_| stats.evidence.unwatched_blocks == 0);
    // A process that was itself short-lived says nothing of the blocks that it kept to its end.
    let outlives_process = stats.live_count.saturating_mul(2) >= stats.mib.alloc_count;
    let is_open = |reason: Reason| {
        reason.class() == Class::Unknown
            || (reason == Reason::ShortLived
                && outlives_process
                && !stats.is_denser_than(capture.cold_rule.density))
    };
    let density = match stats.reason(capture) {
        Reason::FewAccesses(bound) if is_cold => bound,
        // Pages give no count of accesses.
        _ if is_cold => capture.cold_rule.density / 2.0,
        reason if is_open(reason) && 2.0 * capture.cold_rule.density < UNKNOWN_DENSITY => {
            UNKNOWN_DENSITY
        }
        _ if stats.is_denser_than(hot.max(capture.cold_rule.density)) => stats.density(),
        _ => {
            let not_cold = 2.0 * capture.cold_rule.density.max(llvm.cold_density.into());
            let bound = bound.filter(|_| !stats.evidence.is_used_by_kernel());
            bound.unwrap_or(f64::INFINITY).min(hot - 1.0).max(not_cold)
        }
    };
    let hundredths = density * 100.0;
    // Censored lives lower the mean that was measured.
    let life_ms = if is_cold { stats.sure_life_ms() as u64 } else { 0 };
    MemInfoBlock {
        total_lifetime: stats.mib.total_lifetime.max(life_ms.saturating_mul(stats.mib.alloc_count)),
        max_lifetime: stats.mib.max_lifetime.max(life_ms),
        total_lifetime_access_density: (hundredths * stats.mib.alloc_count as f64) as u64,
        min_lifetime_access_density: stats.mib.min_lifetime_access_density.min(hundredths as u64),
        max_lifetime_access_density: stats
            .mib
            .max_lifetime_access_density
            .max(hundredths.ceil() as u64),
        ..stats.mib
    }
}

#[cfg(test)]
mod tests {
    use profiler_common::mib::BlockLife;
    use profiler_memprof::class::Class as LlvmClass;

    use super::*;

    fn random_context(random: &mut fastrand::Rng) -> ContextStats {
        let mut stats = ContextStats::default();
        let (size, hz) = (1 << random.u32(3..30), [0, 1000, 5000][random.usize(..3)]);
        for _ in 0..random.u32(1..20) {
            let dealloc_ms = random.u64(100_000..600_000);
            stats.mib.merge(&MemInfoBlock::of_block(BlockLife {
                size,
                dealloc_ms,
                ..Default::default()
            }));
            stats.evidence.watch(size, dealloc_ms * 1000, hz);
        }
        stats
    }

    fn written(stats: &ContextStats) -> MemInfoBlock {
        let capture = Capture::default();
        mib_for_llvm(stats, &capture, stats.class(&capture) == Class::Cold)
    }

    #[test]
    fn llvm_reaches_our_class_and_no_merge_makes_an_unmeasured_context_cold() {
        let llvm = Thresholds { use_hot_hints: true, ..Thresholds::default() };
        let (mut random, mut cold) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..2000 {
            let stats = random_context(&mut random);
            let is_cold = stats.class(&Capture::default()) == Class::Cold;
            let expected = if is_cold { LlvmClass::Cold } else { LlvmClass::NotCold };
            assert_eq!(llvm.classify(&written(&stats)), expected, "{stats:?}");
            cold += u32::from(is_cold);

            let other = random_context(&mut random);
            let mut merged = written(&stats);
            merged.merge(&written(&other));
            if !other.evidence.is_measured() {
                assert_eq!(llvm.classify(&merged), LlvmClass::NotCold);
            }
        }
        assert!(cold > 100, "only {cold} contexts were cold");
    }
}
