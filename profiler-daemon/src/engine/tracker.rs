//! Applies one process's events to its address space and its heap.

use std::collections::VecDeque;
use std::fs::File;
use std::sync::Arc;

use profiler_common::event::{Allocation, Header, Release, Tick, kind};
use rustc_hash::FxHashSet;

use super::frames;
use super::probing::Lost;
use super::recording::Recording;
use super::windows::Sampling;
use crate::access::Sampler;
use crate::heap::{ContextId, Stacks};
use crate::os::{monotonic_ns, release_free_memory};
use crate::process::{self, FileId, Files, Image, MappedFile, Mapping};
use crate::snapshot::{Cut, Ending, Module, ProcessInfo, Snapshot};
use crate::symbolize::{ModuleSource, Profile};
use crate::unwind::{self, AddressSpace, StackCopy};

/// Where some threads' mappings go unrecorded, `/proc` is asked at most this often.
const REREAD_NS: u64 = 20_000_000;

/// Each is held open for as long as the process is profiled. Code in further ones has no names.
const MOST_FILES: usize = 4096;

/// Their copy takes megabytes, which is worth a walk of the allocator's free lists.
const MANY_CONTEXTS: usize = 10_000;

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
    /// When the process replaced this image.
    pub ended_ns: Option<u64>,
    on_file: OnFile,

    held_files: FxHashSet<FileId>,
    upcoming: VecDeque<Upcoming>,
    pub sees_every_mapping: bool,
    mappings_read_ns: u64,
    space: AddressSpace,
    locations: Vec<u32>,
    stacks: Stacks,
    maps_shim: bool,
    sampler: Sampler,
    /// That of the open window. An event from an earlier one is too late.
    pub epoch: Option<u8>,
    /// The target's own comes first.
    pub recordings: Vec<Recording>,
}

impl Tracker {
    pub fn new(image: Image, recording: Recording, on_file: OnFile) -> Self {
        Self {
            info: image.info,
            exe: image.exe,
            root: Arc::new(image.root),
            started_ns: monotonic_ns(),
            ended_ns: None,
            on_file,
            held_files: FxHashSet::default(),
            upcoming: VecDeque::new(),
            sees_every_mapping: false,
            mappings_read_ns: 0,
            space: AddressSpace::new(image.main_stack_top),
            locations: Vec::new(),
            stacks: Stacks::default(),
            maps_shim: false,
            sampler: Sampler::default(),
            epoch: None,
            recordings: vec![recording],
        }
    }

    /// Whether this is the image that `pid` ran at `time_ns`.
    pub fn follows(&self, pid: u32, time_ns: u64) -> bool {
        pid == self.info.pid && time_ns >= self.started_ns && self.ended_ns.is_none()
    }

    pub fn begin_window(&mut self, epoch: u8) {
        self.epoch = Some(epoch);
        let mut findings = self.space.modules().iter().filter_map(|it| it.file.findings.get());
        self.maps_shim = findings.any(|it| it.is_shim());
        let now_ns = monotonic_ns();
        self.recordings.iter_mut().for_each(|it| it.begin_window(now_ns));
    }

    pub fn note_sampling(&mut self, sampling: Sampling) {
        self.recordings.iter_mut().for_each(|it| it.windows.note_sampling(sampling));
    }

    pub fn end_at(&mut self, time_ns: u64) {
        self.ended_ns = Some(time_ns);
    }

    /// Takes the mappings from `/proc`, as in force from the next event on.
    pub fn read_mappings(&mut self, files: &Files) {
        self.mappings_read_ns = monotonic_ns();
        self.advance_to(self.mappings_read_ns);
        for mapping in process::executable_mappings(self.info.pid).unwrap_or_default() {
            let file = self.open(&mapping, files);
            self.space.map(mapping, file);
        }
    }

    pub fn will_map(&mut self, time_ns: u64, mapping: Mapping, files: &Files) {
        let file = self.open(&mapping, files);
        self.upcoming.push_back(Upcoming { time_ns, mapping, file });
    }

