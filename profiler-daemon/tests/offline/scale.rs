//! The memory needed to write a profile as large as that of a compiler.

use std::process::Command;
use std::time::Instant;

use profiler_profile::export::{RawVersion, write_profile};
use profiler_profile::report::Digest;
use profiler_profile::snapshot::Snapshot;

use crate::synthetic;

const ALONE: &str = "MEMPROFD_TEST_ALONE";
const MAX_RESIDENT_KIB: u64 = 120 << 10;

fn compiler_sized() -> Snapshot {
    let mut random = fastrand::Rng::with_seed(1);
    let location = |index: u64| {
        let name = format!("_ZN4llvm12SelectionDAG8getNode{:05}EjRKNS_5SDLocENS_3EVTE", index / 3);
        synthetic::at(0, 0x1000 + 16 * index, &[synthetic::symbol(&name)])
    };
    let context = |_| synthetic::context(&[(); 100].map(|()| random.u32(..30_000)), 3, 64);
    Snapshot {
        modules: vec![synthetic::module("/lib/libLLVM.so", &[1; 20])],
        locations: (0..30_000).map(location).collect(),
        contexts: (0..50_000).map(context).collect(),
        ..synthetic::process(41)
    }
}

#[test]
fn a_large_profile_is_written_in_bounded_memory() {
    // The peak belongs to the whole process, so the test runs again in one of its own.
    if std::env::var_os(ALONE).is_none() {
        let name = std::thread::current().name().unwrap().to_owned();
        let mut alone = Command::new(std::env::current_exe().unwrap());
        let output =
            alone.args(["--exact", "--nocapture", &name]).env(ALONE, "1").output().unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        println!("{printed}{}", String::from_utf8_lossy(&output.stderr));
        assert!(output.status.success() && printed.contains("1 passed"));
        return;
    }
    let (dir, snapshot) = (tempfile::tempdir().unwrap(), compiler_sized());
    let start = Instant::now();

    let written = write_profile(dir.path(), &snapshot, RawVersion::V4).unwrap();
    assert_eq!(written.contexts, 50_000);
    let view = profiler_profile::snapshot::View::new(&snapshot);
    Digest::new(&view).with_files(&view, written);

    let peak_kib = procfs::process::Process::myself().unwrap().status().unwrap().vmhwm.unwrap();
    println!("written in {:?}, with {peak_kib} KiB resident at most", start.elapsed());
    assert!(peak_kib < MAX_RESIDENT_KIB);
}
