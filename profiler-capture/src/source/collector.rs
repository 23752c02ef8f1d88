//! The owner of one process image's heap. It does the file and `/proc` work that the aggregator
//! needs, whichever source the events come from.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytemuck::Zeroable;
use profiler_profile::file::FileId;
use profiler_profile::os::{self, monotonic_ns};
use profiler_profile::snapshot::{Ending, ProcessInfo};
use profiler_profile::symbolize::{ModuleSource, Profile, Unloaded, UnloadedQueue};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Ended, EventLog, ImageId, Report, Reports, SampleTable};
use crate::aggregate::{Aggregator, Outcome};
use crate::event::{AboutFile, Event, Hit, PlainCall, Role, Start, python_code_record};
use crate::files::{FileCache, SearchedFile};
use crate::insertion::MAPPED_NAME;
use crate::pages::PageScanner;
use crate::process::{self, Executable, Interpreter, MappedFile, Mapping, PinnedFile};
use crate::unwind::Unloading;

/// The files that are mapped, and those that stacks still refer to. Code in further ones gets no
/// symbols.
const MAX_FILES: usize = 4096;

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

pub struct Collector {
    setup: TrackerSetup,
    pub(super) aggregator: Aggregator,
    /// Each with the time at which it was last seen to be mapped.
    open_files: FxHashMap<FileId, (Arc<SearchedFile>, u64)>,
    /// A file that is rewritten in place is opened once more, under a new identity.
    newest_of_inode: FxHashMap<u32, FileId>,
    unloaded: Vec<Arc<Unloaded>>,
    pub(super) sees_every_mapping: bool,
    pub(super) listed_ns: u64,
    pub(super) listed_regions: usize,
    page_scanner: Option<Box<PageScanner>>,
    interpreter: Option<Interpreter>,
    /// The processor time that reading the blocks that outlive their windows has taken.
    pub(super) reading_ns: u64,
}

impl Collector {
    pub fn new(setup: TrackerSetup) -> Self {
        Self {
            aggregator: Aggregator::new(setup.start.clone()),
            setup,
            open_files: FxHashMap::default(),
            newest_of_inode: FxHashMap::default(),
            unloaded: Vec::new(),
            sees_every_mapping: false,
            listed_ns: 0,
            listed_regions: 0,
            page_scanner: None,
            interpreter: None,
            reading_ns: 0,
        }
    }

    pub fn process(&self) -> &ProcessInfo {
        &self.setup.start.info
    }

    pub(super) fn searched_files(&self) -> impl Iterator<Item = &SearchedFile> {
        self.open_files.values().map(|it| &*it.0)
    }

    fn report(&self, report: Report) {
        self.setup.reports.send((self.setup.id, report));
    }

    pub(super) fn runs_same_image(&self) -> bool {
        process::stat(self.setup.id.pid)
            .is_ok_and(|it| it.startstack == self.setup.start.main_stack_top)
    }

    /// Takes the samples that the shim has kept.
    pub(super) fn read_samples(&mut self, time_ns: u64, table: SampleTable) {
        let pid = self.setup.id.pid;
        let mut samples = super::samples::read(pid, table, time_ns);
        let python_code = samples.as_mut().map(super::samples::take_python_code);
        self.read_python_code(time_ns, python_code.unwrap_or_default());
        // After an exit or an exec, there is no heap left to miss.
        if self.runs_same_image() {
            let samples = samples.inspect_err(|error| {
                log::warn!("cannot read the earlier samples of process {pid}: {error}")
            });
            self.apply(time_ns, &samples.map_or(Event::LateProbe, Event::EarlierSamples), true);
        }
    }

    /// Takes the address and the id of each code object. One that has been freed stays unknown.
    fn read_python_code(&mut self, time_ns: u64, all: impl IntoIterator<Item = (u64, u64)>) {
        let Some(interpreter) = self.interpreter.clone() else { return };
        let mut reader = interpreter.reader(self.setup.id.pid);
        for (code, piece) in all.into_iter().filter_map(|(at, id)| reader.pieces(at, id)).flatten()
        {
            let record = python_code_record(Zeroable::zeroed(), code, &piece);
            Hit::check(bytemuck::cast_slice(&record))
                .map(|it| self.apply(time_ns, &Event::Hit(&it), true));
        }
    }

    pub fn is_scan_due(&self, time_ns: u64) -> bool {
        self.page_scanner.as_ref().is_some_and(|it| it.is_due(time_ns))
    }

    pub fn scan_pages(&mut self, time_ns: u64) {
        let Some(mut scanner) = self.page_scanner.take() else { return };
        let scan = unhurried(|| scanner.scan(self.process(), time_ns, || self.runs_same_image()));
        self.page_scanner = Some(scanner);
        scan.map(|it| self.apply(time_ns, &Event::PagesScanned(it), true));
    }

    /// Returns `false`, with nothing done, if the event is slow and there is no time.
    #[inline(always)]
    pub fn apply(&mut self, time_ns: u64, event: &Event, has_time: bool) -> bool {
        match self.aggregator.apply(time_ns, event, has_time) {
            Outcome::Applied if self.setup.log.is_none() => true,
            outcome => self.follow_up(outcome, time_ns, event, has_time),
        }
    }

    /// See [`Aggregator::plain_call`]. Only hits can be saved.
    #[inline(always)]
    pub fn plain_call(&mut self, time_ns: u64, cpu: u16, lost_frees: u32, call: PlainCall) -> bool {
        self.setup.log.is_none() && self.aggregator.plain_call(time_ns, cpu, lost_frees, call)
    }

