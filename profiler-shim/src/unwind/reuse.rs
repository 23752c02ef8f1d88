//! Unwinds only the frames that differ from the last stack's.
//!
//! With each stack, it keeps the words on which the walk depended. A frame that is where it was,
//! with all those words above it unchanged, has the same callers. To compare them is far quicker
//! than to walk, since no load waits for another. No return address is ever changed.

use super::rule::{BP, BX, Kind};
use super::{Cursor, Rule, Walk, cache, stack};
use crate::shared::{MAX_FRAMES, end};
use crate::thread::Thread;

const MAX_CHECKS: usize = 2 * MAX_FRAMES;

/// The bit of [`Frame::needs`] for a frame whose callers cannot be confirmed.
const NEVER: u8 = 4;

#[derive(Clone, Copy)]
struct Frame {
    at: Cursor,
    /// How many of the checks confirm its callers.
    checks: u32,
    /// A bit for each of `rbp` and `rbx` on whose value its callers depend.
    needs: u8,
}

/// All zeros is an empty one.
#[repr(C)]
pub struct LastStack {
    depth: usize,
    /// One of [`end`].
    pub end: u8,
    generation: usize,
    /// The top of the stack that the checks are in.
    stack_top: usize,
    /// From the outermost.
    frames: [Frame; MAX_FRAMES],
    /// Addresses, each with its word.
    checks: [[usize; 2]; MAX_CHECKS],
    /// The frames of the current walk, from the innermost.
    walked: [(Cursor, Rule); MAX_FRAMES],
}

impl LastStack {
    pub fn clear(&mut self) {
        self.depth = 0;
    }

    /// The addresses of the frames, from the one with this index inwards.
    #[inline(always)]
    pub fn frames_from(
        &self,
        index: usize,
    ) -> impl ExactSizeIterator<Item = usize> + DoubleEndedIterator {
        self.frames.get(index..self.depth).unwrap_or_default().iter().map(|it| it.at.pc)
    }

    /// How many frames are outside the one that holds an address of the stack.
    #[inline(always)]
    pub fn frames_outside(&self, address: usize) -> Option<usize> {
        (address != 0).then_some(())?;
        // The search begins with the innermost, since those are the ones that change.
        let frames = self.frames.get(..self.depth)?;
        let holds =
            |(outer, frame): (&Frame, &Frame)| (frame.at.sp..outer.at.sp).contains(&address);
        Some(frames.iter().zip(frames.get(1..)?).rposition(holds)? + 1)
    }

    /// Takes the stack from `start` outwards. Returns how many outer frames are as before.
    #[inline(always)]
    pub fn update(&mut self, thread: &Thread, start: Cursor) -> usize {
        let owner = (cache::generation(), thread.stack.get()[1]);
        if (self.generation, self.stack_top) != owner {
            ((self.generation, self.stack_top), self.depth) = (owner, 0);
        }
        // A frame that can be confirmed is on the thread's own stack.
        let mut candidates = self.depth;
        if self.confirms(&start, &mut candidates) {
            self.depth = candidates;
            return candidates;
        }
        self.walk(thread, start.pc, start.sp, start.bases[BP], start.bases[BX], candidates)
    }

    #[inline(never)]
    fn walk(
        &mut self,
        thread: &Thread,
        pc: usize,
        sp: usize,
        bp: usize,
        bx: usize,
        candidates: usize,
    ) -> usize {
        let mut walk = Walk::new(thread, Cursor { pc, sp, bases: [bp, bx] });
        let (mut count, mut candidates) = (0, if walk.stack.is_own { candidates } else { 0 });
        let kept = loop {
            let Some(place) = self.walked.get_mut(count) else {
                self.end = end::TOO_MANY_FRAMES;
                break 0;
            };
            let rule = walk.rule();
            (*place, count) = ((walk.at, rule), count + 1);
            if let Err(end) = walk.step(rule) {
                self.end = end;
                break 0;
            }
            if self.confirms(&walk.at, &mut candidates) && count + candidates <= MAX_FRAMES {
                break candidates;
            }
        };
        self.keep(kept, count, walk.stack.is_own)
    }

