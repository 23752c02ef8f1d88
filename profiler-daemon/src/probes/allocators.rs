//! The allocator functions that are probed, and how they are found in a file.

use std::collections::BTreeMap;

use anyhow::Result;
use profiler_common::probe::{NO_ARGUMENT as NO, Signature, flag, role};

use super::x86_64::{cheapest_offset, is_stepped};
use crate::process::{ElfFile, MappedFile};

const fn row(role: u8, size: u8, count: u8, pointer: u8) -> Signature {
    Signature { role, size, count, pointer }
}

/// Each function with its role, and the positions of its size, count and pointer arguments.
const FUNCTIONS: &[(&str, Signature)] = &[
    ("malloc", row(role::ALLOCATE, 0, NO, NO)),
    ("calloc", row(role::ALLOCATE, 1, 0, NO)),
    ("realloc", row(role::RESIZE, 1, NO, 0)),
    ("reallocarray", row(role::RESIZE, 2, 1, 0)),
    ("posix_memalign", row(role::ALLOCATE_INTO, 2, NO, 0)),
    ("aligned_alloc", row(role::ALLOCATE, 1, NO, NO)),
    ("memalign", row(role::ALLOCATE, 1, NO, NO)),
    ("valloc", row(role::ALLOCATE, 0, NO, NO)),
    ("pvalloc", row(role::ALLOCATE, 0, NO, NO)),
    ("free", row(role::FREE, NO, NO, 0)),
];

/// One probe in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    pub function: &'static str,
    pub file_offset: u64,
    pub signature: Signature,
    /// Bits of [`flag`].
    pub flags: u16,
}

impl Site {
    pub fn needs_return(&self) -> bool {
        self.signature.role != role::FREE
    }
}

/// The probes for the allocator in `file`. Empty where it has none.
pub fn sites(file: &MappedFile) -> &[Site] {
    file.probe_sites.get_or_init(|| {
        find_sites(&file.elf)
            .inspect_err(|error| log::debug!("cannot look for an allocator in a file: {error:#}"))
            .unwrap_or_default()
    })
}

fn find_sites(elf: &ElfFile) -> Result<Vec<Site>> {
    // By address, so that aliases are probed once.
    let mut found = BTreeMap::new();
    let mut is_glibc = false;
    elf.for_each_function(|function| {
        is_glibc |= function.name == b"__libc_malloc";
        if let Some(row) = FUNCTIONS.iter().find(|(name, _)| name.as_bytes() == function.name) {
            found.entry(function.code.file_offset).or_insert((*row, function.code));
        }
    })?;

    let mut sites = Vec::new();
    for ((function, signature), code) in found.into_values() {
        let bytes = elf.bytes(code)?;
        let offset = cheapest_offset(&bytes, signature);
        let stepped = if is_stepped(&bytes[offset as usize..]) { flag::STEPPED } else { 0 };
        let leaf = if is_glibc && function == "malloc" { flag::LEAF } else { 0 };
        let (file_offset, flags) = (code.file_offset + offset, stepped | leaf);
        sites.push(Site { function, file_offset, signature, flags });
    }
    Ok(sites)
}
