//! The owner of one process image's heap. It does the file and `/proc` work that turns inputs into
//! events, and answers requests for snapshots.

use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};

use profiler_profile::file::FileId;
use profiler_profile::os::{self, monotonic_ns};
use profiler_profile::snapshot::Ending;
use profiler_profile::symbolize::{ModuleSource, Profile, Unloaded, UnloadedQueue};
use rustc_hash::{FxHashMap, FxHashSet};

use super::router::{Queue, queued_size};
use super::{Ended, EventLog, ImageId, Input, Mailbox, Message, Report, Reports, TrackerHandle};
use crate::aggregate::{Aggregator, Outcome};
use crate::event::{AboutFile, Event, Hit, Role, SOURCES, Start};
use crate::files::{FileCache, SearchedFile};
use crate::process::{self, Executable, MappedFile, Mapping, PinnedFile};
use crate::unwind::Unloading;

/// The files that are mapped, and those that stacks still refer to. Code in further ones gets no
/// symbols.
const MAX_FILES: usize = 4096;

/// After this many more regions of code than twice those in `/proc`, it is read again.
pub(super) const SPARE_REGIONS: usize = 16_384;

/// Their copy takes megabytes, which is worth a walk of the allocator's free lists.
const MANY_CONTEXTS: usize = 10_000;

pub struct TrackerSetup {
    pub id: ImageId,
    pub start: Start,
    pub executable: Option<Executable>,
    pub root: Arc<File>,
    /// Whether unwind tables are parsed when files are mapped. Otherwise the first stack in a file
    /// waits for that, which a process that sends every call may not afford.
    pub parses_tables_early: bool,
    pub files: Arc<FileCache>,
    pub unloaded_queue: Arc<UnloadedQueue>,
    pub reports: Reports,
    pub log: Option<EventLog>,
}

pub struct Tracker {
    pub(super) handle: TrackerHandle,
    pub(super) queue: Queue,
    pub(super) has_ended: bool,
    inputs: mpsc::Receiver<(u64, Input)>,
    /// The oldest input that waits, if it has been taken out of the queue already.
    first_input: Option<(u64, Input)>,
    setup: TrackerSetup,
    pub(super) aggregator: Aggregator,
    /// Each with the time at which it was last seen to be mapped.
    open_files: FxHashMap<FileId, (Arc<SearchedFile>, u64)>,
    /// A file that is rewritten in place is opened once more, under a new identity.
    newest_of_inode: FxHashMap<u32, FileId>,
    unloaded: Vec<Arc<Unloaded>>,
    sees_every_mapping: bool,
    listed_ns: u64,
    listed_regions: usize,
}

impl Tracker {
    pub(super) fn start(setup: TrackerSetup, mailbox: &Mailbox) -> TrackerHandle {
        let (id, reports) = (setup.id, setup.reports.clone());
        let (linked_thread, (forks, attached)) = (Arc::new(id.pid.into()), Default::default());
        let handle =
            TrackerHandle { id, linked_thread, forks, mailbox: mailbox.clone(), reports, attached };
        let (sender, inputs) = mpsc::channel();
        mailbox.send(Message::Watch(Box::new(Self {
            handle: handle.clone(),
            queue: Queue { inputs: sender, bytes: Arc::default() },
            has_ended: false,
            inputs,
            first_input: None,
            aggregator: Aggregator::new(setup.start.clone()),
            setup,
            open_files: FxHashMap::default(),
            newest_of_inode: FxHashMap::default(),
            unloaded: Vec::new(),
            sees_every_mapping: false,
            listed_ns: 0,
            listed_regions: 0,
        })));
        handle
    }

    /// Handles the inputs that wait. Tells whether there was time for all of them.
    pub(super) fn work_off_queue(&mut self, has_time: bool) -> bool {
        while let Some((time_ns, input)) =
            self.first_input.take().or_else(|| self.inputs.try_recv().ok())
        {
            if !self.handle(time_ns, &input, has_time) {
                self.first_input = Some((time_ns, input));
                return false;
            }
            self.queue.bytes.fetch_sub(queued_size(&input), Relaxed);
        }
        true
    }

