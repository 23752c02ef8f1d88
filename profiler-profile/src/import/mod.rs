//! Reads any profile as a [`Snapshot`]: ours, and LLVM's raw and indexed files.
//!
//! LLVM's files lack many of a snapshot's fields. See [`Snapshot::is_imported`].

mod binary;
mod builds;
mod choose;
mod find;
mod indexed;
mod profile_file;
mod raw;
mod skipping;
mod stats;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
pub use binary::Binary;
pub(crate) use binary::{MachineCall, MachineCalls};
pub use builds::BuildId;
pub use find::{EVIDENCE_EXTENSION, SET_ASIDE_EXTENSION, files, find};
pub(crate) use indexed::add_indexed;
pub(crate) use profile_file::MAX_FILE;
pub use profile_file::{FileKind, ProfileFile};
pub(crate) use raw::sum_of_raw;
use rustc_hash::FxHashSet;
pub(crate) use skipping::replacing_damaged;
pub use skipping::{Skipped, skipping_damaged};

use crate::file::file_name;
use crate::snapshot::{Capture, Ending, ProcessInfo, Provenance, Snapshot};
use crate::symbolize::{Settings, Symbolizer};

/// The user can interrupt an interactive command, so this limit is generous.
const SYMBOLIZE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(3600);

#[derive(Clone, Debug, Default, clap::Args)]
#[group(id = "input")]
pub struct Options {
    /// The profiled binary, needed for a raw file and used to symbolize an indexed file; may be
    /// repeated
    #[arg(long = "binary", alias = "profiled-binary", value_name = "FILE")]
    pub binaries: Vec<PathBuf>,
    /// Also search this directory for the binary's debug file
    #[arg(long = "debug-dir", value_name = "DIR")]
    pub debug_dirs: Vec<PathBuf>,
}

/// Reads the files that [`find`] returned, and caches their symbolized frames.
pub struct Reader {
    binaries: Vec<Binary>,
    symbolizer: Symbolizer,
}

impl Reader {
    pub fn new(options: &Options) -> Result<Self> {
        let binaries = options.binaries.iter().map(|path| Binary::open(path));
        let settings = Settings {
            time: SYMBOLIZE_TIMEOUT,
            cache_bytes: 128 << 20,
            ..Settings::new(options.debug_dirs.clone())
        };
        Ok(Self {
            binaries: binaries.collect::<Result<_>>()?,
            symbolizer: Symbolizer::with(settings),
        })
    }

    pub fn read(&mut self, source: &ProfileFile) -> Result<Snapshot> {
        let path = &source.path;
        match source.kind {
            FileKind::Snapshot => Snapshot::read(path).with_context(|| source.cannot_read()),
            FileKind::Raw => self.read_raw(&[source], false),
            FileKind::Indexed => indexed::import(path, &self.binaries, &mut self.symbolizer)
                .with_context(|| source.cannot_read()),
        }
    }

    /// Reads one or more raw files into one snapshot, so that their frames are symbolized only
    /// once.
    pub(crate) fn read_raw(
        &mut self,
        sources: &[&ProfileFile],
        for_llvm: bool,
    ) -> Result<Snapshot> {
        raw::import(sources, &self.binaries, for_llvm, &mut self.symbolizer)
    }

    pub fn progress(&self) -> crate::symbolize::Progress {
        self.symbolizer.progress()
    }

    /// In the order of [`Options::binaries`].
    pub(crate) fn binaries(&self) -> &[Binary] {
        &self.binaries
    }

    /// Each binary's calls to `operator new`, and those from and to the functions with these GUIDs.
    pub(crate) fn calls(&mut self, functions: &FxHashSet<u64>) -> Result<Vec<MachineCalls>> {
        self.binaries.iter().map(|binary| binary.calls(functions, &mut self.symbolizer)).collect()
    }
}

/// An empty snapshot for an imported file. The file's name is used as the process's name.
fn imported(path: &Path, binary: Option<&Binary>, origin: Provenance) -> Snapshot {
    let process = ProcessInfo {
        comm: file_name(path),
        exe: binary.map_or(path, |binary| &binary.module.path).to_owned(),
        ..ProcessInfo::default()
    };
    let capture = Capture { ending: Ending::Exited, ..Capture::default() };
    Snapshot { process, capture, origin, ..Snapshot::default() }
}
