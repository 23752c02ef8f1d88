//! One function's allocation sites and call sites, as stored.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::stacks::Stacks;
use super::table::Item;
use super::{Header, Reader};
use crate::error::{Cause, Result};
use crate::indexed::Version;
use crate::wire::Input;
use crate::{MemInfoBlock, hash};

/// Shared tails let n bytes describe about n² frames, so the number of frames is limited. The
/// smallest context takes 44 bytes, so the limit allows stacks that average 700 frames.
const FRAMES_PER_FILE_BYTE: usize = 16;
const FRAMES_IN_ANY_FILE: usize = 1 << 22;

/// What the compiler looks up for one function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// The file offset of the record's data.
    pub offset: usize,
    /// The function's GUID.
    pub function: u64,
    pub alloc_sites: Vec<AllocSite>,
    pub call_sites: Vec<CallSite>,
}

/// A whole context. It may be listed in several records, with the same statistics.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AllocSite {
    pub stack: StackRef,
    pub mib: MemInfoBlock,
}

/// The frames of one machine call on the way to an allocation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallSite {
    pub stack: StackRef,
    /// The callees' GUIDs, from version 4 on.
    pub callees: Vec<u64>,
}

/// A site's reference to its stack. [`Reader::frames`](super::Reader::frames) follows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StackRef {
    /// The file offset of the reference.
    pub offset: usize,
    /// The writer's CallStackId in version 2, and an index into the call-stack array after that.
    pub stored: u64,
    /// Computed from the frames.
    pub call_stack_id: u64,
}

/// A record whose stacks and statistics are not decoded yet.
pub struct StoredRecord<'a> {
    pub alloc_sites: Vec<(StoredRef, Input<'a>)>,
    /// The call sites, with their callees.
    pub call_sites: Vec<(StoredRef, Vec<u64>)>,
}

/// The part of a [`StackRef`] that is in the file.
#[derive(Clone, Copy)]
pub struct StoredRef {
    offset: usize,
    pub stored: u64,
}

impl<'a> StoredRecord<'a> {
    pub fn parse(header: &Header, item: &Item<'a>) -> Result<Self> {
        let (version, mib_bytes) = (header.version, header.schema.mib_bytes());
        let read_stack = |input: &mut Input| {
            let offset = input.offset();
            let stored = match version {
                Version::V2 => input.u64()?,
                Version::V3 | Version::V4 => input.u32()?.into(),
            };
            Ok(StoredRef { offset, stored })
        };
        let mut input = item.data.renamed("record");
        let alloc_sites = input.list(version.reference_bytes() + mib_bytes, |input| {
            Ok((read_stack(input)?, input.split_off("record", mib_bytes)?))
        })?;
        let call_sites = input.list(version.call_site_bytes(), |input| {
            let stack = read_stack(input)?;
            let callees = if version == Version::V4 { input.list(8, Input::u64)? } else { vec![] };
            Ok((stack, callees))
        })?;
        input.finish()?;
        Ok(Self { alloc_sites, call_sites })
    }
}

/// How many more frames a file's stacks may expand to.
pub struct FrameBudget {
    used: usize,
    limit: usize,
}

impl FrameBudget {
    pub fn new(file_bytes: usize) -> Self {
        let limit = file_bytes.saturating_mul(FRAMES_PER_FILE_BYTE).max(FRAMES_IN_ANY_FILE);
        Self { used: 0, limit }
    }

    pub fn decode(&mut self, stacks: &Stacks, stack: StoredRef) -> Result<Vec<usize>> {
        let indices = stacks.decode(stack.stored, stack.offset)?;
        self.used += indices.len();
        if self.used > self.limit {
            return Err(Cause::TooManyFrames { limit: self.limit }.at(stack.offset));
        }
        Ok(indices)
    }
}

pub struct RecordParser<'a> {
    reader: &'a Reader<'a>,
    frame_ids: Vec<u64>,
    /// Keyed by stored reference, so that each stack is decoded once.
    call_stack_ids: HashMap<u64, u64>,
    budget: FrameBudget,
}

impl<'a> RecordParser<'a> {
    pub fn new(reader: &'a Reader) -> Self {
        Self {
            reader,
            frame_ids: reader.stacks.frames.iter().map(hash::frame_id).collect(),
            call_stack_ids: HashMap::default(),
            budget: FrameBudget::new(reader.file_bytes),
        }
    }

    pub fn parse(&mut self, item: &Item) -> Result<Record> {
        let header = &self.reader.header;
        let stored = StoredRecord::parse(header, item)?;
        let (mut alloc_sites, mut call_sites) = (Vec::new(), Vec::new());
        for (stack, mut mib) in stored.alloc_sites {
            let stack = self.hashed(stack)?;
            alloc_sites.push(AllocSite { stack, mib: header.schema.read_mib(&mut mib)? });
        }
        for (stack, callees) in stored.call_sites {
            call_sites.push(CallSite { stack: self.hashed(stack)?, callees });
        }
        Ok(Record { offset: item.data.offset(), function: item.key, alloc_sites, call_sites })
    }

    fn hashed(&mut self, stack: StoredRef) -> Result<StackRef> {
        let call_stack_id = match self.call_stack_ids.entry(stack.stored) {
            Entry::Occupied(entry) => *entry.get(),
            Entry::Vacant(entry) => {
                let indices = self.budget.decode(&self.reader.stacks, stack)?.into_iter();
                *entry.insert(hash::call_stack_id_of_words(indices.map(|it| self.frame_ids[it])))
            }
        };
        Ok(StackRef { offset: stack.offset, stored: stack.stored, call_stack_id })
    }
}
