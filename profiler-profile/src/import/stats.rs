//! Converts the statistics of a context in one of LLVM's files.

use profiler_memprof::MemInfoBlock;

use crate::snapshot::{ContextStats, Evidence, Uncertainty};

pub fn imported(mib: &MemInfoBlock, histogram: &[u64], has_accesses: bool) -> ContextStats {
    // A density without any accesses is an upper bound, which our own exported files contain.
    let is_counted =
        has_accesses && (mib.total_access_count > 0 || mib.total_lifetime_access_density == 0);
    let mut stats = ContextStats {
        mib: *mib,
        total_lifetime_us: mib.total_lifetime.saturating_mul(1000),
        evidence: Evidence { unwatched_blocks: mib.alloc_count, ..Evidence::default() },
        uncertainty: Some(Box::new(Uncertainty {
            imported_count: mib.alloc_count,
            uncounted_count: if is_counted { 0 } else { mib.alloc_count },
            ..Uncertainty::default()
        })),
        ..ContextStats::default()
    };
    let counters = (0..).zip(histogram.iter().copied());
    stats.histograms.fine = counters.filter(|&(_, count)| count > 0).collect();
    stats
}