    fn open(&mut self, mapping: &Mapping, files: &Files) -> Option<Arc<MappedFile>> {
        if mapping.inode == 0 {
            return None;
        }
        let file = files.open(self.info.pid, &self.root, mapping);
        let file = file.inspect_err(|error| log::debug!("{error:#}")).ok()?;
        if self.held_files.len() >= MOST_FILES && !self.held_files.contains(&file.id) {
            return None;
        }
        self.held_files.insert(file.id);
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
        let is_of_next_image = self.ended_ns.is_some_and(|ended| header.time_ns >= ended);
        if is_of_next_image || self.epoch != Some(header.epoch) {
            return;
        }
        match header.kind {
            kind::FREE | kind::RESIZE => {
                let address = bytemuck::from_bytes::<Release>(record).address;
                for recording in &mut self.recordings {
                    let at = recording.reach(header);
                    match header.kind {
                        kind::FREE => recording.heap.free(address, at),
                        _ => recording.heap.begin_resize(header.thread, address, at),
                    }
                }
            }
            kind::ALLOCATION | kind::POOLED | kind::SAMPLE | kind::MAP | kind::REMAPPED => {
                let (event, stack) = record.split_at(size_of::<Allocation>());
                let event: &Allocation = bytemuck::from_bytes(event);
                let has_block = event.address != 0 && event.weight != 0;
                let context = if has_block { self.context(event, stack, files) } else { None };
                for recording in &mut self.recordings {
                    match header.kind {
                        kind::MAP | kind::REMAPPED => recording.mapped(event, context),
                        _ => recording.allocation(event, context),
                    }
                }
            }
            kind::UNMAP | kind::REMAP => {
                self.recordings
                    .iter_mut()
                    .for_each(|it| it.unmapping(bytemuck::from_bytes(record)));
            }
            kind::TICK => self.tick(bytemuck::from_bytes(record)),
            other => unreachable!("the kernel programs send no event of kind {other}"),
        }
    }

    fn tick(&mut self, tick: &Tick) {
        self.advance_to(tick.header.time_ns);
        let touches = self.sampler.touches(tick, &self.space);
        for recording in self.recordings.iter_mut().filter(|it| it.method.tick_hz > 0) {
            recording.reach(&tick.header);
            recording.tick_count.tick(tick.header.thread);
            recording.heap.tick(touches);
        }
    }

    /// `None` for a mapping that is not the program's own.
    fn context(&mut self, event: &Allocation, stack: &[u8], files: &Files) -> Option<ContextId> {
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
        if self.maps_shim && event.header.kind != kind::SAMPLE {
            self.locations.retain(|&location| !frames::is_in_shim(&self.space, location));
        }
        let (space, stack) = (&self.space, &self.locations[..]);
        let skipped = match event.header.kind {
            kind::MAP | kind::REMAPPED if frames::is_library_call(space, stack, self.exe) => {
                return None;
            }
            kind::SAMPLE => frames::inside_allocator(space, stack, self.exe),
            _ => 0,
        };
        Some(self.stacks.intern(&stack[skipped..], cut))
    }

    /// The state of one recording at `now_ns`, up to which all events have been handled.
    pub fn profile(
        &mut self,
        recording: usize,
        now_ns: u64,
        ending: Ending,
        lost: Lost,
    ) -> Profile {
        let profile = self.profile_of_code(now_ns);
        self.with_heap(profile, recording, now_ns, ending, lost)
    }

    /// The same for the last time, so that the unwind tables can go before the heap is copied.
    pub fn into_profile(mut self, now_ns: u64, ending: Ending, lost: Lost) -> Profile {
        let profile = self.profile_of_code(now_ns);
        self.space = AddressSpace::default();
        if self.stacks.all().len() > MANY_CONTEXTS {
            release_free_memory();
        }
        self.with_heap(profile, 0, now_ns, ending, lost)
    }

    fn profile_of_code(&mut self, now_ns: u64) -> Profile {
        self.advance_to(now_ns);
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
        let snapshot = Snapshot { process, modules, locations, ..Snapshot::default() };
        Profile { snapshot, sources, root: Arc::clone(&self.root) }
    }

    fn with_heap(
        &mut self,
        mut profile: Profile,
        recording: usize,
        now_ns: u64,
        ending: Ending,
        lost: Lost,
    ) -> Profile {
        let ending = if self.ended_ns.is_some() { Ending::Execed } else { ending };
        let end_ns = self.ended_ns.unwrap_or(now_ns);
        let (recording, snapshot) = (&mut self.recordings[recording], &mut profile.snapshot);
        recording.note_lost_frees(lost.events.ring_full_frees as u32);
        (snapshot.capture, snapshot.losses, snapshot.contexts) =
            recording.contents(&self.stacks, end_ns, ending, lost);
        snapshot.mappings = recording.mapping_contexts(&self.stacks, end_ns);
        profile
    }
}
