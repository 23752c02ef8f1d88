//! `memprofd merge`, whose output is checked with LLVM's tools.

use std::collections::BTreeMap;

use fastrand::Rng;
use profiler_memprof::class::{Class, Thresholds};
use profiler_memprof::indexed::{self, Format, Profile, Schema};
use profiler_memprof::{Field, raw};
use profiler_profile::export::{RawVersion, write_profile};
use profiler_profile::snapshot::Snapshot;

use crate::profile_dir::{ProfileDir, assert_has};
use crate::programs::BuildDir;
use crate::synthetic::{self, at, frame};
use crate::tools::RELEASES;

/// The count and the bytes of each FullStackId, taken `times` times.
fn totals(profile: &Profile, times: u64) -> BTreeMap<u64, [u64; 2]> {
    let contexts = profile.contexts();
    contexts
        .map(|it| (it.full_stack_id(), [it.mib.alloc_count, it.mib.total_size].map(|n| n * times)))
        .collect()
}

fn bytes(profile: &Profile) -> u64 {
    profile.contexts().map(|context| context.mib.total_size).sum()
}

fn cold_bytes(profile: &Profile) -> u64 {
    let cold =
        profile.contexts().filter(|it| Thresholds::default().classify(it.mib) == Class::Cold);
    cold.map(|context| context.mib.total_size).sum()
}

fn llvms_conversion(dir: &BuildDir, release: u32, raw: &str) -> Profile {
    dir.run(&format!(
        "llvm-profdata-{release} merge {raw} --profiled-binary app --memprof-version=3 -o llvm.profdata"
    ));
    dir.indexed("llvm.profdata")
}

#[test]
fn every_run_of_an_instrumented_program_counts_in_every_format() {
    for release in RELEASES {
        let dir = BuildDir::new();
        dir.run_instrumented(release, "app.cc library.cc", &["runs/a", "runs/b", "runs/c"]);
        let one = llvms_conversion(&dir, release, "runs/a");
        assert_eq!(one.contexts().len(), 7);

        dir.memprofd("merge runs --binary app -o sum.profdata");
        assert_eq!(totals(&dir.indexed("sum.profdata"), 1), totals(&one, 3));

        // The runs were loaded at different addresses.
        dir.memprofd("merge runs -o sum.memprofraw");
        assert_eq!(totals(&llvms_conversion(&dir, release, "sum.memprofraw"), 1), totals(&one, 3));

        dir.memprofd("merge runs/a llvm.profdata --binary app -o mixed.snapshot");
        dir.memprofd("merge mixed.snapshot sum.profdata runs/b --binary app -o mixed.profdata");
        assert_eq!(totals(&dir.indexed("mixed.profdata"), 1), totals(&one, 8));
        assert_eq!(dir.clang_matches(release, "mixed.profdata", "app.cc").len(), 6);
    }
}

#[test]
fn every_indexed_version_and_yaml_hold_the_same() {
    let dir = BuildDir::new();
    dir.run_instrumented(22, "app.cc library.cc", &["raw"]);
    dir.memprofd("merge raw --binary app --full-schema -o first.profdata");
    let shown = |file: &str| {
        let yaml = dir.run(&format!("llvm-profdata-22 show --memory {file}")).stdout;
        let yaml = String::from_utf8(yaml).unwrap();
        let mut lines: Vec<_> =
            yaml.lines().filter(|it| !it.starts_with('#')).map(str::to_owned).collect();
        lines.sort();
        lines
    };
    let expected = shown("first.profdata");
    assert!(expected.iter().any(|line| line.contains("MaxSize") && line.ends_with("1006")));

    dir.run("cp first.profdata next.profdata");
    for (container, version) in [(13, 2), (12, 4), (12, 2), (13, 4), (13, 3), (12, 3)] {
        dir.memprofd(&format!(
            "merge next.profdata -o next.profdata --container-version {container} --memprof-version {version}"
        ));
        let file = dir.read("next.profdata");
        let header = indexed::Reader::new(&file).unwrap().header().clone();
        assert_eq!((header.container as u8, header.version as u8), (container, version));
        assert_eq!(shown("next.profdata"), expected);
    }
    assert_eq!(dir.read("next.profdata"), dir.read("first.profdata"));

    dir.memprofd("merge first.profdata -o text.yaml");
    dir.run("llvm-profdata-22 merge text.yaml --memprof-full-schema -o back.profdata");
    assert_eq!(shown("back.profdata"), expected);
    let piped = dir.memprofd("merge first.profdata --format yaml -o -").stdout;
    assert_eq!(piped.as_bytes(), dir.read("text.yaml"));
}

