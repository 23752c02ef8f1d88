//! The thread that reads one process image's ring, from its connection to its last profile.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use anyhow::Result;
use profiler_common::event::Tick;
use profiler_common::shim::ring::obstacle;
use profiler_profile::os::{monotonic_ns, thread_cpu_time, unix_ns};
use profiler_profile::snapshot::{Ending, Losses, Safeguard, Source};
use rustc_hash::FxHashSet;

use super::ticks::ProcessTicks;
use super::{Obstacle, Shared, reach};
use crate::event::{Annotations, Event, Hit, Lost, PlainCall, Role, Start, Window};
use crate::files::SearchedFile;
use crate::pages::SCAN_EVERY;
use crate::process::{
    self, Executable, Mapping, MemoryReading, PinnedFile, ProcessImage, ResidentReading,
};
use crate::shared_ring::clock::{Clock, Reading};
use crate::shared_ring::{Consumer, Decoder, Pause, Request, SharedRing};
use crate::source::{Collector, Ended, EventLog, ImageId, Report, ResidentPace, TrackerSetup};
use crate::target::{Allocators, GrowthWatch};

/// The writers wake the reader for each quarter of the ring, unless they may make no system call.
const SHORTEST_SLEEP: Duration = Duration::from_micros(250);
const LONGEST_SLEEP: Duration = Duration::from_millis(200);

/// Ticks of all processes wait in one small ring.
const LONGEST_SLEEP_WITH_TICKS: Duration = Duration::from_millis(40);

const STUCK_AFTER: Duration = Duration::from_secs(2);

const UPKEEP_EVERY: Duration = Duration::from_millis(50);

/// What a follower shares with the thread that notices its process's end.
pub struct Link {
    pub ring: SharedRing,
    ending: OnceLock<Ending>,
}

impl Link {
    pub fn new(ring: SharedRing) -> Self {
        Self { ring, ending: OnceLock::new() }
    }

    pub fn end(&self, ending: Ending) {
        self.ending.get_or_init(|| ending);
        self.ring.wake_reader();
    }
}

/// Merges the ticks with the ring's events by time.
struct Merger {
    collector: Collector,
    ticks: VecDeque<Tick>,
    /// The time of the first of those.
    next_tick_ns: u64,
}

impl Merger {
    #[cold]
    fn apply_ticks(&mut self, until_ns: u64) {
        while let Some(tick) = self.ticks.pop_front_if(|it| it.header.time_ns <= until_ns) {
            if let Some(hit) = Hit::check(bytemuck::bytes_of(&tick)) {
                self.collector.apply(tick.header.time_ns, &Event::Hit(&hit), true);
            }
        }
        self.next_tick_ns = self.ticks.front().map_or(u64::MAX, |it| it.header.time_ns);
    }
}

impl Consumer for Merger {
    #[inline(always)]
    fn plain_call(&mut self, time_ns: u64, cpu: u16, lost_frees: u32, call: PlainCall) -> bool {
        time_ns < self.next_tick_ns && self.collector.plain_call(time_ns, cpu, lost_frees, call)
    }

    #[inline(never)]
    fn event(&mut self, time_ns: u64, event: &Event) -> bool {
        if self.next_tick_ns <= time_ns {
            self.apply_ticks(time_ns);
        }
        self.collector.apply(time_ns, event, true)
    }
}

pub struct Follower {
    shared: Arc<Shared>,
    link: Arc<Link>,
    pid: u32,
    main_stack_top: u64,
    source: Source,
    decoder: Decoder,
    merger: Merger,
    ticks: Option<ProcessTicks>,
    files: mpsc::Receiver<(ImageId, Report)>,
    allocators: Allocators,
    /// The code as of the last listing.
    listed: FxHashSet<Mapping>,
    safeguards: BTreeSet<Safeguard>,
    growth: GrowthWatch,
    resident_bytes: u64,
    resident_pace: ResidentPace,
    /// Whether the last reading of its resident pages has been taken.
    is_exiting: bool,
    library_kib: Option<u32>,
    next_scan_ns: u64,
    /// The records that were skipped while their threads could still finish them.
    skipped: u64,
    /// The position of an unfinished record, and since when it has held up a full ring.
    held_up: Option<(u64, Instant)>,
}

