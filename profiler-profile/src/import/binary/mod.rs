//! A binary that the user gave with `--binary`, used to symbolize the frames of LLVM's files.

mod calls;
mod exceptions;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
pub use calls::{MachineCall, MachineCalls};

use crate::elf::ElfFile;
use crate::snapshot::{Frame, Location, Module, Snapshot};
use crate::symbolize::{ModuleSource, Symbolizer};

const MAX_IDS_SHOWN: usize = 4;

pub struct Binary {
    /// It has at least one executable segment.
    pub module: Module,
    elf: ElfFile,
}

impl Binary {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let elf = ElfFile::open_linked(path)?;
            let module = Module {
                path: std::path::absolute(path)?,
                build_id: elf.build_id.clone(),
                is_main: true,
                segments: elf.segments.clone(),
            };
            anyhow::Ok(Self { module, elf })
        };
        open().with_context(|| format!("cannot read --binary {path:?}"))
    }

    /// The first of `binaries` that has one of a profile's build ids.
    pub(crate) fn among<'a>(binaries: &'a [Self], build_ids: &[Vec<u8>]) -> Result<&'a Self> {
        let ids = || build_ids.iter().filter(|id| !id.is_empty());
        if let Some(binary) = binaries.iter().find(|binary| ids().any(|id| binary.has_id(id))) {
            return Ok(binary);
        }
        let mut known: Vec<_> = ids().take(MAX_IDS_SHOWN).map(hex::encode).collect();
        known.extend(ids().nth(MAX_IDS_SHOWN).map(|_| "others".to_owned()));
        let known = if known.is_empty() { "no build id".to_owned() } else { known.join(", ") };
        ensure!(
            !binaries.is_empty(),
            "a raw profile holds addresses, so --binary must name the program that was profiled; \
             its files have {known}"
        );
        let given = binaries.iter().map(|Self { module, .. }| match &module.build_id[..] {
            [] => format!("{:?} has none (link with -Wl,--build-id)", module.path),
            id => format!("{:?} has {}", module.path, hex::encode(id)),
        });
        let given = given.collect::<Vec<_>>().join(", ");
        bail!("wrong build id: {given}, but the files that were profiled have {known}")
    }

    pub(crate) fn has_id(&self, build_id: &[u8]) -> bool {
        !build_id.is_empty() && self.module.build_id == build_id
    }

    /// Symbolizes each of the file offsets.
    pub(super) fn frames_at(
        &self,
        offsets: impl Iterator<Item = u64>,
        symbolizer: &mut Symbolizer,
    ) -> Vec<Vec<Frame>> {
        let (mut request, source) = self.request(offsets);
        symbolizer.look_up_names(&mut request, &[source]);
        request.locations.into_iter().map(|location| location.frames).collect()
    }

    /// The same for the calls of a profile's stacks, whose code is analyzed too.
    pub(super) fn locations_at(
        &self,
        offsets: impl Iterator<Item = u64>,
        symbolizer: &mut Symbolizer,
    ) -> Vec<Location> {
        let (mut request, source) = self.request(offsets);
        symbolizer.symbolize(&mut request, &[source]);
        request.locations
    }

    fn request(&self, offsets: impl Iterator<Item = u64>) -> (Snapshot, ModuleSource) {
        let source = ModuleSource { file: self.elf.file.clone(), root: None };
        (Snapshot::of_offsets(self.module.clone(), offsets), source)
    }
}
