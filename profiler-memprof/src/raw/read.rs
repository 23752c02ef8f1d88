//! The raw reader.

use std::collections::hash_map::Entry;
use std::hash::BuildHasher;

use foldhash::HashMap;

use super::format::{BUILD_ID_BYTES, MAGIC, SEGMENT_BYTES};
use super::{RawProfile, Segment, Version, counter};
use crate::error::{Cause, Result};
use crate::wire::{Input, mib};
use crate::{Field, MemInfoBlock, hash};

/// One of the concatenated profiles in a file, as it was written.
#[derive(Clone, Debug)]
pub struct Dump<'a> {
    /// The file offset of its header.
    pub offset: usize,
    pub version: Version,
    pub segments: Vec<Segment>,
    pub records: Vec<Record<'a>>,
}

/// A MemInfoBlock with its stack.
#[derive(Clone, Debug)]
pub struct Record<'a> {
    /// The record's file offset.
    pub offset: usize,
    /// The stack's stored id. This crate writes the CallStackId, and LLVM's runtime an opaque
    /// value.
    pub stored_id: u64,
    /// Computed from the PCs.
    pub call_stack_id: u64,
    pub mib: MemInfoBlock,
    pub histogram: Vec<u64>,
    pcs: &'a [[u8; 8]],
}

impl Record<'_> {
    /// Leaf first. There may be none.
    pub fn pcs(&self) -> impl ExactSizeIterator<Item = u64> {
        self.pcs.iter().copied().map(u64::from_le_bytes)
    }
}

/// Reads all the profiles in a file into one, merging the records of equal stacks.
pub fn read(file: &[u8]) -> Result<RawProfile> {
    let mut profile = RawProfile::default();
    // A long stack is interned once, however many records refer to it.
    let mut contexts = HashMap::default();
    // Here a hash only tells stacks apart, which needs no BLAKE3.
    let hasher = foldhash::quality::RandomState::default();
    for dump in dumps_hashed_by(file, |pcs| hasher.hash_one(pcs)) {
        let dump = dump?;
        if dump.offset == 0 {
            profile.segments = dump.segments;
        } else if profile.segments != dump.segments {
            return Err(Cause::SegmentsDiffer.at(dump.offset));
        }
        for record in dump.records {
            let &mut (call_stack_id, context) = contexts
                .entry(record.stored_id)
                .or_insert_with(|| (record.call_stack_id, profile.find_or_insert(record.pcs())));
            if call_stack_id != record.call_stack_id {
                return Err(Cause::AmbiguousStack(record.stored_id).at(record.offset));
            }
            profile.accumulate(context, &record.mib, &record.histogram);
        }
    }
    Ok(profile)
}

/// The profiles in a file, one by one and unmerged. An error is the last item.
pub fn dumps(file: &[u8]) -> impl Iterator<Item = Result<Dump<'_>>> {
    dumps_hashed_by(file, hash::blake3_word)
}

fn dumps_hashed_by(
    file: &[u8],
    hash: impl Fn(&[u8]) -> u64,
) -> impl Iterator<Item = Result<Dump<'_>>> {
    let mut next = Some(Input::new("raw header", file));
    std::iter::from_fn(move || {
        let mut input = next.take()?;
        let dump = read_dump(&mut input, &hash);
        next = (dump.is_ok() && !input.rest().is_empty()).then_some(input);
        Some(dump)
    })
}

fn read_dump<'a>(file: &mut Input<'a>, hash: impl Fn(&[u8]) -> u64) -> Result<Dump<'a>> {
    let mut header = *file;
    header.expect_magic("a raw", MAGIC)?;
    let (version_at, found) = (header.offset(), header.u64()?);
    let version = Version::from_repr(found).ok_or(
        Cause::UnsupportedVersion { part: "raw", found, supported: "3, 4 and 5" }.at(version_at),
    )?;
    let dump = file.split_off("raw profile", header.u64()?)?;
    let segment_section = header.pointer("segment section", dump)?;
    let mib_section = header.pointer("MIB section", dump)?;
    let stack_section = header.pointer("stack section", dump)?;
    header.up_to(segment_section)?;

    let segments = read_section(segment_section.up_to(mib_section)?, SEGMENT_BYTES, read_segment)?;
    let stacks = read_stacks(stack_section, hash)?;
    let records =
        read_section(mib_section.up_to(stack_section)?, version.record_bytes(0), |input| {
            read_record(input, version, &stacks)
        })?;
    Ok(Dump { offset: dump.offset(), version, segments, records })
}

fn read_section<'a, T>(
    mut section: Input<'a>,
    entry_bytes: u64,
    read_entry: impl FnMut(&mut Input<'a>) -> Result<T>,
) -> Result<Vec<T>> {
    let entries = section.list(entry_bytes, read_entry)?;
    section.finish_padded()?;
    Ok(entries)
}

fn read_segment(input: &mut Input) -> Result<Segment> {
    let (start, end, offset) = (input.u64()?, input.u64()?, input.u64()?);
    let (length_at, length) = (input.offset(), input.u64()?);
    let field = input.bytes(BUILD_ID_BYTES as u64)?;
    let build_id = usize::try_from(length).ok().and_then(|length| field.get(..length));
    let build_id = build_id.ok_or(Cause::BuildIdTooLong(length).at(length_at))?;
    Ok(Segment { start, end, offset, build_id: build_id.to_vec() })
}

/// The CallStackId and the PCs of each stored id.
type Stacks<'a> = HashMap<u64, (u64, &'a [[u8; 8]])>;

fn read_stacks(section: Input, hash: impl Fn(&[u8]) -> u64) -> Result<Stacks> {
    let mut stacks = Stacks::default();
    read_section(section, 16, |input| {
        let (at, id, depth) = (input.offset(), input.u64()?, input.u64()?);
        let pcs = input.elements(depth)?;
        match stacks.entry(id) {
            Entry::Vacant(entry) => _ = entry.insert((hash(pcs.as_flattened()), pcs)),
            Entry::Occupied(entry) if entry.get().1 == pcs => {}
            Entry::Occupied(_) => return Err(Cause::AmbiguousStack(id).at(at)),
        }
        Ok(())
    })?;
    Ok(stacks)
}

fn read_record<'a>(input: &mut Input, version: Version, stacks: &Stacks<'a>) -> Result<Record<'a>> {
    let (offset, stored_id) = (input.offset(), input.u64()?);
    let &(call_stack_id, pcs) =
        stacks.get(&stored_id).ok_or(Cause::UnknownStack(stored_id).at(offset))?;
    let mut mib = MemInfoBlock::default();
    Field::ALL.iter().try_for_each(|&field| mib::read_field(input, &mut mib, field))?;
    let histogram = read_histogram(input, version)?;
    Ok(Record { offset, stored_id, call_stack_id, mib, histogram, pcs })
}

fn read_histogram(input: &mut Input, version: Version) -> Result<Vec<u64>> {
    if version == Version::V3 {
        return Ok(Vec::new());
    }
    let (counters, _stale_pointer) = (input.u32()?.into(), input.u64()?);
    let decode = |&bytes| counter::decode(u16::from_le_bytes(bytes));
    Ok(match version {
        Version::V5 => input.elements(counters)?.iter().map(decode).collect(),
        _ => input.elements(counters)?.iter().copied().map(u64::from_le_bytes).collect(),
    })
}