impl Follower {
    /// Reads all that must be read while the process waits for its ring.
    pub fn new(
        shared: &Arc<Shared>,
        link: Arc<Link>,
        id: ImageId,
        image: ProcessImage,
        file: &SearchedFile,
    ) -> Result<Self> {
        let (pid, config) = (id.pid, shared.config);
        let ProcessImage { info, main_stack_top, code_start, exe, root } = image;
        let is_forked = process::is_forked_image(&process::stat(pid)?);
        let name = format!("{pid}-{}.events", info.exec_count);
        let start = Start { info, exe, main_stack_top, from_start: true, is_forked };
        let create_log =
            |folder: &Path| EventLog::create(&folder.join(name), monotonic_ns(), &start);
        let (reports, files) = shared.waker.channel();
        let collector = Collector::new(TrackerSetup {
            id,
            log: shared.save_events.as_deref().map(create_log).transpose()?,
            start,
            executable: Some(Executable::new(Arc::clone(&file.mapped), code_start)),
            root: root.into(),
            parses_tables_early: false,
            files: Arc::clone(&shared.files),
            unloaded_queue: Arc::clone(&shared.unloaded_queue),
            reports,
        });
        let source = if config.sample_bytes == 0 { Source::InProcess } else { Source::Shim };
        let ticks = shared.ticks.as_ref().map(|it| it.start(pid, id.number, source)).transpose();
        let ticks = ticks.inspect_err(|error| log::warn!("process {pid} gets no ticks: {error:#}"));
        Ok(Self {
            shared: Arc::clone(shared),
            link,
            pid,
            main_stack_top,
            source,
            decoder: Decoder::new(Clock::new(shared.first_reading, monotonic_ns()), source),
            merger: Merger { collector, ticks: VecDeque::new(), next_tick_ns: u64::MAX },
            ticks: ticks.ok().flatten(),
            files,
            allocators: Allocators::new(pid, exe, Arc::clone(&shared.files), true),
            listed: FxHashSet::default(),
            safeguards: BTreeSet::new(),
            growth: GrowthWatch::default(),
            resident_bytes: 0,
            resident_pace: ResidentPace::default(),
            is_exiting: false,
            library_kib: None,
            next_scan_ns: 0,
            skipped: 0,
            held_up: None,
        })
    }

    /// `hand_over` gives the process its ring. Returns the profile, and how many records it has.
    pub fn run(&mut self, hand_over: impl FnOnce()) -> (Option<Ended>, u64) {
        let (role, sample_bytes) = (Role::Primary, self.shared.config.sample_bytes);
        let tick_hz = self.ticks.as_ref().map_or(0, ProcessTicks::hz);
        let (code, unix_ns) = (self.read_code(), unix_ns());
        let window = Window {
            source: self.source,
            sample_bytes,
            sees_mappings: sample_bytes == 0,
            unix_ns,
            ..Window::default()
        };
        self.event(Event::RecordingStarted { role, tick_hz, unix_ns });
        self.event(Event::WindowOpened { role, window });
        self.read_memory();
        let first_reading = ResidentReading::take(self.pid, self.main_stack_top);
        // The files are opened and searched while the process already runs.
        hand_over();
        self.take_code(code);
        self.take_resident_pages(first_reading);

        let (mut sleep, mut upkept) = (SHORTEST_SLEEP, Instant::now());
        let longest_sleep = if tick_hz == 0 { LONGEST_SLEEP } else { LONGEST_SLEEP_WITH_TICKS };
        let ending = loop {
            let (wakes, before) = (self.link.ring.wakes(), self.decoder.position);
            if let Some(&ending) = self.link.ending.get() {
                break ending;
            }
            self.drain(false);
            if upkept.elapsed() >= UPKEEP_EVERY {
                upkept = Instant::now();
                self.keep_up();
            }
            let is_busy = self.decoder.position - before > self.link.ring.words().len() as u64 / 8;
            sleep =
                if is_busy { sleep / 2 } else { sleep * 2 }.clamp(SHORTEST_SLEEP, longest_sleep);
            self.link.ring.sleep(wakes, sleep);
        };
        (self.finish(ending), self.decoder.records)
    }

