//! Symbolizes and writes the finished profiles of `record` and `attach`, and sums them up.

use std::path::Path;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};

use super::options::OutputOptions;
use crate::engine::{Engine, Profile};
use crate::report::{self, Digest};
use crate::{output, symbolize};

/// When this many profiles wait to be written, the next one waits too.
const QUEUE: usize = 32;

pub struct Writer {
    profiles: SyncSender<Profile>,
    thread: JoinHandle<Vec<Result<Digest>>>,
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
        let (profiles, queue) = sync_channel(QUEUE);
        let thread = thread::Builder::new().name("write".into()).spawn(move || {
            queue.iter().map(|profile| write(&folder, profile, raw_version)).collect()
        })?;
        Ok(Self { profiles, thread, show_stats: options.stats })
    }

    pub fn write(&self, profile: Profile) {
        self.profiles.send(profile).expect("the writer runs until it is finished");
    }

    /// Writes `last`, and prints the summary of everything written.
    pub fn finish(self, engine: Engine, last: Vec<Profile>) -> Result<()> {
        // First, so that the ring's memory and the symbolizer's do not add up.
        let stats = engine.stop();
        last.into_iter().for_each(|profile| self.write(profile));
        drop(self.profiles);
        let (mut digests, mut outcome) = (Vec::new(), Ok(()));
        for written in self.thread.join().expect("the writer does not panic") {
            match written {
                Ok(digest) => digests.push(digest),
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        // A closed stderr loses nothing that is not in the files.
        let _ = report::summary(&digests, &mut std::io::stderr().lock());
        if self.show_stats {
            let line = serde_json::json!({
                "events": stats.events,
                "event_thread_cpu_ns": stats.event_thread_cpu_ns,
                "peak_rss_bytes": procfs::process::Process::myself()?.status()?.vmhwm.map(|kib| kib * 1024),
            });
            eprintln!("{line}");
        }
        outcome
    }
}

fn write(
    folder: &Path,
    Profile { mut snapshot, sources }: Profile,
    raw_version: output::RawVersion,
) -> Result<Digest> {
    release_free_memory();
    symbolize::symbolize(&mut snapshot, &sources);
    release_free_memory();
    let written = output::write_profile(folder, &snapshot, raw_version)?;
    Ok(Digest::new(&snapshot, written))
}

/// glibc keeps what one thread has freed for that thread, so the stages' peaks would add up.
fn release_free_memory() {
    // SAFETY: the call takes no pointers.
    unsafe { libc::malloc_trim(0) };
}
