//! Our readers take what LLVM's runtime and `llvm-profdata` write.

use std::collections::BTreeMap;

use profiler_memprof::class::Thresholds;
use profiler_memprof::indexed::{self, Reader, Schema, Summary, Version};
use profiler_memprof::{Cause, hash, raw};

use super::program::{COMPILE, Trace, size, symbolize};
use super::shown;
use super::tools::Llvm;
use crate::support::{by_frames, frame, inline_frame, mib, raw_file};

const MERGE: &str = "llvm-profdata merge app.memprofraw --profiled-binary app -o theirs";

/// The profile of an instrumented run, which is also saved as `app.memprofraw`.
fn instrumented_run(llvm: &Llvm, flags: &str) -> Vec<u8> {
    llvm.run(&format!("{COMPILE} -fno-omit-frame-pointer -fmemory-profile -o app {flags}"));
    let file = llvm.run_program("app");
    llvm.write("app.memprofraw", &file);
    file
}

#[test]
fn raw_files_of_the_runtime_read_as_llvm_profdata_shows_them() {
    for llvm in Llvm::all_releases() {
        for flags in ["", "-mllvm -memprof-histogram"] {
            let file = instrumented_run(&llvm, flags);
            let version = if llvm.release == 19 { raw::Version::V4 } else { raw::Version::V5 };
            assert!(raw::dumps(&file).map(|dump| dump.unwrap().version).eq([version]));

            let ours = raw::read(&file).unwrap();
            let shown = shown::sites(
                &llvm.run("llvm-profdata show --memory app.memprofraw --profiled-binary app"),
            );
            assert!(shown.len() >= 6, "{shown:?}");
            for site in &shown {
                let found = ours
                    .contexts()
                    .any(|context| *context.mib == site.mib && context.histogram == site.histogram);
                assert!(found, "LLVM {} {flags}: {site:?}", llvm.release);
            }

            // Release 19 writes histograms of zeros.
            if llvm.release >= 22 && !flags.is_empty() {
                let touched =
                    ours.contexts().find(|context| context.mib.total_size == size::TOUCHED);
                assert_eq!(touched.unwrap().histogram, Vec::from_iter(0..128));
            }
        }
    }
}

#[test]
fn indexed_files_of_every_version_read_as_their_raw_source() {
    for llvm in Llvm::all_releases() {
        let source = raw::read(&instrumented_run(&llvm, "")).unwrap();
        let expected = by_frames(&symbolize(&llvm, &source));
        assert_eq!(expected.len(), 6);

        for version in
            Version::ALL.into_iter().filter(|&version| version != Version::V4 || llvm.release >= 22)
        {
            llvm.run(&format!("{MERGE} --memprof-version={}", version as u8));
            let default_schema = llvm.read("theirs");
            assert_eq!(Reader::new(&default_schema).unwrap().header().schema, Schema::default());
            let sizes = indexed::read(&default_schema).map(|profile| by_frames(&profile)).unwrap();
            assert!(
                sizes
                    .values()
                    .map(|mib| mib.total_size)
                    .eq(expected.values().map(|mib| mib.total_size))
            );

            llvm.run(&format!("{MERGE} --memprof-version={} --memprof-full-schema", version as u8));
            let file = llvm.read("theirs");
            let (reader, profile) = (Reader::new(&file).unwrap(), indexed::read(&file).unwrap());
            assert_eq!(
                (reader.header().version, &reader.header().schema),
                (version, &Schema::full())
            );
            assert_eq!(profile.contexts().len(), expected.len());
            for (frames, mib) in by_frames(&profile) {
                let source = expected[&frames];
                if mib.max_size == size::UNROLLED {
                    // Two sites, whose order decides the fields that keep the latest value.
                    assert_eq!((mib.alloc_count, mib.total_lifetime), (2, source.total_lifetime));
                } else {
                    assert_eq!(mib, source);
                }
            }
        }
    }
}

#[test]
fn the_ids_and_summary_of_release_22_are_those_that_we_compute() {
    let llvm = Llvm::new(22);
    let mut trace = Trace::of_build(&llvm, "");
    trace.blocks.retain(|block| block.size != size::UNROLLED);
    let profile = trace.profile(|size| (mib(1, size, 300 * size, 0), vec![]));
    llvm.write("app.memprofraw", &raw_file(&profile, raw::Version::V4));

    llvm.run(&format!("{MERGE} --memprof-version=2"));
    let file = llvm.read("theirs");
    let sites: Vec<_> = Reader::new(&file)
        .unwrap()
        .records()
        .flat_map(|record| record.unwrap().alloc_sites)
        .collect();
    assert!(
        !sites.is_empty() && sites.iter().all(|site| site.stack.stored == site.stack.call_stack_id),
        "{sites:?}"
    );

    llvm.run(&format!("{MERGE} --memprof-version=4"));
    let summary = Summary::of(&symbolize(&llvm, &profile), &Thresholds::default());
    assert_eq!(summary.cold_contexts, 2);
    assert_eq!(Reader::new(&llvm.read("theirs")).unwrap().header().summary, Some(summary));
}

#[test]
fn the_default_output_of_release_19_is_refused_by_name() {
    let llvm = Llvm::new(19);
    instrumented_run(&llvm, "");
    llvm.run(MERGE);
    let cause = indexed::read(&llvm.read("theirs")).unwrap_err().cause;
    assert_eq!(
        cause,
        Cause::UnsupportedVersion { part: "MemProf", found: 0, supported: "2, 3 and 4" }
    );
}

#[test]
fn a_function_inlined_in_itself_counts_once_and_callees_are_kept() {
    let llvm = Llvm::new(22);
    llvm.write("repeats.yaml", include_bytes!("../../fixtures/repeats.yaml"));
    llvm.run("llvm-profdata merge repeats.yaml --memprof-version=4 -o theirs");
    let file = llvm.read("theirs");

    let function = hash::guid("recurse");
    let expected =
        BTreeMap::from([(vec![inline_frame(function), frame(function)], mib(1, 8, 0, 0))]);
    assert_eq!(by_frames(&indexed::read(&file).unwrap()), expected);
    let record = Reader::new(&file).unwrap().records().next().unwrap().unwrap();
    assert_eq!((record.alloc_sites.len(), &record.call_sites[0].callees), (2, &vec![0x10, 0x20]));
}
