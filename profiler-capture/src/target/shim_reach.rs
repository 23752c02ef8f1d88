//! Finds the allocators of a process that the shim cannot wrap.
//!
//! The shim wraps, once at the program's start, what the libraries of that moment export.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};

use profiler_profile::file::{FileId, file_name};
use rustc_hash::FxHashMap;

use crate::allocators::is_allocator_library;
use crate::files::SearchedFile;
use crate::process::Mapping;

#[derive(Default)]
pub(crate) struct ShimReach {
    /// The file names in `LD_PRELOAD`. Empty if the process has overwritten its environment.
    preloads: BTreeSet<String>,
    files: FxHashMap<FileId, Loaded>,
}

struct Loaded {
    file: Weak<SearchedFile>,
    name: String,
    /// The file offset and the address of its first code mapping.
    first: (u64, u64),
    /// Whether that code was mapped at another address too, as `dlmopen` does.
    has_second_copy: bool,
}

impl ShimReach {
    pub fn new(preloads: BTreeSet<String>) -> Self {
        Self { preloads, files: FxHashMap::default() }
    }

    pub fn note_mapping(&mut self, mapping: &Mapping, file: &Arc<SearchedFile>) {
        let loaded = self.files.entry(file.mapped.id).or_insert_with(|| Loaded {
            file: Arc::downgrade(file),
            name: file_name(&mapping.path),
            first: (mapping.file_offset, mapping.start),
            has_second_copy: false,
        });
        let (offset, address) = loaded.first;
        loaded.has_second_copy |= offset == mapping.file_offset && address != mapping.start;
    }

    pub fn forget(&mut self, file: FileId) {
        self.files.remove(&file);
    }

    /// Whether any of `allocators` has functions that get no wrappers.
    pub fn misses_any<'a>(
        &self,
        exe: FileId,
        mut allocators: impl Iterator<Item = &'a Arc<SearchedFile>>,
    ) -> bool {
        let of_start = self.files_of_start(exe);
        allocators.any(|it| !of_start.contains(&it.mapped.id) || !it.points.exports_allocator)
    }

    /// Whether a `malloc` that the shim wraps has a copy without wrappers. That one can free the
    /// large blocks of the first, which are mappings of their own.
    pub fn misses_copy<'a>(
        &self,
        exe: FileId,
        allocators: impl Iterator<Item = &'a Arc<SearchedFile>>,
    ) -> bool {
        allocators.filter(|it| it.points.allocator.is_some()).map(|it| it.mapped.id).any(|id| {
            self.files.get(&id).is_some_and(|it| it.has_second_copy)
                && self.files_of_start(exe).contains(&id)
        })
    }

    /// The executable, the preloaded libraries, and all that they are linked with.
    fn files_of_start(&self, exe: FileId) -> Vec<FileId> {
        let upgrade = |it: &Loaded| Some((it.name.clone(), it.file.upgrade()?));
        let mut others = Vec::from_iter(self.files.values().filter_map(upgrade));
        let needed_by = |file: &SearchedFile| {
            Vec::from_iter(file.points.needed.iter().map(|it| file_name(it.as_ref())))
        };
        let is_in = |names: &BTreeSet<String>, (name, file): &(String, Arc<SearchedFile>)| {
            names.contains(name) || file.points.soname.as_ref().is_some_and(|it| names.contains(it))
        };
        let all_needed = others.iter().flat_map(|it| needed_by(&it.1)).collect();
        // A preload may be named by a link, or not at all: nginx and Redis overwrite the variable.
        let may_be_preloaded = |it: &(String, Arc<SearchedFile>)| {
            let stem = it.0.split_inclusive(".so").next().unwrap_or_default();
            self.preloads.iter().any(|preload| preload.starts_with(stem))
                || (self.preloads.is_empty()
                    && is_allocator_library(&it.0)
                    && !is_in(&all_needed, it))
        };
        // The loader can be run as a command, and the program is then the file without a soname.
        let is_loader =
            |it: &SearchedFile| it.points.soname.as_ref().is_some_and(|it| it.starts_with("ld-"));
        let runs_loader = others.iter().any(|it| it.1.mapped.id == exe && is_loader(&it.1));
        // musl's loader is its C library, and has neither the name nor the soname `libc.so`.
        let is_root = |it: &mut (String, Arc<SearchedFile>)| {
            it.1.mapped.id == exe
                || (runs_loader && it.1.points.soname.is_none())
                || it.1.points.allocator == Some("musl")
                || may_be_preloaded(it)
        };
        let (mut found, mut names) = (Vec::new(), self.preloads.clone());
        let mut level = Vec::from_iter(others.extract_if(.., is_root));
        while !level.is_empty() {
            found.extend(level.iter().map(|it| it.1.mapped.id));
            names.extend(level.iter().flat_map(|it| needed_by(&it.1)));
            level = others.extract_if(.., |it| is_in(&names, it)).collect();
        }
        found
    }
}
