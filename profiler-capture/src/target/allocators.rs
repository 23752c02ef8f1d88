//! The files of one process that have something to probe, and which source to use.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use profiler_common::probe::role;
use profiler_common::slot::{MAX_ALLOCATOR_FILES, Slot};
use profiler_profile::file::FileId;
use profiler_profile::snapshot::Source;

use super::safety::Risks;
use super::sampler::InsertedSampler;
use super::shim_reach::ShimReach;
use crate::allocators::{ProbePoints, ProbeSite};
use crate::attachment::FileSites;
use crate::files::{FileCache, SearchedFile};
use crate::process::{self, Interpreter, Mapping};

/// How many probes are read to tell whether a child has breakpoints.
const MAX_BUSIEST_ADDRESSES: usize = 8;

pub(crate) struct Allocators {
    pub exe: FileId,
    /// Each with the addresses of its code. A file keeps its position, which is that in the slot.
    files: [Option<(Arc<SearchedFile>, Range<u64>)>; MAX_ALLOCATOR_FILES],
    /// For each of those: what to add to a file offset in its code to get an address.
    biases: [u64; MAX_ALLOCATOR_FILES],
    cache: Arc<FileCache>,
    pub risks: Risks,
    pub shim_reach: ShimReach,
    pub sampler: InsertedSampler,
    pub maps_go_code: bool,
    interpreter: Option<Interpreter>,
    /// Whether a tracer takes the signals with which the probes stop a thread.
    pub is_traced: bool,
}

impl Allocators {
    pub fn new(pid: u32, exe: FileId, cache: Arc<FileCache>, is_traced: bool) -> Self {
        let (files, risks) = (Default::default(), Risks::of_process(pid));
        let shim_reach = ShimReach::new(risks.preloads.clone());
        let (biases, sampler) = Default::default();
        Self {
            exe,
            files,
            biases,
            cache,
            risks,
            shim_reach,
            sampler,
            maps_go_code: false,
            interpreter: None,
            is_traced,
        }
    }

