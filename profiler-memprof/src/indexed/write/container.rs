//! The `.profdata` file around a MemProf section: an instrumentation profile without functions.

use std::io::{self, Write};

use super::Section;
use crate::indexed::format::HAS_MEMPROF;
use crate::indexed::{Format, MAGIC, Profile};
use crate::wire::Output;

const HEADER_WORDS: usize = 9;
/// Six fields and no cutoffs, then the fields.
const EMPTY_SUMMARY: [u64; 8] = [6, 0, 0, 0, 0, 0, 0, 0];
/// One bucket and no items, then the bucket.
const EMPTY_FUNCTION_TABLE: [u64; 3] = [1, 0, 0];

const FUNCTION_TABLE_AT: u64 = 8 * (HEADER_WORDS + EMPTY_SUMMARY.len()) as u64;
pub const MEMPROF_AT: u64 = FUNCTION_TABLE_AT + 8 * EMPTY_FUNCTION_TABLE.len() as u64;

pub fn write(
    profile: &Profile,
    format: &Format,
    section: &impl Section,
    sink: impl Write,
) -> io::Result<()> {
    // LLVM rejects an id of length 0.
    let binary_ids = || profile.binary_ids.iter().filter(|id| !id.is_empty());
    let binary_id_bytes: u64 = binary_ids().map(|id| 8 + id.len().next_multiple_of(8) as u64).sum();
    let binary_ids_at = section.end();
    let vtable_names_at = binary_ids_at + 8 + binary_id_bytes;
    let (unused, md5_hash_type, no_temporal_traces, no_vtable_names) = (0, 0, 0, 0);
    let header: [u64; HEADER_WORDS] = [
        MAGIC,
        format.container as u64 | HAS_MEMPROF,
        unused,
        md5_hash_type,
        FUNCTION_TABLE_AT,
        MEMPROF_AT,
        binary_ids_at,
        no_temporal_traces,
        vtable_names_at,
    ];

    let mut out = Output::new(sink);
    out.u64s(header)?;
    out.u64s(EMPTY_SUMMARY)?;
    out.u64s(EMPTY_FUNCTION_TABLE)?;
    section.write(&mut out)?;
    out.u64(binary_id_bytes)?;
    for id in binary_ids() {
        out.u64(id.len() as u64)?;
        out.bytes(id)?;
        out.pad_to_word()?;
    }
    out.u64(no_vtable_names)?;
    out.finish(vtable_names_at + 8)
}
