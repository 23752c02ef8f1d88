//! Decides whether a process can be probed without harm.
//!
//! A breakpoint in a copy of the code kills the process. Programs copy their executable's code to
//! get huge pages, mostly while they start. Only a tracer can save one from that.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use profiler_profile::file::{FileId, file_name};
use profiler_profile::snapshot::Safeguard;

use crate::allocators::{self, AllocatorRegistry, ProbePoints};
use crate::files::{FileCache, SearchedFile};
use crate::process::{self, ProcessImage};

/// For this long after its exec, an executable's own code gets no probes without a tracer.
pub const START_TIME: Duration = Duration::from_secs(10);

/// What is known of one process image.
#[derive(Default)]
pub(crate) struct Risks {
    /// Whether its allocator records stacks, which would end at a return probe.
    pub has_heap_profiler: bool,
    /// Whether LeakSanitizer will trace it.
    pub checks_leaks: bool,
    leak_checks_are_off: bool,
    pub copies_code: bool,
    pub has_stripped_allocator: bool,
    pub abandoned_for: Option<Safeguard>,
    pub safeguards: BTreeSet<Safeguard>,
    /// The file names of the libraries that are preloaded.
    pub preloads: BTreeSet<String>,
    /// The file names of the libraries that are preloaded, or that another file is linked with.
    dependencies: BTreeSet<String>,
    /// The libraries with something to probe that may have come by `dlopen`, with their names.
    libraries: Vec<(FileId, Vec<String>)>,
}

impl Risks {
    pub fn of_process(pid: u32) -> Self {
        let environment = process::environment(pid);
        let text = String::from_utf8_lossy(&environment);
        let preloads = text.split('\0').filter_map(|it| it.strip_prefix("LD_PRELOAD="));
        let preloads = preloads.flat_map(|it| it.split([' ', ':'])).filter(|it| !it.is_empty());
        let preloads = BTreeSet::from_iter(preloads.map(|it| file_name(it.as_ref())));
        Self {
            dependencies: preloads.clone(),
            preloads,
            has_heap_profiler: allocators::starts_heap_profiler(&environment),
            leak_checks_are_off: allocators::stops_leak_checks(&environment),
            ..Self::default()
        }
    }

    pub fn note_file(&mut self, id: FileId, path: &Path, file: &ProbePoints, is_executable: bool) {
        let name = file_name(path);
        if allocators::is_translator(&name) {
            self.safeguards.insert(Safeguard::Translator);
        }
        self.dependencies.extend(file.needed.iter().map(|it| file_name(it.as_ref())));
        let is_asked_for = is_executable || file.has_user_allocator;
        if !file.is_empty() && !is_asked_for && !allocators::is_allocator_library(&name) {
            self.forget_file(id);
            self.libraries.push((id, [name].into_iter().chain(file.soname.clone()).collect()));
        }
        let traits = file.traits;
        self.copies_code |=
            if is_executable { traits.may_copy_own_code() } else { traits.moves_code };
        self.has_stripped_allocator |= is_executable && traits.has_stripped_allocator;
        self.checks_leaks |= traits.checks_leaks && !self.leak_checks_are_off;
        self.safeguards.extend(&file.safeguards);
        if self.has_heap_profiler && file.allocator.is_some() {
            self.safeguards.insert(Safeguard::RecordsStacks);
        }
    }

    /// Whether it has a tool whose tables grow in proportion to the heap or to its calls.
    pub fn keeps_own_tables(&self) -> bool {
        [Safeguard::Sanitizer, Safeguard::RecordsStacks]
            .iter()
            .any(|it| self.safeguards.contains(it))
    }

    pub fn forget_file(&mut self, file: FileId) {
        self.libraries.retain(|(id, _)| *id != file);
    }

    /// Whether the process may unload the file, rewrite it in place and load it again. The kernel
    /// would then put the old probes into the new code, sooner than they could be removed.
    pub fn is_plugin(&self, file: FileId) -> bool {
        let is_needed = |names: &[String]| names.iter().any(|it| self.dependencies.contains(it));
        self.libraries.iter().any(|(id, names)| *id == file && !is_needed(names))
    }

    /// Why it must get no probes, if that is so. `was_ever_moved` tells whether any process has
    /// moved the same executable.
    pub fn refusal(
        &self,
        probes_executable: bool,
        is_traced: bool,
        was_ever_moved: bool,
    ) -> Option<Safeguard> {
        let copies_code = self.copies_code || was_ever_moved;
        let may_copy_probes = copies_code && probes_executable && !is_traced;
        (self.abandoned_for)
            .or(self.safeguards.iter().copied().find(|it| it.forbids_probes()))
            .or(may_copy_probes.then_some(Safeguard::CopiesCode))
    }
}

/// What `attach` would do about a program, whose `files` begin with its executable.
pub fn safeguards_of(
    files: &[(PathBuf, Arc<SearchedFile>)],
    pid: Option<u32>,
    has_moved_code: bool,
) -> BTreeSet<Safeguard> {
    let mut risks = pid.map(Risks::of_process).unwrap_or_default();
    for (index, (path, file)) in files.iter().enumerate() {
        risks.note_file(file.mapped.id, path, &file.points, index == 0);
    }
    if files.iter().any(|(_, file)| risks.is_plugin(file.mapped.id)) {
        risks.safeguards.insert(Safeguard::Plugin);
    }
    risks.safeguards.extend(risks.has_stripped_allocator.then_some(Safeguard::StrippedAllocator));
    let probes_executable = files.first().is_some_and(|it| !it.1.points.is_empty());
    risks.abandoned_for = (has_moved_code && probes_executable).then_some(Safeguard::CodeMoved);
    let refusal = risks.refusal(probes_executable, false, false);
    risks.safeguards.into_iter().chain(refusal).collect()
}

/// How long a running process must still go without probes, because they would be in its executable.
pub fn start_time_left(registry: &AllocatorRegistry, pid: u32) -> Duration {
    let left = process::image_age(pid).map_or(Duration::ZERO, |age| START_TIME.saturating_sub(age));
    let is_probed = || {
        let file = ProcessImage::read(pid, 0).and_then(|ProcessImage { root, info, .. }| {
            FileCache::new(registry.clone()).get(&process::open_executable(pid)?, &root, &info.exe)
        });
        file.is_ok_and(|it| !it.points.is_empty() && !it.points.traits.may_copy_own_code())
    };
    if !left.is_zero() && is_probed() { left } else { Duration::ZERO }
}
