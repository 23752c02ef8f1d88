//! Checks a running process or a binary: its files, and how well their frames can be symbolized.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use profiler_capture::allocators::AllocatorRegistry;
use profiler_capture::files::{FileCache, SearchedFile};
use profiler_capture::insertion::MAPPED_NAME;
use profiler_capture::process::{self, Executable, MappedFile, ProcessImage};
use profiler_profile::elf::ElfFile;
use profiler_profile::file::{FileId, file_name};
use profiler_profile::snapshot::{Location, Module, Snapshot};
use profiler_profile::symbolize::{ModuleSource, Symbolizer, has_debug_info};

use super::{Finding, allocator, clang, insertion, safety};

/// How many of a file's functions are symbolized as a test, and how many offsets in each segment.
const SAMPLES: usize = 200;
const MAX_LISTED: usize = 5;

pub struct Program {
    pub title: String,
    /// The executable comes first. Only a running process has further files, its libraries.
    files: Vec<(PathBuf, Arc<SearchedFile>)>,
    /// The pid and the root directory.
    process: Option<(u32, Arc<File>)>,
    has_moved_code: bool,
}

/// How much symbolization would find for a file's frames.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Detail {
    Addresses,
    Names,
    Lines,
}

impl Program {
    pub fn binary(path: &Path, registry: &AllocatorRegistry) -> Result<Self> {
        let elf = ElfFile::open_linked(path).with_context(|| format!("cannot read {path:?}"))?;
        let real_path = fs::canonicalize(path)?;
        let file =
            SearchedFile::new(MappedFile::new(elf)?, &File::open("/")?, &real_path, registry);
        let files = vec![(std::path::absolute(path)?, file)];
        Ok(Self { title: path.display().to_string(), files, process: None, has_moved_code: false })
    }

    /// Only reads from the process. It is neither stopped nor probed.
    pub fn process(pid: u32, registry: &AllocatorRegistry) -> Result<Self> {
        process::open_pidfd(pid)?;
        let ProcessImage { info, code_start, root, .. } = ProcessImage::read(pid, 0)?;
        let cache = FileCache::new(registry.clone());
        let file = (process::open_executable(pid).and_then(|it| cache.get(&it, &root, &info.exe)))
            .with_context(|| format!("cannot read the executable of process {pid}"))?;
        let executable = Executable::new(Arc::clone(&file.mapped), code_start);
        let (mut files, mut has_moved_code) = (vec![(info.exe.clone(), file)], false);
        for mapping in process::executable_mappings(pid)? {
            if executable.code_replaced_by(&mapping).is_some() {
                has_moved_code = true;
            } else if mapping.inode != 0 && mapping.path != Path::new(MAPPED_NAME) {
                match process::open_mapped(pid, &root, &mapping)
                    .and_then(|it| cache.get(&it, &root, &mapping.path))
                {
                    Ok(file) if files.iter().any(|(_, known)| Arc::ptr_eq(known, &file)) => {}
                    Ok(file) => files.push((mapping.path, file)),
                    Err(error) => log::warn!("cannot read {:?}: {error:#}", mapping.path),
                }
            }
        }
        let title = format!("{} (pid {pid}): {}", info.comm, info.exe.display());
        Ok(Self { title, files, process: Some((pid, root.into())), has_moved_code })
    }

    pub fn examine(&self, debug_dirs: &[PathBuf], registry: &AllocatorRegistry) -> Vec<Finding> {
        let (path, executable) = (&self.files[0].0, &self.files[0].1.mapped);
        let details = self.details(Symbolizer::new(debug_dirs.to_owned()));
        let mut findings = vec![
            allocator::examine(&self.files, self.process.is_some()),
            unwinding(&executable.elf),
            build_id(&executable.elf),
            debug_info(details[0]),
        ];
        let pid = self.process.as_ref().map(|(pid, _)| *pid);
        findings.extend(safety::of_program(&self.files, pid, self.has_moved_code));
        findings.extend(pid.map(|pid| insertion::examine(pid, registry)));
        findings.extend(self.process.is_some().then(|| self.libraries(&details)));

        // The path may be inside a container, or the file may have been replaced since the exec.
        let is_there = fs::metadata(path).is_ok_and(|it| FileId::of(&it) == executable.id);
        let path = match &self.process {
            Some((pid, _)) if !is_there => &process::proc_path(*pid, "exe"),
            _ => path,
        };
        findings.extend(clang::examine(path, debug_dirs, details[0] == Detail::Lines));
        findings
    }