    fn event(&mut self, event: Event) {
        self.merger.collector.apply(monotonic_ns(), &event, true);
    }

    /// Handles the records that were reserved by now. With `is_last`, it waits for none.
    fn drain(&mut self, is_last: bool) {
        let link = Arc::clone(&self.link);
        let (control, words) = (link.ring.control(), link.ring.words());
        let lost = |counter: &std::sync::atomic::AtomicU64| counter.load(Acquire);
        let (lost_frees, now) = (lost(&control.lost_frees), monotonic_ns());
        let head = link.ring.head_for(self.decoder.position);
        self.decoder.clock.set(Reading::now());
        self.ticks.iter().for_each(|it| it.fetch(&mut self.merger.ticks));
        self.merger.apply_ticks(0);
        while self.decoder.position < head {
            let before = self.decoder.position;
            let limit = head.min(before + words.len() as u64 / 8);
            match self.decoder.read(words, limit, &mut self.merger) {
                Pause::AtLimit | Pause::Refused => {}
                Pause::Request(request) => self.serve(request),
                // A call that was killed in mid-record has had no effect on the program.
                Pause::Unfinished if is_last => self.decoder.skip_unfinished(words, head),
                Pause::Unfinished if self.decoder.position != before => {}
                Pause::Unfinished if !self.is_stuck() => return,
                // Its thread may have left by a signal handler, and the others have given up.
                Pause::Unfinished => {
                    self.decoder.skip_unfinished(words, head);
                    self.skipped += 1;
                }
            }
            link.ring.release(self.decoder.position);
        }
        self.merger.apply_ticks(now);
        // Whichever block's free was dropped, it is among those that are live now.
        self.decoder.lost_frees = lost_frees.wrapping_add(self.skipped) as u32;
    }

    /// Whether the same unfinished record has kept the ring full for long. A thread that still
    /// finishes it may spoil a later one, so it is not skipped sooner.
    fn is_stuck(&mut self) -> bool {
        let (position, ring) = (self.decoder.position, &self.link.ring);
        let waiting = ring.control().head.0.load(Relaxed).saturating_sub(position);
        self.held_up.take_if(|it| it.0 != position || waiting < ring.words().len() as u64 / 2);
        self.held_up.get_or_insert((position, Instant::now())).1.elapsed() > STUCK_AFTER
    }

    fn serve(&mut self, request: Request) {
        match request {
            Request::ListMappings => self.take_code(self.read_code()),
            Request::CloseUnmapped if self.is_same_image() == Some(true) => {
                let (read_ns, inodes) = (
                    monotonic_ns(),
                    process::inodes_of(&process::all_mappings(self.pid).unwrap_or_default()),
                );
                self.merger.collector.close_unmapped(read_ns, &inodes, read_ns);
                self.listed.retain(|it| inodes.contains(&(it.inode as u32)));
                self.decoder.stacks.forget();
                self.take_reports();
            }
            Request::CloseUnmapped => {}
            Request::Exiting => {
                self.read_memory();
                self.take_resident_pages(ResidentReading::take(self.pid, self.main_stack_top));
                self.is_exiting = true;
            }
            Request::Starting { obstacle, thread, name, search_path } => {
                self.prepare_start(obstacle, thread, name, &search_path)
            }
            Request::Forked(child) => self.shared.images.expect_child(child),
            Request::NewNamespace => self.note_missed(Safeguard::BypassesShim),
        }
    }

