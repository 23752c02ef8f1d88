//! Context promotion: deep or rare contexts are folded into shorter ones.
//!
//! ```
//! use profiler_memprof::class::Thresholds;
//! use profiler_memprof::indexed::{Limits, Profile, Promoted};
//! use profiler_memprof::{Frame, MemInfoBlock};
//!
//! let [make, a, b] = ["make", "a", "b"].map(|name| Frame::new(name, 1, 2, 3, false));
//! let mib = MemInfoBlock { alloc_count: 1, total_size: 16, ..Default::default() };
//! let mut measured = Profile::default();
//! measured.add_context([make, a], &mib);
//! measured.add_context([make, b], &mib);
//!
//! let mut promoted = Promoted::new(&measured);
//! for fold in (Limits { max_depth: 1, min_bytes: 0 }).folds(&measured) {
//!     promoted.add(&fold, &fold.sum(&measured, &Thresholds::default()));
//! }
//! let found = promoted.find(&[make]).unwrap();
//! assert!(found.is_derived() && found.mib.total_size == 32);
//! ```

mod folds;

pub use folds::{Fold, Limits};

use super::{Context, Profile};
use crate::{Frame, MemInfoBlock};

/// The contexts derived by folding a measured profile, which itself stays unchanged.
pub struct Promoted<'a> {
    measured: &'a Profile,
    /// Indexed by measured context.
    is_folded: Vec<bool>,
    derived: Profile,
}

/// A derived context of one [`Promoted`]. It stays valid while more are added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DerivedId(usize);

impl<'a> Promoted<'a> {
    pub fn new(measured: &'a Profile) -> Self {
        let is_folded = vec![false; measured.contexts().len()];
        Self { measured, is_folded, derived: Profile::default() }
    }

    /// Replaces the members of `fold` with one context that has the statistics `mib`.
    ///
    /// # Panics
    /// If a member was folded before, since it would count twice.
    pub fn add(&mut self, fold: &Fold, mib: &MemInfoBlock) -> DerivedId {
        let mut index = None;
        for &member in fold.members() {
            assert!(!self.is_folded[member], "a context is folded at most once");
            self.is_folded[member] = true;
            let frames = self.measured.context(member).frames().take(fold.depth());
            // Truncation may separate an inlined function from its caller.
            let ended = (1..).zip(frames).map(|(depth, frame)| Frame {
                is_inline: frame.is_inline && depth < fold.depth(),
                ..frame
            });
            let share = if index.is_none() { *mib } else { MemInfoBlock::default() };
            index = self.derived.add_context(ended.chain([Frame::FOLDED]), &share);
        }
        DerivedId(index.expect("a fold has a member"))
    }

    pub fn get(&self, id: DerivedId) -> Context<'_> {
        self.derived.context(id.0)
    }

    /// The measured context of `frames`, or else the longest derived one that they begin with.
    pub fn find(&self, frames: &[Frame]) -> Option<Context<'_>> {
        let derived =
            |depth| self.derived.find(frames[..depth].iter().copied().chain([Frame::FOLDED]));
        (self.measured.find(frames.iter().copied()))
            .or_else(|| (1..=frames.len()).rev().find_map(derived))
    }

    /// The measured contexts that were not folded, then the derived ones. No byte counts twice.
    pub fn contexts(&self) -> impl Iterator<Item = Context<'_>> {
        let measured = self.measured.contexts().zip(&self.is_folded);
        let kept = measured.filter(|&(_, &is_folded)| !is_folded).map(|(context, _)| context);
        kept.chain(self.derived.contexts())
    }

    /// [`Self::contexts`], ready to be written.
    pub fn to_profile(&self) -> Profile {
        let mut profile = Profile::default();
        profile.binary_ids.clone_from(&self.measured.binary_ids);
        profile.dropped = self.measured.dropped;
        for context in self.contexts() {
            profile.add_context(context.frames(), context.mib);
        }
        profile
    }
}
