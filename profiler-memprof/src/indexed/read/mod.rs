//! The indexed reader.

mod container;
mod contexts;
mod records;
mod stacks;
mod table;
mod verify;

pub use self::records::{AllocSite, CallSite, Record, StackRef};
use self::records::{RecordParser, StoredRecord};
use self::stacks::Stacks;
use self::table::Item;
pub use self::verify::verify;
use super::{Container, Profile, Schema, Summary, Version};
use crate::Frame;
use crate::error::{Cause, Result};
use crate::wire::Input;

/// Reads the contexts of a file, each once however many records list it.
pub fn read(file: &[u8]) -> Result<Profile> {
    let mut profile = Profile::default();
    Reader::new(file)?.merge_into(&mut profile)?;
    Ok(profile)
}

/// What a file says about itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    pub container: Container,
    pub version: Version,
    pub schema: Schema,
    /// Present from version 4 on.
    pub summary: Option<Summary>,
    pub binary_ids: Vec<Vec<u8>>,
}

/// A file as it was written. Records and stacks are decoded on demand.
pub struct Reader<'a> {
    header: Header,
    file_bytes: usize,
    stacks: Stacks<'a>,
    records: Vec<Item<'a>>,
    has_counters: bool,
    has_data_accesses: bool,
}

impl<'a> Reader<'a> {
    /// Checks the headers, the frames and the hash tables.
    pub fn new(bytes: &'a [u8]) -> Result<Self> {
        let file = Input::new("indexed header", bytes);
        let container::Parts { container, binary_ids, has_counters, memprof: mut input } =
            container::read(file)?;
        let version = read_version(&mut input)?;
        let (schema, stacks, records);
        let (mut summary, mut has_data_accesses) = (None, false);
        if version == Version::V2 {
            let record_table = input.pointer("record table", file)?;
            let mut table_at = |part| Ok((input.pointer(part, file)?, input.pointer(part, file)?));
            let (frame_table, stack_table) =
                (table_at("frame table")?, table_at("call-stack table")?);
            schema = Schema::read(&mut input)?;
            records = table::read(input.renamed("record table"), record_table, true)?;
            stacks = Stacks::hashed(
                table::read(frame_table.0, frame_table.1, true)?,
                table::read(stack_table.0, stack_table.1, false)?,
            )?;
        } else {
            let stack_array = input.pointer("call-stack array", file)?;
            let record_payload = input.pointer("record table", file)?;
            let record_table = input.pointer("record table", file)?;
            if version == Version::V4 {
                has_data_accesses = input.u64()? != 0;
                summary = Some(Summary::read(&mut input)?);
            }
            schema = Schema::read(&mut input)?;
            records = table::read(record_payload, record_table, true)?;
            let frame_array = input.renamed("frame array").up_to(stack_array)?;
            stacks = Stacks::linear(frame_array, stack_array.up_to(record_payload)?)?;
        }
        let header = Header { container, version, schema, summary, binary_ids };
        Ok(Self {
            header,
            file_bytes: bytes.len(),
            stacks,
            records,
            has_counters,
            has_data_accesses,
        })
    }

    pub fn header(&self) -> &Header {
        &self.header
    }

    /// The records in file order, with the CallStackId of every site computed from its frames.
    /// The caller should stop at the first error.
    pub fn records(&self) -> impl Iterator<Item = Result<Record>> {
        let mut parser = RecordParser::new(self);
        self.records.iter().map(move |item| parser.parse(item))
    }

    /// The frames of a site from [`Self::records`], leaf first and exactly as stored.
    pub fn frames(&self, stack: &StackRef) -> Result<Vec<Frame>> {
        let indices = self.stacks.decode(stack.stored, stack.offset)?;
        Ok(indices.into_iter().map(|index| self.stacks.frames[index]).collect())
    }

    /// Lists the data in the file that a [`Profile`] cannot hold.
    pub fn parts_beyond_contexts(&self) -> Vec<&'static str> {
        let records =
            self.records.iter().filter_map(|it| StoredRecord::parse(&self.header, it).ok());
        let has_callees = self.header.version == Version::V4
            && records.flat_map(|it| it.call_sites).any(|(_, callees)| !callees.is_empty());
        let parts = [
            (self.has_counters, "instrumentation counters"),
            (self.has_data_accesses, "a data-access profile"),
            (has_callees, "callees of call sites"),
        ];
        parts.into_iter().filter(|&(is_there, _)| is_there).map(|(_, part)| part).collect()
    }

    /// Adds the file's contexts and binary ids to `profile`. An error may leave it partly updated.
    pub fn merge_into(&self, profile: &mut Profile) -> Result<()> {
        self.merge_observed(profile, |_, _| {})
    }

    /// As [`Self::merge_into`]. `observe` gets each block that is added, with its context's index.
    pub fn merge_observed(
        &self,
        profile: &mut Profile,
        observe: impl FnMut(usize, &crate::MemInfoBlock),
    ) -> Result<()> {
        contexts::merge(self, profile, observe)
    }
}

fn read_version(input: &mut Input) -> Result<Version> {
    let (at, word) = (input.offset(), input.u64()?);
    // Version 0, the default of LLVM 19, has no version word. It starts with an offset instead.
    let found = if word > at as u64 { 0 } else { word };
    Version::from_repr(found)
        .ok_or(Cause::UnsupportedVersion { part: "MemProf", found, supported: "2, 3 and 4" }.at(at))
}
