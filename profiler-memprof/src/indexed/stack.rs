//! A compact form of frames and stacks, at four bytes per frame.

use std::hash::{Hash, Hasher};

use crate::{Frame, IndexSet};

/// A frame of a [`FrameTable`]. The low bit is the inline flag, and the rest indexes its location.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FrameRef(u32);

impl FrameRef {
    #[inline]
    fn new(location: usize, is_inline: bool) -> Self {
        let index = location << 1 | usize::from(is_inline);
        Self(u32::try_from(index).expect("fewer than 2^31 distinct frames"))
    }

    #[inline]
    pub fn is_inline(self) -> bool {
        self.0 & 1 == 1
    }

    /// A dense index, which is less than [`FrameTable::index_bound`].
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }

    #[inline]
    pub fn location(self) -> u32 {
        self.0 >> 1
    }
}

/// Splits a stack after each non-inlined frame, so that each group is one machine call.
pub fn inline_groups(stack: &[FrameRef]) -> impl Iterator<Item = &[FrameRef]> {
    stack.split_inclusive(|frame| !frame.is_inline())
}

/// Stores each distinct source location once.
#[derive(Clone, Debug, Default)]
pub struct FrameTable {
    /// GUID, line offset and column.
    locations: IndexSet<(u64, u32, u32)>,
}

#[inline]
fn location_of(frame: Frame) -> (u64, u32, u32) {
    (frame.guid, frame.line_offset & Frame::LINE_OFFSET_MASK, frame.column)
}

impl FrameTable {
    #[inline]
    pub fn intern(&mut self, frame: Frame) -> FrameRef {
        FrameRef::new(self.locations.insert_full(location_of(frame)).0, frame.is_inline)
    }

    pub fn find(&self, frame: Frame) -> Option<FrameRef> {
        Some(FrameRef::new(self.locations.get_index_of(&location_of(frame))?, frame.is_inline))
    }

    #[inline]
    pub fn get(&self, frame: FrameRef) -> Frame {
        let (guid, line_offset, column) = self.locations[frame.location() as usize];
        Frame { guid, line_offset, column, is_inline: frame.is_inline() }
    }

    pub fn index_bound(&self) -> usize {
        self.locations.len() * 2
    }
}

/// A stack, leaf first. Like a FullStackId, it compares without regard to inlining.
#[derive(Clone, Debug)]
pub struct Stack(pub Box<[FrameRef]>);

impl Stack {
    /// Marks as inline every frame that is inline in `equal`.
    ///
    /// Longer inline groups put a context in more records, so each build still finds it, and the
    /// outcome does not depend on which stack came first.
    pub fn unite_inlining(&mut self, equal: &Self) {
        for (frame, other) in self.0.iter_mut().zip(&equal.0) {
            frame.0 |= other.0;
        }
    }
}

impl PartialEq for Stack {
    fn eq(&self, other: &Self) -> bool {
        self.0.len() == other.0.len()
            && self.0.iter().zip(&other.0).all(|(a, b)| a.location() == b.location())
    }
}

impl Eq for Stack {}

impl Hash for Stack {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_usize(self.0.len());
        for frame in &self.0 {
            state.write_u32(frame.location());
        }
    }
}
