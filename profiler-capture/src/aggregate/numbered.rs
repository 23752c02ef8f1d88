//! The stacks that the shim has unwound. Later hits name them by their numbers.

use profiler_common::shim::end;
use profiler_profile::snapshot::Truncation;

use crate::event::NumberedStack;
use crate::heap::ContextId;

/// A frame that is not shown has no location.
type Located = Result<Option<u32>, Truncation>;

#[derive(Default)]
pub(super) struct NumberedStacks {
    /// The locations of each slot's last stack, from the outermost.
    slots: Vec<Vec<Located>>,
    /// By number: the context, and whether an allocator's library has made the call.
    contexts: Vec<(ContextId, bool)>,
}

impl NumberedStacks {
    /// Fills `locations` from the innermost frame, and returns the reason if the stack is truncated.
    pub fn locate(
        &mut self,
        stack: &NumberedStack,
        locate: impl FnMut(u64) -> Located,
        locations: &mut Vec<u32>,
    ) -> Option<Truncation> {
        self.slots.resize_with(self.slots.len().max(usize::from(stack.slot) + 1), Vec::new);
        let slot = &mut self.slots[usize::from(stack.slot)];
        slot.truncate(stack.kept);
        slot.extend(stack.frames.iter().copied().map(locate));
        collect(slot.iter().rev().copied(), stack.end, locations)
    }

    /// The numbers count up, and may start over.
    pub fn set(&mut self, number: u32, context: ContextId, is_library_call: bool) {
        self.contexts.truncate(number as usize);
        self.contexts.push((context, is_library_call));
    }

    #[inline]
    pub fn get(&self, number: u64) -> Option<(ContextId, bool)> {
        self.contexts.get(number as usize).copied()
    }
}

/// Takes frames from the innermost, up to the first that is in no known code.
pub(super) fn collect(
    mut frames: impl Iterator<Item = Located>,
    end: u8,
    locations: &mut Vec<u32>,
) -> Option<Truncation> {
    locations.clear();
    frames.try_for_each(|frame| frame.map(|it| locations.extend(it))).err().or(match end {
        end::ROOT => None,
        end::TOO_MANY_FRAMES => Some(Truncation::TooManyFrames),
        end::NO_ROOM => Some(Truncation::RingFull),
        _ => Some(Truncation::NoUnwindInfo),
    })
}
