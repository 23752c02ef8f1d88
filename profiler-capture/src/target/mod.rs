//! One watched process image, as the session's loop sees it. The loop owns it.

mod allocators;
mod attaching;
mod children;
mod cpu_use;
mod growth;
mod lasting_costs;
mod refresh;
mod resident;
mod safety;
mod sampler;
mod shim_reach;
mod subscription;
mod threads;
mod traced;

use std::collections::{BTreeSet, VecDeque};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use profiler_profile::file::FileId;
use profiler_profile::labels::Labels;
use profiler_profile::os::{monotonic_ns, unix_ns};
use profiler_profile::snapshot::{ColdRule, Ending, ProcessInfo, Safeguard, Source};
use profiler_profile::symbolize::UnloadedQueue;

pub(crate) use allocators::Allocators;
pub(crate) use growth::GrowthWatch;
pub use safety::{START_TIME, safeguards_of, start_time_left};
pub use traced::{ProbedFile, PtraceStop};

use crate::aggregate::Summary;
use crate::attachment::{Attachment, Linking};
use crate::event::{Annotations, CaptureConfig, Event, Role, SOURCES, Start};
use crate::files::{FileCache, SearchedFile};
use crate::governor::Policy;
use crate::probes::sideband::{Sideband, Subscription};
use crate::process::{self, Executable, Memory, ProcessImage};
use crate::source::{
    EventLog, ImageId, Input, Reader, Reports, ResidentPace, SnapshotHandle, TrackerHandle,
    TrackerSetup,
};

use children::Children;
use cpu_use::CpuUse;

use lasting_costs::ForkRate;

/// What all targets of a session use.
pub struct Shared {
    pub linking: Arc<Linking>,
    pub files: Arc<FileCache>,
    pub sideband: Arc<Sideband>,
    pub unloaded_queue: Arc<UnloadedQueue>,
    pub reports: Reports,
    /// Gives the [`ImageId`] of each target that has exited, as one word.
    pub exits: Epoll,
    pub save_events: Option<PathBuf>,
    pub labels: Labels,
    /// The latest executables whose code some process was seen to have moved.
    pub moved_executables: Mutex<VecDeque<FileId>>,
}

impl Shared {
    /// The exit is reported for as long as the descriptor is open.
    fn watch_exit(&self, id: ImageId) -> Result<OwnedFd> {
        let pidfd = process::open_pidfd(id.pid)?;
        let word = bytemuck::cast([id.pid, id.number]);
        self.exits
            .add(&pidfd, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT, word))?;
        Ok(pidfd)
    }
}

/// Dropping it removes the probes.
pub struct Target {
    pub info: ProcessInfo,
    /// `None` where it cannot be read.
    pub executable: Option<Executable>,
    /// These two are up to a few seconds old.
    pub summary: Box<Summary>,
    pub memory: Memory,
    /// How many windows its primary recording has had.
    pub windows: u64,
    /// Why its probes could not be set.
    pub failure: Option<anyhow::Error>,
    pub(crate) tracker: TrackerHandle,
    /// Becomes readable when it exits. `None` while a tracer reports that.
    pub(crate) exit: Option<OwnedFd>,
    /// When its program started, or at least was found. `None` under a tracer.
    pub(crate) started: Option<Instant>,
    /// The inodes that have its primary source's probes, or would get them.
    pub(crate) probed_files: Vec<FileId>,
    /// Whether a user has named it or started it.
    pub(crate) is_chosen: bool,
    pub(crate) resident_pace: ResidentPace,
    pub(crate) unanswered_flushes: u32,
    pub(crate) may_have_unmapped: bool,
    /// When the loop last looked at it in `/proc`.
    pub(crate) refreshed: Instant,
    /// Its virtual and its resident size then, and the size of its libraries.
    sizes: (u64, u64),
    library_kib: Option<u32>,
    next_tick_check: Instant,
    next_page_scan: Instant,
    shared: Arc<Shared>,
    executable_file: Option<Arc<SearchedFile>>,
    /// An exec changes it.
    main_stack_top: u64,
    allocators: Allocators,
    /// By source.
    attachments: [Option<Attachment>; SOURCES.len()],
    /// The source of its primary recording, and the latest settings for it.
    source: Source,
    config: CaptureConfig,
    secondary: Option<Secondary>,
    subscription: Option<Subscription>,
    ptrace_stop: PtraceStop,
    /// Whether the links of an unloaded file may still be closing.
    has_unlinked_file: bool,
    children: Children,
    cpu_use: CpuUse,
    fork_rate: ForkRate,
    growth: GrowthWatch,
    annotations: Annotations,
}

