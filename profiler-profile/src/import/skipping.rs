//! Reads the profiles of a directory without those that are damaged.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use profiler_memprof::{indexed, raw};

use super::find::{Listing, choose};
use super::{FileKind, Options, ProfileFile};
use crate::snapshot::Snapshot;

/// A file that was found in a directory, and could not be read.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Skipped {
    pub path: String,
    /// Names the file too.
    pub error: String,
}

/// Gives `read` what [`super::find`] finds. If that fails because files in a directory cannot be
/// read, it warns of them and calls `read` again with the rest and their number. A file that is
/// named must be sound.
///
/// The files are checked only after a failure, so that sound ones are read once.
pub fn skipping_damaged<T>(
    paths: &[PathBuf],
    options: &Options,
    except: Option<&Path>,
    read: impl FnMut(Vec<ProfileFile>, usize) -> Result<T>,
) -> Result<(T, Vec<Skipped>)> {
    replacing_damaged(paths, options, except, |_| None, read)
}

/// The same, but `stand_in` may name a file to read in place of a damaged one.
pub(crate) fn replacing_damaged<T>(
    paths: &[PathBuf],
    options: &Options,
    except: Option<&Path>,
    stand_in: fn(&Path) -> Option<PathBuf>,
    mut read: impl FnMut(Vec<ProfileFile>, usize) -> Result<T>,
) -> Result<(T, Vec<Skipped>)> {
    let mut listing = Listing::of(paths, options, except)?;
    let error = match choose(&listing).and_then(|files| read(files, 0)) {
        Ok(outcome) => return Ok((outcome, Vec::new())),
        Err(error) => error,
    };
    let mut skipped = Vec::new();
    listing.in_folders.retain_mut(|file| {
        let Err(error) = check(file) else { return true };
        skipped.push(Skipped { path: file.to_string_lossy().into(), error: format!("{error:#}") });
        stand_in(file).map(|other| *file = other).is_some()
    });
    if skipped.is_empty() || (listing.named.is_empty() && listing.in_folders.is_empty()) {
        return Err(error);
    }
    skipped.iter().for_each(|file| log::warn!("{}", file.sentence()));
    Ok((choose(&listing).and_then(|files| read(files, skipped.len()))?, skipped))
}

impl Skipped {
    pub fn sentence(&self) -> String {
        format!("a file is left out: {}", self.error)
    }
}

fn check(path: &Path) -> Result<()> {
    let source = ProfileFile::at(path)?;
    let cannot_read = || source.cannot_read();
    match source.kind {
        FileKind::Snapshot => Snapshot::read(path).map(drop).with_context(cannot_read),
        FileKind::Raw => raw::read(&source.bytes()?).map(drop).with_context(cannot_read),
        FileKind::Indexed => indexed::read(&source.bytes()?).map(drop).with_context(cannot_read),
    }
}
