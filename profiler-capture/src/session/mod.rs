//! The one loop behind `record`, `attach`, `top` and `daemon`. It owns the targets and the governor,
//! and starts the threads. Each command is a [`Frontend`] that the loop calls.

mod admission;
mod job_control;
mod status;
mod upkeep;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::epoll::{Epoll, EpollCreateFlags};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use profiler_profile::labels::Labels;
use profiler_profile::os::monotonic;
use profiler_profile::snapshot::{Ending, Snapshot};
use profiler_profile::symbolize::UnloadedQueue;

pub use crate::governor::RestCause;
pub use crate::source::{Ended, ReaderStats};
pub use status::{ManagedProcess, ProbeState};

use crate::allocators::AllocatorRegistry;
use crate::attachment::Linking;
use crate::event::Role;
use crate::files::FileCache;
use crate::governor::{Action, Governor, HostLimits, HostUsage, Policy};
use crate::probes::sideband::Sideband;
use crate::probes::{self, Costs, Kernel, LinkKind};
use crate::process;
use crate::source::{ImageId, Reader, Report, ResidentReader};
use crate::target::{Shared, Target};
use crate::wake::Waker;

#[derive(Clone, Debug)]
pub struct Options {
    /// A power of two.
    pub ring_bytes: u32,
    /// `None` for the best that the kernel has.
    pub links: Option<LinkKind>,
    pub registry: AllocatorRegistry,
    /// For libraries that are unloaded, whose frames are symbolized at once.
    pub debug_dirs: Vec<PathBuf>,
    /// A folder in which to save each process's events for [`crate::replay`].
    pub save_events: Option<PathBuf>,
    /// These are added to those of each process.
    pub labels: Labels,
}

/// What a command adds to the loop. All of it runs on the loop's thread, where it may take its
/// time: neither the ring nor the budgets wait for that thread.
pub trait Frontend {
    /// Called whenever the loop wakes, and at least a few times a second.
    fn poll(&mut self, session: &mut Session) -> Result<ControlFlow<()>>;

    /// Takes the last profile of a recording.
    fn ended(&mut self, ended: Ended);

    /// When it must be polled at the latest.
    fn deadline(&self) -> Option<Instant> {
        None
    }
}

/// Dropping it removes all probes, and discards the profiles that have not ended.
pub struct Session {
    /// They are boxed because they are large, and the map's nodes are half empty.
    targets: BTreeMap<u32, Box<Target>>,
    /// The released images whose last profiles are still being made.
    ending: Vec<ImageId>,
    /// The last profiles that the front end has yet to take.
    ended: Vec<Ended>,
    /// The pids, start times and counts of the latest images that were released while running.
    former: VecDeque<(u32, u64, u32)>,
    /// Where processes were chosen by a user: their policy, with which they are followed past exec.
    chosen: Option<Policy>,
    /// The chosen processes that have just called exec, with the count of their new image, and when.
    loading: Vec<(u32, u32, Instant)>,
    governor: Governor,
    /// Until then, no process is searched for files that it has unmapped.
    next_mappings_read: Instant,
    next_cpus_read: Instant,
    /// The processes whose children have breakpoints to be cleared.
    forked: BTreeSet<u32>,
    admission_ns: f64,
    images: u32,
    shared: Arc<Shared>,
    reader: Reader,
    resident_reader: ResidentReader,
    reports: Receiver<(ImageId, Report)>,
    /// Makes the loop poll its front end again at once.
    pub waker: Waker,
}

/// Checks and sets what any way of capturing needs of memprofd's own process.
pub(crate) fn prepare(options: &Options) -> Result<()> {
    process::check_proc_mount()?;
    if let Some(folder) = &options.save_events {
        let mut entries =
            folder.read_dir().with_context(|| format!("cannot save events in {folder:?}"))?;
        ensure!(entries.next().is_none(), "cannot save events in {folder:?}, which is not empty");
    }
    // Our memory will hold copies of other programs' stacks. A limit on the size of core dumps
    // does not hold where they are piped to a program.
    prctl::set_dumpable(false)?;
    // Each mapped file, link and watched thread takes a descriptor.
    let (_, max_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, max_files, max_files)?;
    Ok(())
}

