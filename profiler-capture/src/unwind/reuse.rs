//! Keeps a thread's last stack, with the words on which its unwinding depended.
//!
//! A frame that is where it was, with all those words above it unchanged, has the same callers. To
//! compare them is far quicker than to unwind, since no load waits for another.

use super::address_space::CallSite;
use crate::arch::StackCopy;
use crate::arch::unwind::{Bases, Cursor, Rule};

/// The usual size of the frames that differ from those of the last stack.
const LEAF_BYTES: u64 = 768;

#[derive(Clone, Copy)]
struct Frame {
    ip: u64,
    sp: u64,
    /// The registers on which its callers depend.
    bases: Bases,
    /// How many of the checks confirm its callers.
    checks: usize,
}

#[derive(Default)]
pub struct LastStack {
    /// That of the address space when the stack was unwound.
    generation: u64,
    /// From the root, as far as they can be confirmed.
    frames: Vec<Frame>,
    locations: Vec<u32>,
    /// Addresses, each with its word.
    checks: Vec<[u64; 2]>,
    /// How many of the frames the current stack may still share.
    candidates: usize,
    /// How many it has turned out to share.
    shared: usize,
    /// The current stack so far, from the leaf.
    pub(super) walked: Vec<(Cursor, CallSite)>,
}

impl LastStack {
    pub(super) fn begin(&mut self, generation: u64, stack: StackCopy) {
        if std::mem::replace(&mut self.generation, generation) != generation {
            self.frames.clear();
        }
        self.walked.clear();
        (self.candidates, self.shared) = (self.frames.len(), 0);
        // Another CPU has written the copy. These words are fetched together, not one after another.
        let innermost = (0..LEAF_BYTES).step_by(64).map(|offset| stack.base.wrapping_add(offset));
        innermost.chain(self.checks.iter().rev().map(|it| it[0])).for_each(|it| stack.prefetch(it));
    }

    /// Those of the frames of the stack that was unwound last, from the leaf.
    pub fn stack_pointers(&self) -> impl Iterator<Item = u64> {
        let shared = self.frames.iter().take(self.shared).rev().map(|it| it.sp);
        self.walked.iter().map(|it| it.0.sp).chain(shared)
    }

    /// If the last stack has this frame with the same callers, gives their locations from the root.
    #[inline]
    pub(super) fn callers(&mut self, at: &Cursor, stack: StackCopy) -> Option<&[u32]> {
        while self.frames.get(self.candidates.wrapping_sub(1))?.sp < at.sp {
            self.candidates -= 1;
        }
        let old = self.frames[self.candidates - 1];
        (old.sp == at.sp && old.ip == at.ip && at.has(old.bases, stack)).then_some(())?;
        let holds = |&[address, word]: &[u64; 2]| stack.word(address) == Some(word);
        let valid = self.checks[..old.checks].iter().take_while(|it| holds(it)).count();
        if valid == old.checks {
            return Some(&self.locations[..self.candidates]);
        }
        self.candidates = self.frames[..self.candidates].partition_point(|it| it.checks <= valid);
        None
    }

    /// Keeps the walked frames. They end at the root, or at the frame that `callers` has confirmed.
    pub(super) fn keep(&mut self, confirmed: Option<Cursor>, stack: StackCopy) {
        let mut walked = self.walked.iter().rev();
        self.shared = if confirmed.is_some() { self.candidates } else { 0 };
        self.frames.truncate(self.shared);
        self.locations.truncate(self.frames.len());
        let root = || {
            let &(at, site) = walked.next().filter(|it| matches!(it.1.rule, Rule::Root))?;
            self.frames.push(Frame { ip: at.ip, sp: at.sp, bases: Bases::default(), checks: 0 });
            self.locations.push(site.location);
            Some(at)
        };
        let Some(mut caller) = confirmed.or_else(root) else { return };
        let mut outer = self.frames[self.frames.len() - 1];
        self.checks.truncate(outer.checks);
        for &(at, site) in walked {
            let note = |address, word| self.checks.push([address, word]);
            let Some(bases) = site.rule.dependencies(&at, &caller, outer.bases, stack, note) else {
                // The outer frame may be one that a signal has interrupted, which has no call.
                self.frames.pop();
                return;
            };
            (outer, caller) =
                (Frame { ip: at.ip, sp: at.sp, bases, checks: self.checks.len() }, at);
            self.frames.push(outer);
            self.locations.push(site.location);
        }
    }
}
