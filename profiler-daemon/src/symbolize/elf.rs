//! An ELF file, mapped into memory.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;
use std::sync::Arc;

use memmap2::Mmap;
use object::{Object, ObjectSection};

pub struct Elf {
    file: Arc<File>,
    bytes: Mmap,
}

impl Elf {
    pub fn map(file: Arc<File>) -> anyhow::Result<Self> {
        // SAFETY: the mapping is only read, by parsers that check every bound against its fixed
        // length. The target runs this very file, so its owner does not rewrite it in place.
        let bytes = unsafe { Mmap::map(&*file)? };
        let elf = Self { file, bytes };
        elf.parse()?;
        Ok(elf)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn parse(&self) -> object::Result<object::File<'_>> {
        object::File::parse(self.bytes())
    }

    pub fn path(&self) -> PathBuf {
        descriptor_path(&self.file)
    }

    pub fn build_id(&self) -> Option<&[u8]> {
        self.parse().ok()?.build_id().ok()?
    }

    /// The name and the CRC of the separate debug file.
    pub fn debug_link(&self) -> Option<(&[u8], u32)> {
        self.parse().ok()?.gnu_debuglink().ok()?
    }

    pub fn has_debug_info(&self) -> bool {
        self.parse().is_ok_and(|elf| {
            let contents = elf.section_by_name(".debug_info").and_then(|it| it.file_range());
            contents.is_some_and(|(_, size)| size > 0)
        })
    }
}

/// A path that opens the very file behind a descriptor, even a deleted one.
pub fn descriptor_path(descriptor: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", descriptor.as_fd().as_raw_fd()).into()
}