    fn note_missed(&mut self, safeguard: Safeguard) {
        if self.safeguards.insert(safeguard) {
            self.event(Event::LateProbe);
        }
    }

    /// A program that the shim cannot record gets a tracer, or else a warning.
    fn prepare_start(&self, obstacle: u64, thread: u32, path: PathBuf, search_path: &OsStr) {
        let path = if path.as_os_str().is_empty() {
            self.merger.collector.process().exe.clone()
        } else {
            path
        };
        let of_process = match obstacle {
            obstacle::ENVIRONMENT => Some(Obstacle::Environment),
            obstacle::FILTER => Some(Obstacle::Filter),
            _ => None,
        };
        // The process names the thread, which must be its own or that of its child by `vfork`.
        let leader = process::leader_of(thread);
        let is_own = process::shares_pid_namespace(self.pid)
            && leader.is_some_and(|it| {
                it == self.pid || process::stat(it).is_ok_and(|it| it.ppid as u32 == self.pid)
            });
        let caller = if is_own { thread } else { self.pid };
        let is_traced = || self.shared.may_probe && is_own && self.shared.have_traced(thread);
        match reach::of_command(&self.shared, &path, search_path, caller) {
            Some((program, own)) => own
                .or(of_process)
                .filter(|_| !is_traced())
                .into_iter()
                .for_each(|it| self.shared.warn_of(&program, it)),
            // `posix_spawn` may yet change the directory.
            None if path.is_relative() && path.components().count() > 1 => _ = is_traced(),
            None => {}
        }
    }

    /// Gives `None` when the process has gone or is going.
    fn is_same_image(&self) -> Option<bool> {
        let stack_top = process::stat(self.pid).ok()?.startstack;
        // The kernel shows 0 to a reader without the right to trace the process.
        (stack_top != 0).then_some(stack_top == self.main_stack_top)
    }

    fn read_code(&self) -> Vec<Mapping> {
        let code = process::executable_mappings(self.pid).ok();
        code.filter(|_| self.is_same_image() == Some(true)).unwrap_or_default()
    }

    fn take_code(&mut self, code: Vec<Mapping>) {
        if code.iter().all(|it| self.listed.contains(it)) {
            return;
        }
        self.event(Event::MappingsListed { is_complete: true });
        for mapping in code.iter().filter(|it| it.inode == 0 || !self.listed.contains(it)) {
            self.merger.collector.map(monotonic_ns(), mapping.clone(), &PinnedFile::default());
        }
        self.listed = code.into_iter().collect();
        self.decoder.stacks.forget();
        self.take_reports();
    }

    fn take_reports(&mut self) {
        let mut has_too_many = false;
        for (_, report) in self.files.try_iter() {
            match report {
                Report::FileMapped(mapping, file) => {
                    self.allocators.shim_reach.note_mapping(&mapping, &file);
                    has_too_many |= self.allocators.add(&mapping.path, &file, 0..0).is_err();
                    self.shared.keep_searched(file);
                }
                Report::FileClosed(file) => {
                    self.allocators.remove(file);
                    self.shared.forget_searched(file);
                }
                _ => {}
            }
        }
        let is_bypassed = has_too_many
            || self.allocators.has_any_past_shim()
            || self.allocators.has_copy_past_shim();
        let is_stripped = self.allocators.risks.has_stripped_allocator;
        for (applies, safeguard) in
            [(is_bypassed, Safeguard::BypassesShim), (is_stripped, Safeguard::StrippedAllocator)]
        {
            applies.then(|| self.note_missed(safeguard));
        }
    }

    fn keep_up(&mut self) {
        match self.is_same_image() {
            Some(true) => {
                self.read_memory();
                self.scan_pages_if_due();
                self.read_resident_pages_if_due();
                // A sampled process does not tell of every library.
                let size = process::library_kib(self.pid);
                if std::mem::replace(&mut self.library_kib, size) != size {
                    self.take_code(self.read_code());
                }
            }
            // The next program does not load the shim.
            Some(false) => return self.link.end(Ending::Execed),
            None => {}
        }
        self.check_ticks();
    }

