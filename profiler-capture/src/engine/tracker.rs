//! Applies one process's events to its address space and its heap.

use std::collections::VecDeque;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use profiler_common::event::{Allocation, Header, Release, Tick, kind};
use rustc_hash::{FxHashMap, FxHashSet};

use super::frames;
use super::probing::Lost;
use super::recording::Recording;
use super::windows::Sampling;
use crate::access::Sampler;
use crate::heap::{ContextId, Stacks};
use crate::process::{self, Executable, Files, MappedFile, Mapping, ProcessImage};
use crate::unwind::{self, AddressSpace, StackCopy, Unloading};
use profiler_profile::file::FileId;
use profiler_profile::os::{monotonic_ns, release_free_memory};
use profiler_profile::snapshot::{Ending, ProcessInfo, Snapshot, Truncation};
use profiler_profile::symbolize::{ModuleSource, Profile, Unloaded};

/// Where some threads' mappings go unrecorded, `/proc` is asked at most this often.
const REREAD_NS: u64 = 20_000_000;

/// Those that are mapped, and those that stacks still refer to. Code in further ones has no names.
const MAX_FILES: usize = 4096;

/// Their copy takes megabytes, which is worth a walk of the allocator's free lists.
const MANY_CONTEXTS: usize = 10_000;

/// A mapping that takes effect when the events reach its time.
struct Upcoming {
    time_ns: u64,
    mapping: Mapping,
    file: Option<Arc<MappedFile>>,
}

pub(super) enum FileEvent {
    Mapped(Mapping, Arc<MappedFile>),
    /// A copy has taken the place of some of the executable's code.
    CodeMoved(PathBuf, Arc<MappedFile>),
    Unmapped(FileId),
    /// Links outlive an exec, and would probe the next program unasked.
    Execed,
}

pub(super) type OnFile = Box<dyn Fn(FileEvent) + Send>;

pub(super) struct Tracker {
    info: ProcessInfo,
    exe: FileId,
    executable: Option<Executable>,
    root: Arc<File>,
    started_ns: u64,
    /// When the process replaced this image.
    pub ended_ns: Option<u64>,
    on_file: OnFile,

