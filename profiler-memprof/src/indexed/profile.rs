//! Contexts by source frame.

use indexmap::map::MutableKeys;

use super::stack::{FrameRef, FrameTable, Stack};
use crate::{Frame, IndexMap, MemInfoBlock, hash};

/// A symbolized profile in which every FullStackId is listed once and no stack is empty.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    /// The build ids of the profiled binaries. The compiler ignores them.
    pub binary_ids: Vec<Vec<u8>>,
    pub(super) frames: FrameTable,
    contexts: IndexMap<Stack, MemInfoBlock>,
    pub(super) dropped: u64,
}

impl Profile {
    /// Adds statistics to the context of `frames`, leaf first. Line offsets keep their low 16 bits.
    ///
    /// Stacks that differ only in `is_inline` are one context, in which a frame is inline if it is
    /// inline in any of them. If `frames` is empty, the block is [dropped](Self::dropped).
    ///
    /// Returns the context's index, which never changes.
    pub fn add_context(
        &mut self,
        frames: impl IntoIterator<Item = Frame>,
        mib: &MemInfoBlock,
    ) -> Option<usize> {
        // `for_each` walks a flattened iterator several times as fast as `collect` does.
        let mut stack = Vec::new();
        frames.into_iter().for_each(|frame| stack.push(self.frames.intern(frame)));
        let context = self.find_or_insert(Stack(stack.into()));
        self.accumulate(context, mib);
        context
    }

    /// Returns the contexts in the order in which they were first added.
    pub fn contexts(&self) -> impl ExactSizeIterator<Item = Context<'_>> {
        (0..self.contexts.len()).map(|index| self.context(index))
    }

    /// # Panics
    /// If `index` is not one of [`Self::contexts`].
    pub fn context(&self, index: usize) -> Context<'_> {
        let (stack, mib) = self.contexts.get_index(index).expect("the index of a context");
        Context { mib, stack: &stack.0, frames: &self.frames }
    }

    /// # Panics
    /// If `index` is not one of [`Self::contexts`].
    pub fn mib_mut(&mut self, index: usize) -> &mut MemInfoBlock {
        &mut self.contexts[index]
    }

    /// The context of exactly these frames, whatever their inlining.
    pub fn find(&self, frames: impl IntoIterator<Item = Frame>) -> Option<Context<'_>> {
        let known = frames.into_iter().map(|frame| self.frames.find(frame));
        Some(self.context(self.contexts.get_index_of(&Stack(known.collect::<Option<_>>()?))?))
    }

    /// Whether there is no context, so that the compiler would learn nothing.
    pub fn is_empty(&self) -> bool {
        self.contexts.is_empty()
    }

    /// How many MemInfoBlocks were left out for having an empty stack.
    pub fn dropped(&self) -> u64 {
        self.dropped
    }

    /// Returns the context's index, or `None` for a stack that has no function to be listed under.
    pub(super) fn find_or_insert(&mut self, stack: Stack) -> Option<usize> {
        if self.frames.get(*stack.0.first()?).guid == Frame::FOLDED.guid {
            return None;
        }
        Some(match self.contexts.get_full_mut2(&stack) {
            Some((index, known, _)) => {
                known.unite_inlining(&stack);
                index
            }
            None => self.contexts.insert_full(stack, MemInfoBlock::default()).0,
        })
    }

    pub(super) fn accumulate(&mut self, context: Option<usize>, mib: &MemInfoBlock) {
        match context {
            Some(index) => self.contexts[index].merge(mib),
            None => self.dropped += 1,
        }
    }
}

/// One stack of a [`Profile`] with its statistics.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub mib: &'a MemInfoBlock,
    pub(super) stack: &'a [FrameRef],
    frames: &'a FrameTable,
}

impl<'a> Context<'a> {
    /// Leaf first.
    pub fn frames(&self) -> impl ExactSizeIterator<Item = Frame> + use<'a> {
        let frames = self.frames;
        self.stack.iter().map(move |&frame| frames.get(frame))
    }

    /// Whether it was made by folding other contexts. It then ends in [`Frame::FOLDED`].
    pub fn is_derived(&self) -> bool {
        matches!(*self.stack, [_, .., last] if self.frames.get(last) == Frame::FOLDED)
    }

    /// The stack without the final [`Frame::FOLDED`] of a derived context.
    pub(super) fn measured_stack(&self) -> &'a [FrameRef] {
        &self.stack[..self.stack.len() - usize::from(self.is_derived())]
    }

    pub fn full_stack_id(&self) -> u64 {
        hash::full_stack_id(self.frames())
    }
}
