//! The probes of one source in one process. [`State`] is their life cycle, and this module does
//! what each change of state calls for.

mod charges;
mod children;
mod enforcer;
mod handle;
mod interval;
mod lease;
mod linking;
mod missed_ticks;
mod state;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use anyhow::{Context, Result};
use profiler_profile::file::FileId;
use profiler_profile::snapshot::Source;

pub use lease::Lease;
pub use linking::Linking;
pub use missed_ticks::{MissedTicks, Reading as TickReading};
pub use state::{State, Trigger};

use crate::allocators::ProbeSite;
use crate::event::{Event, Role, Window};
use crate::files::SearchedFile;
use crate::governor::{DEFAULT_INTERVAL, Plan};
use crate::probes::{Link, LinkKind};
use crate::process;
use crate::source::{self, TrackerHandle};
use handle::{DetachHandle, Purpose};
use interval::RingClaim;

/// A file with the places in it that are to be probed.
pub type FileSites = (Arc<SearchedFile>, Vec<ProbeSite>);

/// Dropping it removes the probes.
pub struct Attachment {
    pub handle: Arc<DetachHandle>,
    state: State<Plan>,
    /// Whether the tracker has handled the events of its last window.
    pub is_drained: bool,
    /// These are of the open window.
    pub sees_mappings: bool,
    ring_claim: Option<RingClaim>,
    tick_hz: u32,
    missed_ticks: Option<MissedTicks>,
    /// While the timers are shed: their rate, and the CPU time up to which they count as missed.
    shed_ticks: Option<(u32, Duration)>,
}

impl Attachment {
    pub fn new(source: Source, linking: Arc<Linking>, tracker: &TrackerHandle) -> Result<Self> {
        let (slot, (closing, open)) = (linking.slots.lease()?.into(), Default::default());
        let handle =
            DetachHandle { slot, closing, source, linking, tracker: tracker.clone(), open };
        let handle = Arc::new(handle);
        let weak = Arc::downgrade(&handle);
        let observer = move |activity| weak.upgrade().iter().for_each(|it| it.note(activity));
        tracker.attach(source, Arc::clone(&handle.slot), Box::new(observer));
        let state = State::Detached;
        Ok(Self {
            handle,
            state,
            is_drained: true,
            sees_mappings: false,
            ring_claim: None,
            tick_hz: 0,
            missed_ticks: None,
            shed_ticks: None,
        })
    }

    pub fn state(&self) -> State<Plan> {
        match self.state {
            // Another thread has detached it.
            State::Active(_) if !self.handle.is_on() => self.state.after(Trigger::Stop),
            state => state,
        }
    }

    pub fn is_active(&self) -> bool {
        matches!(self.state(), State::Active(_))
    }

    /// Changes the state, and detaches if the new state has no probes.
    pub fn trigger(&mut self, trigger: Trigger<Plan>) {
        self.state = self.state().after(trigger);
        if matches!(self.state, State::Detaching { .. } | State::Ended) {
            self.handle.detach();
            self.ring_claim = None;
        }
    }

    /// Moves on from `Detaching` if nothing is left to wait for.
    pub fn poll_closed(&mut self) {
        let is_detaching = matches!(self.state(), State::Detaching { .. });
        if is_detaching && self.is_drained && self.handle.closing.amount() == 0 {
            self.trigger(Trigger::Closed);
        }
    }

    /// In the state `Attaching`, makes its links. Their hits count from [`Self::follow_plan`] on.
    pub fn link(&mut self, files: Vec<FileSites>) -> Result<()> {
        let State::Attaching(plan) = self.state() else { return Ok(()) };
        let (slot, is_allocator) = (&self.handle.slot, self.handle.source == Source::Allocator);
        match &self.handle.linking.lease {
            Some(lease) => lease.begin(&self.handle)?,
            None => self.handle.begin(None),
        }
        self.shed_ticks = None;
        (self.is_drained, self.tick_hz, self.missed_ticks) = (false, 0, None);
        self.sees_mappings = plan.sees_mappings(self.handle.source);
        slot.epoch.fetch_add(1, SeqCst);
        slot.threads.iter().for_each(|word| word.store(0, Relaxed));
        let in_kernel = if is_allocator { plan.config.sample_bytes } else { 0 };
        if in_kernel != 0 {
            slot.sampled.iter().for_each(|word| word.store(0, Relaxed));
        }
        slot.sample_bytes.store(in_kernel, Relaxed);
        slot.is_governed.store(plan.budget.is_some().into(), Relaxed);
        // The interval comes first, so that the shim does not sample at its default meanwhile.
        let searched = Vec::from_iter(files.iter().map(|(file, _)| Arc::clone(file)));
        self.set_interval(&searched, plan.config.sample_bytes)?;
        files.into_iter().try_for_each(|file| self.link_file(file))?;
        self.trigger(Trigger::Linked);
        Ok(())
    }

