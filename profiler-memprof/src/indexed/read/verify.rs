//! Checks an indexed file, record by record.

use std::collections::hash_map::Entry;
use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::fast::RandomState;

use super::{Reader, Record, StackRef};
use crate::indexed::{Profile, Schema};
use crate::verify::{Fault, Ids, Sound, impossibility, wrong_hash};
use crate::{Field, Frame, hash};

/// Checks the structure, each site's ids and statistics, and that the records agree.
pub fn verify(file: &[u8]) -> Result<Sound, Fault> {
    let reader = Reader::new(file)?;
    let mut checker = Checker::new(&reader);
    for (number, (item, record)) in (1..).zip(reader.records.iter().zip(reader.records())) {
        let checked = record.map_err(|error| (error.offset, error.cause.to_string()));
        if let Err((offset, problem)) = checked.and_then(|record| checker.check(&record)) {
            return Err(Fault::Record { number, function: Some(item.key), offset, problem });
        }
    }

    let mut profile = Profile::default();
    reader.merge_into(&mut profile)?;
    let (header, contexts) = (reader.header(), profile.contexts().len());
    let (stated, found) = (header.summary.map_or(0, |it| it.contexts), contexts as u64);
    // A writer may leave the summary empty.
    if stated != 0 && stated != found {
        return Err(Fault::Summary { stated, found });
    }
    let (container, version) = (header.container as u8, header.version as u8);
    Ok(Sound {
        format: format!("indexed MemProf {version} in container {container}"),
        records: reader.records.len(),
        contexts,
        ids: checker.ids(),
        cautions: checker.cautions(),
    })
}

/// The position of a fault, and its description.
type Problem = (usize, String);

struct Checker<'a> {
    reader: &'a Reader<'a>,
    /// Whether the writer of version 2 makes its keys as LLVM 22 does.
    hashes_frames: bool,
    hashes_stacks: bool,
    /// The sorted GUIDs of each stack that has been checked, by its stored reference.
    functions: HashMap<u64, Box<[u64]>>,
    /// For each CallStackId, the first function that lists the stack and a digest of that listing.
    listings: HashMap<u64, (u64, u64)>,
    hasher: RandomState,
    repeated_contexts: usize,
}

impl<'a> Checker<'a> {
    fn new(reader: &'a Reader<'a>) -> Self {
        let stacks = &reader.stacks;
        let mut frames = stacks.frame_keys();
        let mut keys = stacks.stack_keys();
        Self {
            reader,
            hashes_frames: frames.any(|(key, frame)| key == hash::frame_id(frame)),
            hashes_stacks: keys.any(|key| key == hash::blake3_word(stacks.frame_ids(key))),
            functions: HashMap::default(),
            listings: HashMap::default(),
            hasher: RandomState::default(),
            repeated_contexts: 0,
        }
    }

    fn check(&mut self, record: &Record) -> Result<(), Problem> {
        let calls = record.call_sites.iter().map(|site| &site.stack);
        for stack in record.alloc_sites.iter().map(|site| &site.stack).chain(calls) {
            self.check_stack(stack, record.function).map_err(|problem| (stack.offset, problem))?;
        }

        let mut sites = Vec::with_capacity(record.alloc_sites.len());
        for site in &record.alloc_sites {
            if let Some(problem) = impossibility(&site.mib) {
                return Err((site.stack.offset, problem));
            }
            let values: Vec<_> = Field::ALL.iter().map(|&field| site.mib.get(field)).collect();
            sites.push((site.stack.call_stack_id, self.hasher.hash_one(values), site.stack.offset));
        }
        sites.sort_unstable();
        // `llvm-profdata` repeats a site where a function is inlined into itself.
        sites.dedup_by_key(|&mut (stack, values, _)| (stack, values));
        for alike in sites.chunk_by(|a, b| a.0 == b.0) {
            let (stack, _, offset) = alike[0];
            let digest = alike.iter().fold(0, |digest, site| digest ^ site.1);
            match self.listings.entry(stack) {
                Entry::Vacant(entry) => {
                    entry.insert((record.function, digest));
                    self.repeated_contexts += usize::from(alike.len() > 1);
                }
                Entry::Occupied(entry) if entry.get().1 == digest => {}
                Entry::Occupied(entry) => {
                    let other = entry.get().0;
                    let problem = format!(
                        "stack {stack:#018x} has other statistics under function {other:#018x}"
                    );
                    return Err((offset, problem));
                }
            }
        }
        Ok(())
    }

    fn check_stack(&mut self, stack: &StackRef, function: u64) -> Result<(), String> {
        if !self.functions.contains_key(&stack.stored) {
            let frames = self.reader.frames(stack).map_err(|error| error.cause.to_string())?;
            self.wrong_id(stack.stored, &frames).map_or(Ok(()), Err)?;
            let mut guids: Box<[u64]> = frames.iter().map(|frame| frame.guid).collect();
            guids.sort_unstable();
            self.functions.insert(stack.stored, guids);
        }
        match &self.functions[&stack.stored][..] {
            [] => Err("a stack is empty".into()),
            guids if guids.binary_search(&function).is_err() => {
                Err("it lists a stack that its function is not in".into())
            }
            _ => Ok(()),
        }
    }

    fn wrong_id(&self, stored: u64, frames: &[Frame]) -> Option<String> {
        let frame_ids = self.reader.stacks.frame_ids(stored);
        if self.hashes_stacks
            && let Some(problem) = wrong_hash("CallStackId", stored, hash::blake3_word(frame_ids))
        {
            return Some(problem);
        }
        let keys = frame_ids.as_chunks().0.iter().copied().map(u64::from_le_bytes);
        let mut keyed = keys.zip(frames).filter(|_| self.hashes_frames);
        keyed.find_map(|(key, frame)| wrong_hash("FrameId", key, hash::frame_id(frame)))
    }

    fn ids(&self) -> Ids {
        match (self.hashes_stacks, self.hashes_frames) {
            (true, true) => Ids::Hashes,
            (true, false) => Ids::HashesOfOpaqueFrames,
            _ if self.reader.stacks.stack_keys().next().is_none() => Ids::Positions,
            _ => Ids::Opaque,
        }
    }

    fn cautions(&self) -> Vec<String> {
        let (stored, needed) = (&self.reader.header().schema, Schema::default());
        let absent = needed.fields().filter(|&field| !stored.has(field));
        let mut cautions: Vec<_> = absent
            .map(|field| format!("the schema lacks {}, which clang takes for 0", field.name()))
            .collect();
        if self.repeated_contexts > 0 {
            cautions.push(format!(
                "{} contexts are listed more than once in a record, and clang does not add them up",
                self.repeated_contexts
            ));
        }
        if self.reader.stacks.frames.iter().any(|it| it.line_offset > Frame::LINE_OFFSET_MASK) {
            cautions.push("some line offsets have more than 16 bits, and never match".into());
        }
        cautions
    }
}