#[derive(Clone, Copy)]
struct Secondary {
    /// Whether it probes the allocator by itself, beside the primary recording's USDT probes.
    is_separate: bool,
    config: CaptureConfig,
    /// While its `attach` is stopped, it gets no probes of its own.
    is_paused: bool,
    has_had_window: bool,
}

impl Target {
    /// Starts to read the process's mappings. It gets no probes until it has a plan.
    pub(crate) fn new(
        shared: &Arc<Shared>,
        reader: &Reader,
        id: ImageId,
        exec_count: u32,
        policy: Policy,
        is_traced: bool,
    ) -> Result<Self> {
        let (pid, config) = (id.pid, policy.config);
        let exit = (!is_traced).then(|| shared.watch_exit(id)).transpose()?;
        let ProcessImage { mut info, main_stack_top, code_start, exe, root } =
            ProcessImage::read_labelled(pid, exec_count)?;
        info.labels.extend(shared.labels.clone());
        let executable_file = process::open_executable(pid)
            .and_then(|it| shared.files.get(&it, &root, &info.exe))
            .ok();
        let executable =
            executable_file.as_ref().map(|it| Executable::new(Arc::clone(&it.mapped), code_start));
        let is_forked =
            is_traced && process::stat(pid).is_ok_and(|it| process::is_forked_image(&it));
        let start =
            Start { info: info.clone(), exe, main_stack_top, from_start: is_traced, is_forked };
        let create_log = |folder: &PathBuf| {
            EventLog::create(
                &folder.join(format!("{pid}-{exec_count}.events")),
                monotonic_ns(),
                &start,
            )
        };
        let tracker = reader.watch(TrackerSetup {
            id,
            log: shared.save_events.as_ref().map(create_log).transpose()?,
            start,
            executable: executable.clone(),
            root: root.into(),
            parses_tables_early: policy.budget.is_none() && config.sample_bytes == 0,
            files: Arc::clone(&shared.files),
            unloaded_queue: Arc::clone(&shared.unloaded_queue),
            reports: shared.reports.clone(),
        });
        let mut target = Self {
            info,
            executable,
            summary: Box::default(),
            memory: Memory::default(),
            windows: 0,
            failure: None,
            tracker,
            exit,
            started: None,
            probed_files: Vec::new(),
            is_chosen: is_traced,
            resident_pace: ResidentPace::default(),
            unanswered_flushes: 0,
            may_have_unmapped: false,
            refreshed: Instant::now(),
            sizes: (0, 0),
            library_kib: None,
            next_tick_check: Instant::now(),
            next_page_scan: Instant::now(),
            shared: Arc::clone(shared),
            executable_file,
            main_stack_top,
            allocators: Allocators::new(pid, exe, Arc::clone(&shared.files), is_traced),
            attachments: Default::default(),
            source: Source::Allocator,
            config,
            secondary: None,
            subscription: None,
            ptrace_stop: PtraceStop::None,
            has_unlinked_file: false,
            children: Children::new(),
            cpu_use: CpuUse::default(),
            fork_rate: ForkRate::default(),
            growth: GrowthWatch::default(),
            annotations: Annotations::default(),
        };
        target.start_recording(Role::Primary, config);
        // A traced process is probed at once, so one listing of its mappings will do.
        if is_traced {
            target.subscribe()?;
        } else {
            target.tracker.send(Input::ListMappings(Some(false)));
        }
        Ok(target)
    }

    fn start_recording(&mut self, role: Role, config: CaptureConfig) {
        let CaptureConfig { tick_hz, cold_rule, .. } = config;
        self.tracker.event(Event::RecordingStarted { role, tick_hz, unix_ns: unix_ns() });
        self.set_cold_rule(role, cold_rule);
        // A window is judged when it closes, which may be before the first snapshot.
        self.tracker.event(Event::Annotated(self.annotations.clone()));
    }