    /// In the state `Active`, brings the sampling, the ticks and the budget in line with the plan,
    /// and opens a window for each of `roles` that has none.
    pub fn follow_plan(&mut self, roles: &[Role], sees_every_thread: bool) -> Result<()> {
        let State::Active(Plan { config, budget, sheds_perf_events, .. }) = self.state() else {
            return Ok(());
        };
        let (handle, source, files) = (Arc::clone(&self.handle), self.handle.source, self.files());
        // Sampling in the kernel can only be turned off, because its filter for frees lacks the
        // blocks that are live.
        if config.sample_bytes == 0 {
            handle.slot.sample_bytes.store(0, Relaxed);
        }
        let sample_bytes = match source {
            Source::Allocator => handle.slot.sample_bytes.load(Relaxed),
            _ => self.set_interval(&files, config.sample_bytes)?,
        };
        let tick_hz = if sheds_perf_events { 0 } else { config.tick_hz };
        if std::mem::replace(&mut self.tick_hz, tick_hz) != tick_hz {
            self.check_ticks(sees_every_thread);
            (self.missed_ticks, self.shed_ticks) = (None, None);
            let ticker = &handle.linking.tickers[usize::from(source != Source::Allocator)];
            let (holder, pid) = (handle.holder(), handle.tracker.id.pid);
            let start = || ticker.start(holder.as_ref(), pid, tick_hz, handle.slot.index);
            let timers = (tick_hz > 0).then(|| handle.linking.timed(start)).transpose()?;
            handle.close(|purpose| matches!(purpose, Purpose::Ticks(_)));
            timers.into_iter().for_each(|it| handle.add(Purpose::Ticks(it.into()), Vec::new()));
        }
        if sheds_perf_events && self.shed_ticks.is_none() {
            self.shed_ticks =
                process::cpu_time(handle.tracker.id.pid).map(|it| (config.tick_hz, it));
        }
        let window = Window {
            source,
            epoch: handle.slot.epoch.load(Relaxed) as u8,
            sample_bytes,
            sees_mappings: self.sees_mappings,
            lost_before: source::lost(&handle.slot),
            unix_ns: profiler_profile::os::unix_ns(),
            cpu_ns: crate::process::cpu_ns(handle.tracker.id.pid),
        };
        roles.iter().for_each(|&role| handle.tracker.event(Event::WindowOpened { role, window }));
        // Hits count only from now on, so that no block is seen whose free could be missed.
        let switch_ns = handle.linking.costs.switch_ns(tick_hz > 0);
        handle.count_hits(budget, if sheds_perf_events { 0.0 } else { switch_ns });
        if budget.is_some() {
            handle.linking.enforcer.watch(&handle);
        }
        if self.missed_ticks.is_none() {
            self.check_ticks(sees_every_thread);
        }
        Ok(())
    }

    /// Tells the tracker of the ticks that have not fired since the first call for these timers.
    pub fn check_ticks(&mut self, sees_every_thread: bool) {
        let handle = &self.handle;
        if let Some((hz, counted)) = &mut self.shed_ticks
            && handle.is_on()
            && let Some(cpu) = process::cpu_time(handle.tracker.id.pid)
        {
            let missed = (cpu.saturating_sub(*counted).as_secs_f64() * f64::from(*hz)) as u32;
            *counted += Duration::from_secs(missed.into()) / (*hz).max(1);
            handle.tracker.event(Event::TicksMissed(handle.source, missed.into()));
        }
        let timers =
            |purpose| if let Purpose::Ticks(timers) = purpose { Some(timers) } else { None };
        let Some(timers) = handle.purposes().into_iter().find_map(timers) else { return };
        let (pid, is_first) = (handle.tracker.id.pid, self.missed_ticks.is_none());
        // The threads run on meanwhile. In this order, that can only lower the shortfall.
        let fired_before = handle.slot.work.ticks.load(Relaxed);
        let (Some(timers), cpu) = (timers.running_time(), process::cpu_time(pid)) else { return };
        let fired = if is_first { fired_before } else { handle.slot.work.ticks.load(Relaxed) };
        let exited = (!sees_every_thread).then(|| process::exited_cpu_time(pid)).flatten();
        let exited = exited.map(|[least, most]| if is_first { most } else { least });
        let reading = TickReading { fired, timers, cpu, exited };
        match &mut self.missed_ticks {
            // After a detach, ticks are no longer counted.
            _ if !handle.is_on() => {}
            None => self.missed_ticks = Some(MissedTicks::new(self.tick_hz, reading)),
            Some(missed) => match missed.update(reading) {
                0 => {}
                change => handle.tracker.event(Event::TicksMissed(handle.source, change)),
            },
        }
    }

