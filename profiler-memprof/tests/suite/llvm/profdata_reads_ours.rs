//! `llvm-profdata` shows the values that we wrote.

use std::collections::BTreeMap;

use fastrand::Rng;
use profiler_memprof::class::Thresholds;
use profiler_memprof::indexed::{Format, Summary, Version};
use profiler_memprof::raw::{self, RawProfile};

use super::program::{Trace, size, symbolize};
use super::shown::{self, Site};
use super::tools::Llvm;
use crate::support::{by_frames, formats, indexed_file, listings, mib, random, raw_file};

const SHOW_RAW: &str = "llvm-profdata show --memory app.memprofraw --profiled-binary app";

#[test]
fn raw_files_show_every_field_frame_and_counter() {
    for llvm in Llvm::all_releases() {
        let mut rng = Rng::with_seed(3);
        // Odd lengths need padding in version 5, where 4097 is also rounded.
        let profile =
            Trace::of_build(&llvm, "").profile(|size| (random::mib(&mut rng), vec![size, 0, 4097]));
        for version in raw::Version::ALL {
            llvm.write("app.memprofraw", &raw_file(&profile, version));
            if version == raw::Version::V5 && llvm.release == 19 {
                assert!(!llvm.attempt(SHOW_RAW).status.success());
                continue;
            }
            let shown = shown::sites(&llvm.run(SHOW_RAW));
            assert_eq!(shown.len(), profile.contexts().len());
            for context in profile.contexts() {
                let mut alone = RawProfile::new(profile.segments.clone());
                alone.add_context(context.pcs(), context.mib, &[]);
                let (frames, mib) = by_frames(&symbolize(&llvm, &alone)).pop_first().unwrap();
                let histogram = match version {
                    raw::Version::V3 => vec![],
                    raw::Version::V4 => context.histogram.to_vec(),
                    raw::Version::V5 => vec![context.histogram[0], 0, 4098],
                };
                let site = Site { frames, mib, histogram };
                assert!(
                    shown.contains(&site),
                    "LLVM {}, {version:?}: {site:?} is not in {shown:?}",
                    llvm.release
                );
            }
        }
    }
}

#[test]
fn concatenated_raw_files_add_up_as_in_our_reader() {
    for llvm in Llvm::releases() {
        let (trace, mut rng) = (Trace::of_build(&llvm, ""), Rng::with_seed(4));
        let dump = |version| raw_file(&trace.profile(|_| (random::mib(&mut rng), vec![])), version);
        let file = [raw::Version::V4, raw::Version::V3].map(dump).concat();
        llvm.write("app.memprofraw", &file);

        let (shown, ours) = (shown::sites(&llvm.run(SHOW_RAW)), raw::read(&file).unwrap());
        assert_eq!(shown.len(), ours.contexts().len());
        for context in ours.contexts() {
            assert!(
                shown.iter().any(|site| site.mib == *context.mib),
                "{:?} is not in {shown:?}",
                context.mib
            );
        }
    }
}

#[test]
fn our_records_are_those_that_it_builds_from_the_same_stacks() {
    for llvm in Llvm::releases() {
        let mut trace = Trace::of_build(&llvm, "");
        // It would list this context twice.
        trace.blocks.retain(|block| block.size != size::UNROLLED);
        let profile = trace.profile(|size| (mib(1, size, 0, 0), vec![]));
        llvm.write("app.memprofraw", &raw_file(&profile, raw::Version::V4));
        llvm.run("llvm-profdata merge app.memprofraw --profiled-binary app --memprof-version=3 -o theirs");

        let ours = indexed_file(
            &symbolize(&llvm, &profile),
            &Format { early_inline_depth: 0, ..Format::default() },
        );
        assert_eq!(listings(&ours), listings(&llvm.read("theirs")));
    }
}

/// Release 19 cannot show indexed MemProf files; its clang reads them in the other tests.
#[test]
fn indexed_files_show_every_field_frame_and_binary_id() {
    let releases = [22, 23].map(Llvm::new);
    let cases = releases.iter().flat_map(|llvm| formats().map(move |format| (llvm, format)));
    for (seed, (llvm, format)) in (0..).zip(cases.filter(|(llvm, format)| llvm.reads(format))) {
        let profile = random::indexed_profile(seed);
        llvm.write("ours", &indexed_file(&profile, &format));
        let yaml = llvm.run("llvm-profdata show --memory ours");
        let shown: BTreeMap<_, _> =
            shown::sites(&yaml).into_iter().map(|site| (site.frames, site.mib)).collect();
        assert_eq!(shown, by_frames(&profile), "{format:?}");

        if format.version == Version::V4 {
            let summary = Summary::of(&profile, &Thresholds::default());
            assert!(yaml.contains(&format!("Total contexts: {}\n", summary.contexts)), "{yaml}");
            assert!(
                yaml.contains(&format!("warm context total size: {}\n", summary.max_warm_size)),
                "{yaml}"
            );
        }
        let ids = llvm.run("llvm-profdata show --binary-ids ours");
        for id in &profile.binary_ids {
            assert!(
                ids.contains(&id.iter().map(|byte| format!("{byte:02x}")).collect::<String>()),
                "{ids}"
            );
        }
    }
}
