//! Reports the safeguards that memprofd applies on this host or to a program, to avoid harming it.

use std::path::PathBuf;
use std::sync::Arc;

use profiler_capture::allocators::Hazards;
use profiler_capture::files::SearchedFile;
use profiler_capture::{START_TIME, safeguards_of};
use profiler_profile::snapshot::Safeguard;

use super::Finding;

const TOPIC: &str = "safety";

pub fn of_host(hazards: Hazards) -> Option<Finding> {
    hazards.return_probes.then(|| {
        Finding::warning(
            TOPIC,
            "on this kernel a return probe can kill a process that has a seccomp filter or a \
             shadow stack, so results are taken at each `ret`, which is slower",
            "use Linux 6.14 or later",
        )
    })
}

/// The first of `files` is the executable.
pub fn of_program(
    files: &[(PathBuf, Arc<SearchedFile>)],
    pid: Option<u32>,
    has_moved_code: bool,
) -> Vec<Finding> {
    let safeguards = safeguards_of(files, pid, has_moved_code);
    let mut findings = Vec::from_iter(safeguards.iter().map(|&it| of_safeguard(it)));
    if !files[0].1.points.is_empty() && !safeguards.iter().any(|it| it.forbids_probes()) {
        let detail = format!(
            "its allocator is in its executable, whose code a starting program may copy, so the \
             daemon and `attach` leave it alone for its first {} s",
            START_TIME.as_secs()
        );
        findings.push(Finding::ok(TOPIC, detail));
    }
    findings
}

fn of_safeguard(safeguard: Safeguard) -> Finding {
    const SHARED_ALLOCATOR: &str = "link the allocator as a shared library";
    let detail = safeguard.detail();
    match safeguard {
        Safeguard::CopiesCode => Finding::warning(TOPIC, detail, SHARED_ALLOCATOR),
        Safeguard::CodeMoved => Finding::problem(TOPIC, detail, SHARED_ALLOCATOR),
        Safeguard::Translator => Finding::problem(TOPIC, detail, "profile a run without it"),
        Safeguard::Plugin => Finding::warning(TOPIC, detail, "use `memprofd record`"),
        Safeguard::BypassesShim => Finding::warning(TOPIC, detail, "use `memprofd record`"),
        Safeguard::StalePointer => Finding::warning(TOPIC, detail, "restart it with the shim"),
        Safeguard::StrippedAllocator => {
            Finding::problem(TOPIC, detail, "give the folder of its debug file with --debug-dir")
        }
        Safeguard::ShadowStack => Finding::problem(TOPIC, detail, "use Linux 7.2 or later"),
        Safeguard::UnsafeMarkers => Finding::warning(
            TOPIC,
            detail,
            "use <sys/sdt.h>, and link with -Wl,-z,separate-loadable-segments",
        ),
        Safeguard::MainThreadExited | Safeguard::OutlivedRecord => {
            Finding::warning(TOPIC, detail, "use `memprofd attach`")
        }
        Safeguard::PagesAllocator
        | Safeguard::PagesSeccomp
        | Safeguard::PagesPrivilege
        | Safeguard::PagesOtherReader => {
            Finding::warning(TOPIC, detail, "use `memprofd record` with a high --access-hz")
        }
        Safeguard::RecordsStacks
        | Safeguard::Sanitizer
        | Safeguard::LeakChecker
        | Safeguard::Debugger
        | Safeguard::Unknown => {
            Finding::warning(TOPIC, detail, "profile a run without the other tool")
        }
    }
}
