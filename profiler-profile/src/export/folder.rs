//! The private directory of one process image, and atomic writes into it.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufWriter};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use tempfile::NamedTempFile;

use crate::snapshot::ProcessInfo;

const MAX_COMM_CHARS: usize = 32;
const WRITE_BUFFER: usize = 128 << 10;

/// Creates the directory under `dir`, or returns the one that an earlier snapshot created.
pub fn create(dir: &Path, process: &ProcessInfo) -> anyhow::Result<PathBuf> {
    let folder = dir.join(name(process));
    fs::create_dir_all(dir)
        .and_then(|()| DirBuilder::new().recursive(true).mode(0o700).create(&folder))
        .with_context(|| format!("cannot create {}", folder.display()))?;
    // The name is predictable, and `dir` may be open to other users.
    ensure!(!folder.is_symlink(), "{} is a symbolic link, not a folder", folder.display());
    Ok(folder)
}

/// The target controls its `comm`, so any character that is special in a path or a shell is
/// replaced.
pub fn name(process: &ProcessInfo) -> String {
    let safe = |(at, c): (usize, char)| match c {
        '.' | '-' | '+' if at > 0 => c,
        _ if c.is_ascii_alphanumeric() => c,
        _ => '_',
    };
    let comm: String = process.comm.chars().take(MAX_COMM_CHARS).enumerate().map(safe).collect();
    let comm = if comm.is_empty() { "process" } else { &comm };
    format!("{comm}-{}-{}-{}", process.pid, process.start_ticks, process.exec_count)
}

/// Replaces `path` with a file that only its owner can read. On an error, the old file stays.
pub fn write_atomically<T>(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<&File>) -> io::Result<T>,
) -> anyhow::Result<T> {
    let attempt = || {
        let temporary = NamedTempFile::new_in(path.parent().context("it is in no folder")?)?;
        let mut out = BufWriter::with_capacity(WRITE_BUFFER, temporary.as_file());
        let outcome = write(&mut out)?;
        out.into_inner().map_err(io::Error::from)?;
        replace(temporary, path)?;
        anyhow::Ok(outcome)
    };
    attempt().with_context(|| format!("cannot write {}", path.display()))
}

pub fn is_disk_full(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
    matches!(kind, Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded))
}

/// Renames `temporary` to `path`. If a file is mounted there, only its contents can be replaced.
pub fn replace(temporary: NamedTempFile, path: &Path) -> io::Result<()> {
    match temporary.persist(path) {
        Ok(_) => Ok(()),
        Err(failed) if failed.error.kind() == io::ErrorKind::ResourceBusy => {
            io::copy(&mut failed.file.reopen()?, &mut File::create(path)?).map(drop)
        }
        Err(failed) => Err(failed.error),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_failed_write_keeps_the_old_file_and_leaves_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        write_atomically(&path, |out| out.write_all(b"old")).unwrap();

        let failed = write_atomically::<()>(&path, |out| {
            out.write_all(&[0; 2 * WRITE_BUFFER])?;
            Err(io::ErrorKind::StorageFull.into())
        });

        assert!(failed.is_err());
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
