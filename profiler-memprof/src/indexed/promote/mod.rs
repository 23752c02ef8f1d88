//! Context promotion: deep or rare contexts are folded into shorter ones.
//!
//! ```
//! use profiler_memprof::class::Thresholds;
//! use profiler_memprof::indexed::{Limits, Profile};
//! use profiler_memprof::{Frame, MemInfoBlock};
//!
//! let [make, a, b] = ["make", "a", "b"].map(|name| Frame::new(name, 1, 2, 3, false));
//! let mib = MemInfoBlock { alloc_count: 1, total_size: 16, ..Default::default() };
//! let mut measured = Profile::default();
//! measured.add_context([make, a], &mib);
//! measured.add_context([make, b], &mib);
//!
//! let limits = Limits { max_depth: 1, min_bytes: 0 };
//! let promoted = measured.promote(limits, |fold| fold.sum(&measured, &Thresholds::default()));
//! let folded = promoted.context(0);
//! assert!(folded.is_derived() && folded.mib.total_size == 32);
//! ```

mod folds;

pub use folds::{Fold, Limits};

use super::Profile;
use crate::{Frame, MemInfoBlock};

impl Profile {
    /// Returns a copy in which the members of each fold are replaced by one derived context, with
    /// the statistics that `statistics_of` gives for the fold. No byte counts twice.
    pub fn promote(&self, limits: Limits, statistics_of: impl Fn(&Fold) -> MemInfoBlock) -> Self {
        let folds = limits.folds(self);
        let mut is_folded = vec![false; self.contexts().len()];
        for &member in folds.iter().flat_map(|fold| &fold.members) {
            assert!(!is_folded[member], "a context is folded at most once");
            is_folded[member] = true;
        }

        let mut promoted = Self::default();
        promoted.binary_ids.clone_from(&self.binary_ids);
        promoted.dropped = self.dropped;
        for (context, _) in self.contexts().zip(is_folded).filter(|&(_, is_folded)| !is_folded) {
            promoted.add_context(context.frames(), context.mib);
        }
        for fold in &folds {
            // Every member adds its inline flags, but only the first adds the statistics.
            let mut mib = statistics_of(fold);
            for &member in &fold.members {
                // Truncation may separate an inlined function from its caller.
                let kept = (1..=fold.depth).zip(self.context(member).frames());
                let kept = kept.map(|(depth, frame)| Frame {
                    is_inline: frame.is_inline && depth < fold.depth,
                    ..frame
                });
                promoted.add_context(kept.chain([Frame::FOLDED]), &std::mem::take(&mut mib));
            }
        }
        promoted
    }
}