    /// Returns `false`, with nothing done, if the input is slow and there is no time.
    pub(super) fn handle(&mut self, time_ns: u64, input: &Input, has_time: bool) -> bool {
        let has_room = self.aggregator.space().regions() < 2 * self.listed_regions + SPARE_REGIONS;
        match input {
            Input::Record(words) => {
                let hit = Hit::check(bytemuck::cast_slice(words));
                return hit.is_none_or(|hit| self.apply(time_ns, &Event::Hit(&hit), has_time));
            }
            Input::Event(event) => {
                if !self.apply(time_ns, event, has_time) {
                    return false;
                }
                if let Event::WindowClosed { source, .. } = **event {
                    self.summarize(time_ns);
                    self.handle.report(Report::Drained(source));
                }
            }
            Input::CodeMapped(mapping, file) if has_room && (has_time || mapping.inode == 0) => {
                self.map(time_ns, mapping.clone(), file);
            }
            Input::Summarize => self.summarize(time_ns),
            Input::Flush => self.handle.report(Report::Flushed),
            Input::ListMappings(None) if time_ns < self.listed_ns => {}
            _ if !has_time => return false,
            Input::CodeMapped(mapping, file) => {
                self.list_mappings(time_ns);
                self.map(time_ns, mapping.clone(), file);
            }
            Input::ListMappings(is_complete) => {
                self.sees_every_mapping = is_complete.unwrap_or(self.sees_every_mapping);
                self.list_mappings(time_ns);
            }
            Input::CloseUnmapped(inodes, read_ns) => self.close_unmapped(time_ns, inodes, *read_ns),
            Input::Snapshot(reply) => {
                let profile = self.profile(Role::Primary, time_ns, Ending::Running);
                profile.into_iter().for_each(|it| _ = reply.send(it));
            }
            &Input::End(role, ending) => {
                self.read_losses(time_ns);
                let summary = self.aggregator.summary(role, time_ns);
                self.has_ended = role == Role::Primary;
                if let Some(profile) = self.profile(role, time_ns, ending) {
                    self.handle.report(Report::Ended(Ended { role, summary, profile }.into()));
                }
            }
            Input::Discard => self.has_ended = true,
        }
        true
    }

    /// Returns `false`, with nothing done, if the event is slow and there is no time.
    #[inline]
    pub(super) fn apply(&mut self, time_ns: u64, event: &Event, has_time: bool) -> bool {
        let outcome = self.aggregator.apply(time_ns, event, has_time);
        match outcome {
            Outcome::NeedsTime => return false,
            Outcome::NeedsMappings if !has_time => return false,
            _ => self.setup.log.iter_mut().for_each(|log| log.event(time_ns, event)),
        }
        match outcome {
            Outcome::NeedsMappings => {
                self.list_mappings(time_ns);
                self.apply(time_ns, event, true);
            }
            Outcome::Unloaded(unloading) => self.symbolize_unloaded(*unloading),
            _ => {}
        }
        true
    }

    #[cold]
    fn list_mappings(&mut self, time_ns: u64) {
        self.listed_ns = monotonic_ns();
        let mappings = process::executable_mappings(self.handle.id.pid).unwrap_or_default();
        self.listed_regions = mappings.len();
        self.apply(time_ns, &Event::MappingsListed { is_complete: self.sees_every_mapping }, true);
        mappings.into_iter().for_each(|mapping| self.map(time_ns, mapping, &PinnedFile::default()));
    }

    fn map(&mut self, time_ns: u64, mut mapping: Mapping, pinned: &PinnedFile) {
        let executable = self.setup.executable.as_ref();
        let (file, about) = match executable.and_then(|it| it.code_replaced_by(&mapping)) {
            // A copy of the executable's code counts as a mapping of the executable.
            Some(copy) => {
                self.handle.report(Report::CodeMoved);
                mapping = Mapping { path: self.setup.start.info.exe.clone(), ..copy };
                (executable.map(|it| Arc::clone(&it.file)), None)
            }
            None => {
                self.open(&mapping, pinned).map(|it| (Arc::clone(&it.mapped), about(&it))).unzip()
            }
        };
        self.apply(time_ns, &Event::Mapped { mapping, about, file }, true);
    }

