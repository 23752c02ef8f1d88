//! The probes of one process: which files they are on, whether their hits count, and their cost.

mod files;

use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use anyhow::{Context, Result, bail};
use profiler_common::probe::{flag, role};
use profiler_common::slot::MAX_ALLOCATOR_FILES;

pub use files::ProbedFile;

use super::linking::Linking;
use super::safety::Risks;
use super::windows::Sampling;
use super::{DEFAULT_INTERVAL, Method, interval, source};
use crate::allocators::{ProbePoints, ProbeSite};
use crate::probes::{Link, LinkKind, SlotLease, WorkDone};
use crate::process::MappedFile;
use profiler_profile::file::FileId;
use profiler_profile::os::monotonic_ns;
use profiler_profile::snapshot::{Losses, Safeguard, Source};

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

/// Whether a tracer keeps the process from running the code that it maps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    None,
    /// Since its exec, so it has not allocated yet.
    Starting,
    InDlopen,
}

/// The probes that are on.
#[derive(Default)]
struct Linked {
    source: Source,
    /// Whether the markers wait for the loader.
    is_deferred: bool,
    files: Vec<(Arc<MappedFile>, Vec<Link>)>,
    /// The markers that set the shim's interval, each with its links.
    steps: Vec<(ProbeSite, Vec<Link>)>,
}

pub(super) struct Probing {
    linking: Arc<Linking>,
    pub slot: Arc<SlotLease>,
    pid: u32,
    exe: FileId,
    /// The number that the process's events carry.
    process: u32,
    /// The files with something to probe, in the order of the slot's code ranges.
    allocators: [Option<Arc<MappedFile>>; MAX_ALLOCATOR_FILES],
    /// Unmapped files whose links may still be closing.
    forgotten: Vec<FileId>,
    pub risks: Risks,
    pub maps_go_code: bool,
    pub hold: Hold,
    method: Method,
    /// `None` while paused.
    linked: Option<Linked>,
    /// Of the probes that are on, or last were.
    pub sampling: Sampling,
    timers: Vec<Link>,
    tick_hz: u32,
    work_done: WorkDone,
    overhead_ns: f64,
    overhead_before_window_ns: f64,
    /// The window that a pause ended, until the heap has been told.
    pub ended_window: Option<Window>,
}

impl Probing {
    pub fn new(
        linking: Arc<Linking>,
        slot: SlotLease,
        pid: u32,
        exe: FileId,
        process: u32,
        method: Method,
    ) -> Self {
        Self {
            linking,
            slot: Arc::new(slot),
            pid,
            exe,
            process,
            allocators: Default::default(),
            forgotten: Vec::new(),
            risks: Risks::of_process(pid),
            maps_go_code: false,
            hold: Hold::None,
            method,
            linked: None,
            sampling: Default::default(),
            timers: Vec::new(),
            tick_hz: 0,
            work_done: WorkDone::default(),
            overhead_ns: 0.0,
            overhead_before_window_ns: 0.0,
            ended_window: None,
        }
    }

