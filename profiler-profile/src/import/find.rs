//! Expands the paths that the user gave into the files to read.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::choose::each_process_once;
use super::{FileKind, Options, ProfileFile};
use crate::file::file_name;
use crate::snapshot::EXTENSION;

/// Finds the profiles at or under `paths`. The result does not depend on the order of `paths`.
///
/// So that nothing counts twice, this drops a repeated file, an earlier snapshot of the same
/// process, and a file that was exported from a snapshot beside it. Directory searches skip
/// `except`.
pub fn find(
    paths: &[PathBuf],
    options: &Options,
    except: Option<&Path>,
) -> Result<Vec<ProfileFile>> {
    let mut sources = Vec::new();
    for path in paths {
        match path.is_dir() {
            true => sources.extend(in_folder(path, options, except)?),
            false => sources.push(ProfileFile::at(path)?),
        }
    }
    sources.sort();
    let mut seen = BTreeSet::new();
    sources.retain(|source| {
        let snapshot = identity(&source.path.with_extension(EXTENSION));
        let is_derived = source.kind != FileKind::Snapshot && seen.contains(&snapshot);
        !is_derived && identity(&source.path).is_none_or(|file| seen.insert(Some(file)))
    });
    each_process_once(sources)
}

/// Every file at or under `path` that is a profile or is named like one, in order.
pub fn files(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut profiles = Vec::new();
    for file in files_under(path)? {
        if is_named_snapshot(&file) || is_llvms(&file)? {
            profiles.push(file);
        }
    }
    ensure!(!profiles.is_empty(), no_profile(path));
    Ok(profiles)
}

/// Takes only one kind of file from a directory, because the other kinds are usually derived from
/// it.
fn in_folder(dir: &Path, options: &Options, except: Option<&Path>) -> Result<Vec<ProfileFile>> {
    let (mut files, except) = (files_under(dir)?, except.and_then(identity));
    files.retain(|file| except.is_none() || identity(file) != except);
    let (snapshots, mut others): (Vec<_>, Vec<_>) =
        files.into_iter().partition(|file| is_named_snapshot(file));
    if !snapshots.is_empty() {
        others.retain(|file| is_named_llvms(file) && !file.with_extension(EXTENSION).exists());
        note_left_out(others.iter(), "snapshots");
        return snapshots.iter().map(|path| ProfileFile::at(path)).collect();
    }

    let mut sources = Vec::new();
    for file in others {
        if is_llvms(&file)? {
            sources.push(ProfileFile::at(&file)?);
        }
    }
    ensure!(!sources.is_empty(), no_profile(dir));
    let (raw, indexed): (Vec<_>, Vec<_>) =
        sources.into_iter().partition(|it| it.kind == FileKind::Raw);
    let takes_raw = indexed.is_empty() || !(raw.is_empty() || options.binaries.is_empty());
    let (taken, left, kind) =
        if takes_raw { (raw, indexed, "raw files") } else { (indexed, raw, "indexed files") };
    note_left_out(left.iter().map(|source| &source.path), kind);
    Ok(taken)
}

fn note_left_out<'a>(mut files: impl ExactSizeIterator<Item = &'a PathBuf>, taken: &str) {
    if let Some(first) = files.next() {
        let more = match files.len() {
            0 => String::new(),
            more => format!(" and {more} more"),
        };
        log::info!("only the {taken} in the directory are read; to add {first:?}{more}, list them");
    }
}

fn no_profile(folder: &Path) -> String {
    format!(
        "no *.{EXTENSION} file or MemProf profile under {folder:?}: name a folder that `record` or \
         `attach` wrote"
    )
}

fn is_named_snapshot(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension == EXTENSION)
}

/// LLVM's runtime writes `memprof.profraw.PID`.
fn is_named_llvms(file: &Path) -> bool {
    let name = file_name(file);
    name.starts_with("memprof.profraw.")
        || name.ends_with(".memprofraw")
        || name.ends_with("profdata")
}

/// A matching name is enough, so that a damaged profile is reported instead of skipped.
fn is_llvms(file: &Path) -> Result<bool> {
    Ok(is_named_llvms(file)
        || matches!(ProfileFile::kind_at(file)?, Some(FileKind::Raw | FileKind::Indexed)))
}

fn identity(file: &Path) -> Option<(u64, u64)> {
    fs::metadata(file).ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

/// Does not follow symbolic links to directories, which could loop. Skips files still being
/// written.
fn files_under(top: &Path) -> Result<Vec<PathBuf>> {
    let (mut folders, mut files) = (vec![top.to_owned()], vec![]);
    while let Some(folder) = folders.pop() {
        let cannot_list = || format!("cannot list {folder:?}");
        for entry in fs::read_dir(&folder).with_context(cannot_list)? {
            let entry = entry.with_context(cannot_list)?;
            let is_temporary = entry.file_name().as_encoded_bytes().starts_with(b".tmp");
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                folders.push(entry.path());
            } else if !is_temporary && entry.path().is_file() {
                files.push(entry.path());
            }
        }
    }
    files.sort();
    Ok(files)
}
