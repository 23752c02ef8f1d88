//! Finds the MemProf section and the binary ids in a `.profdata` file.

use crate::error::{Cause, Result};
use crate::indexed::format::HAS_MEMPROF;
use crate::indexed::{Container, MAGIC};
use crate::wire::Input;

pub struct Parts<'a> {
    pub container: Container,
    pub memprof: Input<'a>,
    pub binary_ids: Vec<Vec<u8>>,
    pub has_counters: bool,
}

pub fn read(file: Input) -> Result<Parts> {
    let mut header = file;
    header.expect_magic("an indexed", MAGIC)?;
    let (version_at, version_and_flags) = (header.offset(), header.u64()?);
    let found = version_and_flags & u64::from(u32::MAX);
    let container = Container::from_repr(found).ok_or(
        Cause::UnsupportedVersion { part: "container", found, supported: "12, 13 and 14" }
            .at(version_at),
    )?;
    if version_and_flags & HAS_MEMPROF == 0 {
        return Err(Cause::NoMemProf.at(version_at));
    }
    let (_unused, _hash_type) = (header.u64()?, header.u64()?);
    let mut function_table = header.pointer("function table", file)?;
    let (_buckets, functions) = (function_table.u64()?, function_table.u64()?);
    let memprof = header.pointer("MemProf header", file)?;
    let binary_ids = read_binary_ids(header.pointer("binary-id section", file)?)?;
    let _temporal_traces_at = header.u64()?;
    // This part is not needed, but it is last in the file, so reading it detects truncation.
    header.pointer("vtable-name section", file)?.u64()?;
    Ok(Parts { container, memprof, binary_ids, has_counters: functions > 0 })
}

fn read_binary_ids(mut section: Input) -> Result<Vec<Vec<u8>>> {
    let length = section.u64()?;
    let mut input = section.split_off(section.part(), length)?;
    let mut ids = Vec::new();
    while !input.rest().is_empty() {
        let length = input.u64()?;
        ids.push(input.bytes(length)?.to_vec());
        input.bytes(length.next_multiple_of(8) - length)?;
    }
    Ok(ids)
}
