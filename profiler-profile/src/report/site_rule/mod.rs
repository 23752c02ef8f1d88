//! The one rule that chooses a stack's site, the line that a person would look at.

mod flow;
mod inferred;
mod names;
mod python;

pub use inferred::infer_wrappers;
pub use names::is_standard;
use rustc_hash::FxHashMap;

use crate::snapshot::{MergedContext, View, WrapperNames};
use names::Role;

/// How many frames an allocator's own functions may take below the one that is known by name.
const MAX_ALLOCATOR_FRAMES: usize = 8;

/// One frame of a context's stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StackFrame {
    /// The number of frames below it, inlined or real.
    pub depth: usize,
    /// An index into [`View::places`].
    pub place: usize,
    /// An index into that place's frames.
    pub index: usize,
}

pub struct SiteFinder<'a> {
    view: &'a View<'a>,
    names: &'a WrapperNames,
    /// By place and index.
    roles: FxHashMap<(usize, usize), Role>,
}

impl<'a> SiteFinder<'a> {
    pub fn new(view: &'a View<'a>) -> Self {
        Self { view, names: &view.snapshot.capture.wrappers, roles: FxHashMap::default() }
    }

    /// `None` if the stack is empty.
    pub fn site(&mut self, context: &MergedContext) -> Option<StackFrame> {
        let native = self.native_site(context)?;
        Some(self.python_site(context, native).unwrap_or(native))
    }

    /// The innermost frame that is neither a wrapper nor in a standard library, or the leaf if
    /// there is none.
    fn native_site(&mut self, context: &MergedContext) -> Option<StackFrame> {
        let mut frames = frames(self.view, context);
        let mut skipped = flow::wrapper_frames(self.view, context);
        for frame in frames.clone() {
            match self.role(frame) {
                Role::Exempt => return frames.nth(skipped.min(frame.depth)),
                Role::Allocator => skipped = skipped.max(frame.depth + 1),
                Role::Library if frame.depth == skipped => skipped += 1,
                _ if frame.depth >= skipped + MAX_ALLOCATOR_FRAMES => break,
                _ => {}
            }
        }
        frames.clone().nth(skipped).or_else(|| frames.next())
    }

    fn role(&mut self, StackFrame { place, index, .. }: StackFrame) -> Role {
        let role = || Role::of(self.view, &self.view.places[place], index, self.names);
        *self.roles.entry((place, index)).or_insert_with(role)
    }
}

/// Leaf first.
fn frames(view: &View, context: &MergedContext) -> impl Iterator<Item = StackFrame> + Clone {
    let at = |place: usize| view.places[place].frame_indices().map(move |index| (place, index));
    let frames = view.stack(context).flat_map(at).enumerate();
    frames.map(|(depth, (place, index))| StackFrame { depth, place, index })
}