    /// Runs the real symbolizer, so that it finds the same debug files as it would for a profile.
    fn details(&self, mut symbolizer: Symbolizer) -> Vec<Detail> {
        let (mut snapshot, mut sources) = (Snapshot::default(), Vec::new());
        for ((path, file), index) in self.files.iter().zip(0..) {
            let file = &file.mapped;
            let ElfFile { build_id, segments, .. } = &file.elf;
            let (path, build_id, segments) = (path.clone(), build_id.clone(), segments.clone());
            snapshot.modules.push(Module { path, build_id, is_main: index == 0, segments });
            let location = |offset| Location { module: Some(index), offset, ..Location::default() };
            snapshot.locations.extend(sample_offsets(file).into_iter().map(location));
            let root = self.process.as_ref().map(|(_, root)| Arc::clone(root));
            sources.push(ModuleSource { file: Arc::clone(&file.elf.file), root });
        }
        symbolizer.progress().shown_during(|| symbolizer.look_up_names(&mut snapshot, &sources));

        let mut details = vec![Detail::Addresses; self.files.len()];
        for Location { module, frames, .. } in
            snapshot.locations.iter().filter(|it| !it.frames.is_empty())
        {
            let best = &mut details[module.unwrap_or(0) as usize];
            *best = (*best).max(if has_debug_info(frames) { Detail::Lines } else { Detail::Names });
        }
        details
    }

    fn libraries(&self, details: &[Detail]) -> Finding {
        let lacking =
            self.files.iter().zip(details).skip(1).filter(|(_, it)| **it != Detail::Lines);
        let mut names = Vec::from_iter(lacking.map(|((path, _), _)| file_name(path)));
        let (count, all) = (names.len(), self.files.len() - 1);
        if count == 0 {
            return Finding::ok("libraries", format!("{all} mapped, and none lacks debug info"));
        }
        names.truncate(MAX_LISTED);
        names.extend((count > MAX_LISTED).then(|| "…".to_owned()));
        let detail = format!("{count} of {all} have no debug info: {}", names.join(", "));
        Finding::warning(
            "libraries",
            detail,
            "for lines in those, install their debug packages or set DEBUGINFOD_URLS",
        )
    }
}

/// Chooses offsets to symbolize: some functions, and evenly spaced offsets in the code. The latter
/// are needed because a stripped file has few symbols, while its debug file may have all of them.
fn sample_offsets(file: &MappedFile) -> Vec<u64> {
    let (elf, mut functions, mut offsets) = (&file.elf, Vec::new(), Vec::new());
    // A damaged symbol table only means that there are fewer functions to try.
    let _ = file.for_each_symbol(|symbol| {
        let list = if symbol.name == b"main" { &mut offsets } else { &mut functions };
        list.extend(elf.offset_of(symbol.vaddr).filter(|_| symbol.is_function));
    });
    offsets.extend(functions.iter().step_by(functions.len().div_ceil(SAMPLES).max(1)));
    for segment in elf.segments.iter().take(4) {
        let inside = (0..segment.size).step_by((segment.size as usize).div_ceil(SAMPLES).max(1));
        offsets.extend(inside.map(|at| segment.file_offset.wrapping_add(at)));
    }
    offsets
}

fn unwinding(elf: &ElfFile) -> Finding {
    match elf.section(".eh_frame") {
        Some(_) => Finding::ok("stacks", "it has .eh_frame, so it needs no frame pointers"),
        None => Finding::warning(
            "stacks",
            "it has no .eh_frame, so stacks are truncated unless it keeps frame pointers",
            "build with -fasynchronous-unwind-tables",
        ),
    }
}

fn build_id(elf: &ElfFile) -> Finding {
    match &elf.build_id[..] {
        [] => Finding::warning(
            "build id",
            "none, so debug files cannot be found by it, and llvm-profdata refuses raw profiles",
            "link with -Wl,--build-id",
        ),
        id => Finding::ok("build id", hex::encode(id)),
    }
}

fn debug_info(detail: Detail) -> Finding {
    const CURE: &str = "build with -g, install its debug package, or name its debug file's folder with --debug-dir";
    const TOPIC: &str = "debug info";
    match detail {
        Detail::Lines => Finding::ok(TOPIC, "found: frames get files, lines and inlined functions"),
        Detail::Names => Finding::warning(TOPIC, "none: frames get at most a symbol's name", CURE),
        Detail::Addresses => {
            Finding::warning(TOPIC, "none, nor symbols: frames stay addresses", CURE)
        }
    }
}