    /// Whether the innermost of the first `candidates` frames is `at`, with all its callers. It
    /// lowers that number past the frames that can no longer be.
    #[inline(always)]
    fn confirms(&self, at: &Cursor, candidates: &mut usize) -> bool {
        let innermost = |count: usize| self.frames.get(count.wrapping_sub(1));
        while innermost(*candidates).is_some_and(|it| it.at.sp < at.sp) {
            *candidates -= 1;
        }
        let Some(old) = innermost(*candidates) else { return false };
        let differs = |register: usize| u8::from(old.at.bases[register] != at.bases[register]);
        let changed = differs(BP) << BP | differs(BX) << BX | NEVER;
        if old.at.sp != at.sp || old.at.pc != at.pc || old.needs & changed != 0 {
            return false;
        }
        // SAFETY: the word is in the thread's own stack, above a frame that is in use.
        let difference = |&[place, word]: &[usize; 2]| unsafe { (place as *const usize).read_unaligned() } ^ word;
        let checks = self.checks.get(..old.checks as usize).unwrap_or_default();
        if checks.iter().fold(0, |all, it| all | difference(it)) == 0 {
            return true;
        }
        let valid = checks.iter().take_while(|it| difference(it) == 0).count();
        while innermost(*candidates).is_some_and(|it| it.checks as usize > valid) {
            *candidates -= 1;
        }
        false
    }

    /// Puts the walked frames inside the first `kept`. Returns how many outer ones are as before.
    #[inline(always)]
    fn keep(&mut self, kept: usize, count: usize, is_own_stack: bool) -> usize {
        let (mut same, mut outer) = (kept, self.frames.get(kept.wrapping_sub(1)).copied());
        let walked = self.walked.get(..count).unwrap_or_default().iter().rev();
        let places = self.frames.iter_mut().enumerate().skip(kept);
        for (&(at, rule), (index, place)) in walked.zip(places) {
            same += usize::from(same == index && index < self.depth && place.at.pc == at.pc);
            let confirmable = match &outer {
                _ if !is_own_stack => None,
                Some(outer) => add_checks(&mut self.checks, at, rule, outer),
                None => {
                    let is_final = rule.kind == Kind::Root || stack::is_top_of_main(at.sp);
                    is_final.then_some(Frame { at, checks: 0, needs: 0 })
                }
            };
            *place = confirmable.unwrap_or(Frame { at, checks: 0, needs: NEVER });
            outer = Some(*place);
        }
        self.depth = kept + count;
        same
    }
}

/// Notes the words that lead from a frame to `outer`.
#[inline(always)]
fn add_checks(all: &mut [[usize; 2]], at: Cursor, rule: Rule, outer: &Frame) -> Option<Frame> {
    if outer.needs & NEVER != 0 || rule.kind == Kind::Signal || rule.kind == Kind::NoCall {
        return None;
    }
    let (mut checks, mut needs) = (outer.checks, 0);
    let mut add = |place: usize, word| {
        *all.get_mut(checks as usize).filter(|_| place >= at.sp)? = [place, word];
        checks += 1;
        Some(())
    };
    add(outer.at.sp - 8, outer.at.pc + 1)?;
    if rule.kind == Kind::StoredAtBp {
        add(at.bases[BP].wrapping_add_signed(rule.offset as isize), outer.at.sp)?;
    }
    for register in [BP, BX] {
        needs |= u8::from(rule.uses(register)) << register;
        if outer.needs & 1 << register != 0 {
            match rule.place_of(register, outer.at.sp, at.bases[BP]) {
                Some(place) => add(place, outer.at.bases[register])?,
                None => needs |= 1 << register,
            }
        }
    }
    Some(Frame { at, checks, needs })
}
