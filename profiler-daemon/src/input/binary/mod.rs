//! A binary that someone named, for the frames of LLVM's files.

mod calls;
mod x86_64;

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result, ensure};
pub use calls::{Call, Calls};

use crate::process::ElfFile;
use crate::snapshot::{Frame, Location, Module, Snapshot};
use crate::symbolize::{ModuleSource, Symbolizer};

pub struct Binary {
    /// It has an executable segment.
    pub module: Module,
    elf: ElfFile,
}

impl Binary {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
            let elf = ElfFile::read(File::open(path)?).context("it is no x86-64 ELF file")?;
            ensure!(!elf.segments.is_empty(), "it is not a linked program or shared object");
            let module = Module {
                path: std::path::absolute(path)?,
                build_id: elf.build_id.clone(),
                is_main: true,
                segments: elf.segments.clone(),
            };
            Ok(Self { module, elf })
        };
        open().with_context(|| format!("cannot read --binary {path:?}"))
    }

    pub fn has_id(&self, build_id: &[u8]) -> bool {
        !build_id.is_empty() && self.module.build_id == build_id
    }

    /// The frames at each of the file offsets.
    pub(super) fn frames_at(
        &self,
        offsets: impl Iterator<Item = u64>,
        symbolizer: &mut Symbolizer,
    ) -> Vec<Vec<Frame>> {
        let location = |offset| Location { module: Some(0), offset, frames: vec![] };
        let mut request = Snapshot {
            modules: vec![self.module.clone()],
            locations: offsets.map(location).collect(),
            ..Snapshot::default()
        };
        let source = ModuleSource { file: self.elf.file.clone(), root: None };
        symbolizer.symbolize(&mut request, &[source]);
        request.locations.into_iter().map(|location| location.frames).collect()
    }
}
