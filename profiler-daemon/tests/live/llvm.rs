//! Stock LLVM 19 and 22 accept memprofd's files, and agree with what is in them.

use std::path::Path;
use std::process::Command;

use profiler_profile::snapshot::{Frame, Segment, Snapshot, SourcePosition};
use serde_json::Value;

use crate::support::llvm::{Llvm, SOURCE};
use crate::support::{Lab, Ledger, run};

/// With this option, LLVM classes every context with a low access density as cold.
const ANY_LIFETIME_IS_LONG: &str = "-memprof-ave-lifetime-cold-threshold=0";

fn assert_clang_matches_every_site(llvm: Llvm) {
    let lab = Lab::new();
    let program = lab.build(&llvm.clang(), SOURCE);
    let truth = Ledger::printed_in(&lab.record(&program).run.stdout);
    let mut sizes: Vec<_> = truth.totals().map(|totals| totals.alloc_bytes).collect();
    sizes.sort_unstable();

    let from_raw = llvm.merge(&lab, &lab.output_file(".memprofraw"), &program);
    for indexed in [from_raw, lab.output_file(".profdata")] {
        let matches = llvm.matches(&lab, &indexed, &[]);
        let matched: Vec<_> = matches.iter().map(|found| found.total_size).collect();
        assert_eq!(matched, sizes, "with {}", indexed.display());
    }
}

#[test]
fn clang_19_matches_every_new_from_both_files() {
    assert_clang_matches_every_site(Llvm(19));
}

#[test]
fn clang_22_matches_every_new_from_both_files() {
    assert_clang_matches_every_site(Llvm(22));
}

fn assert_same_contexts_as_the_runtime(llvm: Llvm) {
    let instrumented = Lab::new();
    let (raw, program) = llvm.run_instrumented(&instrumented);
    let theirs = llvm.show(&raw, &program);

    let lab = Lab::new();
    let program = lab.build(&llvm.clang(), SOURCE);
    let truth = Ledger::printed_in(&lab.record(&program).run.stdout);
    let ours = llvm.show(&lab.output_file(".memprofraw"), &program);

    assert_eq!(ours.len(), truth.totals().count(), "{ours:#?}");
    assert!(ours == theirs, "memprofd: {ours:#?}\nLLVM's runtime: {theirs:#?}");
}

#[test]
fn contexts_counts_and_sizes_equal_those_of_the_llvm_19_runtime() {
    assert_same_contexts_as_the_runtime(Llvm(19));
}

#[test]
fn contexts_counts_and_sizes_equal_those_of_the_llvm_22_runtime() {
    assert_same_contexts_as_the_runtime(Llvm(22));
}

#[test]
fn a_long_lived_context_is_not_cold_while_accesses_are_unmeasured() {
    let llvm = Llvm(22);
    let lab = Lab::new();
    let program = lab.build(&llvm.clang(), SOURCE);
    let size = lab.record(&program).profile.context_of("site_long_lived").alloc_bytes;
    let class_in = |indexed: &Path| {
        let matches = llvm.matches(&lab, indexed, &[ANY_LIFETIME_IS_LONG]);
        matches.into_iter().find(|found| found.total_size == size).expect("no match").class
    };
    assert_eq!(class_in(&lab.output_file(".profdata")), "notcold");
    assert_eq!(class_in(&llvm.merge(&lab, &lab.output_file(".memprofraw"), &program)), "notcold");

    // The control: with a measured density of 0, the same context is cold.
    let instrumented = Lab::new();
    let (raw, program) = llvm.run_instrumented(&instrumented);
    assert_eq!(class_in(&llvm.merge(&instrumented, &raw, &program)), "cold");
}

fn assert_frames_equal_llvm_symbolizers(compiler: &str, source: &str) {
    let lab = Lab::new();
    let program = lab.build(compiler, source);
    lab.record(&program);
    let snapshot = Snapshot::read(&lab.output_file(".snapshot")).unwrap();

    let (addresses, ours): (Vec<_>, Vec<_>) = snapshot
        .locations
        .iter()
        .filter_map(|location| {
            let module = &snapshot.modules[location.module? as usize];
            let address = Segment::vaddr_of(&module.segments, location.offset)?;
            module.is_main.then(|| (format!("{address:#x}"), &location.frames))
        })
        .unzip();
    assert!(ours.iter().any(|frames| frames.len() > 1), "nothing inlined in {ours:#?}");

    let mut symbolizer = Command::new("llvm-symbolizer-22");
    symbolizer.args(["--output-style=JSON", "--no-demangle", "--obj"]).arg(&program);
    let theirs: Vec<Value> =
        serde_json::from_str(&run(symbolizer.args(&addresses)).stdout).unwrap();
    assert_eq!(theirs.len(), ours.len());
    for (ours, theirs) in ours.into_iter().zip(theirs) {
        let frames: Vec<_> = theirs["Symbol"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| frame_of(it, compiler == "g++"))
            .collect();
        assert_eq!(*ours, frames, "at {}", theirs["Address"]);
    }
}

fn frame_of(symbol: &Value, from_gcc: bool) -> Frame {
    let text = |key: &str| symbol[key].as_str().unwrap().to_owned();
    let number = |key: &str| u32::try_from(symbol[key].as_u64().unwrap()).unwrap();
    let source = SourcePosition {
        file: text("FileName"),
        line: number("Line"),
        column: number("Column"),
        decl_line: number("StartLine"),
        from_gcc,
        is_python: false,
    };
    Frame { function: text("FunctionName"), source: (!source.file.is_empty()).then_some(source) }
}

#[test]
fn frames_of_a_clang_build_equal_llvm_symbolizers() {
    assert_frames_equal_llvm_symbolizers("clang++-22", SOURCE);
}

#[test]
fn frames_of_a_gcc_build_equal_llvm_symbolizers() {
    assert_frames_equal_llvm_symbolizers("g++", SOURCE);
}

#[test]
fn frames_of_a_rust_build_equal_llvm_symbolizers() {
    assert_frames_equal_llvm_symbolizers("rustc", "collections.rs");
}
