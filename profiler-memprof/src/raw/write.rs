//! The raw writer.

use std::io::{self, Write};

use super::format::{BUILD_ID_BYTES, HEADER_BYTES, MAGIC, SEGMENT_BYTES};
use super::{Context, RawProfile, Segment, Version, counter};
use crate::wire::{Output, mib, unrepresentable};
use crate::{Field, IndexSet};

/// LLVM's hash maps reserve the two values above this one, and crash on them as keys.
pub(super) const MAX_STACK_ID: u64 = u64::MAX - 2;

/// Writes `profile` in one pass, through a buffer of its own. Version 3 leaves the histograms out.
///
/// Fails with `InvalidInput`, before writing, on a build id or histogram too long for the format.
pub fn write(profile: &RawProfile, version: Version, sink: impl Write) -> io::Result<()> {
    if profile.segments.iter().any(|segment| segment.build_id.len() > BUILD_ID_BYTES) {
        return Err(unrepresentable("a raw profile holds build ids of at most 32 bytes"));
    }
    if profile.contexts().any(|context| u32::try_from(context.histogram.len()).is_err()) {
        return Err(unrepresentable("a raw profile holds histograms of fewer than 2^32 counters"));
    }
    let ids = stack_ids(profile.contexts().map(|context| context.call_stack_id()));

    let section_bytes = |entry_bytes: &dyn Fn(Context) -> u64| {
        (8 + profile.contexts().map(entry_bytes).sum::<u64>()).next_multiple_of(8)
    };
    let mibs_at = HEADER_BYTES + 8 + SEGMENT_BYTES * profile.segments.len() as u64;
    let stacks_at =
        mibs_at + section_bytes(&|context| version.record_bytes(context.histogram.len() as u64));
    let size = stacks_at + section_bytes(&|context| 16 + 8 * context.pcs().len() as u64);

    let mut out = Output::new(sink);
    out.u64s([MAGIC, version as u64, size, HEADER_BYTES, mibs_at, stacks_at])?;

    out.u64(profile.segments.len() as u64)?;
    for segment in &profile.segments {
        write_segment(&mut out, segment)?;
    }

    out.u64(ids.len() as u64)?;
    for (&id, context) in ids.iter().zip(profile.contexts()) {
        out.u64(id)?;
        write_statistics(&mut out, context, version)?;
    }
    out.pad_to_word()?;

    out.u64(ids.len() as u64)?;
    let mut words = Vec::new();
    for (&id, context) in ids.iter().zip(profile.contexts()) {
        out.u64s([id, context.pcs().len() as u64])?;
        words.clear();
        words.extend(context.pcs().map(u64::to_le_bytes));
        out.bytes(words.as_flattened())?;
    }
    out.finish(size)
}

/// Each stack's hash, or the next free value if that is reserved or taken.
///
/// Hashing gives a stack the same id in every profile, so that profiles can be concatenated.
fn stack_ids(hashes: impl Iterator<Item = u64>) -> IndexSet<u64> {
    let mut ids = IndexSet::default();
    for mut id in hashes {
        while id > MAX_STACK_ID || !ids.insert(id) {
            id = id.wrapping_add(1);
        }
    }
    ids
}

fn write_segment(out: &mut Output<impl Write>, segment: &Segment) -> io::Result<()> {
    out.u64s([segment.start, segment.end, segment.offset, segment.build_id.len() as u64])?;
    out.bytes(&segment.build_id)?;
    out.bytes(&[0; BUILD_ID_BYTES][segment.build_id.len()..])
}

fn write_statistics(
    out: &mut Output<impl Write>,
    context: Context,
    version: Version,
) -> io::Result<()> {
    let stored = mib::with_stored_count(context.mib);
    Field::ALL.iter().try_for_each(|&field| mib::write_field(out, &stored, field))?;
    if version == Version::V3 {
        return Ok(());
    }
    out.u32(context.histogram.len() as u32)?;
    // The runtime leaves its pointer to the histogram here.
    out.u64(0)?;
    context.histogram.iter().try_for_each(|&count| match version {
        Version::V5 => out.u16(counter::encode(count)),
        _ => out.u64(count),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reserved_and_colliding_hashes_get_free_ids() {
        let ids = stack_ids([7, 7, u64::MAX, u64::MAX - 1, MAX_STACK_ID, MAX_STACK_ID].into_iter());
        assert_eq!(Vec::from_iter(ids), [7, 8, 0, 1, MAX_STACK_ID, 2]);
    }
}
