//! Applies one process's events to its address space and its heap.

use std::collections::VecDeque;
use std::fs::File;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use profiler_common::event::{Allocation, Header, Release, kind};

use super::tick_count::TickCount;
use super::{Method, monotonic_ns};
use crate::access::Sampler;
use crate::heap::{ContextId, Heap, Moment, Stacks};
use crate::process::{self, FileId, Files, Image, MappedFile, Mapping};
use crate::snapshot::{Capture, Context, Cut, Ending, Losses, Module, ProcessInfo, Snapshot};
use crate::symbolize::ModuleSource;
use crate::unwind::{self, AddressSpace, StackCopy};

/// Where some threads' mappings go unrecorded, `/proc` is asked at most this often.
const REREAD_NS: u64 = 20_000_000;

/// A snapshot whose frames have no names yet, with the files that will give them.
pub struct Profile {
    pub snapshot: Snapshot,
    /// One for each of the snapshot's modules.
    pub sources: Vec<ModuleSource>,
}

/// A mapping that takes effect when the events reach its time.
struct Upcoming {
    time_ns: u64,
    mapping: Mapping,
    file: Option<Arc<MappedFile>>,
}

/// Told of each mapping of a file.
pub(super) type OnFile = Box<dyn Fn(Mapping, Arc<MappedFile>) + Send>;

pub(super) struct Tracker {
    info: ProcessInfo,
    exe: FileId,
    root: Arc<File>,
    started_ns: u64,
    started: SystemTime,
    /// When the process replaced this image.
    ended_ns: Option<u64>,
    on_file: OnFile,

    upcoming: VecDeque<Upcoming>,
    pub sees_every_mapping: bool,
    mappings_read_ns: u64,
    space: AddressSpace,
    locations: Vec<u32>,
    stacks: Stacks,
    heap: Heap,
    method: Method,
    sampler: Sampler,
    pub tick_count: TickCount,
}

impl Tracker {
    pub fn new(image: Image, method: Method, on_file: OnFile) -> Self {
        Self {
            info: image.info,
            exe: image.exe,
            root: Arc::new(image.root),
            started_ns: monotonic_ns(),
            started: SystemTime::now(),
            ended_ns: None,
            on_file,
            upcoming: VecDeque::new(),
            sees_every_mapping: false,
            mappings_read_ns: 0,
            space: AddressSpace::new(image.main_stack_top),
            locations: Vec::new(),
            stacks: Stacks::default(),
            heap: Heap::new(method.tick_hz),
            method,
            sampler: Sampler::new(method.tick_hz),
            tick_count: TickCount::default(),
        }
    }

    /// Whether this is the image that `pid` ran at `time_ns`.
    pub fn follows(&self, pid: u32, time_ns: u64) -> bool {
        pid == self.info.pid && time_ns >= self.started_ns && self.ended_ns.is_none()
    }

    pub fn end_at(&mut self, time_ns: u64) {
        self.ended_ns = Some(time_ns);
    }

    /// Takes the mappings from `/proc`, as in force from the next event on.
    pub fn read_mappings(&mut self, files: &Files) {
        self.mappings_read_ns = monotonic_ns();
        for mapping in process::executable_mappings(self.info.pid).unwrap_or_default() {
            let file = self.open(&mapping, files);
            self.space.map(mapping, file);
        }
    }

    pub fn will_map(&mut self, time_ns: u64, mapping: Mapping, files: &Files) {
        let file = self.open(&mapping, files);
        self.upcoming.push_back(Upcoming { time_ns, mapping, file });
    }

    fn open(&self, mapping: &Mapping, files: &Files) -> Option<Arc<MappedFile>> {
        if mapping.inode == 0 {
            return None;
        }
        let file = files.open(self.info.pid, &self.root, mapping);
        let file = file.inspect_err(|error| log::debug!("{error:#}")).ok()?;
        (self.on_file)(mapping.clone(), Arc::clone(&file));
        Some(file)
    }

    /// Puts in force the mappings that were made up to `time_ns`.
    #[inline]
    pub fn advance_to(&mut self, time_ns: u64) {
        while let Some(next) = self.upcoming.pop_front_if(|next| next.time_ns <= time_ns) {
            self.space.map(next.mapping, next.file);
        }
    }

