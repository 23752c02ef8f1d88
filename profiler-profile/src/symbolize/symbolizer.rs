//! Drives the worker processes. No debug info is parsed in this process.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::cache::{Cache, Key, Readable, bytes_of, has_debug_info};
use super::child::{Job, Worker};
use super::{ModuleSource, Progress};
use crate::snapshot::{Location, MAX_NAME_BYTES, Module, Snapshot};

/// A file that made a worker fail waits this many times longer than usual for its retry.
const RETRY_FACTOR_AFTER_FAILURE: u32 = 36;

/// No more workers are started for a snapshot once it has taken this many worker timeouts.
const WORKER_TIMEOUTS_PER_SNAPSHOT: u32 = 4;

/// The time and memory that one snapshot may still use, across all of its files.
struct SnapshotBudget {
    deadline: Instant,
    name_bytes: usize,
    is_exceeded: bool,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub debug_dirs: Vec<PathBuf>,
    /// Separated by spaces. If `None`, no server is asked.
    pub debuginfod_urls: Option<String>,
    /// The `memprofd` binary to run as the worker.
    pub program: PathBuf,
    /// The timeout of one worker.
    pub time: Duration,
    /// The limit on one worker's heap.
    pub memory_bytes: u64,
    pub cache_bytes: usize,
    /// How long to wait before looking again for a frame's missing debug info.
    pub retry_after: Duration,
}

impl Settings {
    pub fn new(debug_dirs: Vec<PathBuf>) -> Self {
        let urls = std::env::var("DEBUGINFOD_URLS").ok().filter(|urls| !urls.trim().is_empty());
        Self {
            debug_dirs,
            program: "/proc/self/exe".into(),
            time: Duration::from_secs(if urls.is_some() { 120 } else { 30 }),
            debuginfod_urls: urls,
            memory_bytes: 4 << 30,
            cache_bytes: 16 << 20,
            retry_after: Duration::from_secs(600),
        }
    }
}

/// Parses each file in a child process, and caches the results. It keeps no file descriptors open.
///
/// If a file cannot be read, only its own frames stay unsymbolized, and one warning is logged.
pub struct Symbolizer {
    settings: Settings,
    cache: Cache,
    progress: Progress,
    children_started: u64,
    peak_child_rss_bytes: u64,
}

impl Symbolizer {
    pub fn new(debug_dirs: Vec<PathBuf>) -> Self {
        Self::with(Settings::new(debug_dirs))
    }

    pub fn with(settings: Settings) -> Self {
        let (cache, progress) = Default::default();
        Self { settings, cache, progress, children_started: 0, peak_child_rss_bytes: 0 }
    }

    pub fn progress(&self) -> Progress {
        self.progress.clone()
    }

    /// Fills in [`Location::frames`] and [`Location::flow`], given a source for each of the snapshot's modules.
    ///
    /// A module without a source is searched for by its build id. Existing frames are only ever
    /// replaced by better ones.
    pub fn symbolize(&mut self, snapshot: &mut Snapshot, sources: &[ModuleSource]) {
        self.symbolize_first(snapshot.modules.len(), snapshot, sources, false);
    }

    /// The same without [`Location::flow`], for addresses that are in no stack.
    pub fn look_up_names(&mut self, snapshot: &mut Snapshot, sources: &[ModuleSource]) {
        self.symbolize_first(snapshot.modules.len(), snapshot, sources, true);
    }

    /// Symbolizes only the first `count` modules.
    pub(super) fn symbolize_first(
        &mut self,
        count: usize,
        snapshot: &mut Snapshot,
        sources: &[ModuleSource],
        names_only: bool,
    ) {
        let mut by_module = locations_by_module(&mut snapshot.locations, snapshot.modules.len());
        by_module.truncate(count);
        self.progress.expect(by_module.iter().map(Vec::len).sum());
        let mut left = SnapshotBudget {
            deadline: Instant::now() + self.settings.time * WORKER_TIMEOUTS_PER_SNAPSHOT,
            name_bytes: MAX_NAME_BYTES,
            is_exceeded: false,
        };
        for (index, (module, locations)) in snapshot.modules.iter().zip(by_module).enumerate() {
            let count = locations.len();
            self.progress.begin(&module.path);
            let source = sources.get(index);
            if let Err(error) =
                self.symbolize_module(module, source, locations, names_only, &mut left)
            {
                self.progress
                    .warn(format!("cannot start to symbolize {:?}: {error:#}", module.path));
            }
            self.progress.advance(count);
        }
        if left.is_exceeded {
            let (pid, cause) = (snapshot.process.pid, "its files take too much time or memory");
            self.progress.warn(format!("frames of process {pid} lack names: {cause}"));
        }
        self.cache.shrink_to(self.settings.cache_bytes);
    }

