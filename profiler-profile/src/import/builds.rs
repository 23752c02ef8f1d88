//! Finds each host's directory of one build, in copies of the daemon's store.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fs, io};

use anyhow::{Context, Result, ensure};

use super::EVIDENCE_EXTENSION;
use crate::elf::ElfFile;
use crate::terminal::wording::counted;

/// In lower-case hexadecimal digits, as a build's directory is named.
#[derive(Clone, Debug)]
pub struct BuildId(String);

impl FromStr for BuildId {
    type Err = String;

    /// Takes the digits, or the path of an executable.
    fn from_str(text: &str) -> Result<Self, String> {
        let digits = hex::decode(text.trim().trim_start_matches("0x"));
        let id = match digits.ok().filter(|_| !Path::new(text).is_file()) {
            Some(id) => id,
            None => (ElfFile::open_linked(text.as_ref()).map(|it| it.build_id))
                .map_err(|error| format!("it is neither a build id nor a program: {error:#}"))?,
        };
        match id.is_empty() {
            true => Err("it has no build id; link it with -Wl,--build-id".into()),
            false => Ok(Self(hex::encode(id))),
        }
    }
}

impl BuildId {
    /// The directories at or under `paths` that hold a merged profile of this build.
    pub fn folders_under(&self, paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
        let (mut unvisited, mut found, mut others) = (paths.to_vec(), Vec::new(), Vec::new());
        while let Some(folder) = unvisited.pop() {
            let has = |extension| folder.join("merged").with_extension(extension).exists();
            if has(EVIDENCE_EXTENSION) || has("profdata") {
                let is_wanted =
                    fs::canonicalize(&folder)?.ends_with(&self.0) || folder.ends_with(&self.0);
                if is_wanted { &mut found } else { &mut others }.push(folder);
            } else {
                let inside =
                    subfolders(&folder).with_context(|| format!("cannot list {folder:?}"))?;
                unvisited.extend(inside);
            }
        }
        let other = others.first().map_or(String::new(), |first| {
            format!("; there is only {first:?}, among {}", counted(others.len() as u64, "other"))
        });
        ensure!(
            !found.is_empty(),
            "no host has a merged profile in a folder named {}{other}",
            self.0
        );
        Ok(found)
    }
}

/// Follows no link but that to a store's `builds`, since others could loop.
fn subfolders(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut all = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_name() == "builds"
            && entry.path().is_dir()
            && folder.join("profiles").is_dir()
        {
            return Ok(vec![entry.path()]);
        }
        if entry.file_type()?.is_dir() {
            all.push(entry.path());
        }
    }
    Ok(all)
}
