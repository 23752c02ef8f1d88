//! What a check of a whole file finds. See [`raw::verify`] and [`indexed::verify`].
//!
//! [`raw::verify`]: crate::raw::verify
//! [`indexed::verify`]: crate::indexed::verify

use crate::{MemInfoBlock, ReadError};

/// The result for a valid file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sound {
    /// The kind of file and its versions.
    pub format: String,
    pub records: usize,
    pub contexts: usize,
    pub ids: Ids,
    /// Warnings about content that is valid, but may not work as its author expects.
    pub cautions: Vec<String>,
}

/// What could be verified about the file's stack ids.
///
/// If any id in a file is the hash of its stack, all of them are required to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ids {
    /// Every CallStackId is the hash of its stack.
    Hashes,
    /// Every CallStackId is the hash of its stored FrameIds, which are themselves opaque.
    HashesOfOpaqueFrames,
    /// The ids are not hashes, but each refers to only one stack.
    Opaque,
    /// The file stores none, and refers to stacks by their positions.
    Positions,
}

/// The first thing that is wrong with a file.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error(transparent)]
    Structure(#[from] ReadError),
    /// Records are numbered from 1, in the order of the file.
    #[error("record {number}{}, at byte {offset}: {problem}", of_function(.function))]
    Record { number: usize, function: Option<u64>, offset: usize, problem: String },
    #[error("the summary counts {stated} contexts, but the records have {found}")]
    Summary { stated: u64, found: u64 },
}

fn of_function(function: &Option<u64>) -> String {
    function.map_or(String::new(), |guid| format!(" (function {guid:#018x})"))
}

/// Says why these statistics are impossible, if they are. Fields that a schema lacks are 0, and
/// pass.
pub fn impossibility(mib: &MemInfoBlock) -> Option<String> {
    let MemInfoBlock { total_size, min_size, max_size, min_lifetime, max_lifetime, .. } = *mib;
    if mib.alloc_count == 0 && total_size > 0 {
        Some(format!("it has {total_size} bytes in no block"))
    } else if min_size > max_size {
        Some(format!("MinSize {min_size} is above MaxSize {max_size}"))
    } else if min_lifetime > max_lifetime {
        Some(format!("MinLifetime {min_lifetime} is above MaxLifetime {max_lifetime}"))
    } else {
        (total_size > 0 && max_size > total_size)
            .then(|| format!("MaxSize {max_size} is above TotalSize {total_size}"))
    }
}

pub(crate) fn wrong_hash(what: &str, stored: u64, computed: u64) -> Option<String> {
    (stored != computed).then(|| {
        format!("{what} {stored:#018x} is not the hash of what it names, {computed:#018x}")
    })
}
