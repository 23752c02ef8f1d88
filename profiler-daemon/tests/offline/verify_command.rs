//! `memprofd verify`, on our files and on LLVM's.

use profiler_profile::export::{RawVersion, write_profile};

use crate::made_up;
use crate::programs::Workshop;
use crate::shelf::assert_has;
use crate::workbench::RELEASES;

#[test]
fn every_file_of_a_folder_is_checked_and_a_bad_one_does_not_stop_the_rest() {
    let shop = Workshop::new();
    write_profile(&shop.path("out"), &made_up::app(41), RawVersion::V4).unwrap();
    let said = shop.memprofd("verify out").stdout;
    assert_has(
        &said,
        &["heap.snapshot: ok", "heap.profdata: ok", "every CallStackId is the hash of its stack"],
    );

    let raw = "out/app-41-500-0/heap.memprofraw";
    let mut file = shop.read(raw);
    *file.last_mut().unwrap() ^= 1;
    shop.write(raw, &file);
    let said = shop.refusal("verify out");
    assert_has(&said.stderr, &["heap.memprofraw is bad: record 2, at byte", "is not the hash"]);
    assert_eq!(said.stdout.matches(": ok").count(), 2);
}

#[test]
fn a_snapshot_must_be_whole_and_possible() {
    let shop = Workshop::new();
    let mut snapshot = made_up::app(41);
    snapshot.contexts[1].stats.live_count = 11;
    shop.store("a.snapshot", &snapshot);
    assert_has(&shop.refusal("verify a.snapshot").stderr, &["context record 2: more is live"]);
    shop.write("a.snapshot", &shop.read("a.snapshot")[..100]);
    assert_has(&shop.refusal("verify a.snapshot").stderr, &["checksum"]);
}

#[test]
fn llvms_files_are_sound_and_their_opaque_ids_are_called_so() {
    for release in RELEASES {
        let shop = Workshop::new();
        shop.run_instrumented(release, "app.cc library.cc", &["raw"]);
        assert_has(
            &shop.memprofd("verify raw --binary app").stdout,
            &["ok: raw MemProf", "opaque"],
        );
        shop.run("g++ chain.cc -Wl,--build-id -o other");
        assert_has(&shop.refusal("verify raw --binary other").stderr, &["wrong build id"]);

        let of_version_2 = if release == 19 { "those are opaque" } else { "the hash of its stack" };
        let versions = [(2, of_version_2), (3, "stores no CallStackIds"), (4, "stores no")];
        for (version, ids) in versions.into_iter().take(if release == 19 { 2 } else { 3 }) {
            shop.run(&format!(
                "llvm-profdata-{release} merge raw --profiled-binary app --memprof-full-schema \
                 --memprof-version={version} -o indexed"
            ));
            let said = shop.memprofd("verify indexed").stdout;
            assert_has(&said, &[&format!("ok: indexed MemProf {version}"), "contexts 7", ids]);
        }
    }
}