    /// The largest peak resident memory of any worker.
    pub fn peak_child_rss_bytes(&self) -> u64 {
        self.peak_child_rss_bytes
    }

    pub fn children_started(&self) -> u64 {
        self.children_started
    }

    fn symbolize_module(
        &mut self,
        module: &Module,
        source: Option<&ModuleSource>,
        mut locations: Vec<&mut Location>,
        names_only: bool,
        left: &mut SnapshotBudget,
    ) -> Result<()> {
        locations.retain(|location| !has_debug_info(&location.frames) || location.flow.is_none());
        if locations.is_empty() {
            return Ok(());
        }
        let entry = self.cache.entry(Key::of(module, source, names_only)?);
        let factor = if entry.readable == Readable::Whole { 1 } else { RETRY_FACTOR_AFTER_FAILURE };
        if entry.since.elapsed() >= self.settings.retry_after.saturating_mul(factor) {
            entry.forget_frames_without_debug_info();
        }
        let mut offsets: Vec<_> = locations.iter().map(|location| location.offset).collect();
        offsets.retain(|&offset| entry.location_at(offset).is_none());
        offsets.sort_unstable();
        offsets.dedup();

        while !offsets.is_empty() && entry.readable != Readable::Nothing {
            left.is_exceeded |= Instant::now() > left.deadline;
            if left.is_exceeded {
                break;
            }
            let symbol_tables_only = entry.readable == Readable::SymbolTables;
            let job = Job { module, source, offsets: &offsets, symbol_tables_only, names_only };
            let worker = Worker::start(&self.settings, &job)?;
            self.children_started += 1;
            let warning = match worker.finish() {
                Ok(answer) => {
                    self.peak_child_rss_bytes =
                        self.peak_child_rss_bytes.max(answer.peak_rss_bytes);
                    entry.add(answer.locations);
                    offsets.clear();
                    answer.warning
                }
                Err(error) => {
                    entry.readable =
                        if symbol_tables_only { Readable::Nothing } else { Readable::SymbolTables };
                    Some(format!("{error:#}"))
                }
            };
            if let Some(warning) = warning.filter(|_| !entry.has_warned) {
                let path = &module.path;
                self.progress.warn(format!("frames of {path:?} may lack names: {warning}"));
                entry.has_warned = true;
            }
        }

        for location in locations {
            let Some(found) = entry.location_at(location.offset) else { continue };
            let Some(rest) = left.name_bytes.checked_sub(bytes_of(found)) else {
                left.is_exceeded = true;
                continue;
            };
            left.name_bytes = rest;
            let is_better = has_debug_info(&found.frames) && !has_debug_info(&location.frames);
            if is_better || location.frames.is_empty() {
                location.frames.clone_from(&found.frames);
            }
            match (&found.flow, &mut location.flow) {
                (Some(new), Some(old)) if is_better && new.lacks_code => {
                    old.inlined_wrappers.clone_from(&new.inlined_wrappers);
                }
                (Some(new), old) if !new.lacks_code && (is_better || old.is_none()) => {
                    *old = Some(new.clone());
                }
                _ => {}
            }
        }
        Ok(())
    }
}

fn locations_by_module(locations: &mut [Location], modules: usize) -> Vec<Vec<&mut Location>> {
    let mut by_module: Vec<Vec<_>> = (0..modules).map(|_| vec![]).collect();
    for location in locations {
        if let Some(module) = location.module {
            by_module[module as usize].push(location);
        }
    }
    by_module
}
