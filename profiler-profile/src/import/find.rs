//! Expands the paths that the user gave into the files to read.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};

use super::choose::each_process_once;
use super::{FileKind, Options, ProfileFile};
use crate::file::file_name;
use crate::history::is_history;
use crate::snapshot::EXTENSION;

/// Ends the name of a file that is kept only for its owner to look at.
pub const SET_ASIDE_EXTENSION: &str = "aside";

/// Ends the name of the snapshot that a build's merged profile was made from. It is not named as a
/// snapshot, because it repeats the state directory's other ones.
pub const EVIDENCE_EXTENSION: &str = "evidence";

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
    choose(&Listing::of(paths, options, except)?)
}

pub(super) struct Listing {
    pub named: Vec<PathBuf>,
    pub in_folders: Vec<PathBuf>,
}

impl Listing {
    pub fn of(paths: &[PathBuf], options: &Options, except: Option<&Path>) -> Result<Self> {
        let (folders, named): (Vec<_>, _) = paths.iter().cloned().partition(|path| path.is_dir());
        let mut in_folders = Vec::new();
        for folder in folders {
            in_folders.extend(in_folder(&folder, options, except)?);
        }
        in_folders.sort();
        in_folders.dedup();
        Ok(Self { named, in_folders })
    }
}

pub(super) fn choose(Listing { named, in_folders }: &Listing) -> Result<Vec<ProfileFile>> {
    let sources = named.iter().chain(in_folders).map(|path| ProfileFile::at(path));
    let mut sources = sources.collect::<Result<Vec<_>>>()?;
    sources.sort();
    let mut seen = BTreeSet::new();
    sources.retain(|source| {
        let is_seen = |extension| seen.contains(&identity(&source.path.with_extension(extension)));
        let is_derived = source.kind != FileKind::Snapshot
            && [EXTENSION, EVIDENCE_EXTENSION].into_iter().any(is_seen);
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
        if is_named_snapshot(&file) || is_named_evidence(&file) || is_llvms(&file)? {
            profiles.push(file);
        }
    }
    ensure!(!profiles.is_empty(), no_profile(path));
    Ok(profiles)
}

/// Takes only one kind of file from a directory, because the other kinds are usually derived from
/// it.
fn in_folder(dir: &Path, options: &Options, except: Option<&Path>) -> Result<Vec<PathBuf>> {
    let (mut files, except) = (files_under(dir)?, except.and_then(identity));
    files.retain(|file| except.is_none() || identity(file) != except);
    let (snapshots, mut others): (Vec<_>, Vec<_>) =
        files.into_iter().partition(|file| is_named_snapshot(file));
    if !snapshots.is_empty() {
        let is_derived =
            |file: &Path| file.with_extension(EXTENSION).exists() || has_evidence(file);
        others.retain(|file| is_named_llvms(file) && !is_derived(file));
        note_left_out(others.iter(), "snapshots");
        return Ok(snapshots);
    }

    let (mut raw, mut indexed, mut damaged) = (vec![], vec![], vec![]);
    // A build's evidence takes the place of its indexed file, which has only the classes.
    others.retain(|file| !(is_named_llvms(file) && has_evidence(file)));
    for file in others {
        match ProfileFile::kind_at(&file) {
            _ if is_named_evidence(&file) => indexed.push(file),
            Ok(Some(FileKind::Raw)) => raw.push(file),
            Ok(Some(FileKind::Indexed)) => indexed.push(file),
            Ok(_) if !is_named_llvms(&file) => {}
            _ => damaged.push(file),
        }
    }
    let takes_raw = indexed.is_empty() || !(raw.is_empty() || options.binaries.is_empty());
    let (mut taken, left, kind) =
        if takes_raw { (raw, indexed, "raw files") } else { (indexed, raw, "indexed files") };
    note_left_out(left.iter(), kind);
    taken.append(&mut damaged);
    ensure!(!taken.is_empty(), no_profile(dir));
    Ok(taken)
}

fn has_evidence(file: &Path) -> bool {
    let evidence = file.with_extension(EVIDENCE_EXTENSION);
    is_named_evidence(&evidence) && evidence.is_file()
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

fn is_named_evidence(file: &Path) -> bool {
    file_name(file).strip_prefix("merged.") == Some(EVIDENCE_EXTENSION)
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
/// written, those that the daemon has set aside, and a recording's earlier snapshots.
fn files_under(top: &Path) -> Result<Vec<PathBuf>> {
    let (mut folders, mut files) = (vec![top.to_owned()], vec![]);
    while let Some(folder) = folders.pop() {
        let cannot_list = || format!("cannot list {folder:?}");
        let entries = match fs::read_dir(&folder) {
            // The daemon has just deleted an old profile.
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                bail!("{}: permission denied; what was recorded as root needs sudo", cannot_list())
            }
            entries => entries.with_context(cannot_list)?,
        };
        for entry in entries {
            let entry = entry.with_context(cannot_list)?;
            let is_passed_over = entry.file_name().as_encoded_bytes().starts_with(b".tmp")
                || entry.path().extension().is_some_and(|it| it == SET_ASIDE_EXTENSION);
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                folders.extend(Some(entry.path()).filter(|it| !is_history(it)));
            } else if !is_passed_over && entry.path().is_file() {
                files.push(entry.path());
            }
        }
    }
    files.sort();
    Ok(files)
}
