//! Chooses the snapshots that a report covers.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use super::totals::Totals;
use super::wording;
use crate::snapshot::EXTENSION;

/// The latest snapshot file of each process image at or under `path`, most bytes first.
pub fn snapshots(path: &Path) -> anyhow::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        super::read(path)?;
        return Ok(vec![path.to_owned()]);
    }
    let files = files_under(path)?;
    ensure!(
        !files.is_empty(),
        "no *.{EXTENSION} file under {}: name a folder that `record` or `attach` wrote",
        wording::path(path)
    );

    let mut versions_by_image = BTreeMap::<_, Vec<_>>::new();
    for file in files {
        let snapshot = super::read(&file)?;
        let bytes = Totals::of(&snapshot).alloc_bytes;
        let process = snapshot.process;
        let image = (process.pid, process.start_ticks, process.exec_count, process.boot_id);
        let version = (snapshot.capture.taken_unix_ns(), bytes, file);
        versions_by_image.entry(image).or_default().push(version);
    }
    let mut latest: Vec<_> =
        versions_by_image.into_values().filter_map(|versions| versions.into_iter().max()).collect();
    latest.sort_by_key(|&(_, bytes, _)| Reverse(bytes));
    Ok(latest.into_iter().map(|(.., file)| file).collect())
}

/// Links to folders are not followed, so the walk ends.
pub fn files_under(top: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let (mut folders, mut files) = (vec![top.to_owned()], vec![]);
    while let Some(folder) = folders.pop() {
        let cannot_list = || format!("cannot list {}", wording::path(&folder));
        for entry in fs::read_dir(&folder).with_context(cannot_list)? {
            let entry = entry.with_context(cannot_list)?;
            let path = entry.path();
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                folders.push(path);
            } else if path.extension().is_some_and(|it| it == EXTENSION) && path.is_file() {
                files.push(path);
            }
        }
    }
    Ok(files)
}