    #[cold]
    fn follow_up(&mut self, outcome: Outcome, time_ns: u64, event: &Event, has_time: bool) -> bool {
        match outcome {
            Outcome::NeedsTime => return false,
            Outcome::NeedsMappings | Outcome::NeedsPythonCode { .. } if !has_time => return false,
            _ => self.setup.log.iter_mut().for_each(|log| log.event(time_ns, event)),
        }
        match outcome {
            Outcome::NeedsMappings => {
                self.list_mappings(time_ns);
                self.apply(time_ns, event, true);
            }
            Outcome::NeedsPythonCode { address, id } => {
                self.read_python_code(time_ns, [(address, id)])
            }
            Outcome::Unloaded(unloading) => self.symbolize_unloaded(*unloading),
            _ => {}
        }
        true
    }

    #[cold]
    pub fn list_mappings(&mut self, time_ns: u64) {
        self.listed_ns = monotonic_ns();
        let mappings = process::executable_mappings(self.setup.id.pid).unwrap_or_default();
        self.listed_regions = mappings.len();
        self.apply(time_ns, &Event::MappingsListed { is_complete: self.sees_every_mapping }, true);
        mappings.into_iter().for_each(|mapping| self.map(time_ns, mapping, &PinnedFile::default()));
    }

    pub fn map(&mut self, time_ns: u64, mut mapping: Mapping, pinned: &PinnedFile) {
        let executable = self.setup.executable.as_ref();
        let (file, about) = match executable.and_then(|it| it.code_replaced_by(&mapping)) {
            // A copy of the executable's code counts as a mapping of the executable.
            Some(copy) => {
                self.report(Report::CodeMoved);
                mapping = Mapping { path: self.setup.start.info.exe.clone(), ..copy };
                (executable.map(|it| Arc::clone(&it.file)), None)
            }
            None => self
                .open(&mapping, pinned)
                .map(|it| (Arc::clone(&it.mapped), about(&it, &mapping, self.setup.id.pid)))
                .unzip(),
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
        if let Some(offset) = file.points.page_table.filter(|_| self.page_scanner.is_none()) {
            let address = mapping.bias().wrapping_add(offset);
            self.page_scanner =
                Some(PageScanner::new(Arc::clone(&file.mapped.elf.file), address).into());
        }
        self.interpreter = file.interpreter(mapping).or(self.interpreter.take());
        self.open_files.insert(id, (Arc::clone(&file), monotonic_ns()));
        self.newest_of_inode.insert(id.low_inode(), id);
        self.report(Report::FileMapped(mapping.clone(), Arc::clone(&file)));
        Some(file)
    }

    pub fn close_unmapped(&mut self, time_ns: u64, inodes: &FxHashSet<u32>, read_ns: u64) {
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
            self.interpreter.take_if(|it| it.file.id == file);
            self.newest_of_inode.retain(|_, newest| *newest != file);
            self.apply(time_ns, &Event::Unloaded(file), true);
            self.report(Report::FileClosed(file));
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

    /// Ends a recording, and gives its last profile.
    pub fn end(&mut self, role: Role, time_ns: u64, ending: Ending) -> Option<Ended> {
        let summary = self.aggregator.summary(role, time_ns);
        Some(Ended { role, summary, profile: self.profile(role, time_ns, ending)? })
    }

    pub fn profile(&mut self, role: Role, time_ns: u64, ending: Ending) -> Option<Profile> {
        self.setup.log.iter_mut().for_each(|log| log.snapshot(time_ns, role, ending));
        let loaded = self.aggregator.space().modules().iter().filter_map(|it| it.file.as_ref());
        let sources = loaded.map(|file| self.module_source(file)).collect();
        let snapshot = unhurried(|| {
            self.aggregator.snapshot(role, time_ns, ending, |contexts| {
                (self.setup.executable, self.open_files, self.page_scanner) = Default::default();
                self.interpreter = None;
                (contexts > MANY_CONTEXTS).then(os::release_free_memory);
            })
        });
        let (unloaded, root) = (self.unloaded.clone(), Arc::clone(&self.setup.root));
        Some(Profile { snapshot: snapshot?, sources, unloaded, root })
    }
}

/// A worker has the reader's priority, which long work must not take from the targets.
fn unhurried<T>(work: impl FnOnce() -> T) -> T {
    os::set_thread_niceness(0);
    let outcome = work();
    os::set_thread_niceness(os::URGENT);
    outcome
}

fn about(file: &SearchedFile, mapping: &Mapping, pid: u32) -> AboutFile {
    let (id, points) = (file.mapped.id, &file.points);
    let (allocator, is_shim) = (points.allocator.map(String::from), points.is_shim());
    let (allocator_code, c_library_code) = (points.code.clone(), points.c_library_code.clone());
    let is_inserted = is_shim && mapping.path == Path::new(MAPPED_NAME);
    let busiest = Vec::from_iter(points.sites.iter().filter(|it| it.is_busiest()));
    let has_busiest = |code: &&Range<u64>| busiest.iter().any(|it| code.contains(&it.file_offset));
    let busiest_functions = points.code.iter().filter(has_busiest).map(|it| it.start).collect();
    AboutFile {
        id,
        allocator,
        is_shim,
        is_inserted,
        busiest_functions,
        allocator_code,
        c_library_code,
        python: points.python.map(|it| it.describe(pid)),
    }
}
