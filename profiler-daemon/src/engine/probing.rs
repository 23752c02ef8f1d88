//! The probes of one process: which files they are on, whether their hits count, and their cost.

use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use anyhow::{Context, Result, ensure};
use profiler_common::slot::MAX_ALLOCATOR_FILES;

use super::linking::Linking;
use super::{Method, monotonic_ns};
use crate::probes::{self, Link, LinkKind, SlotLease, WorkDone};
use crate::process::{FileId, MappedFile, Mapping};
use crate::snapshot::Losses;

/// What the kernel programs could not send, since the process was first probed.
#[derive(Clone, Copy, Default)]
pub(super) struct Lost {
    pub events: Losses,
    pub ticks: u64,
}

/// A time of probing that is over.
#[derive(Clone, Copy)]
pub(super) struct Window {
    pub end_ns: u64,
    pub overhead_ns: f64,
}

pub(super) struct Probing {
    linking: Arc<Linking>,
    pub slot: Arc<SlotLease>,
    pid: u32,
    /// The number that the process's events carry.
    process: u32,
    /// The files with an allocator, in the order of the slot's code ranges.
    allocators: Vec<Arc<MappedFile>>,
    /// `None` while paused.
    links: Option<Vec<Link>>,
    timers: Vec<Link>,
    tick_hz: u32,
    work_done: WorkDone,
    overhead_ns: f64,
    overhead_before_window_ns: f64,
    /// The window that a pause ended, until the heap has been told.
    pub ended_window: Option<Window>,
}

impl Probing {
    pub fn new(linking: Arc<Linking>, slot: SlotLease, pid: u32, process: u32) -> Self {
        Self {
            linking,
            slot: Arc::new(slot),
            pid,
            process,
            allocators: Vec::new(),
            links: None,
            timers: Vec::new(),
            tick_hz: 0,
            work_done: WorkDone::default(),
            overhead_ns: 0.0,
            overhead_before_window_ns: 0.0,
            ended_window: None,
        }
    }

    pub fn allocator_files(&self) -> Vec<FileId> {
        self.allocators.iter().map(|file| file.id).collect()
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
            if self.is_on() {
                let links = self.link(file)?;
                self.links.get_or_insert_default().extend(links);
                file.linked_processes.fetch_add(1, Relaxed);
            }
            self.allocators.push(Arc::clone(file));
        }
        Ok(())
    }

    fn link(&self, file: &MappedFile) -> Result<Vec<Link>> {
        let link =
            || self.linking.linker.link(file, probes::sites(file), self.pid, self.slot.index);
        self.linking
            .timed(link)
            .with_context(|| format!("cannot set probes in process {}", self.pid))
    }

    pub fn is_on(&self) -> bool {
        self.links.is_some()
    }

    /// Whether the probes of an earlier window are still on their way out.
    pub fn is_unlinking(&self) -> bool {
        Arc::strong_count(&self.slot) > 1
    }

    /// Sets the probes. Their hits count from [`Self::open_window`] on.
    pub fn link_all(&mut self, method: &Method) -> Result<()> {
        let mut links = Vec::new();
        for file in &self.allocators {
            links.extend(self.link(file)?);
        }
        self.set_ticks(method.tick_hz)?;
        self.allocators.iter().for_each(|file| _ = file.linked_processes.fetch_add(1, Relaxed));
        self.links = Some(links);
        if method.sample_bytes != 0 {
            self.slot.sampled.iter().for_each(|word| word.store(0, Relaxed));
        }
        self.slot.sample_bytes.store(method.sample_bytes, Relaxed);
        self.slot.epoch.fetch_add(1, SeqCst);
        Ok(())
    }

    pub fn open_window(&mut self) {
        self.overhead_before_window_ns = self.overhead_ns();
        self.slot.process.store(self.process.into(), SeqCst);
    }

    pub fn set_ticks(&mut self, hz: u32) -> Result<()> {
        if hz != self.tick_hz {
            let start = || self.linking.ticker.start(self.pid, hz);
            self.timers = if hz == 0 { Vec::new() } else { self.linking.timed(start)? };
            self.tick_hz = hz;
        }
        Ok(())
    }

    /// Hits stop counting at once. The probes go a little later.
    pub fn pause(&mut self) {
        let end_ns = monotonic_ns();
        self.slot.process.store(0, SeqCst);
        let Some(links) = self.links.take() else { return };
        let overhead_ns = self.overhead_ns() - self.overhead_before_window_ns;
        self.ended_window = Some(Window { end_ns, overhead_ns });
        self.allocators.iter().for_each(|file| _ = file.linked_processes.fetch_sub(1, Relaxed));
        self.tick_hz = 0;
        self.linking.close(links, take(&mut self.timers), Arc::clone(&self.slot));
    }

    /// Clears the breakpoints that the process's children have inherited. When a link closes, the
    /// kernel takes its probes out of every process that no other link names. Perf links do it
    /// by themselves, at a child's first trap.
    pub fn clear_children(&self) -> Result<()> {
        if self.is_on() && self.linking.linker.kind() != LinkKind::Perf {
            // Its hits are ignored, as it names no process.
            let idle = self.linking.slots.lease()?;
            let mut links = Vec::new();
            for file in &self.allocators {
                let link =
                    || self.linking.linker.link(file, probes::sites(file), self.pid, idle.index);
                links.extend(self.linking.timed(link)?);
            }
            self.linking.close(links, Vec::new(), Arc::new(idle));
        }
        Ok(())
    }

    /// The time that its probes have taken from the process so far, as far as it is governed.
    pub fn overhead_ns(&mut self) -> f64 {
        let links = self.allocators.iter().map(|file| file.linked_processes.load(Relaxed)).max();
        let now = WorkDone::read(&self.slot.work);
        self.overhead_ns += self.linking.costs().between(self.work_done, now, links.unwrap_or(0));
        self.work_done = now;
        self.overhead_ns
    }

    pub fn lost(&self) -> Lost {
        let lost = &self.slot.lost;
        let events = Losses {
            ring_full_allocations: lost.allocations.load(Relaxed),
            ring_full_frees: lost.frees.load(Relaxed),
            ring_full_stacks: lost.stacks.load(Relaxed),
            unpaired_calls: lost.unpaired_calls.load(Relaxed),
        };
        Lost { events, ticks: lost.ticks.load(Relaxed) }
    }
}

impl Drop for Probing {
    fn drop(&mut self) {
        self.pause();
    }
}
