//! Everything that is worked out before the first write.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use profiler_profile::snapshot::ProcessInfo;

use super::bootstrap::Bootstrap;
use super::control::Control;
use super::force::Force;
use super::functions::Functions;
use super::image::Image;
use super::loader::{FilesOfStart, Loader};
use super::memory::Memory;
use super::{Refusal, checks};
use crate::allocators::AllocatorRegistry;
use crate::files::{FileCache, SearchedFile};
use crate::process::{self, ProcessImage};

/// How long a process gets to finish its start.
const PATIENCE: Duration = Duration::from_secs(2);

pub enum Verdict {
    Possible(Box<Insertion>),
    /// It has the sampler already. The insertion only looks for slots that have been missed.
    Present(Box<Insertion>),
    /// It has the preloaded shim, or USDT probes of its own.
    Needless,
}

pub struct Insertion {
    pub(super) info: ProcessInfo,
    pub(super) main_stack_top: u64,
    pub(super) memory: Memory,
    pub(super) force: Force,
    pub(super) image: Image,
    pub(super) loader: Loader,
    pub(super) start: FilesOfStart,
    pub(super) functions: Functions,
    pub(super) bootstrap: Bootstrap,
    /// The dynamic sections of the files that compare a function's address with a variable.
    pub(super) comparing: Vec<u64>,
    /// How many seccomp filters have been checked.
    pub(super) filters: u32,
    /// The cache keeps a file only while this does.
    _files: Vec<(PathBuf, Arc<SearchedFile>)>,
}

impl Insertion {
    /// Only reads the process. The error of one that must get no sampler is a [`Refusal`].
    pub fn plan(pid: u32, sampler: &'static [u8], registry: &AllocatorRegistry) -> Result<Verdict> {
        let force = checks::host()?;
        let image = || process::stat(pid).ok().map(|it| it.startstack).filter(|&it| it != 0);
        let before = image();
        match patiently(|| Self::try_plan(pid, sampler, registry, force)) {
            Err(_) if image() != before => bail!("it has exited, or runs another program"),
            outcome => outcome,
        }
    }

    fn try_plan(
        pid: u32,
        sampler: &'static [u8],
        registry: &AllocatorRegistry,
        force: Force,
    ) -> Result<Verdict> {
        let memory = Memory::open(pid);
        let ProcessImage { info, main_stack_top, root, .. } = ProcessImage::read(pid, 0)?;
        let memory = memory.context(Refusal::Privilege)?;
        let cache = FileCache::new(registry.clone());
        let executable = cache.get(&process::open_executable(pid)?, &root, &info.exe);
        let mut files = vec![(info.exe.clone(), executable.context("cannot read its executable")?)];
        let code = process::executable_mappings(pid)?;
        for mapping in code.iter().filter(|it| it.inode != 0 && Control::after(it).is_none()) {
            let named = process::open_mapped(pid, &root, mapping);
            let file = named.and_then(|it| cache.get(&it, &root, &mapping.path)).ok();
            let is_new = |file: &Arc<_>| !files.iter().any(|it| Arc::ptr_eq(&it.1, file));
            files.extend(file.filter(is_new).map(|it| (mapping.path.clone(), it)));
        }
        checks::program(pid, &files, &code)?;
        let samples =
            |it: &SearchedFile| !it.points.usdt_probes.is_empty() && !it.points.lacks_free_probe();
        if files.iter().any(|it| samples(&it.1)) {
            return Ok(Verdict::Needless);
        }
        checks::tracers(pid)?;

        let (image, loader) = (Image::parse(sampler)?, Loader::find(pid, root, cache, &memory)?);
        // During the start, the list is incomplete until the loader first calls it consistent.
        let is_young = process::image_age(pid)? < PATIENCE;
        let mut looks = (0..if is_young { 1000 } else { 0 }).map(|_| loader.is_consistent(&memory));
        ensure!(!is_young || looks.any(|it| it.unwrap_or(false)), Refusal::Starting);
        let start = loader.files_of_start(&memory)?;
        let functions = Functions::of(&start.files)?;
        let is_present = code.iter().filter_map(Control::after).any(|it| it.is_ready(pid));
        let mut comparing = Vec::new();
        if !is_present {
            checks::resources(pid)?;
            // The sampler's file will be opened in the same way.
            let link = code.first().map(|it| process::map_files_path(pid, it));
            let opened = link.map(|it| process::open_path(&it).map_err(|it| it.kind()));
            ensure!(!matches!(opened, Some(Err(ErrorKind::PermissionDenied))), Refusal::Privilege);
            for file in start.files.iter().chain(&loader.later_files(&memory, start.entries)?) {
                comparing.extend(checks::comparisons(file, &functions)?.then_some(file.dynamic));
            }
        }
        let bootstrap =
            Bootstrap::plan(pid, &memory, &start.files, &functions, &image, main_stack_top)?;
        let is_in_code = |address| code.iter().any(|it| it.contains(address));
        let has_symbols_in_code = functions.definitions.iter().any(|it| is_in_code(it.symbol));
        let filters = match checks::seccomp(pid, &image, has_symbols_in_code) {
            // Without patches, the sampler makes no system call under a filter.
            Err(_) if is_present => return Ok(Verdict::Needless),
            count => count?,
        };
        // The descriptor of its memory may be that of the program before.
        memory.word(bootstrap.state)?;
        let insertion = Box::new(Self {
            info,
            main_stack_top,
            memory,
            force,
            image,
            loader,
            start,
            functions,
            bootstrap,
            comparing,
            filters,
            _files: files,
        });
        Ok(if is_present { Verdict::Present(insertion) } else { Verdict::Possible(insertion) })
    }
}

/// Tries again for a while after a refusal that may pass.
pub(super) fn patiently<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt() {
            Err(error)
                if error.downcast_ref().is_some_and(Refusal::is_transient)
                    && Instant::now() < deadline =>
            {
                std::thread::sleep(Duration::from_millis(2));
            }
            outcome => return outcome,
        }
    }
}