    /// Each with the time at which it was last seen to be mapped.
    held_files: FxHashMap<FileId, u64>,
    /// A file that is rewritten in place is held once more, under a new identity.
    newest_of_inode: FxHashMap<u32, FileId>,
    /// Whether it has mapped another file since its mappings were last searched for closed ones.
    pub has_new_files: bool,
    unloaded: Vec<Arc<Unloaded>>,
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
    pub fn new(
        image: ProcessImage,
        executable: Option<Executable>,
        recording: Recording,
        on_file: OnFile,
    ) -> Self {
        Self {
            info: image.info,
            exe: image.exe,
            executable,
            root: Arc::new(image.root),
            started_ns: monotonic_ns(),
            ended_ns: None,
            on_file,
            held_files: FxHashMap::default(),
            newest_of_inode: FxHashMap::default(),
            has_new_files: false,
            unloaded: Vec::new(),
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

    pub fn pid(&self) -> u32 {
        self.info.pid
    }

    /// Whether this is the image that `pid` ran at `time_ns`.
    pub fn follows(&self, pid: u32, time_ns: u64) -> bool {
        pid == self.info.pid && time_ns >= self.started_ns && self.ended_ns.is_none()
    }

    pub fn begin_window(&mut self, epoch: u8) {
        self.epoch = Some(epoch);
        let maps_shim = self.loaded_files().filter_map(|it| it.points.get()).any(|it| it.is_shim());
        self.maps_shim = maps_shim;
        let now_ns = monotonic_ns();
        self.recordings.iter_mut().for_each(|it| it.begin_window(now_ns));
    }

    pub fn note_sampling(&mut self, sampling: Sampling) {
        self.recordings.iter_mut().for_each(|it| it.windows.note_sampling(sampling));
    }

    pub fn end_at(&mut self, time_ns: u64) {
        self.ended_ns = Some(time_ns);
        (self.on_file)(FileEvent::Execed);
    }

    /// Takes the mappings from `/proc`, as in force from the next event on.
    pub fn read_mappings(&mut self, files: &Files) {
        self.mappings_read_ns = monotonic_ns();
        self.advance_to(self.mappings_read_ns);
        for mapping in process::executable_mappings(self.info.pid).unwrap_or_default() {
            let (mapping, file) = self.open(mapping, files);
            self.space.map(mapping, file);
        }
    }

    pub fn will_map(&mut self, time_ns: u64, mapping: Mapping, files: &Files) {
        let (mapping, file) = self.open(mapping, files);
        self.upcoming.push_back(Upcoming { time_ns, mapping, file });
    }

    /// A copy of the executable's code counts as a mapping of the executable.
    fn open(&mut self, mapping: Mapping, files: &Files) -> (Mapping, Option<Arc<MappedFile>>) {
        if let Some(executable) = &self.executable
            && let Some(copy) = executable.code_replaced_by(&mapping)
        {
            let path = self.info.exe.clone();
            (self.on_file)(FileEvent::CodeMoved(path.clone(), Arc::clone(&executable.file)));
            return (Mapping { path, ..copy }, Some(Arc::clone(&executable.file)));
        }
        let file = self.open_file(&mapping, files);
        (mapping, file)
    }

    fn open_file(&mut self, mapping: &Mapping, files: &Files) -> Option<Arc<MappedFile>> {
        if mapping.inode == 0 {
            return None;
        }
        let file = files.open(self.info.pid, &self.root, mapping);
        let file = file.inspect_err(|error| log::debug!("{error:#}")).ok()?;
        if !self.held_files.contains_key(&file.id) {
            self.has_new_files = true;
            if self.held_files.len() + self.space.unloaded_modules() >= MAX_FILES {
                return None;
            }
        }
        self.held_files.insert(file.id, monotonic_ns());
        self.newest_of_inode.insert(file.id.low_inode(), file.id);
        (self.on_file)(FileEvent::Mapped(mapping.clone(), Arc::clone(&file)));
        Some(file)
    }

    fn loaded_files(&self) -> impl Iterator<Item = &Arc<MappedFile>> {
        self.space.modules().iter().filter_map(|module| module.file.as_ref())
    }

    /// The held files that were not among the `inodes` that it mapped from `read_ns` on.
    pub fn unmapped_files(&self, inodes: &FxHashSet<u32>, read_ns: u64) -> Vec<FileId> {
        // After an exit or an exec, the last profile needs them all.
        if self.ended_ns.is_some() || !inodes.contains(&self.exe.low_inode()) {
            return Vec::new();
        }
        let newest = |file: &FileId| self.newest_of_inode.get(&file.low_inode());
        let is_rewritten =
            |file: &FileId| newest(file).is_some_and(|it| it != file && it.is_same_inode(file));
        let is_gone = |file: &FileId| {
            !inodes.contains(&file.low_inode()) || (is_rewritten(file) && *file != self.exe)
        };
        let held = self.held_files.iter().filter(|&(_, &seen_ns)| seen_ns < read_ns);
        held.map(|(&file, _)| file).filter(is_gone).collect()
    }

    /// Lets go of a file, once all events up to `time_ns` have been handled. Gives it back for the
    /// caller to close, with its locations if they have yet to be symbolized.
    pub fn unload(
        &mut self,
        id: FileId,
        time_ns: u64,
    ) -> (Option<Arc<MappedFile>>, Option<Arc<Unloaded>>) {
        self.advance_to(time_ns);
        self.held_files.remove(&id);
        self.newest_of_inode.retain(|_, newest| *newest != id);
        (self.on_file)(FileEvent::Unmapped(id));
        let Some(Unloading { file, module, locations }) = self.space.unload(id) else {
            return (None, None);
        };
        // It remembers code by the module's index, which another may get.
        self.sampler = Sampler::default();
        let unloaded =
            (!locations.is_empty()).then(|| Unloaded::new(module, self.source(&file), &locations));
        self.unloaded.extend(unloaded.clone());
        (Some(file), unloaded)
    }

    fn source(&self, file: &MappedFile) -> ModuleSource {
        ModuleSource { file: Arc::clone(&file.elf.file), root: Some(Arc::clone(&self.root)) }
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
        let sampled_addresses = self.sampler.addresses(tick, &self.space);
        for recording in self.recordings.iter_mut().filter(|it| it.method.tick_hz > 0) {
            recording.reach(&tick.header);
            recording.tick_count.tick(tick.header.thread);
            recording.heap.tick(sampled_addresses);
        }
    }

    /// `None` for a mapping that is not the program's own.
    fn context(&mut self, event: &Allocation, stack: &[u8], files: &Files) -> Option<ContextId> {
        self.advance_to(event.header.time_ns);
        let stack = StackCopy { base: event.stack_base, bytes: &stack[..event.stack_len as usize] };
        let mut cut = unwind::unwind(&mut self.space, event.caller, stack, &mut self.locations);
        if cut == Some(Truncation::UnknownCode)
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
        (self.space, self.executable) = Default::default();
        if self.stacks.all().len() > MANY_CONTEXTS {
            release_free_memory();
        }
        self.with_heap(profile, 0, now_ns, ending, lost)
    }

    fn profile_of_code(&mut self, now_ns: u64) -> Profile {
        self.advance_to(now_ns);
        let (process, (modules, locations)) = (self.info.clone(), self.space.describe(self.exe));
        Profile {
            snapshot: Snapshot { process, modules, locations, ..Snapshot::default() },
            sources: self.loaded_files().map(|file| self.source(file)).collect(),
            unloaded: self.unloaded.clone(),
            root: Arc::clone(&self.root),
        }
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
