//! Importing any profile as a snapshot, and choosing among the files of a directory.

use profiler_profile::export::{RawVersion, write_profile};
use profiler_profile::import::{self, Options};
use profiler_profile::snapshot::{Class, Snapshot};
use serde_json::Value;

use crate::programs::BuildDir;
use crate::synthetic;
use crate::tools::RELEASES;

fn read(dir: &BuildDir, path: &str) -> anyhow::Result<Vec<Snapshot>> {
    let mut reader = import::Reader::new(&Options::default())?;
    let sources = import::find(&[dir.path(path)], &Options::default(), None)?;
    sources.iter().map(|source| reader.read(source)).collect()
}

fn error_of(dir: &BuildDir, path: &str) -> String {
    format!("{:#}", read(dir, path).unwrap_err())
}

#[test]
fn a_folder_gives_the_latest_snapshot_of_each_process_and_not_the_files_made_from_it() {
    let dir = BuildDir::new();
    let mut later = synthetic::app(41);
    later.capture.duration_ns += 1;
    for (folder, snapshot) in [("a", &later), ("b", &synthetic::app(41)), ("c", &synthetic::app(7))]
    {
        write_profile(&dir.path("out").join(folder), snapshot, RawVersion::V4).unwrap();
    }
    assert_eq!(read(&dir, "out").unwrap(), [synthetic::app(7), later]);
}

#[test]
fn files_that_a_directory_leaves_out_are_logged() {
    let dir = BuildDir::new();
    dir.store("out/app.snapshot", &synthetic::app(41));
    dir.write("out/other.profdata", b"");
    let stderr = dir.memprofd("report out").stderr;
    assert!(stderr.contains("out/other.profdata"), "{stderr}");
}

#[test]
fn an_indexed_file_says_what_it_lacks_also_once_it_is_stored() {
    let dir = BuildDir::new();
    write_profile(&dir.path("out"), &synthetic::app(41), RawVersion::V4).unwrap();

    let imported = read(&dir, "out/app-41-500-0/heap.profdata").unwrap().remove(0);

    assert!(imported.is_imported() && imported.origin.lacks_size_range && !imported.is_exact());
    let stats = &imported.contexts[0].stats;
    assert_eq!((stats.mib.alloc_count, stats.mib.total_size), (10, 40960));
    assert_eq!((stats.accesses(), stats.class(&imported.capture)), (None, Class::NotCold));
    dir.store("again.snapshot", &imported);
    assert_eq!(read(&dir, "again.snapshot").unwrap(), [imported]);
}

#[test]
fn what_is_no_profile_is_refused_with_its_cause() {
    let dir = BuildDir::new();
    dir.write("runs/memprof.profraw.7", b"");
    dir.write("text.yaml", b"---\nHeapProfileRecords:\n");
    dir.run("mkfifo pipe");
    dir.run("mkdir nothing");
    for (path, cause) in [
        ("runs", "memprof.profraw.7: it is empty"),
        ("text.yaml", "YAML is not read"),
        ("app.cc", "not a memprofd snapshot, nor"),
        ("pipe", "not a regular file"),
        ("nothing", "no *.snapshot file or MemProf profile"),
        ("absent", "No such file"),
    ] {
        assert!(error_of(&dir, path).contains(cause), "{}", error_of(&dir, path));
    }
}

/// Converts the input to a snapshot, and returns the reported context that allocated `bytes`.
fn imported_context(dir: &BuildDir, arguments: &str, bytes: u64) -> Value {
    dir.memprofd(&format!("merge {arguments} -o imported.snapshot"));
    let report = dir.memprofd("report --format json imported.snapshot").stdout;
    let report: Value = serde_json::from_str(&report).unwrap();
    let contexts = report["processes"][0]["contexts"].as_array().unwrap();
    contexts.iter().find(|context| context["alloc_bytes"] == bytes).unwrap().clone()
}

#[test]
fn the_binary_symbolizes_the_frames_of_llvms_files() {
    for release in RELEASES {
        let dir = BuildDir::new();
        dir.run_instrumented(release, "app.cc library.cc", &["raw"]);
        dir.run(&format!(
            "llvm-profdata-{release} merge raw --profiled-binary app --memprof-version=3 -o indexed"
        ));
        for file in ["raw", "indexed"] {
            let frames = &imported_context(&dir, &format!("{file} --binary app"), 1003)["frames"];
            let shown =
                [0, 1, 2].map(|at| format!("{} {}", frames[at]["function"], frames[at]["line"]));
            assert_eq!(shown, [r#""inlined()" 13"#, r#""Factory::build()" 20"#, r#""main" 36"#]);
            assert_eq!(frames[0]["inline"], true);
        }
        let nameless = &imported_context(&dir, "indexed", 1001)["frames"][0];
        assert_eq!(nameless["function"], "0x09cbfdc6fdfe8cfc+0:39");
        assert_eq!(nameless.get("line"), Some(&Value::Null));
    }
}

#[test]
fn a_raw_file_needs_the_very_binary() {
    let dir = BuildDir::new();
    dir.run_instrumented(22, "app.cc library.cc -Wl,--build-id=0xaabbccdd", &["raw"]);
    dir.run("g++ app.cc library.cc -Wl,--build-id=0x11223344 -o other");
    for (binary, cause) in [
        ("", "--binary must name the program"),
        ("--binary other", "wrong build id: "),
        ("--binary other", "other\" has 11223344, but the files that were profiled have aabbccdd"),
        ("--binary app.cc", "no x86-64 ELF file"),
    ] {
        let printed = dir.error_of(&format!("merge raw {binary} -o out.profdata")).stderr;
        assert!(printed.contains(cause), "{printed}");
    }
    assert!(!dir.path("out.profdata").exists());
}
