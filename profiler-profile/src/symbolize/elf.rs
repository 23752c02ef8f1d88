//! An ELF file, mapped into memory.

use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use crate::file::descriptor_path;
use gimli::{EndianSlice, LittleEndian, Reader};
use memmap2::Mmap;
use object::elf::SHF_EXECINSTR;
use object::{Object, ObjectSection, SectionFlags};

pub struct Elf {
    file: Arc<File>,
    pub bytes: Arc<Mmap>,
}

/// A file's name, and the id that it must have.
pub type Link<'a> = (&'a [u8], &'a [u8]);

impl Elf {
    pub fn map(file: Arc<File>) -> anyhow::Result<Self> {
        // SAFETY: the mapping is only read, by parsers that check every bound against its fixed
        // length. If the file is truncated meanwhile, SIGBUS ends only the worker.
        let bytes = Arc::new(unsafe { Mmap::map(&*file)? });
        let elf = Self { file, bytes };
        elf.parse()?;
        Ok(elf)
    }

    pub fn parse(&self) -> object::Result<object::File<'_>> {
        object::File::parse(&self.bytes[..])
    }

    /// Takes the pages that have been read out of the resident memory. They stay in the page cache.
    pub fn release_pages(&self) {
        // SAFETY: the mapping is shared and never written, so the same bytes come back.
        let _stay = unsafe { self.bytes.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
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

    pub fn crc(&self) -> u32 {
        let mut crc = flate2::Crc::new();
        crc.update(&self.bytes);
        crc.sum()
    }

    /// The link to the supplementary file, into which dwz moved the DWARF that several files share.
    pub fn supplement_link(&self) -> Option<Link<'_>> {
        self.parse().ok()?.gnu_debugaltlink().ok()?.or_else(|| self.debug_sup())
    }

    pub fn is_supplement(&self, id: &[u8]) -> bool {
        self.build_id() == Some(id) || self.debug_sup() == Some((b"", id))
    }

    /// The addresses of the executable sections, which a separate debug file also lists.
    pub fn code_ranges(&self) -> Vec<Range<u64>> {
        let Ok(elf) = self.parse() else { return vec![] };
        let code = elf.sections().filter(|section| match section.flags() {
            SectionFlags::Elf { sh_flags } => sh_flags & u64::from(SHF_EXECINSTR) != 0,
            _ => false,
        });
        code.map(|it| it.address()..it.address().saturating_add(it.size())).collect()
    }

    pub fn has_debug_info(&self) -> bool {
        self.has_section(".debug_info") || self.has_section(".zdebug_info")
    }

    pub fn has_section(&self, name: &str) -> bool {
        self.parse().is_ok_and(|elf| {
            let contents = elf.section_by_name(name).and_then(|it| it.file_range());
            contents.is_some_and(|(_, size)| size > 0)
        })
    }

    /// The DWARF 5 form of the link. The supplementary file has one too, with an empty name.
    fn debug_sup(&self) -> Option<Link<'_>> {
        let data = self.parse().ok()?.section_by_name(".debug_sup")?.data().ok()?;
        // A version and a flag come first.
        let mut rest = EndianSlice::new(data.get(3..)?, LittleEndian);
        let name = rest.read_null_terminated_slice().ok()?;
        let length = rest.read_uleb128().ok()?;
        Some((name.slice(), rest.slice().get(..length as usize)?))
    }
}