impl Session {
    /// `waker` wakes its loop. `limits` are `None` under a tracer, where no process has a budget and
    /// the probes stay on while memprofd is stopped.
    pub fn start(mut options: Options, limits: Option<HostLimits>, waker: &Waker) -> Result<Self> {
        prepare(&options)?;
        let (kernel, ring) = Kernel::load(options.ring_bytes)?;
        let hazards = probes::hazards();
        options.registry.hazards = hazards;
        log::debug!("{hazards:?}");
        let mut linking = Linking::new(kernel, options.links, limits.is_some())?;
        let (sideband, lease) = (Arc::new(Sideband::new()?), linking.lease.clone());
        lease.iter().try_for_each(job_control::detach_before_suspending)?;
        let check_lease = move || lease.iter().for_each(|it| it.check());
        let reader = Reader::start(ring, Arc::clone(&sideband), limits.is_some(), check_lease)?;
        let processors = aya::util::online_cpus().map_or(1, |cpus| cpus.len());
        if limits.is_some() {
            let Linking { linker, slots, .. } = &linking;
            linking.costs = Costs::measure(linker, slots, hazards.return_probes, processors)?;
        }
        let (limits, tick_ns) = (limits.unwrap_or(HostLimits::NONE), linking.costs.tick_ns());
        let (sender, reports) = waker.channel();
        Ok(Self {
            targets: BTreeMap::new(),
            ending: Vec::new(),
            ended: Vec::new(),
            former: VecDeque::new(),
            chosen: None,
            loading: Vec::new(),
            governor: Governor::new(limits, processors, tick_ns, fastrand::u64(..)),
            next_mappings_read: Instant::now(),
            next_cpus_read: Instant::now(),
            forked: BTreeSet::new(),
            admission_ns: 0.0,
            images: 0,
            shared: Arc::new(Shared {
                linking: linking.into(),
                files: FileCache::new(options.registry).into(),
                sideband,
                unloaded_queue: UnloadedQueue::start(options.debug_dirs)?.into(),
                reports: sender,
                exits: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
                save_events: options.save_events,
                labels: options.labels,
                moved_executables: Default::default(),
            }),
            reader,
            resident_reader: ResidentReader::start()?,
            reports,
            waker: waker.clone(),
        })
    }

    /// Runs until the front end breaks or fails.
    pub fn run(&mut self, frontend: &mut impl Frontend) -> Result<()> {
        let mut next_step = Instant::now();
        loop {
            while let Ok((id, report)) = self.reports.try_recv() {
                self.take_report(id, report);
            }
            if next_step <= Instant::now() {
                self.step();
                next_step = Instant::now() + self.governor.pause();
            }
            self.ended.drain(..).for_each(|ended| frontend.ended(ended));
            if frontend.poll(self)?.is_break() {
                return Ok(());
            }
            let deadlines = [frontend.deadline(), self.clear_children(Instant::now())];
            let wake = deadlines.into_iter().flatten().fold(next_step, Instant::min);
            self.waker.wait(wake.saturating_duration_since(Instant::now()));
        }
    }

    /// Removes all probes, and gives the last profiles.
    pub fn finish(mut self) -> (Vec<Ended>, ReaderStats) {
        self.release_exited();
        while let Some(&pid) = self.targets.keys().next() {
            self.release(pid, Ending::Detached);
        }
        self.take_reports_until(None, |session| session.ending.is_empty());
        (std::mem::take(&mut self.ended), self.reader.stop())
    }

