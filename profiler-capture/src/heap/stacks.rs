//! Gives each distinct stack a number.

use std::hash::BuildHasher;
use std::sync::Arc;

use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;

use profiler_profile::snapshot::Truncation;

/// Once either limit is reached, a new stack is truncated to its leaf.
const MAX_CONTEXTS: usize = 500_000;
const MAX_TOTAL_FRAMES: usize = 32_000_000;

/// Contexts are numbered from 0 in the order in which they were first seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContextId(pub(super) u32);

impl ContextId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Default)]
pub struct Stacks {
    stacks: Vec<(Arc<[u32]>, Option<Truncation>)>,
    /// Each entry keeps part of its hash, so that the table can grow without reading the stacks.
    ids: HashTable<(ContextId, u32)>,
    total_frames: usize,
}

impl Stacks {
    pub fn intern(&mut self, locations: &[u32], truncation: Option<Truncation>) -> ContextId {
        let spread = |hash: u32| u64::from(hash) << 32 | u64::from(hash);
        let hash = FxBuildHasher.hash_one(locations) as u32;
        let found = self.ids.find(spread(hash), |&(id, its_hash)| {
            let stack = || &self.stacks[id.index()];
            its_hash == hash && stack().1 == truncation && *stack().0 == *locations
        });
        if let Some(&(id, _)) = found {
            return id;
        }
        let is_full = self.stacks.len() >= MAX_CONTEXTS || self.total_frames >= MAX_TOTAL_FRAMES;
        if is_full && locations.len() > 1 {
            return self.intern(&locations[..1], Some(Truncation::TooManyContexts));
        }
        let id = ContextId(self.stacks.len() as u32);
        self.stacks.push((locations.into(), truncation));
        self.total_frames += locations.len();
        self.ids.insert_unique(spread(hash), (id, hash), |&(_, hash)| spread(hash));
        id
    }

    /// Each stack with its truncation, indexed by [`ContextId::index`].
    pub fn all(&self) -> &[(Arc<[u32]>, Option<Truncation>)] {
        &self.stacks
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_truncated_stack_is_not_the_whole_one_with_the_same_frames() {
        let mut stacks = Stacks::default();
        let whole = stacks.intern(&[1, 2], None);
        assert_ne!(stacks.intern(&[1, 2], Some(Truncation::NoUnwindInfo)), whole);
        assert_ne!(stacks.intern(&[2, 1], None), whole);
        assert_eq!(stacks.intern(&[1, 2], None), whole);
    }

    #[test]
    fn past_the_limit_known_stacks_stay_whole_and_new_ones_keep_their_leaf() {
        let mut stacks = Stacks::default();
        for caller in 0..MAX_CONTEXTS as u32 {
            assert_eq!(stacks.intern(&[7, caller], None), ContextId(caller));
        }
        let folded = stacks.intern(&[7, 1, 1], None);
        assert_eq!(stacks.all()[folded.index()], ([7].into(), Some(Truncation::TooManyContexts)));
        assert_eq!(stacks.intern(&[7, 2, 2], None), folded);
        assert_eq!(stacks.intern(&[7, 5], None), ContextId(5));
    }
}