    fn scan_pages_if_due(&mut self) {
        let now_ns = monotonic_ns();
        if self.source == Source::Shim
            && self.next_scan_ns <= now_ns
            && self.merger.collector.is_scan_due(now_ns)
        {
            self.next_scan_ns = now_ns + SCAN_EVERY.as_nanos() as u64;
            self.drain(false);
            self.merger.collector.scan_pages(now_ns);
        }
    }

    fn check_ticks(&mut self) {
        if let Some(change) =
            self.ticks.as_mut().map(ProcessTicks::check_missed).filter(|&it| it != 0)
        {
            self.event(Event::TicksMissed(self.source, change));
        }
    }

    fn read_memory(&mut self) {
        let (memory, is_first) = (process::memory(self.pid), self.resident_bytes == 0);
        if memory.resident > 0 {
            self.resident_bytes = memory.resident;
        }
        if self.source == Source::InProcess
            && (is_first || self.growth.is_due(memory.anonymous))
            && !self.allocators.risks.keeps_own_tables()
            && let Some(reading) = MemoryReading::take(self.pid)
            && self.is_same_image() == Some(true)
        {
            self.growth.note(reading.anonymous, is_first);
            self.event(Event::MemoryRead(reading));
        }
    }

    fn read_resident_pages_if_due(&mut self) {
        if self.resident_pace.lateness(Instant::now(), self.resident_bytes, true) < 1.0 {
            return;
        }
        let start = thread_cpu_time();
        let reading = ResidentReading::take(self.pid, self.main_stack_top);
        let reading_time = thread_cpu_time() - start;
        // The blocks must be those of the same moment.
        self.drain(false);
        let start = thread_cpu_time();
        self.take_resident_pages(reading);
        self.resident_pace.cost = reading_time + (thread_cpu_time() - start);
    }

    fn take_resident_pages(&mut self, reading: Option<ResidentReading>) {
        self.resident_pace.note_reading(Instant::now(), self.resident_bytes);
        if let Some(reading) = reading.filter(|_| !self.is_exiting) {
            self.note_losses();
            self.event(Event::ResidentRead(reading.into()));
        }
    }

    fn note_losses(&mut self) {
        let control = self.link.ring.control();
        let events = Losses {
            ring_full_allocations: control.lost_allocations.load(Relaxed),
            ring_full_frees: control.lost_frees.load(Relaxed).saturating_add(self.skipped),
            ring_full_stacks: control.lost_stacks.load(Relaxed),
            ..Losses::default()
        };
        let ticks = self.ticks.as_ref().map_or(0, ProcessTicks::lost);
        self.event(Event::Lost(self.source, Lost { events, ticks }));
    }

    fn finish(&mut self, ending: Ending) -> Option<Ended> {
        self.link.ring.close();
        let end_ns = monotonic_ns();
        self.drain(true);
        self.check_ticks();
        if ending == Ending::Detached {
            self.safeguards.insert(Safeguard::OutlivedRecord);
            self.event(Event::OutlivedRecord);
        }
        let control = self.link.ring.control();
        // Without a word from the shim, an empty ring does not mean that there were no calls.
        if control.is_accepted.load(Relaxed) == 0 {
            return None;
        }
        self.note_losses();
        self.event(Event::Annotated(Annotations {
            safeguards: self.safeguards.iter().map(|it| it.name().into()).collect(),
            resident_bytes: self.resident_bytes,
            cold_rules: [self.shared.config.cold_rule; 2],
        }));
        self.decoder.stacks = Default::default();
        let end_ns = self.decoder.clock.last_ns().max(end_ns);
        self.merger.collector.end(Role::Primary, end_ns, ending)
    }
}
