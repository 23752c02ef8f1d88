//! The contexts of one address space, by program counter.

use indexmap::map::raw_entry_v1::{RawEntryApiV1, RawEntryMut};

use crate::{IndexMap, IndexSet, MemInfoBlock, hash};

/// The executable `PT_LOAD` segment of one loaded file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Segment {
    /// Load bias plus `p_vaddr`. Not the page-rounded start of the mapping.
    pub start: u64,
    /// `start` plus `p_memsz`.
    pub end: u64,
    /// The load bias.
    pub offset: u64,
    /// At most 32 bytes. LLVM wants the profiled binary's id on exactly one segment.
    pub build_id: Vec<u8>,
}

/// A raw profile in which every stack is listed once and none is empty.
#[derive(Clone, Debug, Default)]
pub struct RawProfile {
    pub segments: Vec<Segment>,
    pub(super) pcs: IndexSet<u64>,
    /// Keyed by indices into `pcs`, which halves the memory of deep stacks.
    contexts: IndexMap<Box<[u32]>, Statistics>,
    pub(super) dropped: u64,
    spare_stack: Vec<u32>,
}

#[derive(Clone, Debug, Default)]
struct Statistics {
    mib: MemInfoBlock,
    histogram: Vec<u64>,
}

impl RawProfile {
    pub fn new(segments: Vec<Segment>) -> Self {
        Self { segments, ..Self::default() }
    }

    /// Adds statistics to the context of `pcs`: return addresses minus one, leaf first.
    ///
    /// Without a PC, the block and its histogram are [dropped](Self::dropped).
    pub fn add_context(
        &mut self,
        pcs: impl IntoIterator<Item = u64>,
        mib: &MemInfoBlock,
        histogram: &[u64],
    ) {
        let context = self.find_or_insert(pcs);
        self.accumulate(context, mib, histogram);
    }

    /// As [`Self::add_context`], for a stack of numbers from [`Self::intern`]. Stacks that share
    /// their PCs are added several times as fast this way.
    ///
    /// # Panics
    /// Later, if a number is not from this profile.
    pub fn add_interned(&mut self, stack: &[u32], mib: &MemInfoBlock, histogram: &[u64]) {
        let context = self.index_of(stack);
        self.accumulate(context, mib, histogram);
    }

    /// Returns the contexts in the order in which they were first added.
    pub fn contexts(&self) -> impl ExactSizeIterator<Item = Context<'_>> {
        self.contexts.iter().map(|(stack, Statistics { mib, histogram })| Context {
            mib,
            histogram,
            stack,
            pcs: &self.pcs,
        })
    }

    /// How many MemInfoBlocks were left out for having an empty stack.
    pub fn dropped(&self) -> u64 {
        self.dropped
    }

    /// The index of a context, or `None` for the empty stack.
    pub(super) fn find_or_insert(&mut self, pcs: impl IntoIterator<Item = u64>) -> Option<usize> {
        let mut stack = std::mem::take(&mut self.spare_stack);
        stack.clear();
        pcs.into_iter().for_each(|pc| stack.push(self.intern(pc)));
        let index = self.index_of(&stack);
        self.spare_stack = stack;
        index
    }

    /// The number that stands for a PC in this profile.
    #[inline]
    pub fn intern(&mut self, pc: u64) -> u32 {
        let index = self.pcs.get_index_of(&pc).unwrap_or_else(|| self.pcs.insert_full(pc).0);
        u32::try_from(index).expect("fewer than 2^32 distinct PCs")
    }

    /// Like [`Self::find_or_insert`], for PCs that are interned.
    pub(super) fn index_of(&mut self, stack: &[u32]) -> Option<usize> {
        (!stack.is_empty()).then(|| match self.contexts.raw_entry_mut_v1().from_key(stack) {
            RawEntryMut::Occupied(entry) => entry.index(),
            RawEntryMut::Vacant(entry) => {
                let index = entry.index();
                entry.insert(stack.into(), Statistics::default());
                index
            }
        })
    }

    pub(super) fn accumulate(
        &mut self,
        context: Option<usize>,
        mib: &MemInfoBlock,
        histogram: &[u64],
    ) {
        let Some(index) = context else {
            self.dropped += 1;
            return;
        };
        let sum = &mut self.contexts[index];
        sum.mib.merge(mib);
        sum.histogram.resize(sum.histogram.len().max(histogram.len()), 0);
        for (sum, &count) in sum.histogram.iter_mut().zip(histogram) {
            *sum = sum.saturating_add(count);
        }
    }
}

/// One stack of a [`RawProfile`] with its statistics.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub mib: &'a MemInfoBlock,
    /// Accesses to each 8 bytes of the blocks; empty when not measured.
    pub histogram: &'a [u64],
    pub(super) stack: &'a [u32],
    pcs: &'a IndexSet<u64>,
}

impl<'a> Context<'a> {
    /// Leaf first.
    pub fn pcs(&self) -> impl ExactSizeIterator<Item = u64> + use<'a> {
        let pcs = self.pcs.as_slice();
        self.stack.iter().map(move |&index| pcs[index as usize])
    }

    /// The CallStackId with each PC standing for a FrameId.
    pub fn call_stack_id(&self) -> u64 {
        hash::call_stack_id_of_words(self.pcs())
    }
}
