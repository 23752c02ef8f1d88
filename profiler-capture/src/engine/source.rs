//! Chooses between a process's markers and its allocator, so that nothing is counted twice.

use crate::allocators::{ProbePoints, ProbeSite};
use crate::process::{self, Mapping};
use profiler_profile::file::FileId;
use profiler_profile::snapshot::Source;

/// `files` are the process's, each with whether it is the executable.
pub(super) fn choose<'a>(
    files: impl Iterator<Item = (&'a ProbePoints, bool)> + Clone,
    ignores_markers: bool,
) -> Source {
    let offers = |source| files.clone().any(|(file, _)| !sites(file, source).is_empty());
    // No preload comes between a program and these, and the shim stands aside for a sanitizer.
    let passes_the_shim = files.clone().any(|(file, is_exe)| {
        file.has_user_allocator || file.traits.is_sanitizer || (is_exe && !file.sites.is_empty())
    });
    if ignores_markers && offers(Source::Allocator) {
        Source::Allocator
    } else if offers(Source::Usdt) {
        Source::Usdt
    } else if offers(Source::Shim) && !passes_the_shim {
        Source::Shim
    } else {
        Source::Allocator
    }
}

/// What is probed in a file.
pub(super) fn sites(file: &ProbePoints, source: Source) -> &[ProbeSite] {
    match (source, file.is_shim()) {
        (Source::Allocator, false) => &file.sites,
        (Source::Usdt, false) | (Source::Shim, true) => &file.usdt_probes,
        _ => &[],
    }
}

/// The kernel raises a semaphore in the first writable mapping that holds its file offset. Until the
/// loader has protected the relocated data, which may share that page, this can be the wrong one.
pub(super) fn can_raise_semaphores(pid: u32, file: FileId, usdt_probes: &[ProbeSite]) -> bool {
    let writable = process::mappings(pid, 'w').unwrap_or_default();
    usdt_probes.iter().filter(|marker| marker.semaphore != 0).all(|marker| {
        let holds_it = |it: &&Mapping| {
            file.may_be_inode(it.inode)
                && marker.semaphore.wrapping_sub(it.file_offset) < it.end - it.start
        };
        writable.iter().filter(holds_it).count() == 1
    })
}
