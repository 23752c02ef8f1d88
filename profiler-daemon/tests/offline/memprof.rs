//! The MemProf files of real programs, as `llvm-profdata` and clang read them.

use std::collections::BTreeSet;
use std::path::Path;

use profiler_profile::export::{RawVersion, Written, write_profile};
use profiler_profile::snapshot::Snapshot;

use crate::programs::BuildDir;

const RELEASES: [u32; 2] = [19, 22];
/// The bytes of each context that `app.cc` allocates itself. Two calls of 1006 are one context.
const APP_CONTEXTS: [u64; 6] = [1001, 1002, 1003, 1004, 1005, 2012];
const LIBRARY_CONTEXT: u64 = 1007;

fn write(dir: &BuildDir, snapshot: &Snapshot) -> Written {
    write_profile(&dir.path("out"), snapshot, RawVersion::V4).unwrap()
}

/// The sizes of the contexts that clang matches in `source`. All must be "not cold".
fn matched(dir: &BuildDir, release: u32, profile: &Path, source: &str) -> Vec<u64> {
    let hot_hints = if release > 19 { "-mllvm -memprof-use-hot-hints" } else { "" };
    let output = dir.run(&format!(
        "clang++-{release} -O2 -g -c {source} -fmemory-profile-use={} {hot_hints} \
         -mllvm -memprof-print-match-info",
        profile.display()
    ));
    let report = String::from_utf8(output.stderr).unwrap();
    let sizes = report.lines().filter_map(|line| {
        let (class, size) = line.split_once(" has total profiled size ")?;
        assert!(
            class.starts_with("MemProf notcold context") && size.contains("is matched"),
            "{line}"
        );
        size.split(' ').next()?.parse().ok()
    });
    sizes.collect::<BTreeSet<_>>().into_iter().collect()
}

fn matched_from_raw(
    dir: &BuildDir,
    release: u32,
    raw: &Path,
    binary: &str,
    source: &str,
) -> Vec<u64> {
    let raw = raw.display();
    dir.run(&format!("llvm-profdata-{release} merge {raw} --profiled-binary {binary} -o merged"));
    matched(dir, release, &dir.path("merged"), source)
}

fn assert_every_new_matches(flags: &str) {
    let dir = BuildDir::new();
    dir.run(&format!("clang++-22 -O2 -g -Wl,--build-id {flags} app.cc library.cc -o app"));
    let written = write(&dir, &dir.profile());

    assert_eq!(
        (written.contexts, written.dropped_from_raw, written.dropped_from_indexed),
        (7, 0, 0)
    );
    for release in RELEASES {
        assert_eq!(matched(&dir, release, &written.indexed, "app.cc"), APP_CONTEXTS, "{release}");
        let from_raw = matched_from_raw(&dir, release, &written.raw, "app", "app.cc");
        assert_eq!(from_raw, APP_CONTEXTS, "{release}, raw");
    }
}

#[test]
fn clang_matches_every_new_of_a_pie() {
    assert_every_new_matches("-pie -fuse-ld=bfd");
}

#[test]
fn clang_matches_every_new_of_a_fixed_address_executable() {
    assert_every_new_matches("-no-pie -fuse-ld=bfd");
}

#[test]
fn clang_matches_every_new_of_a_pie_from_lld() {
    assert_every_new_matches("-pie -fuse-ld=lld");
}

#[test]
fn clang_matches_every_new_of_a_fixed_address_executable_from_lld() {
    assert_every_new_matches("-no-pie -fuse-ld=lld");
}

#[test]
fn clang_matches_every_new_when_the_operator_has_debug_info() {
    assert_every_new_matches("own_new.cc");
}

#[test]
fn the_indexed_file_matches_where_the_operator_was_inlined() {
    let dir = BuildDir::new();
    dir.run("clang++-22 -O2 -g -flto -fuse-ld=lld own_new.cc app.cc library.cc -o app");
    let snapshot = dir.profile();
    let inlined = snapshot.locations.iter().flat_map(|at| at.frames.iter().rev().skip(1));
    assert!(inlined.into_iter().any(|frame| frame.function == "_Znwm"));

    assert_eq!(matched(&dir, 22, &write(&dir, &snapshot).indexed, "app.cc"), APP_CONTEXTS);
}

#[test]
fn a_shared_object_can_be_the_profiled_binary_even_when_loaded_twice() {
    let dir = BuildDir::new();
    dir.run("clang++-22 -O2 -g -fPIC -shared -fuse-ld=lld -Wl,--build-id library.cc -o libours.so");
    dir.run("clang++-22 -O2 -g -no-pie -Wl,--build-id=none app.cc -L. -lours -o app");
    let mut snapshot = dir.profile();
    // The same call again, through a second copy of the library.
    let mut again = snapshot.contexts.last().unwrap().clone();
    let mut call = snapshot.locations[again.stack[1] as usize].clone();
    let library = call.module.replace(snapshot.modules.len() as u32).unwrap();
    snapshot.modules.push(snapshot.modules[library as usize].clone());
    std::sync::Arc::make_mut(&mut again.stack)[1] = snapshot.locations.len() as u32;
    snapshot.locations.push(call);
    snapshot.contexts.push(again);

    let written = write(&dir, &snapshot);

    for release in RELEASES {
        let from_raw = matched_from_raw(&dir, release, &written.raw, "libours.so", "library.cc");
        assert_eq!(from_raw, [2 * LIBRARY_CONTEXT]);
        assert_eq!(matched(&dir, release, &written.indexed, "library.cc"), [2 * LIBRARY_CONTEXT]);
        assert_eq!(matched(&dir, release, &written.indexed, "app.cc"), APP_CONTEXTS);
    }
}

#[test]
fn clang_matches_the_news_of_a_gcc_build() {
    let dir = BuildDir::new();
    dir.run("g++ -O2 -g app.cc library.cc -o app");
    let written = write(&dir, &dir.profile());

    for release in RELEASES {
        // 1003 is in an inlined static function, to which g++ gives no linkage name.
        let expected = [1001, 1002, 1004, 1005, 2012];
        assert_eq!(matched(&dir, release, &written.indexed, "app.cc"), expected, "{release}");
    }
}
