//! A profile file, whose kind is detected from its first bytes.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use profiler_memprof::{indexed, raw};

use crate::{history, snapshot};

/// A file is read into memory as a whole.
pub const MAX_FILE: u64 = 4 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FileKind {
    Snapshot,
    Raw,
    Indexed,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ProfileFile {
    pub kind: FileKind,
    pub path: PathBuf,
    /// Whether a later recording of the same process image is among the inputs. The daemon begins
    /// one at each of its starts.
    pub is_superseded: bool,
}

impl ProfileFile {
    pub fn at(path: &Path) -> Result<Self> {
        let kind = || {
            let start = first_bytes(path)?;
            match (kind_of(&start), &start[..]) {
                (Some(kind), _) => Ok(kind),
                _ if history::is_entry(path) => Ok(FileKind::Snapshot),
                (_, []) => bail!("it is empty"),
                (_, [b'-', b'-', b'-', ..]) => {
                    bail!("YAML is not read; `llvm-profdata merge` turns it into an indexed file")
                }
                _ => bail!("not a memprofd snapshot, nor a raw or indexed MemProf profile"),
            }
        };
        let kind = kind().with_context(|| cannot_read(path))?;
        Ok(Self { kind, path: path.to_owned(), is_superseded: false })
    }

    /// `None` for a file that is not a profile.
    pub(super) fn kind_at(path: &Path) -> Result<Option<FileKind>> {
        Ok(kind_of(&first_bytes(path).with_context(|| cannot_read(path))?))
    }

    pub fn bytes(&self) -> Result<Vec<u8>> {
        fs::read(&self.path).with_context(|| self.cannot_read())
    }

    /// The start of an error's message.
    pub fn cannot_read(&self) -> String {
        cannot_read(&self.path)
    }
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", crate::terminal::wording::path(path))
}

fn first_bytes(path: &Path) -> Result<Vec<u8>> {
    // A pipe would block, and could not be read a second time.
    ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
    let mut start = Vec::with_capacity(8);
    File::open(path)?.take(8).read_to_end(&mut start)?;
    let is_too_large = fs::metadata(path)?.len() > MAX_FILE && kind_of(&start).is_some();
    ensure!(!is_too_large, "it is larger than {} GiB, the limit for a profile", MAX_FILE >> 30);
    Ok(start)
}

fn kind_of(start: &[u8]) -> Option<FileKind> {
    let kinds = [
        (*snapshot::MAGIC, FileKind::Snapshot),
        (raw::MAGIC.to_le_bytes(), FileKind::Raw),
        (indexed::MAGIC.to_le_bytes(), FileKind::Indexed),
    ];
    kinds.into_iter().find(|(magic, _)| magic == start).map(|(_, kind)| kind)
}