    fn open(&mut self, mapping: &Mapping, pinned: &PinnedFile) -> Option<Arc<SearchedFile>> {
        if mapping.inode == 0 {
            return None;
        }
        let TrackerSetup { id, root, files, .. } = &self.setup;
        let search = |named: &File| files.get(named, root, &mapping.path);
        let open_now = || search(&process::open_mapped(id.pid, root, mapping)?);
        let file = (pinned.checked().map_or_else(open_now, search))
            .inspect_err(|error| log::debug!("cannot read {:?}: {error:#}", mapping.path))
            .ok()?;
        let id = file.mapped.id;
        let is_full =
            self.open_files.len() + self.aggregator.space().unloaded_modules() >= MAX_FILES;
        if is_full && !self.open_files.contains_key(&id) {
            return None;
        }
        if self.setup.parses_tables_early {
            file.mapped.unwind_table();
        }
        self.open_files.insert(id, (Arc::clone(&file), monotonic_ns()));
        self.newest_of_inode.insert(id.low_inode(), id);
        self.handle.report(Report::FileMapped(mapping.clone(), Arc::clone(&file)));
        Some(file)
    }

    fn close_unmapped(&mut self, time_ns: u64, inodes: &FxHashSet<u32>, read_ns: u64) {
        let exe = self.setup.start.exe;
        // After an exit or an exec, the last profile needs them all.
        if self.aggregator.has_execed() || !inodes.contains(&exe.low_inode()) {
            return;
        }
        let is_gone = |file: &FileId, (_, seen_ns): &mut (_, u64)| {
            let newest = self.newest_of_inode.get(&file.low_inode());
            let is_rewritten = newest.is_some_and(|it| it != file && it.is_same_inode(file));
            *seen_ns < read_ns
                && (!inodes.contains(&file.low_inode()) || (is_rewritten && *file != exe))
        };
        for (file, _) in Vec::from_iter(self.open_files.extract_if(is_gone)) {
            self.newest_of_inode.retain(|_, newest| *newest != file);
            self.apply(time_ns, &Event::Unloaded(file), true);
            self.handle.report(Report::FileClosed(file));
        }
    }

    #[cold]
    fn symbolize_unloaded(&mut self, Unloading { file, module, locations }: Unloading) {
        if !locations.is_empty() {
            let unloaded = Unloaded::new(module, self.module_source(&file), &locations);
            self.setup.unloaded_queue.add(&unloaded);
            self.unloaded.push(unloaded);
        }
    }

    fn module_source(&self, file: &MappedFile) -> ModuleSource {
        ModuleSource { file: Arc::clone(&file.elf.file), root: Some(Arc::clone(&self.setup.root)) }
    }

    fn read_losses(&mut self, time_ns: u64) {
        for source in SOURCES {
            let Some(lost) = self.handle.slot(source).map(super::lost) else { continue };
            self.apply(time_ns, &Event::Lost(source, lost), true);
        }
    }

    fn summarize(&mut self, time_ns: u64) {
        self.read_losses(time_ns);
        let summary = Report::Summary(self.aggregator.summary(Role::Primary, time_ns).into());
        self.handle.reports.send_without_waking((self.handle.id, summary));
    }

    fn profile(&mut self, role: Role, time_ns: u64, ending: Ending) -> Option<Profile> {
        self.read_losses(time_ns);
        self.setup.log.iter_mut().for_each(|log| log.snapshot(time_ns, role, ending));
        let loaded = self.aggregator.space().modules().iter().filter_map(|it| it.file.as_ref());
        let sources = loaded.map(|file| self.module_source(file)).collect();
        // A worker has the reader's priority, which a long copy must not take from the targets.
        os::set_thread_niceness(0);
        let snapshot = self.aggregator.snapshot(role, time_ns, ending, |contexts| {
            (self.setup.executable, self.open_files) = Default::default();
            (contexts > MANY_CONTEXTS).then(os::release_free_memory);
        });
        os::set_thread_niceness(os::URGENT);
        let (unloaded, root) = (self.unloaded.clone(), Arc::clone(&self.setup.root));
        Some(Profile { snapshot: snapshot?, sources, unloaded, root })
    }
}

fn about(file: &SearchedFile) -> AboutFile {
    let (id, points) = (file.mapped.id, &file.points);
    let (has_allocator, is_shim) = (points.allocator.is_some(), points.is_shim());
    let (allocator_code, c_library_code) = (points.code.clone(), points.c_library_code.clone());
    AboutFile { id, has_allocator, is_shim, allocator_code, c_library_code }
}