    /// The files that it has links on.
    pub fn files(&self) -> Vec<Arc<SearchedFile>> {
        let file = |purpose| if let Purpose::File(file) = purpose { Some(file) } else { None };
        self.handle.purposes().into_iter().filter_map(file).collect()
    }

    fn make_links(&self, file: &SearchedFile, sites: &[ProbeSite]) -> Result<Vec<Link>> {
        let (linking, tracker) = (&self.handle.linking, &self.handle.tracker);
        let (pid, thread) = (tracker.id.pid, tracker.linked_thread());
        let (slot, holder) = (self.handle.slot.index, self.handle.holder());
        let linker = if thread == pid { &linking.linker } else { linking.thread_linker()? };
        let links =
            linking.timed(|| linker.link(holder.as_ref(), &file.mapped, sites, thread, slot));
        self.handle.charge_page_copies(sites.len());
        links.with_context(|| format!("cannot set probes in process {pid}"))
    }

    pub fn link_file(&self, (file, sites): FileSites) -> Result<()> {
        if !sites.is_empty() {
            let links = self.make_links(&file, &sites)?;
            self.handle.add(Purpose::File(file), links);
        }
        Ok(())
    }

    /// The window stays open.
    pub fn unlink_file(&self, id: FileId) {
        self.handle.close(|purpose| matches!(purpose, Purpose::File(file) if file.mapped.id == id));
    }

    /// Gives the interval that is then in force.
    fn set_interval(&mut self, files: &[Arc<SearchedFile>], bytes: u64) -> Result<u64> {
        let shim =
            files.iter().find(|it| it.points.is_shim() && self.handle.source == Source::Shim);
        let Some(shim) = shim else { return Ok(DEFAULT_INTERVAL) };
        let (interval, wanted) = interval::probes_for(&shim.points, bytes);
        let pid = self.handle.tracker.id.pid;
        let claim = self.ring_claim.get_or_insert_with(|| RingClaim::take(pid, &shim.mapped));
        let wanted = [wanted, claim.probes(pid, &shim.points)].concat();
        let is_wanted = |offset: &u64| wanted.iter().any(|site| site.file_offset == *offset);
        self.handle.close(|purpose| matches!(purpose, Purpose::Interval(at) if !is_wanted(at)));
        let linked = self.handle.purposes();
        for site @ &ProbeSite { file_offset, .. } in &wanted {
            if !linked.iter().any(|it| matches!(it, &Purpose::Interval(at) if at == file_offset)) {
                let links = self.make_links(shim, std::slice::from_ref(site))?;
                self.handle.add(Purpose::Interval(file_offset), links);
            }
        }
        Ok(interval)
    }

    /// Clears the breakpoints that the process's children have inherited. When a link closes, the
    /// kernel takes its probes out of every process that no other link names. Perf links do that
    /// by themselves, at a child's first trap.
    pub fn clear_children(&self, files: Vec<FileSites>) -> Result<()> {
        let State::Active(plan) = self.state() else { return Ok(()) };
        let (linking, pid) = (&self.handle.linking, self.handle.tracker.id.pid);
        if linking.linker.kind() != LinkKind::Perf {
            // Its hits are ignored, as it names no process.
            let (idle, holder, mut links) =
                (linking.slots.lease()?, self.handle.holder(), Vec::new());
            for (file, mut sites) in files.into_iter().filter(|(_, sites)| !sites.is_empty()) {
                let (_, interval_probes) =
                    interval::probes_for(&file.points, plan.config.sample_bytes);
                sites.extend([interval_probes, &file.points.ring_request].concat());
                let link =
                    || linking.linker.link(holder.as_ref(), &file.mapped, &sites, pid, idle.index);
                links.extend(linking.timed(link)?);
            }
            linking.close((), links, idle);
        }
        Ok(())
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.trigger(Trigger::End);
    }
}
