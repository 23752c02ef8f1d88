//! Keeps the Python frames of a slot's last stack, so that only those that differ are read and sent.

use super::{Interpreter, Own, current};
use crate::python::{Frame, Layout, MAX_FRAMES, UNKNOWN_FRAMES, Walk, generation, mix, split_word};
use crate::thread::Thread;
use crate::unwind::reuse::LastStack;

const HINTS: usize = 256;

#[derive(Clone, Copy)]
struct Entry {
    address: u64,
    /// A hash of its instruction, its kind and the generation of its code.
    state: u64,
    /// 0 if it is not shown.
    word: u64,
    /// How many native frames are outside it.
    outer_natives: u32,
    /// How many entries have a word, from the outermost up to this one.
    words: u32,
}

/// All zeros is an empty one.
#[repr(C)]
pub struct LastFrames {
    depth: usize,
    /// By a frame's address: the depth that it may have.
    hints: [u16; HINTS],
    /// From the outermost. The first may stand for those beyond the limit.
    entries: [Entry; MAX_FRAMES + 1],
    /// The frames of the current walk, from the innermost.
    walked: [Frame; MAX_FRAMES],
}

/// A place in a stack, as the number of native frames and of entries outside it.
#[derive(Clone, Copy)]
pub struct Position {
    natives: usize,
    entries: usize,
}

#[inline(always)]
fn hint_of(address: u64) -> usize {
    (address / 64) as usize % HINTS
}

#[inline(always)]
fn state_of(layout: &Layout, frame: &Frame, checks_code: bool) -> u64 {
    let generation =
        checks_code.then(|| generation(&mut Own, layout, frame.code)).flatten().unwrap_or(0);
    mix(generation, frame.instruction ^ u64::from(frame.kind) << 56)
}

impl LastFrames {
    pub fn clear(&mut self) {
        self.depth = 0;
    }

    #[inline(always)]
    fn all(&self) -> &[Entry] {
        self.entries.get(..self.depth).unwrap_or_default()
    }

    /// Takes the thread's frames, and tells where its stack begins to differ from the last one.
    /// `describe` gets the address and the id of each new frame's code.
    #[inline(always)]
    pub fn update(
        &mut self,
        thread: &Thread,
        native: &LastStack,
        kept_natives: usize,
        describe: impl Fn(&Layout, u64, u64),
    ) -> Position {
        let is_running = |it: &&Interpreter| native.frames_from(0).rev().any(|pc| it.contains(pc));
        let interpreter = current().filter(is_running);
        // SAFETY: a frame is in its code.
        let walk = interpreter.and_then(|it| unsafe { it.walk(thread) });
        // Otherwise the thread has had a stack without the old code, when it made the new one.
        // SAFETY: as above.
        let checks_code = !interpreter.is_some_and(|it| unsafe { it.makes_code_by_malloc() });
        let (kept, count, is_whole) = match interpreter.zip(walk) {
            Some((it, walk)) => self.walk(&it.layout, walk, kept_natives, checks_code),
            None => (0, 0, true),
        };
        let outside =
            |all: &[Entry]| all.get(kept).map_or(usize::MAX, |it| it.outer_natives as usize);
        let natives = kept_natives.min(outside(self.all()));
        self.depth = kept;
        if !is_whole {
            self.push(0, 0, UNKNOWN_FRAMES, 0);
        }
        for index in (0..count).rev() {
            let (Some(&frame), Some(interpreter)) = (self.walked.get(index), interpreter) else {
                break;
            };
            let word = interpreter.word_of(&frame);
            word.inspect(|&it| describe(&interpreter.layout, frame.code, split_word(it).0));
            let outer_natives = native.frames_outside(frame.native_address as usize).unwrap_or(0);
            self.push(
                frame.address,
                state_of(&interpreter.layout, &frame, checks_code),
                word.unwrap_or(0),
                outer_natives as u32,
            );
        }
        Position { natives: natives.min(outside(self.all())), entries: kept }
    }

    /// Gives the number of entries that stay, that of the new frames inside them, and whether those
    /// are all.
    #[inline(always)]
    fn walk(
        &mut self,
        layout: &Layout,
        mut walk: Walk,
        kept_natives: usize,
        checks_code: bool,
    ) -> (usize, usize, bool) {
        let has_place = |it: &Entry| it.outer_natives as usize <= kept_natives;
        let (mut count, mut limit) =
            (0, self.all().iter().rposition(has_place).map_or(0, |it| it + 1));
        while walk.next != 0 {
            let depth = usize::from(self.hints[hint_of(walk.next)]);
            if depth <= limit
                && depth + count <= MAX_FRAMES
                && let Some(entries @ [.., innermost]) = self.entries.get(..depth)
                && innermost.address == walk.next
            {
                match first_change(layout, entries, checks_code) {
                    Some(index) => limit = index,
                    None => return (depth, count, true),
                }
            }
            let Some(place) = self.walked.get_mut(count) else { break };
            let Some(frame) = walk.step(&mut Own, layout) else { break };
            (*place, count) = (frame, count + 1);
        }
        (0, count, walk.next == 0)
    }

    #[inline(always)]
    fn push(&mut self, address: u64, state: u64, word: u64, outer_natives: u32) {
        let (least, words) = self.all().last().map_or((0, 0), |it| (it.outer_natives, it.words));
        let (outer_natives, words) = (outer_natives.max(least), words + u32::from(word != 0));
        if let Some(place) = self.entries.get_mut(self.depth) {
            *place = Entry { address, state, word, outer_natives, words };
            self.depth += 1;
            self.hints[hint_of(address)] = self.depth as u16;
        }
    }

    /// Gives the number of words outside `start`, and the others from the outermost.
    #[inline(always)]
    pub fn words_from<'a>(
        &'a self,
        native: &'a LastStack,
        start: Position,
    ) -> (usize, impl ExactSizeIterator<Item = usize> + 'a) {
        let words = |entries: &[Entry]| entries.last().map_or(0, |it| it.words as usize);
        let (old, new) = self.all().split_at_checked(start.entries).unwrap_or_default();
        let (mut natives, mut new) =
            (native.frames_from(start.natives), new.iter().filter(|it| it.word != 0).peekable());
        let (mut outside, count) = (start.natives, natives.len() + words(self.all()) - words(old));
        let next = move |_| match new.next_if(|it| it.outer_natives as usize <= outside) {
            Some(entry) => entry.word as usize,
            None => {
                outside += 1;
                natives.next().unwrap_or(0)
            }
        };
        (start.natives + words(old), (0..count).map(next))
    }
}

/// The index of the innermost entry that no longer holds. The last one's frame must be live. Each other
/// is read only once a live one has led to it, but by a known address, so no load waits for another.
#[inline(always)]
fn first_change(layout: &Layout, mut entries: &[Entry], checks_code: bool) -> Option<usize> {
    while let [outer @ .., entry] = entries {
        let previous = outer.last().map_or(0, |it| it.address);
        let holds = |it: Frame| {
            (state_of(layout, &it, checks_code) ^ entry.state) | (it.previous ^ previous) == 0
        };
        if !Frame::read(&mut Own, layout, entry.address).is_some_and(holds) {
            return Some(outer.len());
        }
        entries = outer;
    }
    None
}
