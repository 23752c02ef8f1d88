//! Turns the words of Python frames into locations, and puts them among the native ones.

mod calls;
mod codes;
mod lines;
#[cfg(test)]
mod tests;

use std::mem::{replace, take};
use std::sync::Arc;

use indexmap::IndexSet;
use profiler_common::event::PYTHON_BUFFERS;
use profiler_common::python::{FRAME, LAST_INSTRUCTION, UNKNOWN_FRAMES, mix, split_word};
use profiler_profile::snapshot::{Location, Truncation};
use rustc_hash::FxBuildHasher;

use crate::unwind::{AddressSpace, StackCopy};
use codes::Codes;

const UNKNOWN: &str = "(unknown Python frames)";

/// Each location of a snapshot has its own copy of its names. Past this, new frames are unknown.
const MAX_NAME_BYTES: usize = 64 << 20;
const RECENT_WORDS: usize = 1 << 12;

#[derive(PartialEq, Eq, Hash)]
struct Line {
    function: Arc<str>,
    file: Arc<str>,
    first_line: u32,
    line: u32,
}

#[derive(Default)]
pub(super) struct PythonFrames {
    pub codes: Codes,
    /// The offset of a location is [`FRAME`] with an index into these.
    lines: IndexSet<Line, FxBuildHasher>,
    name_bytes: usize,
    /// By the hash of a word: the last such word, and its location.
    recent: Vec<(u64, Option<u32>)>,
    /// The id and the words of the last stack of each of the kernel programs' buffers.
    stacks: Vec<(u64, Vec<u64>)>,
    /// These two only keep their memory.
    native: Vec<u32>,
    words: Vec<u64>,
}

impl PythonFrames {
    /// Takes a word of a stack that the shim has walked. Gives `None` for a frame that is not shown.
    #[inline]
    pub fn location(
        &mut self,
        space: &mut AddressSpace,
        word: u64,
    ) -> Result<Option<u32>, Truncation> {
        if word & FRAME == 0 {
            return space.location(word).map(Some);
        }
        let position = (mix(0, word) >> (u64::BITS - RECENT_WORDS.ilog2())) as usize;
        match self.recent.get(position) {
            Some(&(recent, location)) if recent == word => Ok(location),
            _ => self.learn(space, word, position),
        }
    }

    #[cold]
    fn learn(
        &mut self,
        space: &mut AddressSpace,
        word: u64,
        position: usize,
    ) -> Result<Option<u32>, Truncation> {
        let (id, instruction) = split_word(word);
        let unknown = || Line { function: UNKNOWN.into(), file: "".into(), first_line: 0, line: 0 };
        let mut location = |index: usize| space.location_in_no_file(FRAME | index as u64);
        // The description may still come, so this is not remembered.
        let Some(code) = self.codes.get(id) else {
            return location(self.lines.insert_full(unknown()).0).map(Some);
        };
        let mut found = None;
        if instruction >= code.first_instruction.into() {
            let line = if instruction == LAST_INSTRUCTION {
                0
            } else {
                code.lines.line_of(instruction as u32)
            };
            let (function, file) = (Arc::clone(&code.name), Arc::clone(&code.file));
            let mut line = Line { function, file, first_line: code.first_line, line };
            if !self.lines.contains(&line) {
                self.name_bytes += line.function.len() + line.file.len() + size_of::<Line>();
                line = if self.name_bytes > MAX_NAME_BYTES { unknown() } else { line };
            }
            found = Some(location(self.lines.insert_full(line).0)?);
        }
        self.recent.resize(RECENT_WORDS, (0, None));
        self.recent[position] = (word, found);
        Ok(found)
    }

    pub fn keep_stack(&mut self, id: u64, words: &[u64]) {
        self.stacks.resize_with(PYTHON_BUFFERS as usize, Default::default);
        let (kept_id, kept) = &mut self.stacks[buffer_of(id)];
        *kept_id = id;
        words.clone_into(kept);
    }

    /// Puts each frame of the stack with this id outside the native frame that runs it. `locations` and
    /// `stack_pointers` are those of the native frames, from the innermost.
    pub fn interleave(
        &mut self,
        space: &mut AddressSpace,
        (id, stack): (u64, StackCopy),
        stack_pointers: impl Iterator<Item = u64>,
        locations: &mut Vec<u32>,
    ) -> Result<(), Truncation> {
        let sent = self.stacks.get(buffer_of(id)).filter(|it| it.0 == id);
        let mut words = take(&mut self.words);
        words.clear();
        words.extend(calls::with_native_addresses(
            sent.map_or(&[UNKNOWN_FRAMES], |it| &it.1),
            stack,
        ));
        let native = replace(locations, take(&mut self.native));
        locations.clear();
        let (mut stack_pointers, mut taken, mut outcome) = (stack_pointers.peekable(), 0, Ok(()));
        for frames in words.split_inclusive(|word| word & FRAME == 0) {
            let address = frames.last().copied().filter(|it| it & FRAME == 0);
            let (first, mut is_found) = (taken, false);
            while !is_found && let Some(sp) = stack_pointers.next() {
                let frame = sp..stack_pointers.peek().copied().unwrap_or(u64::MAX);
                (taken, is_found) = (taken + 1, address.is_some_and(|it| frame.contains(&it)));
            }
            taken = if is_found { taken.min(native.len()) } else { native.len() };
            locations.extend(&native[first..taken]);
            for &word in frames.iter().filter(|&word| word & FRAME != 0) {
                match self.location(space, word) {
                    Ok(location) => locations.extend(location),
                    Err(cause) => outcome = Err(cause),
                }
            }
        }
        locations.extend(&native[taken..]);
        (self.words, self.native) = (words, native);
        outcome
    }

    /// Gives the locations of Python frames their names.
    pub fn describe(&self, locations: &mut [Location]) {
        for location in
            locations.iter_mut().filter(|it| it.module.is_none() && it.offset & FRAME != 0)
        {
            if let Some(it) = self.lines.get_index((location.offset & !FRAME) as usize) {
                *location = Location::python(
                    it.function.to_string(),
                    it.file.to_string(),
                    it.line,
                    it.first_line,
                );
            }
        }
    }
}

fn buffer_of(id: u64) -> usize {
    (id % u64::from(PYTHON_BUFFERS)) as usize
}
