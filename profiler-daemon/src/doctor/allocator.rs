//! Checks which allocator would be probed.

use std::path::PathBuf;
use std::sync::Arc;

use profiler_capture::allocators::{ProbePoints, is_allocator_library};
use profiler_capture::files::SearchedFile;
use profiler_profile::file::file_name;
use profiler_profile::terminal::wording::counted;

use super::Finding;

const TOPIC: &str = "allocator";

/// The first of `files` is the executable. For a running process, the rest are its libraries.
pub fn examine(files: &[(PathBuf, Arc<SearchedFile>)], is_running: bool) -> Finding {
    let executable = &files[0].1;
    let describe = |(path, file): &(PathBuf, Arc<SearchedFile>)| {
        Some(format!("{} in {}", describe_points(&file.points)?, file_name(path)))
    };
    let mut found = Vec::from_iter(files.iter().filter_map(describe));
    // The needed libraries are read from the file, because `ldd` could run the program.
    let needed = if is_running { &[][..] } else { &executable.points.needed };
    let library = needed.iter().find(|name| is_allocator_library(name));
    if found.is_empty() {
        found.extend(library.map(|name| format!("that of {name}, unless another is preloaded")));
    }

    if executable.points.is_go {
        let (detail, cure) =
            ("Go's own heap is not seen, only C's malloc", "use Go's runtime/pprof");
        let verdict = if found.is_empty() { Finding::problem } else { Finding::warning };
        verdict(TOPIC, detail, cure)
    } else if !found.is_empty() {
        Finding::ok(TOPIC, found.join("; "))
    } else if files.iter().any(|(_, file)| !file.points.is_empty()) {
        Finding::ok(TOPIC, "no malloc, but functions of its own such as operator new")
    } else if !needed.is_empty() {
        Finding::warning(
            TOPIC,
            "none of its own, and it links no known one",
            "name a running process, whose libraries are searched",
        )
    } else {
        let cure = "a static program needs its symbol table or its debug file, and another allocator --allocator";
        Finding::problem(TOPIC, "no known one is named in it", cure)
    }
}

fn describe_points(points: &ProbePoints) -> Option<String> {
    let probes = counted(points.sites.len() as u64, "probe");
    Some(match points.allocator {
        _ if points.is_shim() => "the sampling shim".to_owned(),
        _ if !points.usdt_probes.is_empty() => "USDT markers".to_owned(),
        _ if points.is_empty() => return None,
        Some(name) => format!("{name} ({probes})"),
        None if points.has_user_allocator => format!("that of --allocator ({probes})"),
        None => return None,
    })
}
