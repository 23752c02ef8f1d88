//! The DWARF of functions that the linker discarded must not name the code that it kept.

use std::collections::BTreeMap;

use profiler_profile::snapshot::Frame;

use crate::programs::{self, BuildDir};

/// The frames at each byte of the functions that are kept.
fn frames(dir: &BuildDir, link: &str) -> BTreeMap<String, Vec<Vec<Frame>>> {
    dir.run(&format!("{link} -Wl,--gc-sections -o app"));
    let app = dir.path("app");
    let mut functions = programs::functions(&app);
    assert!(!functions.iter().any(|(name, _)| name.starts_with("dead")), "{link}");
    functions.retain(|(name, _)| ["_start", "main", "make"].contains(&name.as_str()));
    let addresses = Vec::from_iter(functions.iter().flat_map(|(_, range)| range.clone()));
    let all = programs::frames_at(&programs::module(&app), programs::source(&app), &addresses);
    let mut all = all.into_iter();
    let own = |(name, range): (_, std::ops::Range<u64>)| {
        (name, all.by_ref().take(range.count()).collect())
    };
    functions.into_iter().map(own).collect()
}

fn assert_dead_code_changes_no_frame(compile: &str) {
    let dir = BuildDir::new();
    for (flags, object) in [("", "both"), ("-DNO_DEAD", "kept"), ("-DONLY_DEAD", "dead")] {
        dir.run(&format!("{compile} -O1 -c discarded.c {flags} -o {object}.o"));
    }
    let truth = frames(&dir, "gcc kept.o");
    assert!(truth["make"].iter().any(|frames| frames.len() == 2 && frames[0].function == "keep"));
    assert!(truth["_start"].iter().all(|it| matches!(it[..], [Frame { source: None, .. }])));
    for linker in ["bfd", "gold", "lld -B/usr/lib/llvm-22/bin"] {
        for objects in ["both.o", "dead.o kept.o"] {
            let link = format!("gcc -fuse-ld={linker} {objects}");
            assert_eq!(frames(&dir, &link), truth, "{compile}, {link}");
        }
    }
}

#[test]
fn with_gcc_and_each_linker() {
    assert_dead_code_changes_no_frame("gcc -gdwarf-4");
    assert_dead_code_changes_no_frame("gcc -gdwarf-5 -ffunction-sections");
}

#[test]
fn with_clang_and_each_linker() {
    assert_dead_code_changes_no_frame("clang-22 -gdwarf-4 -ffunction-sections");
    assert_dead_code_changes_no_frame("clang-22 -gdwarf-5 -gsplit-dwarf");
}