#[test]
fn raw_versions_keep_their_histograms_where_they_can() {
    let dir = BuildDir::new();
    dir.run_instrumented(22, "touched.cc -mllvm -memprof-histogram", &["raw"]);
    let counters = |file: &str| -> Vec<Vec<u64>> {
        raw::read(&dir.read(file)).unwrap().contexts().map(|it| it.histogram.to_vec()).collect()
    };
    assert!(counters("raw").iter().flatten().any(|&count| count == 100));
    let expected = totals(&llvms_conversion(&dir, 22, "raw"), 1);

    for (version, release) in [(4, 19), (5, 22), (3, 19)] {
        let printed = dir.memprofd(&format!("merge raw --raw-version {version} -o out.memprofraw"));
        assert_eq!(dir.read("out.memprofraw")[8], version);
        assert_eq!(totals(&llvms_conversion(&dir, release, "out.memprofraw"), 1), expected);
        assert_eq!(counters("out.memprofraw") == counters("raw"), version > 3);
        assert_eq!(printed.stderr.contains("histograms are left out"), version == 3);
    }
}

/// A process that has some of 64 contexts, with its locations in an order of its own.
fn random_process(pid: u32, rng: &mut Rng) -> Snapshot {
    let mut snapshot =
        Snapshot { modules: vec![synthetic::module("/app", &[1])], ..synthetic::process(pid) };
    let mut lines = [2, 3, 4, 5];
    rng.shuffle(&mut lines);
    snapshot.locations =
        lines.map(|line| at(0, 0x1000 + u64::from(line), &[frame("f", line)])).into();
    for _ in 0..rng.usize(..30) {
        let stack: Vec<_> = (0..rng.usize(1..4)).map(|_| rng.u32(..4)).collect();
        let size = 1 << rng.u32(..30);
        let mut context = synthetic::context(&stack, rng.u64(1..9), size);
        synthetic::watch(&mut context.stats, size);
        snapshot.contexts.push(context);
    }
    snapshot
}

#[test]
fn merging_commutes_and_associates() {
    for seed in 0..10 {
        let (dir, rng) = (BuildDir::new(), &mut Rng::with_seed(seed));
        let (mut files, mut expected) = (Vec::new(), 0);
        for pid in 1..8 {
            let snapshot = random_process(pid, rng);
            expected += snapshot.contexts.iter().map(|it| it.stats.mib.total_size).sum::<u64>();
            let written = write_profile(&dir.path("out"), &snapshot, RawVersion::V4).unwrap();
            let file = if rng.u8(..3) == 0 { written.indexed } else { written.snapshot };
            files.push(file.display().to_string());
        }
        dir.memprofd(&format!("merge {} --full-schema -o whole", files.join(" ")));
        assert_eq!(bytes(&dir.indexed("whole")), expected, "seed {seed}");

        rng.shuffle(&mut files);
        dir.memprofd(&format!("merge {} --full-schema -o shuffled", files.join(" ")));
        assert_eq!(dir.read("shuffled"), dir.read("whole"), "seed {seed}");

        let (left, right) = files.split_at(rng.usize(1..files.len()));
        dir.memprofd(&format!("merge {} -o left.snapshot", left.join(" ")));
        dir.memprofd(&format!("merge {} -o right.profdata", right.join(" ")));
        dir.memprofd("merge right.profdata left.snapshot -o stepwise");
        assert_eq!(
            totals(&dir.indexed("stepwise"), 1),
            totals(&dir.indexed("whole"), 1),
            "seed {seed}"
        );
    }
}

#[test]
fn a_process_counts_once_however_it_is_given() {
    let dir = BuildDir::new();
    let mut later = synthetic::app(41);
    later.capture.duration_ns += 1;
    later.contexts[1] = synthetic::context(&[0, 1, 2], 20, 4096);
    let mut on_another_host = synthetic::app(41);
    on_another_host.process.boot_id = "other".into();
    write_profile(&dir.path("early"), &synthetic::app(41), RawVersion::V4).unwrap();
    dir.store("late.snapshot", &later);
    dir.store("other.snapshot", &on_another_host);
    dir.memprofd("merge early other.snapshot -o sum.snapshot");

    for (inputs, blocks) in [
        ("late.snapshot early late.snapshot", 20),
        ("early other.snapshot", 20),
        ("early/app-41-500-0/heap.profdata early", 10),
        ("sum.snapshot early", 20),
        ("sum.snapshot late.snapshot other.snapshot", 30),
        (".", 30),
    ] {
        dir.memprofd(&format!("merge {inputs} -o out.profdata"));
        assert_eq!(bytes(&dir.indexed("out.profdata")), blocks * 4096, "{inputs}");
    }
    let printed = dir.error_of("merge sum.snapshot late.snapshot -o out.profdata").stderr;
    assert_has(&printed, &["process 41 would count twice"]);
}

