//! `memprofd verify`, on our files and on LLVM's.

use profiler_profile::export::{RawVersion, write_profile};

use crate::profile_dir::assert_has;
use crate::programs::BuildDir;
use crate::synthetic;
use crate::tools::RELEASES;

#[test]
fn every_file_of_a_folder_is_checked_and_a_bad_one_does_not_stop_the_rest() {
    let dir = BuildDir::new();
    write_profile(&dir.path("out"), &synthetic::app(41), RawVersion::V4).unwrap();
    let printed = dir.memprofd("verify out").stdout;
    assert_has(
        &printed,
        &["heap.snapshot: ok", "heap.profdata: ok", "every CallStackId is the hash of its stack"],
    );

    let raw = "out/app-41-500-0/heap.memprofraw";
    let mut file = dir.read(raw);
    *file.last_mut().unwrap() ^= 1;
    dir.write(raw, &file);
    let printed = dir.error_of("verify out");
    assert_has(&printed.stderr, &["heap.memprofraw is bad: record 2, at byte", "is not the hash"]);
    assert_eq!(printed.stdout.matches(": ok").count(), 2);
}

#[test]
fn a_snapshot_must_be_whole_and_possible() {
    let dir = BuildDir::new();
    let mut snapshot = synthetic::app(41);
    snapshot.contexts[1].stats.live_count = 11;
    dir.store("a.snapshot", &snapshot);
    assert_has(&dir.error_of("verify a.snapshot").stderr, &["context record 2: more is live"]);
    dir.write("a.snapshot", &dir.read("a.snapshot")[..100]);
    assert_has(&dir.error_of("verify a.snapshot").stderr, &["checksum"]);
}

#[test]
fn llvms_files_are_sound_and_their_opaque_ids_are_called_so() {
    for release in RELEASES {
        let dir = BuildDir::new();
        dir.run_instrumented(release, "app.cc library.cc", &["raw"]);
        assert_has(&dir.memprofd("verify raw --binary app").stdout, &["ok: raw MemProf", "opaque"]);
        dir.run("g++ chain.cc -Wl,--build-id -o other");
        assert_has(&dir.error_of("verify raw --binary other").stderr, &["wrong build id"]);

        let of_version_2 = if release == 19 { "those are opaque" } else { "the hash of its stack" };
        let versions = [(2, of_version_2), (3, "stores no CallStackIds"), (4, "stores no")];
        for (version, ids) in versions.into_iter().take(if release == 19 { 2 } else { 3 }) {
            dir.run(&format!(
                "llvm-profdata-{release} merge raw --profiled-binary app --memprof-full-schema \
                 --memprof-version={version} -o indexed"
            ));
            let printed = dir.memprofd("verify indexed").stdout;
            assert_has(&printed, &[&format!("ok: indexed MemProf {version}"), "contexts 7", ids]);
        }
    }
}
