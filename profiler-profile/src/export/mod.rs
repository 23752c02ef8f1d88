//! The files of a profile: its snapshot, LLVM's two MemProf formats, and pprof.

mod accesses;
mod folder;
mod indexed;
pub mod otlp;
mod pprof;
mod raw;

use std::io::Write;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::thread;

pub(crate) use accesses::{is_unknown, mib_for_llvm};
pub use folder::{
    create as create_folder, is_disk_full, name as folder_name, replace, write_atomically,
};
pub use indexed::indexed_profile;
pub use pprof::{PprofWriter, Scrapes};
pub use profiler_memprof::raw::Version as RawVersion;
pub use raw::raw_profile;

use crate::snapshot::{self, Snapshot, View};

const FILE_STEM: &str = "heap";
pub const RAW_EXTENSION: &str = "memprofraw";

/// What [`write_profile`] wrote.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Written {
    pub folder: PathBuf,
    pub snapshot: PathBuf,
    pub raw: PathBuf,
    pub indexed: PathBuf,
    pub pprof: PathBuf,
    /// The number of contexts, after merging those with equal symbolized stacks.
    pub contexts: u64,
    /// Contexts that the `.memprofraw` lacks, because none of their frames is in a file.
    pub dropped_from_raw: u64,
    /// Contexts that the `.profdata` lacks, because none of their frames has debug info.
    pub dropped_from_indexed: u64,
}

impl Written {
    fn new(
        snapshot: PathBuf,
        view: &View,
        [dropped_from_raw, dropped_from_indexed]: [u64; 2],
    ) -> Self {
        let (folder, [raw, indexed, pprof]) =
            (snapshot.parent().unwrap_or(&snapshot).to_owned(), derived_files(&snapshot));
        let contexts = view.contexts.len() as u64;
        Self {
            folder,
            snapshot,
            raw,
            indexed,
            pprof,
            contexts,
            dropped_from_raw,
            dropped_from_indexed,
        }
    }

    pub fn files(&self) -> [&Path; 4] {
        [&self.snapshot, &self.raw, &self.indexed, &self.pprof]
    }
}

/// Writes a symbolized snapshot's files into its process image's directory under `dir`.
///
/// Each file replaces that of an earlier snapshot atomically.
pub fn write_profile(
    dir: &Path,
    snapshot: &Snapshot,
    raw_version: RawVersion,
) -> anyhow::Result<Written> {
    let folder = folder::create(dir, &snapshot.process)?;
    write_profile_at(snapshot_in(&folder), snapshot, raw_version)
}

/// As [`write_profile`], for a user who waits. The files are written side by side, and `meanwhile`
/// gets the view that they are made from.
pub fn write_profile_quickly<'a, T>(
    dir: &Path,
    snapshot: &'a Snapshot,
    raw_version: RawVersion,
    meanwhile: impl FnOnce(&View) -> T,
) -> anyhow::Result<(Written, View<'a>, T)> {
    let (snapshot_file, view) =
        (snapshot_in(&folder::create(dir, &snapshot.process)?), OnceLock::new());
    let [raw, indexed, pprof] = derived_files(&snapshot_file);
    // Two threads share the work, and the one that is free first writes the indexed file.
    let in_indexed = OnceLock::new();
    let write_indexed = |view| {
        in_indexed.get_or_init(|| write_atomically(&indexed, |out| indexed::write(view, out)));
    };
    let (in_raw, outcome) = thread::scope(|scope| {
        let other = thread::Builder::new().spawn_scoped(scope, || {
            let view = view.get_or_init(|| View::new(snapshot));
            write_raw(&raw, view, raw_version).inspect(|_| write_indexed(view))
        })?;
        write_snapshot(&snapshot_file, snapshot)?;
        let view = view.get_or_init(|| View::new(snapshot));
        write_pprof(&pprof, view)?;
        let outcome = meanwhile(view);
        write_indexed(view);
        anyhow::Ok((other.join().unwrap_or_else(|it| resume_unwind(it))?, outcome))
    })?;
    let dropped = [in_raw, in_indexed.into_inner().expect("it was written above")?];
    let view = view.into_inner().expect("it was made above");
    Ok((Written::new(snapshot_file, &view, dropped), view, outcome))
}

/// Writes a snapshot to `snapshot_file`, and the other files beside it under the same stem.
pub fn write_profile_at(
    snapshot_file: PathBuf,
    snapshot: &Snapshot,
    raw_version: RawVersion,
) -> anyhow::Result<Written> {
    // Only the snapshot is synced, because the other files can be regenerated from it.
    write_snapshot(&snapshot_file, snapshot)?;
    write_derived(snapshot_file, snapshot, raw_version)
}

/// The files that are made from a snapshot, and lie beside it.
pub fn derived_files(snapshot_file: &Path) -> [PathBuf; 3] {
    [RAW_EXTENSION, "profdata", "pb.gz"].map(|extension| snapshot_file.with_extension(extension))
}

/// Writes only the [`derived_files`] of a snapshot that is in `snapshot_file` already.
pub fn write_derived(
    snapshot_file: PathBuf,
    snapshot: &Snapshot,
    raw_version: RawVersion,
) -> anyhow::Result<Written> {
    let ([raw, indexed, pprof], view) = (derived_files(&snapshot_file), View::new(snapshot));
    let dropped = [
        write_raw(&raw, &view, raw_version)?,
        write_atomically(&indexed, |out| indexed::write(&view, out))?,
    ];
    write_pprof(&pprof, &view)?;
    Ok(Written::new(snapshot_file, &view, dropped))
}

/// Returns how many contexts it leaves out.
fn write_raw(path: &Path, view: &View, version: RawVersion) -> anyhow::Result<u64> {
    write_atomically(path, |out| {
        let profile = raw_profile(view);
        profiler_memprof::raw::write(&profile, version, out).map(|()| profile.dropped())
    })
}

fn write_pprof(path: &Path, view: &View) -> anyhow::Result<()> {
    write_atomically(path, |out| {
        let mut writer = PprofWriter::new(out);
        writer.add(view)?;
        writer.finish()
    })
}

/// Writes only the snapshot, and syncs it to the disk.
pub fn write_snapshot(path: &Path, snapshot: &Snapshot) -> anyhow::Result<()> {
    write_atomically(path, |out| {
        snapshot.write_to(&mut *out)?;
        out.flush()?;
        out.get_ref().sync_data()
    })
}

/// The path of the snapshot in a process image's directory.
pub fn snapshot_in(folder: &Path) -> PathBuf {
    folder.join(FILE_STEM).with_extension(snapshot::EXTENSION)
}

/// Writes only the indexed MemProf file.
pub fn write_indexed(path: &Path, snapshot: &Snapshot) -> anyhow::Result<()> {
    write_atomically(path, |out| indexed::write(&View::new(snapshot), out)).map(drop)
}
