//! Short ways to make, write and compare profiles.

pub mod memory;
pub mod random;

use std::collections::BTreeMap;

use profiler_memprof::indexed::{self, Container, Format, Profile, Schema};
use profiler_memprof::raw::{self, RawProfile};
use profiler_memprof::{Frame, MemInfoBlock, hash};

pub fn frame(guid: u64) -> Frame {
    Frame { guid, line_offset: 1, column: 2, is_inline: false }
}

pub fn inline_frame(guid: u64) -> Frame {
    Frame { is_inline: true, ..frame(guid) }
}

/// A block with the four fields that the compiler uses.
pub fn mib(count: u64, size: u64, lifetime: u64, density: u64) -> MemInfoBlock {
    MemInfoBlock {
        alloc_count: count,
        total_size: size,
        total_lifetime: lifetime,
        total_lifetime_access_density: density,
        ..MemInfoBlock::default()
    }
}

pub fn profile_of(contexts: &[(&[Frame], MemInfoBlock)]) -> Profile {
    let mut profile = Profile::default();
    for (frames, mib) in contexts {
        profile.add_context(frames.iter().copied(), mib);
    }
    profile
}

pub fn call_stack_id(frames: impl IntoIterator<Item = Frame>) -> u64 {
    hash::call_stack_id_of_words(frames.into_iter().map(|frame| hash::frame_id(&frame)))
}

/// Every version in every container, with the full schema.
pub fn formats() -> impl Iterator<Item = Format> {
    Container::ALL.into_iter().flat_map(|container| {
        indexed::Version::ALL.map(|version| Format {
            container,
            version,
            schema: Schema::full(),
            ..Format::default()
        })
    })
}

pub fn indexed_file(profile: &Profile, format: &Format) -> Vec<u8> {
    let mut file = Vec::new();
    indexed::write(profile, format, &mut file).unwrap();
    file
}

pub fn raw_file(profile: &RawProfile, version: raw::Version) -> Vec<u8> {
    let mut file = Vec::new();
    raw::write(profile, version, &mut file).unwrap();
    file
}

pub fn by_frames(profile: &Profile) -> BTreeMap<Vec<Frame>, MemInfoBlock> {
    profile.contexts().map(|context| (context.frames().collect(), *context.mib)).collect()
}

pub fn by_pcs(profile: &RawProfile) -> BTreeMap<Vec<u64>, (MemInfoBlock, Vec<u64>)> {
    (profile.contexts())
        .map(|context| (context.pcs().collect(), (*context.mib, context.histogram.to_vec())))
        .collect()
}

/// The stacks that one record lists, sorted.
#[derive(Debug, Default, PartialEq)]
pub struct Listing {
    pub alloc_sites: Vec<Vec<Frame>>,
    pub call_sites: Vec<Vec<Frame>>,
}

pub fn listings(file: &[u8]) -> BTreeMap<u64, Listing> {
    let reader = indexed::Reader::new(file).unwrap();
    let frames = |stack| reader.frames(&stack).unwrap();
    let listing = |record: indexed::Record| {
        let mut alloc_sites: Vec<_> =
            record.alloc_sites.iter().map(|site| frames(site.stack)).collect();
        let mut call_sites: Vec<_> =
            record.call_sites.iter().map(|site| frames(site.stack)).collect();
        alloc_sites.sort();
        call_sites.sort();
        (record.function, Listing { alloc_sites, call_sites })
    };
    reader.records().map(Result::unwrap).map(listing).collect()
}

pub fn word_at(file: &[u8], offset: usize) -> usize {
    u64::from_le_bytes(*file[offset..].first_chunk().unwrap()) as usize
}

pub fn patched(file: &[u8], offset: usize, bytes: &[u8]) -> Vec<u8> {
    let mut file = file.to_vec();
    file[offset..][..bytes.len()].copy_from_slice(bytes);
    file
}
