//! The probes of one process: which files they are on, and whether their hits count.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::thread;

use anyhow::{Context, Result, ensure};
use profiler_common::slot::MAX_ALLOCATOR_FILES;

use super::Shared;
use crate::probes::{self, Link, Linker, SlotLease, Ticker};
use crate::process::{MappedFile, Mapping};
use crate::snapshot::Losses;

pub(super) struct Probing {
    linker: Arc<Linker>,
    ticker: Arc<Ticker>,
    tick_hz: u32,
    slot: Arc<SlotLease>,
    pid: u32,
    /// The number that the process's events carry.
    process: u32,
    /// The files with an allocator, in the order of the slot's code ranges.
    allocators: Vec<Arc<MappedFile>>,
    /// `None` while paused.
    links: Option<Vec<Link>>,
}

impl Probing {
    pub fn new(shared: &Shared, slot: SlotLease, pid: u32, process: u32, tick_hz: u32) -> Self {
        let (linker, ticker) = (Arc::clone(&shared.linker), Arc::clone(&shared.ticker));
        let slot = Arc::new(slot);
        Self { linker, ticker, tick_hz, slot, pid, process, allocators: Vec::new(), links: None }
    }

    pub fn has_allocator(&self) -> bool {
        !self.allocators.is_empty()
    }

    /// Takes note of a mapping, and probes the allocator in its file if there is one.
    pub fn consider(&mut self, mapping: &Mapping, file: &Arc<MappedFile>) -> Result<()> {
        if probes::sites(file).is_empty() {
            return Ok(());
        }
        let known = self.allocators.iter().position(|known| known.id == file.id);
        let index = known.unwrap_or(self.allocators.len());
        ensure!(index < MAX_ALLOCATOR_FILES, "it maps more than {MAX_ALLOCATOR_FILES} allocators");
        let [start, end] = &self.slot.allocator_code[index];
        // A file may be mapped in several parts.
        if end.load(Relaxed) == 0 || mapping.start < start.load(Relaxed) {
            start.store(mapping.start, Relaxed);
        }
        end.fetch_max(mapping.end, Relaxed);
        if known.is_none() {
            if self.links.is_some() {
                let links = self.link(file)?;
                self.links.get_or_insert_default().extend(links);
            }
            self.allocators.push(Arc::clone(file));
        }
        Ok(())
    }

    fn link(&self, file: &MappedFile) -> Result<Vec<Link>> {
        let links = self.linker.link(file, probes::sites(file), self.pid, self.slot.index);
        links.with_context(|| format!("cannot set probes in process {}", self.pid))
    }

    pub fn resume(&mut self) -> Result<()> {
        if self.links.is_none() {
            let mut links = match self.tick_hz {
                0 => Vec::new(),
                hz => self.ticker.start(self.pid, hz)?,
            };
            for file in &self.allocators {
                links.extend(self.link(file)?);
            }
            self.links = Some(links);
            // Only now, so that no block is seen whose free could be missed.
            self.slot.epoch.fetch_add(1, SeqCst);
            self.slot.process.store(self.process.into(), SeqCst);
        }
        Ok(())
    }

    /// Hits stop counting at once. The probes go a little later.
    pub fn pause(&mut self) {
        self.slot.process.store(0, SeqCst);
        if let Some(links) = self.links.take().filter(|links| !links.is_empty()) {
            let slot = Arc::clone(&self.slot);
            // Closing a link waits for an RCU grace period, which threads wait for together.
            // Where no thread can be had, the closure is dropped here, to the same effect.
            let _ = thread::Builder::new().name("unlink".into()).spawn(move || drop((links, slot)));
        }
    }

    pub fn lost_ticks(&self) -> u64 {
        self.slot.lost.ticks.load(Relaxed)
    }

    pub fn losses(&self) -> Losses {
        let lost = &self.slot.lost;
        Losses {
            ring_full_allocations: lost.allocations.load(Relaxed),
            ring_full_frees: lost.frees.load(Relaxed),
            ring_full_stacks: lost.stacks.load(Relaxed),
            unpaired_calls: lost.unpaired_calls.load(Relaxed),
        }
    }
}

impl Drop for Probing {
    fn drop(&mut self) {
        self.pause();
    }
}

/// A mapping for [`Probing::consider`], which is too slow for the event thread.
pub(super) enum Job {
    Consider(Weak<Mutex<Probing>>, Mapping, Arc<MappedFile>),
    /// Answered when every earlier job is done.
    Flush(mpsc::SyncSender<()>),
}

pub(super) fn start_worker() -> Result<mpsc::Sender<Job>> {
    let (sender, jobs) = mpsc::channel();
    thread::Builder::new().name("link".into()).spawn(move || {
        for job in jobs {
            match job {
                Job::Consider(probing, mapping, file) => {
                    // Found before the lock is taken, as it may read a large symbol table.
                    probes::sites(&file);
                    let Some(probing) = probing.upgrade() else { continue };
                    let mut probing = probing.lock().unwrap();
                    if let Err(error) = probing.consider(&mapping, &file) {
                        log::warn!("the allocator in {:?} is not probed: {error:#}", mapping.path);
                        // Its calls are missed, so the profile must not pass as exact.
                        probing.slot.lost.unpaired_calls.fetch_add(1, Relaxed);
                    }
                }
                Job::Flush(done) => drop(done.send(())),
            }
        }
    })?;
    Ok(sender)
}