    pub fn handle(&mut self, header: &Header, record: &[u8], files: &Files) {
        // The links outlive an exec, and their hits then belong to another image.
        if self.ended_ns.is_some_and(|ended| header.time_ns >= ended) {
            return;
        }
        let at = Moment { ns: header.time_ns.saturating_sub(self.started_ns), cpu: header.cpu };
        let released = || bytemuck::from_bytes::<Release>(record).address;
        match header.kind {
            kind::FREE => self.heap.free(released(), at),
            kind::RESIZE => self.heap.begin_resize(header.thread, released(), at),
            kind::ALLOCATION => {
                let (event, stack) = record.split_at(size_of::<Allocation>());
                self.allocation(bytemuck::from_bytes(event), stack, at, files);
            }
            kind::TICK => {
                self.advance_to(header.time_ns);
                self.tick_count.tick(header.thread);
                self.heap.tick(self.sampler.touches(bytemuck::from_bytes(record), &self.space));
            }
            other => unreachable!("the kernel programs send no event of kind {other}"),
        }
    }

    fn allocation(&mut self, event: &Allocation, stack: &[u8], at: Moment, files: &Files) {
        // No block is the right answer to a size of 0, for which `realloc` frees.
        let failed = event.address == 0 && event.size != 0;
        self.heap.counts.failed_allocations += u64::from(failed);
        match event.resized {
            0 => {}
            _ if failed => self.heap.abort_resize(event.header.thread, at),
            _ => self.heap.commit_resize(event.header.thread, at),
        }
        if event.address != 0 {
            let context = self.context(event, stack, files);
            self.heap.allocate(event.address, event.size, context, at);
        }
    }

    fn context(&mut self, event: &Allocation, stack: &[u8], files: &Files) -> ContextId {
        self.advance_to(event.header.time_ns);
        let stack = StackCopy { base: event.stack_base, bytes: &stack[..event.stack_len as usize] };
        let mut cut = unwind::unwind(&mut self.space, event.caller, stack, &mut self.locations);
        if cut == Some(Cut::UnknownCode)
            && !self.sees_every_mapping
            && event.header.time_ns > self.mappings_read_ns + REREAD_NS
        {
            self.read_mappings(files);
            cut = unwind::unwind(&mut self.space, event.caller, stack, &mut self.locations);
        }
        self.stacks.intern(&self.locations, cut)
    }

    /// The state at `now_ns`. `losses` are those that the kernel programs counted.
    pub fn profile(
        &self,
        now_ns: u64,
        from_start: bool,
        ending: Ending,
        mut losses: Losses,
        lost_ticks: u64,
    ) -> Profile {
        let duration_ns = self.ended_ns.unwrap_or(now_ns).saturating_sub(self.started_ns);
        let counts = self.heap.counts;
        losses.unpaired_calls += counts.unseen_frees.saturating_sub(losses.ring_full_frees);
        let since_epoch = self.started.duration_since(UNIX_EPOCH).unwrap_or_default();
        let ticks = self.tick_count.total(self.method.tick_hz, lost_ticks);
        let unseen_s = (ticks.lost + ticks.brief_threads) as f64 / f64::from(ticks.hz.max(1));
        let capture = Capture {
            ticks,
            cold_rule: self.method.cold_rule,
            started_unix_ns: since_epoch.as_nanos() as u64,
            duration_ns,
            from_start,
            ending: if self.ended_ns.is_some() { Ending::Execed } else { ending },
            unknown_frees: counts.unknown_frees,
            failed_allocations: counts.failed_allocations,
        };
        let contexts = (self.stacks.all().iter().zip(self.heap.stats(duration_ns)))
            .map(|((stack, cut), mut stats)| {
                stats.evidence.unseen_s = unseen_s;
                Context { stack: stack.clone(), cut: *cut, stats }
            })
            .collect();
        let (modules, sources) = (self.space.modules().iter())
            .map(|loaded| {
                let elf = &loaded.file.elf;
                let module = Module {
                    path: loaded.path.clone(),
                    build_id: elf.build_id.clone(),
                    is_main: loaded.file.id == self.exe,
                    segments: elf.segments.clone(),
                };
                let root = Some(Arc::clone(&self.root));
                (module, ModuleSource { file: Arc::clone(&elf.file), root })
            })
            .unzip();
        let (process, locations) = (self.info.clone(), self.space.locations());
        let snapshot = Snapshot { process, capture, losses, modules, locations, contexts };
        Profile { snapshot, sources }
    }
}
