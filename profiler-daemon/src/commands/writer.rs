//! Symbolizes and writes the finished profiles of `record` and `attach`, and sums them up.

use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};

use super::options::OutputOptions;
use profiler_capture::engine::Engine;
use profiler_capture::process;
use profiler_profile::export;
use profiler_profile::os::{peak_resident_bytes, release_free_memory};
use profiler_profile::report::{self, Digest};
use profiler_profile::snapshot::Snapshot;
use profiler_profile::symbolize::Profile;
use profiler_profile::symbolize::{Progress, Symbolizer};

/// When this many profiles wait to be written, the next one waits too.
const QUEUE: usize = 32;

enum Work {
    Unnamed(Profile),
    Named(Snapshot),
}

pub struct Writer {
    work: SyncSender<Work>,
    /// Also gives the most that memprofd and its symbolizer had resident together.
    thread: JoinHandle<(Vec<Result<Digest>>, u64)>,
    progress: Progress,
    show_stats: bool,
}

impl Writer {
    /// Fails now, rather than after a long run, where the folder cannot be written.
    pub fn start(options: &OutputOptions) -> Result<Self> {
        let (folder, raw_version) = (options.output.clone(), options.raw_version);
        (std::fs::create_dir_all(&folder).and_then(|()| tempfile::tempfile_in(&folder)))
            .with_context(|| {
                format!("cannot write to {folder:?}; choose another folder with -o")
            })?;
        let mut symbolizer = Symbolizer::new(options.debug_dir.clone());
        let progress = symbolizer.progress();
        let (work, queue) = sync_channel(QUEUE);
        let thread = thread::Builder::new().name("write".into()).spawn(move || {
            let mut peak_with_child = 0;
            let write = |work| {
                release_free_memory();
                let resident = process::memory(std::process::id()).resident;
                let snapshot = match work {
                    Work::Unnamed(profile) => profile.named(&mut symbolizer),
                    Work::Named(snapshot) => snapshot,
                };
                peak_with_child = peak_with_child.max(resident + symbolizer.peak_child_rss_bytes());
                release_free_memory();
                let written = export::write_profile(&folder, &snapshot, raw_version)?;
                Ok(Digest::new(&snapshot, written))
            };
            (queue.iter().map(write).collect(), peak_with_child)
        })?;
        Ok(Self { work, thread, progress, show_stats: options.stats })
    }

    pub fn write(&self, profile: Profile) {
        self.work.send(Work::Unnamed(profile)).expect("the writer runs until it is finished");
    }

    pub fn write_named(&self, snapshot: Snapshot) {
        self.work.send(Work::Named(snapshot)).expect("the writer runs until it is finished");
    }

    /// Writes `last`, and prints the summary of everything written.
    pub fn finish(self, engine: Option<Engine>, last: Vec<Profile>) -> Result<()> {
        // First, so that the ring's memory and the symbolizer's do not add up.
        let stats = engine.map(Engine::stop).unwrap_or_default();
        let show_stats = self.show_stats;
        // Not before, while the terminal is the command's.
        let (all_written, peak_with_child) = self.progress.clone().shown_during(|| {
            last.into_iter().for_each(|profile| self.write(profile));
            drop(self.work);
            self.thread.join().expect("the writer does not panic")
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
                "event_thread_cpu_ns": stats.event_thread_cpu_ns,
                "peak_rss_bytes": peak_resident_bytes()?.max(peak_with_child),
            });
            eprintln!("{line}");
        }
        outcome
    }
}