    fn points<'a>(&self, file: &'a MappedFile) -> &'a ProbePoints {
        match self.risks.has_heap_profiler {
            true => self.linking.registry.search_without_return_probes(file),
            false => self.linking.registry.search(file),
        }
    }

    fn allocators(&self) -> impl Iterator<Item = &Arc<MappedFile>> + Clone {
        self.allocators.iter().flatten().filter(|file| !self.spares(file.id))
    }

    fn best_source(&self, method: &Method) -> Source {
        let files = self.allocators().map(|file| (self.points(file), file.id == self.exe));
        source::choose(files, method.ignores_markers)
    }

    pub fn source(&self) -> Source {
        self.linked.as_ref().map_or_else(|| self.best_source(&self.method), |linked| linked.source)
    }

    fn files_of(&self, source: Source) -> impl Iterator<Item = &Arc<MappedFile>> {
        self.allocators().filter(move |file| !source::sites(self.points(file), source).is_empty())
    }

    /// The files that have probes, or would get them.
    pub fn allocator_files(&self) -> Vec<FileId> {
        self.files_of(self.source()).map(|file| file.id).collect()
    }

    fn link(&self, file: &MappedFile, sites: &[ProbeSite], slot: &SlotLease) -> Result<Vec<Link>> {
        let link = || self.linking.linker.link(file, sites, self.pid, slot.index);
        self.linking
            .timed(link)
            .with_context(|| format!("cannot set probes in process {}", self.pid))
    }

    fn sites_to_link(&self, file: &MappedFile) -> Vec<ProbeSite> {
        let is_traced = self.slot.is_traced.load(Relaxed) != 0;
        let is_wanted = |site: &&ProbeSite| match site.signature.role {
            role::LOAD | role::TRACE => is_traced,
            _ => self.sampling.sees_mappings || !site.is_for_mappings,
        };
        let (points, source) = (self.points(file), self.source());
        let mut sites =
            Vec::from_iter(source::sites(points, source).iter().filter(is_wanted).cloned());
        // The tracer needs its holds beside markers too. The shim is never unloaded.
        let is_hold = |site: &&ProbeSite| match site.signature.role {
            role::TRACE => source != Source::Allocator,
            role::LOAD => source == Source::Usdt,
            _ => false,
        };
        let holds = points.sites.iter().filter(is_hold).filter(is_wanted);
        sites.extend(
            holds.map(|site| ProbeSite { flags: site.flags | flag::MARKER, ..site.clone() }),
        );
        sites
    }

    fn link_file(&mut self, file: Arc<MappedFile>) -> Result<()> {
        if self.spares(file.id) {
            let is_first = self.risks.safeguards.insert(Safeguard::Plugin);
            self.slot.lost.late_probes.fetch_add(is_first.into(), Relaxed);
            return Ok(());
        }
        let sites = self.sites_to_link(&file);
        if !sites.is_empty() {
            let links = self.link(&file, &sites, &self.slot)?;
            file.linked_processes.fetch_add(1, Relaxed);
            self.linked.get_or_insert_default().files.push((file, links));
        }
        Ok(())
    }

    fn link_files(&mut self) -> Result<()> {
        let source = self.best_source(&self.method);
        self.linked = Some(Linked { source, ..Linked::default() });
        self.slot.reads_markers.store((source != Source::Allocator).into(), Relaxed);
        let in_kernel = if source == Source::Allocator { self.method.sample_bytes } else { 0 };
        if in_kernel != 0 {
            self.slot.sampled.iter().for_each(|word| word.store(0, Relaxed));
        }
        self.slot.sample_bytes.store(in_kernel, Relaxed);
        self.sampling = Sampling {
            source,
            bytes: if source == Source::Usdt { DEFAULT_INTERVAL } else { in_kernel },
            sees_mappings: source == Source::Allocator && !self.method.skips_mappings,
        };
        let is_ready = |file: &Arc<MappedFile>| {
            source::can_raise_semaphores(self.pid, file.id, &self.points(file).usdt_probes)
        };
        if source != Source::Allocator
            && self.hold == Hold::Starting
            && !self.files_of(source).all(is_ready)
        {
            self.linked.get_or_insert_default().is_deferred = true;
            return Ok(());
        }
        self.set_interval()?;
        self.allocators.clone().into_iter().flatten().try_for_each(|file| self.link_file(file))
    }

    pub fn is_deferred(&self) -> bool {
        self.linked.as_ref().is_some_and(|linked| linked.is_deferred)
    }

    pub fn link_if_deferred(&mut self) {
        if self.is_deferred()
            && let Err(error) = self.link_files()
        {
            log::warn!("{error:#}");
            self.slot.lost.late_probes.fetch_add(1, Relaxed);
        }
    }

    fn shim(&self) -> Option<Arc<MappedFile>> {
        self.files_of(Source::Shim).next().filter(|_| self.source() == Source::Shim).cloned()
    }

    fn set_interval(&mut self) -> Result<()> {
        let Some(shim) = self.shim() else { return Ok(()) };
        let (bytes, wanted) = interval::steps(self.points(&shim), self.method.sample_bytes);
        self.sampling.bytes = bytes;
        let steps = &mut self.linked.get_or_insert_default().steps;
        let unwanted = steps.extract_if(.., |(site, _)| !wanted.contains(site));
        let (unwanted, kept) = (Vec::from_iter(unwanted.flat_map(|(_, links)| links)), steps.len());
        if !unwanted.is_empty() {
            self.linking.close(unwanted, Vec::new(), Arc::clone(&self.slot));
        }
        for site in &wanted[kept..] {
            let links = self.link(&shim, std::slice::from_ref(site), &self.slot)?;
            self.linked.get_or_insert_default().steps.push((site.clone(), links));
        }
        Ok(())
    }

    fn unlink(&mut self, timers: Vec<Link>) {
        let Some(Linked { files, steps, .. }) = self.linked.take() else { return };
        files.iter().for_each(|(file, _)| _ = file.linked_processes.fetch_sub(1, Relaxed));
        // The interval stays as it is until the markers are gone.
        let last = timers.into_iter().chain(steps.into_iter().flat_map(|(_, links)| links));
        let links = files.into_iter().flat_map(|(_, links)| links).collect();
        self.linking.close(links, last.collect(), Arc::clone(&self.slot));
    }

    pub fn takes_every_call(&self) -> bool {
        !self.method.is_governed && self.method.sample_bytes == 0
    }

    pub fn is_on(&self) -> bool {
        self.linked.is_some()
    }

    /// Whether the probes that are on can serve `method` too.
    pub fn can_change_to(&self, method: &Method) -> bool {
        self.best_source(method) == self.best_source(&self.method)
    }

    /// Whether the probes of an earlier window are still on their way out.
    pub fn is_unlinking(&self) -> bool {
        Arc::strong_count(&self.slot) > 1
    }

    /// Sets the probes. Their hits count from [`Self::open_window`] on.
    pub fn link_all(&mut self, method: &Method) -> Result<()> {
        self.method = *method;
        if let Some(reason) = self.refusal() {
            bail!(reason.detail());
        }
        self.slot.epoch.fetch_add(1, SeqCst);
        let outcome = self.link_files().and_then(|()| self.set_ticks());
        outcome.inspect_err(|_| self.unlink(Vec::new()))
    }

    /// Sampling in the kernel can only be turned off, since its filter for frees lacks the blocks
    /// that are live.
    pub fn change(&mut self, method: &Method) -> Result<()> {
        self.method = *method;
        if method.sample_bytes == 0 {
            self.slot.sample_bytes.store(0, Relaxed);
        }
        if self.source() == Source::Allocator {
            self.sampling.bytes = self.slot.sample_bytes.load(Relaxed);
        }
        self.set_interval().and_then(|()| self.set_ticks())
    }

    pub fn open_window(&mut self) {
        self.overhead_before_window_ns = self.overhead_ns();
        self.slot.process.store(self.process.into(), SeqCst);
    }

    fn set_ticks(&mut self) -> Result<()> {
        let hz = self.method.tick_hz;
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
        if self.is_on() {
            let overhead_ns = self.overhead_ns() - self.overhead_before_window_ns;
            self.ended_window = Some(Window { end_ns, overhead_ns });
            self.tick_hz = 0;
            let timers = take(&mut self.timers);
            self.unlink(timers);
        }
    }

    /// Clears the breakpoints that the process's children have inherited. When a link closes, the
    /// kernel takes its probes out of every process that no other link names. Perf links do it
    /// by themselves, at a child's first trap.
    pub fn clear_children(&self) -> Result<()> {
        let Some(linked) = &self.linked else { return Ok(()) };
        if self.linking.linker.kind() != LinkKind::Perf {
            // Its hits are ignored, as it names no process.
            let idle = self.linking.slots.lease()?;
            let mut links = Vec::new();
            for (file, _) in &linked.files {
                let mut sites = self.sites_to_link(file);
                sites.extend(linked.steps.iter().map(|(site, _)| site.clone()));
                links.extend(self.link(file, &sites, &idle)?);
            }
            self.linking.close(links, Vec::new(), Arc::new(idle));
        }
        Ok(())
    }

    /// The time that its probes have taken from the process so far, as far as it is governed.
    pub fn overhead_ns(&mut self) -> f64 {
        let files = self.linked.iter().flat_map(|linked| &linked.files);
        let links = files.map(|(file, _)| file.linked_processes.load(Relaxed)).max();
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
            late_probes: lost.late_probes.load(Relaxed),
            ..Losses::default()
        };
        Lost { events, ticks: lost.ticks.load(Relaxed) }
    }
}

impl Drop for Probing {
    fn drop(&mut self) {
        self.pause();
    }
}
