//! The sink that symbolizes and writes the last profiles of `record` and `attach`, and sums them up.

use std::path::PathBuf;

use anyhow::{Context, Result};
use profiler_capture::session::ReaderStats;
use profiler_capture::{process, thread};
use profiler_profile::export;
use profiler_profile::os::{peak_resident_bytes, release_free_memory};
use profiler_profile::report::{self, Digest};
use profiler_profile::snapshot::{EXTENSION, Snapshot};
use profiler_profile::symbolize::{Profile, Progress, Symbolizer};

use super::options::OutputOptions;
use crate::own_labels;
use crate::sink::{self, Jobs, Sink};

const MANY_CONTEXTS: usize = 10_000;

pub enum Finished {
    Raw(Profile),
    Symbolized(Snapshot),
}

impl Finished {
    pub fn snapshot(&self) -> &Snapshot {
        let (Self::Raw(Profile { snapshot, .. }) | Self::Symbolized(snapshot)) = self;
        snapshot
    }
}

pub struct Writer {
    /// It also gives the most that memprofd and its symbolizer had resident together.
    sink: Sink<Finished, (Vec<Result<Digest>>, u64)>,
    progress: Progress,
    show_stats: bool,
}

impl Writer {
    /// Fails now, rather than after a long run, if the folder cannot be written.
    pub fn start(options: &OutputOptions) -> Result<Self> {
        let (folder, raw_version) = (options.output.clone(), options.raw_version);
        (std::fs::create_dir_all(&folder).and_then(|()| tempfile::tempfile_in(&folder)))
            .with_context(|| {
                format!("cannot write to {folder:?}; choose another folder with -o")
            })?;
        let mut symbolizer = Symbolizer::new(options.debug_dir.clone());
        let (progress, wrappers) = (symbolizer.progress(), options.wrappers.clone());
        let labels = own_labels::resolve(&options.label, &[]);
        let sink = Sink::start("write", move |jobs: Jobs<Finished>| {
            let (mut peak_with_child, mut spare_folder) = (0, None);
            let write = |finished| {
                release_free_memory();
                let resident = process::memory(std::process::id()).resident;
                let mut snapshot = match finished {
                    Finished::Raw(profile) => profile.symbolized(&mut symbolizer),
                    Finished::Symbolized(snapshot) => snapshot,
                };
                snapshot.capture.wrappers.extend(&wrappers);
                snapshot.process.labels.extend(labels.clone());
                peak_with_child = peak_with_child.max(resident + symbolizer.peak_child_rss_bytes());
                release_free_memory();
                let (written, view, digest) =
                    export::write_profile_quickly(&folder, &snapshot, raw_version, Digest::new)
                        .map_err(|error| rescue(&snapshot, &mut spare_folder, error))?;
                let digest = digest.with_files(&view, written);
                drop(view);
                // The user need not wait while a large profile is freed.
                if snapshot.contexts.len() > MANY_CONTEXTS {
                    let _freed_anyway = thread::spawn("free", move || drop(snapshot));
                }
                Ok(digest)
            };
            (jobs.map(write).collect(), peak_with_child)
        })?;
        Ok(Self { sink, progress, show_stats: options.stats })
    }

    /// Waits while the queue is full.
    pub fn write(&self, finished: Finished) {
        self.sink.wait_for_room();
        let bytes = sink::bytes_of(finished.snapshot());
        self.sink.send(finished, bytes);
    }

    /// Writes `last`, and prints the summary of everything written.
    pub fn finish(self, stats: ReaderStats, last: Vec<Finished>) -> Result<()> {
        let show_stats = self.show_stats;
        // Progress is shown only now, because until now the terminal was the command's.
        let (all_written, peak_with_child) = self.progress.clone().shown_during(|| {
            last.into_iter().for_each(|finished| self.write(finished));
            self.sink.finish()
        });
        let (mut digests, mut outcome) = (Vec::new(), Ok(()));
        for written in all_written {
            match written {
                Ok(digest) => digests.push(digest),
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        // A closed stderr loses nothing that is not in the files.
        let _ = report::summary(&digests, &mut std::io::stderr().lock());
        if show_stats {
            let line = serde_json::json!({
                "events": stats.events,
                "event_thread_cpu_ns": stats.cpu_time.as_nanos() as u64,
                "peak_rss_bytes": peak_resident_bytes()?.max(peak_with_child),
            });
            eprintln!("{line}");
        }
        outcome
    }
}

/// A run may be impossible to repeat, so on a full disk its snapshots go to a temporary directory.
/// Returns `error`, with where they are.
fn rescue(
    snapshot: &Snapshot,
    folder: &mut Option<PathBuf>,
    error: anyhow::Error,
) -> anyhow::Error {
    if !export::is_disk_full(&error) {
        return error;
    }
    if folder.is_none() {
        *folder = tempfile::TempDir::with_prefix("memprofd-").ok().map(tempfile::TempDir::keep);
    }
    let Some(folder) = folder else { return error };
    let name = format!("{}.{EXTENSION}", export::folder_name(&snapshot.process));
    match export::write_snapshot(&folder.join(name), snapshot) {
        Ok(()) => error.context(format!("snapshots that did not fit are in {folder:?}")),
        Err(_) => error,
    }
}