#[test]
fn two_builds_at_one_path_stay_apart_without_build_ids() {
    let dir = BuildDir::new();
    for (pid, function) in [(1, "old"), (2, "new")] {
        let snapshot = Snapshot {
            modules: vec![synthetic::module("/app", &[])],
            locations: vec![at(0, 0x1000, &[frame(function, 2)])],
            contexts: vec![synthetic::context(&[0], 1, 8)],
            ..synthetic::process(pid)
        };
        dir.store(&format!("hosts/{pid}.snapshot"), &snapshot);
    }
    dir.memprofd("merge hosts -o out");
    assert_eq!(dir.indexed("out").contexts().len(), 2);
}

/// Twenty callers of one `new`, each with a block that is too small to prove cold alone.
fn small_contexts(pid: u32) -> Snapshot {
    let mut snapshot =
        Snapshot { modules: vec![synthetic::module("/app", &[1])], ..synthetic::process(pid) };
    snapshot.locations =
        (0..=20).map(|line| at(0, 0x1000 + u64::from(line), &[frame("f", 2 + line)])).collect();
    for caller in 1..=20 {
        let mut context = synthetic::context(&[0, caller], 1, 300_000);
        synthetic::watch(&mut context.stats, 300_000);
        snapshot.contexts.push(context);
    }
    snapshot
}

#[test]
fn evidence_is_pooled_over_processes_and_over_folded_contexts() {
    let dir = BuildDir::new();
    let cold_after = |arguments: &str| {
        dir.memprofd(&format!("merge {arguments} -o out.profdata"));
        cold_bytes(&dir.indexed("out.profdata"))
    };
    (1..=10).for_each(|pid| dir.store(&format!("fleet/{pid}.snapshot"), &small_contexts(pid)));
    assert_eq!(cold_after("fleet/1.snapshot"), 0);
    assert_eq!(cold_after("fleet"), 60_000_000);
    assert_eq!(cold_after("fleet/1.snapshot --min-bytes 1MB"), 6_000_000);
    assert_eq!(cold_after("fleet/1.snapshot --max-depth 1"), 6_000_000);

    let mut with_a_brief_one = small_contexts(1);
    with_a_brief_one.contexts[7].stats.mib.total_lifetime = 5;
    dir.store("brief.snapshot", &with_a_brief_one);
    assert_eq!(cold_after("brief.snapshot --max-depth 1"), 0);
    assert_eq!(bytes(&dir.indexed("out.profdata")), 6_000_000);
}

#[test]
fn a_build_id_pools_each_hosts_evidence_of_that_build_once() {
    let dir = ProfileDir::of(&[]);
    let store = |folder: String, host: u32, runs: u32| {
        let mut sum = small_contexts(1);
        sum.process.boot_id = host.to_string();
        let run = |pid| {
            let mut recording = sum.recordings().remove(0);
            recording.image.pid = pid;
            recording
        };
        sum.origin.recordings = (0..runs).map(run).collect();
        dir.0.store(&format!("hosts/{folder}/merged.evidence"), &sum);
    };
    for host in 1..=10 {
        store(format!("{host}/builds/c0ffee"), host, 2);
        store(format!("{host}/builds/0123"), host + 100, 1);
        dir.0.store(&format!("hosts/{host}/profiles/app/heap.snapshot"), &small_contexts(host));
    }
    // An older copy of one host, and a host that has left out every user.
    store("yesterday/c0ffee".into(), 3, 1);
    std::fs::create_dir_all(dir.path("hosts/11/builds/c0ffee/users")).unwrap();
    std::fs::rename(dir.path("hosts/7"), dir.path("mounted")).unwrap();
    for (target, link) in [("mounted", "hosts/7"), ("hosts", "hosts/loop")] {
        std::os::unix::fs::symlink(dir.path(target), dir.path(link)).unwrap();
    }
    std::fs::write(dir.path("app.c"), "int main(void) {}").unwrap();
    dir.0.run("gcc app.c -o app -Wl,--build-id=0xc0ffee");

    for (arguments, all, cold) in [
        ("hosts --build-id c0ffee", 60_000_000, 60_000_000),
        ("hosts hosts/1/builds --build-id app", 60_000_000, 60_000_000),
        ("hosts/1/builds/c0ffee --build-id C0FFEE", 6_000_000, 0),
    ] {
        dir.text(&format!("merge {arguments} -o out.profdata"));
        let merged = dir.0.indexed("out.profdata");
        assert_eq!((bytes(&merged), cold_bytes(&merged)), (all, cold), "{arguments}");
    }
    let log = dir.run("merge hosts --build-id app -o out").stderr;
    assert_has(
        &String::from_utf8(log).unwrap(),
        &["11/builds/c0ffee\" is left out", "profiles 10,"],
    );
    assert_has(&dir.error_of("merge hosts --build-id c0ff -o out"), &["no host has", "c0ff;"]);
}

