//! One function's allocation sites and call sites, as stored.

use foldhash::HashMap;

use super::Header;
use super::stacks::Stacks;
use super::table::Item;
use crate::error::{Cause, Result};
use crate::indexed::Version;
use crate::wire::Input;
use crate::{MemInfoBlock, hash};

/// Sharing lets n bytes describe about n² frames, so their number is capped. The smallest context
/// takes 44 bytes, which leaves room for stacks that average 700 frames.
const FRAMES_PER_FILE_BYTE: usize = 16;
const FRAMES_IN_ANY_FILE: usize = 1 << 22;

/// What the compiler looks up for one function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// Of its data, in the file.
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
    /// GUIDs, from version 4 on.
    pub callees: Vec<u64>,
}

/// A site's reference to its stack. [`Reader::frames`](super::Reader::frames) follows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StackRef {
    /// Of the reference, in the file.
    pub offset: usize,
    /// The writer's CallStackId in version 2, and an index into the call-stack array after that.
    pub stored: u64,
    /// Computed from the frames.
    pub call_stack_id: u64,
}

pub struct RecordParser<'a> {
    header: &'a Header,
    stacks: &'a Stacks<'a>,
    frame_ids: Vec<u64>,
    /// By stored reference, so that each stack is decoded once.
    call_stack_ids: HashMap<u64, u64>,
    decoded_frames: usize,
    frame_limit: usize,
}

impl<'a> RecordParser<'a> {
    pub fn new(header: &'a Header, stacks: &'a Stacks, file_bytes: usize) -> Self {
        Self {
            header,
            stacks,
            frame_ids: stacks.frames.iter().map(hash::frame_id).collect(),
            call_stack_ids: HashMap::default(),
            decoded_frames: 0,
            frame_limit: file_bytes.saturating_mul(FRAMES_PER_FILE_BYTE).max(FRAMES_IN_ANY_FILE),
        }
    }

    pub fn parse(&mut self, item: &Item) -> Result<Record> {
        let Header { version, schema, .. } = self.header;
        let mut input = item.data.renamed("record");
        let alloc_sites = input.list(version.reference_bytes() + schema.mib_bytes(), |input| {
            Ok(AllocSite { stack: self.read_stack(input)?, mib: schema.read_mib(input)? })
        })?;
        let call_sites = input.list(version.call_site_bytes(), |input| {
            let stack = self.read_stack(input)?;
            let callees =
                if *version == Version::V4 { input.list(8, Input::u64)? } else { Vec::new() };
            Ok(CallSite { stack, callees })
        })?;
        input.finish()?;
        Ok(Record { offset: item.data.offset(), function: item.key, alloc_sites, call_sites })
    }

    fn read_stack(&mut self, input: &mut Input) -> Result<StackRef> {
        let offset = input.offset();
        let stored = match self.header.version {
            Version::V2 => input.u64()?,
            Version::V3 | Version::V4 => input.u32()?.into(),
        };
        let call_stack_id = match self.call_stack_ids.get(&stored) {
            Some(&id) => id,
            None => self.hash_stack(stored, offset)?,
        };
        Ok(StackRef { offset, stored, call_stack_id })
    }

    fn hash_stack(&mut self, stored: u64, offset: usize) -> Result<u64> {
        let stack = self.stacks.decode(stored, offset)?;
        self.decoded_frames += stack.len();
        if self.decoded_frames > self.frame_limit {
            return Err(Cause::TooManyFrames { limit: self.frame_limit }.at(offset));
        }
        let id = hash::call_stack_id_of_words(stack.into_iter().map(|index| self.frame_ids[index]));
        self.call_stack_ids.insert(stored, id);
        Ok(id)
    }
}
