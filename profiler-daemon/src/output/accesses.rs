//! What the MemProf files say of accesses.

use profiler_common::mib::MemInfoBlock;

use crate::snapshot::ContextStats;

/// Ten accesses per byte per second, in LLVM's hundredths. Cold is below 0.05 and hot above 1000.
const UNMEASURED_DENSITY: u64 = 10 * 100;

/// A context's MemInfoBlock as LLVM is to read it.
///
/// LLVM has no word for "not measured", and takes a long life with no access for cold. Every block
/// therefore gets the same middling density, which any merge of such contexts keeps as its mean.
pub fn mib_for_llvm(stats: &ContextStats) -> MemInfoBlock {
    MemInfoBlock {
        total_lifetime_access_density: stats.mib.alloc_count.saturating_mul(UNMEASURED_DENSITY),
        min_lifetime_access_density: UNMEASURED_DENSITY,
        max_lifetime_access_density: UNMEASURED_DENSITY,
        ..stats.mib
    }
}

#[cfg(test)]
mod tests {
    use profiler_memprof::class::{Class, Thresholds};

    use super::*;

    #[test]
    fn an_unmeasured_context_is_neither_cold_nor_hot_at_any_count() {
        let thresholds = Thresholds { use_hot_hints: true, ..Thresholds::default() };
        for alloc_count in [1, 1000, 1 << 32, 1 << 44] {
            let total_lifetime = alloc_count * 300_000;
            let mib = MemInfoBlock { alloc_count, total_lifetime, ..MemInfoBlock::default() };
            assert_eq!(thresholds.classify(&mib), Class::Cold);

            let written = mib_for_llvm(&ContextStats { mib, ..ContextStats::default() });
            assert_eq!(thresholds.classify(&written), Class::NotCold);
        }
    }
}
