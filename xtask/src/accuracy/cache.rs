//! Caches files that are slow to make, under a hash of all their inputs.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempDir;

pub struct Cache {
    folder: PathBuf,
}

impl Cache {
    pub fn open(folder: PathBuf) -> Result<Self> {
        fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        Ok(Self { folder })
    }

    /// The path of the file or folder for `inputs`. If it is missing, `make` creates it.
    pub fn get(
        &self,
        name: &str,
        inputs: &[&[u8]],
        make: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let mut hasher = blake3::Hasher::new();
        for input in inputs {
            hasher.update(&input.len().to_le_bytes()).update(input);
        }
        let entry = self.folder.join(format!("{}-{name}", &hasher.finalize().to_hex()[..16]));
        if !entry.exists() {
            eprintln!("making {name}");
            // An interrupted run must not leave anything that looks finished.
            let scratch = TempDir::new_in(&self.folder)?;
            let unfinished = scratch.path().join(name);
            make(&unfinished).with_context(|| format!("cannot make {name}"))?;
            fs::rename(unfinished, &entry)?;
        }
        Ok(entry)
    }
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;

    #[test]
    fn only_a_finished_entry_with_the_same_inputs_is_reused() {
        let folder = TempDir::new().unwrap();
        let cache = Cache::open(folder.path().to_owned()).unwrap();
        let get = |inputs: &[&[u8]], text| {
            let entry = cache.get("entry", inputs, |path| Ok(fs::write(path, text)?));
            fs::read_to_string(entry.unwrap()).unwrap()
        };
        let interrupted = cache.get("entry", &[b"a", b"b"], |path| {
            fs::write(path, "half")?;
            bail!("interrupted")
        });
        assert!(interrupted.is_err());
        assert_eq!(get(&[b"a", b"b"], "first"), "first");
        assert_eq!(get(&[b"a", b"b"], "second"), "first");
        assert_eq!(get(&[b"ab", b""], "third"), "third");
    }
}
