//! `memprofd symbolize`

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use profiler_profile::export::{self, RawVersion};
use profiler_profile::snapshot::{EXTENSION, Snapshot};
use profiler_profile::symbolize::{Symbolizer, has_debug_info};
use profiler_profile::{history, import};

#[derive(clap::Args)]
pub struct Arguments {
    /// A snapshot, or a directory, searched recursively
    path: PathBuf,
    /// A directory with debug files or unstripped binaries; may be repeated
    #[arg(long = "debug-dir", value_name = "DIR")]
    debug_dirs: Vec<PathBuf>,
}

pub fn run(Arguments { path, debug_dirs }: Arguments) -> Result<ExitCode> {
    for folder in &debug_dirs {
        fs::read_dir(folder).with_context(|| format!("cannot list --debug-dir {folder:?}"))?;
    }
    let mut files = import::files(&path)?;
    files.retain(|file| *file == path || file.extension().is_some_and(|it| it == EXTENSION));
    ensure!(!files.is_empty(), "no *.{EXTENSION} file under {path:?}");

    let mut symbolizer = Symbolizer::new(debug_dirs);
    let (mut status, mut lacking) = (ExitCode::SUCCESS, BTreeSet::new());
    let mut fail = |error: anyhow::Error| {
        log::error!("{error:#}");
        status = ExitCode::FAILURE;
    };
    for file in files {
        match rewrite(&file, &mut symbolizer) {
            Ok((snapshot, before)) => {
                let (after, all) = (described(&snapshot), snapshot.locations.len());
                log::info!(
                    "{file:?}: {after} of {all} call sites have debug info, {before} had before"
                );
                lacking.extend(modules_without_debug_info(&snapshot));
            }
            Err(error) => fail(error),
        }
        for earlier in history::earlier_files(&file).map_err(&mut fail).unwrap_or_default() {
            // The daemon may have thinned it out meanwhile.
            let error = rewrite(&earlier, &mut symbolizer).err().filter(|_| earlier.exists());
            error.into_iter().for_each(&mut fail);
        }
    }
    for module in lacking {
        log::info!("no debug info for {module}");
    }
    Ok(status)
}

/// Also gives how many of its call sites had debug info before.
fn rewrite(file: &Path, symbolizer: &mut Symbolizer) -> Result<(Snapshot, usize)> {
    let mut snapshot = Snapshot::read(file).with_context(|| format!("cannot read {file:?}"))?;
    let (before, file) = (described(&snapshot), std::path::absolute(file)?);
    symbolizer.progress().shown_during(|| symbolizer.symbolize(&mut snapshot, &[]));
    if history::is_entry(&file) {
        history::rewrite(&file, &snapshot)?;
    } else {
        export::write_profile_at(file.clone(), &snapshot, raw_version_beside(&file))?;
    }
    Ok((snapshot, before))
}

fn described(snapshot: &Snapshot) -> usize {
    snapshot.locations.iter().filter(|location| has_debug_info(&location.frames)).count()
}

/// The version of the existing raw file, so that rewriting keeps it. It follows the magic number.
fn raw_version_beside(snapshot: &Path) -> RawVersion {
    let mut version = [0; 8];
    let raw = File::open(snapshot.with_extension(export::RAW_EXTENSION));
    let number = raw.and_then(|raw| raw.read_exact_at(&mut version, 8)).ok();
    number.and_then(|()| RawVersion::from_repr(u64::from_le_bytes(version))).unwrap_or_default()
}

fn modules_without_debug_info(snapshot: &Snapshot) -> impl Iterator<Item = String> {
    let modules = |described| -> BTreeSet<_> {
        let alike = snapshot.locations.iter().filter(|at| has_debug_info(&at.frames) == described);
        alike.filter_map(|location| location.module).collect()
    };
    (&modules(false) - &modules(true)).into_iter().map(|index| {
        let module = &snapshot.modules[index as usize];
        match &module.build_id[..] {
            [] => format!("{:?}, which has no build id to find it by", module.path),
            id => format!("{:?}, build id {}", module.path, hex::encode(id)),
        }
    })
}
