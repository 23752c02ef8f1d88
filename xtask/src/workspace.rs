//! Where the checkout and its build products are.

use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

pub struct Workspace {
    pub root: PathBuf,
    pub target_dir: PathBuf,
}

impl Workspace {
    pub fn locate() -> Result<Self> {
        // Read at run time, because checkouts that share a target folder share this binary.
        let xtask = env::var_os("CARGO_MANIFEST_DIR").context("run this as `cargo xtask`")?;
        let root = Path::new(&xtask).parent().context("xtask is in no workspace")?.to_owned();
        let target_dir = match env::var_os("CARGO_TARGET_DIR") {
            Some(dir) => path::absolute(dir)?,
            None => root.join("target"),
        };
        Ok(Self { root, target_dir })
    }

    /// A cargo command in the workspace's root.
    pub fn cargo(&self, subcommand: &str) -> Command {
        let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
        cargo.current_dir(&self.root).env("CARGO_TARGET_DIR", &self.target_dir).arg(subcommand);
        // These describe xtask itself. A build script that watches them would run again whenever
        // cargo is called by turns from here and from a shell.
        let is_own =
            |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
        for (name, _) in env::vars_os().filter(|it| it.0.to_str().is_some_and(is_own)) {
            cargo.env_remove(name);
        }
        cargo
    }

    /// The files at or below `path`, sorted. `path` and the results are relative to the root.
    pub fn files(&self, path: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let path = path.as_ref();
        let absolute = self.root.join(path);
        if absolute.is_file() {
            return Ok(vec![path.to_owned()]);
        }
        let entries =
            fs::read_dir(&absolute).with_context(|| format!("cannot list {}", path.display()))?;
        let mut files = Vec::new();
        for entry in entries {
            files.extend(self.files(path.join(entry?.file_name()))?);
        }
        files.sort();
        Ok(files)
    }

    /// The stems of a folder's files that contain one of `words`, or of all when there are no words.
    pub fn file_stems(&self, folder: &str, words: &[String]) -> Result<Vec<String>> {
        let files = self.files(folder)?;
        let mut names: Vec<String> =
            files.iter().filter_map(|file| Some(file.file_stem()?.to_str()?.to_owned())).collect();
        for word in words {
            ensure!(names.iter().any(|name| name.contains(word)), "no `{word}` in {folder}");
        }
        names.retain(|name| words.is_empty() || words.iter().any(|word| name.contains(word)));
        Ok(names)
    }
}