#[test]
fn clang_keeps_a_folded_context_apart_from_a_cold_one_that_begins_like_it() {
    let dir = BuildDir::new();
    dir.run("clang++-22 -O2 -g app.cc library.cc -o app");
    let mut snapshot = dir.profile();
    let cold = snapshot.contexts.iter_mut().find(|it| it.stats.mib.total_size == 1001).unwrap();
    cold.stats = synthetic::blocks(1, 1 << 30);
    synthetic::watch(&mut cold.stats, 1 << 30);
    dir.store("app.snapshot", &snapshot);

    let printed = dir.memprofd("merge app.snapshot --min-bytes 1M -o folded.profdata").stderr;

    assert_has(&printed, &["contexts that were folded: 6, into 6"]);
    for release in RELEASES {
        assert_eq!(dir.clang_matches(release, "folded.profdata", "app.cc").len(), 6);
        let code = dir.run(&format!(
            "clang++-{release} -O2 -g -fmemory-profile-use=folded.profdata -S -emit-llvm app.cc -o -"
        ));
        // A context of each class in the metadata of `make`, and not one attribute for all.
        let code = String::from_utf8(code.stdout).unwrap();
        assert_has(&code, &[", !\"cold\"", ", !\"notcold\""]);
        assert!(!code.contains("\"memprof\"=\"cold\""));
    }
    assert_has(&dir.memprofd("verify folded.profdata").stdout, &["ok: "]);
}

#[test]
fn a_refusal_names_its_cause_and_keeps_the_earlier_output() {
    let dir = BuildDir::new();
    dir.store("app.snapshot", &synthetic::app(41));
    dir.memprofd("merge app.snapshot -o out");
    let good = dir.read("out");
    dir.write("cut.profdata", &good[..good.len() - 9]);
    let format =
        Format { schema: Schema::of(&[Field::AllocCount, Field::TotalSize]), ..Format::default() };
    let mut thin = Vec::new();
    indexed::write(&dir.indexed("out"), &format, &mut thin).unwrap();
    dir.write("thin.profdata", &thin);

    for (arguments, cause) in [
        ("app.snapshot cut.profdata", "cannot read cut.profdata: at byte"),
        ("thin.profdata", "its schema lacks TotalLifetime"),
        ("out --format raw", "an indexed file no longer has"),
        ("app.snapshot --format snapshot --max-depth 2", "need --format profdata or yaml"),
        ("app.snapshot --raw-version 5", "needs --format raw"),
    ] {
        assert_has(&dir.error_of(&format!("merge {arguments} -o out")).stderr, &[cause]);
        assert_eq!(dir.read("out"), good);
    }
    assert_has(&dir.error_of("merge out -o absent/out").stderr, &["cannot write \"absent/out\""]);
}

#[test]
fn a_merge_keeps_leak_suspects_and_adds_up_no_resident_bytes() {
    let [mut fast, mut slow, mut level] = [41, 42, 43].map(synthetic::service);
    (fast.capture.resident_bytes, slow.capture.resident_bytes) = (1 << 30, 1 << 30);
    slow.capture.history_step_ns *= 2;
    level.contexts[1].stats.history.fill(10 << 20);
    let dir = ProfileDir::of(&[("two/a", &fast), ("two/b", &slow), ("level", &level)]);
    let rates = |path: &str| {
        let report = dir.json(&format!("report {path}"));
        let contexts = report["processes"][0]["contexts"].as_array().unwrap().iter();
        Vec::from_iter(contexts.filter_map(|it| it["growth"]["bytes_per_second"].as_f64()))
    };
    let sum = rates("two/a.snapshot")[0] + rates("two/b.snapshot")[0];
    dir.text("merge two -o two.snapshot");
    dir.text("merge two.snapshot level.snapshot -o all.snapshot");
    assert_eq!([rates("two.snapshot"), rates("all.snapshot")], [[sum], [sum]]);
    assert!(dir.json("report two.snapshot")["processes"][0]["resident_bytes"].is_null());
}

#[test]
fn a_link_to_a_deleted_file_is_written_through_and_not_replaced() {
    let dir = ProfileDir::of(&[("one", &synthetic::app(1))]);
    std::os::unix::fs::symlink("/proc/self/fd/1", dir.path("stdout")).unwrap();
    let deleted = tempfile::tempfile().unwrap();
    let status =
        dir.command("merge one.snapshot -o stdout").stdout(deleted.try_clone().unwrap()).status();
    assert!(status.unwrap().success() && dir.path("stdout").is_symlink());
    assert!(deleted.metadata().unwrap().len() > 0);
}