    pub(crate) fn set_cold_rule(&mut self, role: Role, rule: ColdRule) {
        self.annotations.cold_rules[role as usize] = rule;
    }

    /// Its last profile comes as a report.
    pub(crate) fn end_recording(&mut self, role: Role, ending: Ending) {
        if ending == Ending::Detached {
            self.read_memory();
            self.read_resident_pages();
        }
        self.annotate();
        self.tracker.send(Input::End(role, ending));
    }

    fn annotate(&mut self) {
        self.check_linked_thread();
        self.check_ticks();
        self.check_sampler();
        self.annotations.safeguards = self.safeguards().iter().map(|it| it.name().into()).collect();
        self.tracker.event(Event::Annotated(self.annotations.clone()));
    }

    /// `None` until it has been probed.
    pub fn snapshot(&mut self) -> Option<SnapshotHandle> {
        self.read_memory();
        self.annotate();
        (self.windows > 0).then(|| SnapshotHandle(self.tracker.clone()))
    }

    /// Its resident memory is kept for the last profile, when there is no process left to ask.
    pub fn read_memory(&mut self) {
        self.look_for_moved_code();
        self.memory = process::memory(self.info.pid);
        self.note_anonymous_bytes(self.memory.anonymous);
        if self.memory.resident > 0 {
            self.annotations.resident_bytes = self.memory.resident;
        }
    }

    /// Has the tracker close the files that the process no longer maps.
    pub(crate) fn close_unmapped_files(&mut self) {
        let read_ns = monotonic_ns();
        // A library that goes before the next refresh must show as a change from this size.
        (self.may_have_unmapped, self.library_kib) = (false, process::library_kib(self.info.pid));
        // That refresh must look, although the virtual size may then be the same as at the last one.
        self.sizes = (0, 0);
        let mappings = process::all_mappings(self.info.pid).unwrap_or_default();
        self.tracker.send(Input::CloseUnmapped(process::inodes_of(&mappings), read_ns));
        self.look_for_sampler(&mappings);
    }

    /// Whether `pid` runs this image. Gives `None` when it has gone or is going.
    pub(crate) fn is_image_of(&self, pid: u32) -> Option<bool> {
        let stack_top = process::stat(pid).ok()?.startstack;
        (stack_top != 0).then_some(stack_top == self.main_stack_top)
    }

    pub fn source(&self) -> Source {
        self.source
    }

    pub fn check_allocator(&self) -> Result<()> {
        let cure = match self.allocators.maps_go_code {
            true => "it is a Go program, whose own heap only Go's runtime/pprof can see",
            false => {
                "a static program needs its symbol table or its debug file, and another allocator --allocator"
            }
        };
        let (pid, has_any) = (self.info.pid, !self.probed_files.is_empty());
        ensure!(has_any, "process {pid} maps no file that names a known allocator; {cure}");
        Ok(())
    }

    /// Fails if it must get no probes.
    pub fn check_safety(&self) -> Result<()> {
        match self.refusal() {
            Some(reason) => bail!("process {} is left alone: {}", self.info.pid, reason.detail()),
            None => Ok(()),
        }
    }

    /// Why it must get no probes, if that is so.
    pub fn refusal(&self) -> Option<Safeguard> {
        let Allocators { exe, risks, is_traced, .. } = &self.allocators;
        let was_ever_moved = self.shared.moved_executables.lock().unwrap().contains(exe);
        risks.refusal(self.probes_executable(), *is_traced, was_ever_moved)
    }

    pub fn safeguards(&self) -> BTreeSet<Safeguard> {
        self.allocators.risks.safeguards.iter().copied().chain(self.refusal()).collect()
    }

    fn probes_executable(&self) -> bool {
        let is_exe = |file: &Arc<SearchedFile>| file.mapped.id == self.allocators.exe;
        let is_probed = |&source: &Source| self.allocators.of(source).any(is_exe);
        SOURCES.iter().filter(|&&source| !self.roles_of(source).is_empty()).any(is_probed)
    }

    /// Whether it may be about to copy code that would have probes.
    pub fn is_starting(&self) -> bool {
        self.started.is_some_and(|it| it.elapsed() < START_TIME) && self.probes_executable()
    }
}
