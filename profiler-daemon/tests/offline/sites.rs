//! The sites of snapshots whose code was never analyzed, and the analysis of damaged code.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;

use profiler_profile::snapshot::{Frame, Snapshot};
use profiler_profile::symbolize::{ModuleSource, Symbolizer};
use serde_json::Value;

use crate::programs;
use crate::symbolizer::settings;
use crate::synthetic::{at, context, frame, module, process};

/// The `site` of each context, when three functions call the last of `chain` with these sizes.
fn sites(chain: &[&[Frame]], sizes: [u64; 3], options: &[&str]) -> Vec<Value> {
    let callers = ["first", "second", "third"].map(|name| [frame(name, 1)]);
    let frames = chain.iter().copied().chain(callers.iter().map(|it| &it[..]));
    let below = chain.len() as u32;
    let stack = |caller| Vec::from_iter((0..below).chain([below + caller]));
    let mut snapshot = Snapshot {
        modules: vec![module("/usr/bin/app", &[0xab; 20])],
        locations: frames.zip(0x1000..).map(|(frames, offset)| at(0, offset, frames)).collect(),
        contexts: (0..3)
            .zip(sizes)
            .map(|(caller, size)| context(&stack(caller), 1, size))
            .collect(),
        ..process(1)
    };
    snapshot.contexts.push(context(&[], 1, 1));
    let file = tempfile::Builder::new().suffix(".snapshot").tempfile().unwrap();
    snapshot.write_to(file.as_file()).unwrap();
    let mut report = Command::new(env!("CARGO_BIN_EXE_memprofd"));
    report.args(["report", "--format", "json"]).arg(file.path()).args(options);
    let report: Value = serde_json::from_slice(&report.output().unwrap().stdout).unwrap();
    let contexts = report["processes"][0]["contexts"].as_array().unwrap();
    contexts.iter().map(|it| it.get("site").unwrap().clone()).collect()
}

#[test]
fn an_older_snapshot_has_its_sites_from_the_list_and_from_its_stacks() {
    let named = |name| [frame(name, 5)];
    let (varied, fixed) = ([30, 20, 10], [24; 3]);
    for (chain, sizes, site) in [
        (&[&named("helper")[..], &named("xmalloc")][..], fixed, 2),
        (&[&named("pool_alloc"), &named("text_dup")], varied, 2),
        (&[&named("alloc_node")], fixed, 0),
        (&[&named("table_grow")], varied, 0),
        (&[&[]], varied, 1),
        (&[&[]], fixed, 0),
    ] {
        let expected = [site.into(), site.into(), site.into(), Value::Null];
        assert_eq!(sites(chain, sizes, &[]), expected, "{chain:?} {sizes:?}");
    }
    assert_eq!(sites(&[&named("pool_alloc")], varied, &["--focus", "first"]), [1]);
    assert_eq!(sites(&[&[]], fixed, &["--wrapper", "app+0x1000", "--focus", "first"]), [1]);
}

#[test]
fn damaged_code_and_tables_never_stop_the_worker() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("libz.so");
    let whole = fs::read("/usr/lib/x86_64-linux-gnu/libz.so.1").unwrap();
    fs::write(&path, &whole).unwrap();
    let module = programs::module(&path);
    let code =
        module.segments[0].file_offset..module.segments[0].file_offset + module.segments[0].size;
    // The last byte of everything that looks like a call.
    let calls = Vec::from_iter(code.filter(|&at| whole[at as usize] == 0xe8).map(|at| at + 4));
    let (file, mut random) =
        (File::options().write(true).open(&path).unwrap(), fastrand::Rng::with_seed(19));
    let mut analyses = Vec::new();
    for _ in 0..20 {
        let mut snapshot = Snapshot::of_offsets(module.clone(), calls.iter().copied());
        let source = ModuleSource { file: File::open(&path).unwrap().into(), root: None };
        let mut symbolizer = Symbolizer::with(settings());
        symbolizer.symbolize(&mut snapshot, &[source]);
        assert_eq!(symbolizer.children_started(), 1);
        assert!(snapshot.locations.iter().all(|it| it.flow.is_some()));
        analyses.push(snapshot.locations);
        // The headers stay whole, since the file would otherwise be refused before its code is read.
        for _ in 0..400 {
            let word = [0, u64::MAX, 1 << 63, random.u64(..)][random.usize(..4)].to_le_bytes();
            let at = random.u64(calls[0]..whole.len() as u64 - 0x2000);
            file.write_all_at(&word[..1 << random.u32(..4)], at).unwrap();
        }
    }
    assert!(analyses[0] != analyses[19], "the damage reached nothing that is read");
}