    pub fn points<'a>(&self, file: &'a SearchedFile) -> &'a ProbePoints {
        match self.risks.has_heap_profiler {
            true => file.points_without_return_probes(&self.cache.registry),
            false => &file.points,
        }
    }

    /// Takes note of a file with code at these addresses, which may be none. Tells whether it has
    /// something to probe and is new.
    pub fn add(&mut self, path: &Path, file: &Arc<SearchedFile>, code: Range<u64>) -> Result<bool> {
        let (id, points) = (file.mapped.id, self.points(file));
        self.maps_go_code |= points.is_go;
        self.risks.note_file(id, path, points, id == self.exe);
        if points.is_empty() {
            return Ok(false);
        }
        if let Some((_, known)) = self.files.iter_mut().flatten().find(|it| it.0.mapped.id == id) {
            // A file may be mapped in several parts.
            if !code.is_empty() {
                let start = if known.is_empty() { code.start } else { known.start.min(code.start) };
                *known = start..known.end.max(code.end);
            }
            return Ok(false);
        }
        let place = self.files.iter_mut().find(|it| it.is_none());
        *place.with_context(|| format!("it maps more than {MAX_ALLOCATOR_FILES} allocators"))? =
            Some((Arc::clone(file), code));
        Ok(true)
    }

    pub fn note_mapping(&mut self, file: &SearchedFile, mapping: &Mapping) {
        self.interpreter = file.interpreter(mapping).or(self.interpreter.take());
        let id = file.mapped.id;
        let is_it = |place: &Option<(Arc<SearchedFile>, _)>| {
            place.as_ref().is_some_and(|it| it.0.mapped.id == id)
        };
        if let Some(index) = self.files.iter().position(is_it) {
            self.biases[index] = mapping.bias();
        }
    }

    /// The addresses of a source's probes on `malloc` and `free`, or else of its first ones.
    pub fn busiest_addresses(&self, source: Source) -> Vec<u64> {
        let mut all = Vec::new();
        for (place, bias) in self.files.iter().zip(self.biases) {
            let Some((file, _)) = place.as_ref().filter(|it| !self.is_spared(&it.0)) else {
                continue;
            };
            let sites = sites_of(self.points(file), source).iter();
            all.extend(sites.map(|it| (!it.is_busiest(), it.file_offset.wrapping_add(bias))));
        }
        all.sort_by_key(|&(is_rare, _)| is_rare);
        let has_busiest = all.first().is_some_and(|it| !it.0);
        let chosen = all.into_iter().filter(|it| it.0 != has_busiest).map(|it| it.1);
        chosen.take(MAX_BUSIEST_ADDRESSES).collect()
    }

    /// The address of the table in which the shim keeps its live samples.
    pub fn sample_table(&self) -> Option<u64> {
        let mut files = self.files.iter().zip(self.biases);
        files.find_map(|(it, bias)| Some(bias.wrapping_add(it.as_ref()?.0.points.sample_table?)))
    }

    pub fn places_blocks(&self) -> bool {
        self.all().any(|it| it.points.page_table.is_some())
    }

    /// Tells whether the file had something to probe.
    pub fn remove(&mut self, id: FileId) -> bool {
        self.risks.forget_file(id);
        self.shim_reach.forget(id);
        self.interpreter.take_if(|it| it.file.id == id);
        self.files.iter_mut().any(|place| place.take_if(|it| it.0.mapped.id == id).is_some())
    }

    pub fn write_to(&self, slot: &Slot) {
        slot.is_traced.store(self.is_traced.into(), Relaxed);
        slot.python.store(self.interpreter.as_ref().map_or(0, |it| it.runtime.0), Relaxed);
        for (file, [start, end]) in self.files.iter().zip(&slot.allocator_code) {
            // In this order, the range never covers other code meanwhile.
            if let Some((_, code)) = file {
                start.store(code.start, Relaxed);
            }
            end.store(file.as_ref().map_or(0, |(_, code)| code.end), Relaxed);
        }
    }

    /// Only a tracer can remove a plugin's probes before it is loaded again.
    fn is_spared(&self, file: &SearchedFile) -> bool {
        !self.is_traced && self.risks.is_plugin(file.mapped.id)
    }

    pub fn spares_any(&self) -> bool {
        let is_useful = |it: &ProbePoints| !it.sites.is_empty() || !it.lacks_free_probe();
        self.files.iter().flatten().any(|(file, _)| self.is_spared(file) && is_useful(&file.points))
    }

    /// Whether an allocator's calls would pass the shim by.
    pub fn has_any_past_shim(&self) -> bool {
        self.shim_reach.misses_any(self.exe, self.of(Source::Allocator))
    }

    pub fn has_copy_past_shim(&self) -> bool {
        self.shim_reach.misses_copy(self.exe, self.of(Source::Allocator))
    }

    /// The files that may get probes.
    pub fn all(&self) -> impl Iterator<Item = &Arc<SearchedFile>> {
        self.files.iter().flatten().map(|it| &it.0).filter(|file| !self.is_spared(file))
    }

    /// The files that `source` has probes on.
    pub fn of(&self, source: Source) -> impl Iterator<Item = &Arc<SearchedFile>> {
        self.all().filter(move |file| !sites_of(self.points(file), source).is_empty())
    }

    /// Chooses one source, so that nothing is counted twice.
    pub fn best_source(&self, ignores_usdt: bool) -> Source {
        let offers = |source| self.of(source).next().is_some();
        // No preload comes between a program and these, and the shim stands aside for a sanitizer.
        let bypasses_shim = self.all().any(|file| {
            let (points, is_exe) = (self.points(file), file.mapped.id == self.exe);
            points.has_user_allocator
                || points.traits.is_sanitizer
                || (is_exe && !points.sites.is_empty())
        });
        // An inserted sampler sees only some calls until it is ready, and then whatever it can.
        let reaches_shim =
            if self.sampler.is_found() { self.sampler.is_ready } else { !bypasses_shim };
        // Without frees nothing is known of live blocks, so any other source is better.
        let lacks_frees = self.of(Source::Usdt).any(|file| file.points.lacks_free_probe());
        if ignores_usdt && offers(Source::Allocator) {
            Source::Allocator
        } else if offers(Source::Usdt) && !lacks_frees {
            Source::Usdt
        } else if offers(Source::Shim) && reaches_shim && !self.has_copy_past_shim() {
            Source::Shim
        } else if lacks_frees && !offers(Source::Allocator) {
            Source::Usdt
        } else {
            Source::Allocator
        }
    }

    /// What `source` links in each file.
    pub fn sites(&self, source: Source, sees_mappings: bool) -> Vec<FileSites> {
        let is_for_tracer =
            |site: &ProbeSite| matches!(site.signature.role, role::LOAD | role::TRACE);
        let is_wanted = |site: &&ProbeSite| match is_for_tracer(site) {
            true => self.is_traced,
            false => sees_mappings || !site.is_for_mappings,
        };
        // The tracer needs its stops beside USDT probes too.
        let is_extra = |site: &&ProbeSite| is_for_tracer(site) && source != Source::Allocator;
        let of_file = |file: &Arc<SearchedFile>| {
            let points = self.points(file);
            let sites = sites_of(points, source).iter().chain(points.sites.iter().filter(is_extra));
            (Arc::clone(file), sites.filter(is_wanted).cloned().collect())
        };
        self.all().map(of_file).collect()
    }

    /// The kernel raises a semaphore in the first writable mapping that holds its file offset. Until
    /// the loader has protected the relocated data, which may share that page, that can be the wrong
    /// mapping.
    pub fn can_raise_semaphores(&self, pid: u32, source: Source) -> bool {
        let writable = process::mappings(pid, 'w').unwrap_or_default();
        self.of(source).all(|file| {
            let semaphores = self.points(file).usdt_probes.iter().map(|probe| probe.semaphore);
            semaphores.filter(|&offset| offset != 0).all(|offset| {
                let holds_it = |it: &&Mapping| {
                    file.mapped.id.may_be_inode(it.inode)
                        && offset.wrapping_sub(it.file_offset) < it.end - it.start
                };
                writable.iter().filter(holds_it).count() == 1
            })
        })
    }
}

fn sites_of(points: &ProbePoints, source: Source) -> &[ProbeSite] {
    match (source, points.is_shim()) {
        (Source::Allocator, false) => &points.sites,
        (Source::Usdt, false) | (Source::Shim, true) => &points.usdt_probes,
        _ => &[],
    }
}