    fn step(&mut self) {
        self.release_exited();
        self.admit_loading();
        self.keep_up(Instant::now());
        self.request_resident_pages(Instant::now());
        let linking = &self.shared.linking;
        let linking_ns = self.admission_ns + linking.cpu_ns();
        let host = HostUsage { linking_ns, closing: linking.closing.amount() };
        let usage_of = |pid| self.targets[&pid].usage();
        let files_of = |pid| &self.targets[&pid].probed_files[..];
        for (pid, action) in self.governor.step(monotonic(), host, usage_of, files_of) {
            let target = self.targets.get_mut(&pid).expect("the governor has only targets");
            match action {
                Action::Attach(plan) => target.attach(plan),
                Action::Detach => target.detach(),
            }
        }
    }

    fn take_report(&mut self, id: ImageId, report: Report) {
        let target = self.targets.get_mut(&id.pid).filter(|it| it.tracker.id == id);
        if let Report::ResidentCost(cost) = report
            && !target.as_ref().is_some_and(|it| it.is_interactive())
        {
            self.resident_reader.charge(cost);
        }
        match (report, target) {
            (Report::Ended(ended), _) => {
                let Snapshot { process, capture, .. } = &ended.profile.snapshot;
                if ended.role == Role::Primary {
                    self.ending.retain(|&it| it != id);
                    if self.chosen.is_some() && capture.ending == Ending::Execed {
                        self.loading.push((id.pid, process.exec_count + 1, Instant::now()));
                    }
                }
                self.ended.push(*ended);
            }
            (Report::Execed, Some(target)) if target.exit.is_some() => {
                self.release(id.pid, Ending::Execed);
            }
            (report, Some(target)) => {
                target.take_report(report);
                self.forked.extend(target.next_clearing().map(|_| id.pid));
            }
            (_, None) => {}
        }
    }

    fn take_reports_until(&mut self, deadline: Option<Instant>, is_done: impl Fn(&Self) -> bool) {
        while !is_done(self) {
            let left =
                deadline.map_or(Duration::MAX, |it| it.saturating_duration_since(Instant::now()));
            let Ok((id, report)) = self.reports.recv_timeout(left) else { return };
            self.take_report(id, report);
        }
    }

    /// Returns when every file that the process has mapped so far has been searched for an
    /// allocator, and probed if the process has a plan. That also happens by itself, a moment later.
    pub fn flush(&mut self, pid: u32) {
        self.watch_new_cpus();
        self.targets.entry(pid).and_modify(|it| it.flush());
        self.take_reports_until(None, |it| {
            it.targets.get(&pid).is_none_or(|it| it.unanswered_flushes == 0)
        });
    }

    /// Returns once the plugins that a process has unmapped are closed, so that it can rewrite them.
    pub fn close_unmapped_plugins(&mut self, pid: u32) {
        self.targets.entry(pid).and_modify(|it| it.close_unmapped_files());
        self.flush(pid);
        self.targets.entry(pid).and_modify(|it| it.await_unloaded_links());
    }

    pub fn target(&mut self, pid: u32) -> Option<&mut Target> {
        self.targets.get_mut(&pid).map(Box::as_mut)
    }

    pub fn pids(&self) -> Vec<u32> {
        self.targets.keys().copied().collect()
    }

    /// Whether it has the process, or has yet to deliver its last profile.
    pub fn has(&self, pid: u32) -> bool {
        self.targets.contains_key(&pid)
            || self.ending.iter().any(|it| it.pid == pid)
            || self.ended.iter().any(|it| it.profile.snapshot.process.pid == pid)
    }

    /// Whether no process is left, and every profile has been delivered.
    pub fn is_done(&self) -> bool {
        self.targets.is_empty()
            && self.ending.is_empty()
            && self.ended.is_empty()
            && self.loading.is_empty()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.targets.clear();
        self.reader.stop();
        // So that the probes are gone once memprofd has exited.
        self.shared.linking.closing.wait_until_at_most(0);
        self.shared.linking.lease.iter().for_each(|lease| lease.without_probes(|| ()));
    }
}
