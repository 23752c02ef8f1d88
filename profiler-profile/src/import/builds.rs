//! Finds each host's directory of one build, in copies of the daemon's store.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fs, io};

use anyhow::{Context, Result, ensure};

use super::EVIDENCE_EXTENSION;
use crate::elf::ElfFile;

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
        let (mut unvisited, mut visited) = (paths.to_vec(), BTreeSet::new());
        let (mut found, mut other) = (Vec::new(), None);
        while let Some(folder) = unvisited.pop() {
            let cannot_list = || format!("cannot list {folder:?}");
            let real = fs::canonicalize(&folder).with_context(cannot_list)?;
            let is_wanted = real.ends_with(&self.0) || folder.ends_with(&self.0);
            let has = |extension| folder.join("merged").with_extension(extension).exists();
            // Links are followed, and may loop.
            if !visited.insert(real) {
                continue;
            }
            if has(EVIDENCE_EXTENSION) || has("profdata") {
                if is_wanted {
                    found.push(folder)
                } else {
                    other = Some(folder)
                }
                continue;
            }
            let (inside, wanted) = (subfolders(&folder).with_context(cannot_list)?, &self.0);
            // The user may have named the folder of all copies after the build too.
            if is_wanted
                && (inside.is_empty() || folder.ends_with(Path::new("builds").join(wanted)))
            {
                log::warn!("{folder:?} is left out, since it has no merged profile");
            } else {
                unvisited.extend(inside);
            }
        }
        let other = other.map_or(String::new(), |it| format!("; another build is in {it:?}"));
        ensure!(
            !found.is_empty(),
            "no host has a merged profile in a folder named {}{other}",
            self.0
        );
        Ok(found)
    }
}

/// Of a whole store, only `builds`.
fn subfolders(folder: &Path) -> io::Result<Vec<PathBuf>> {
    if folder.join("builds").is_dir() && folder.join("profiles").is_dir() {
        return Ok(vec![folder.join("builds")]);
    }
    let all = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
    all.filter(|path: &io::Result<PathBuf>| path.as_ref().map_or(true, |it| it.is_dir())).collect()
}
