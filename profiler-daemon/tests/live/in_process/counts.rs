//! Every call counts once, with any allocator that the shim can reach.

use std::process::Command;

use super::{assert_true, command, record, unruly};
use crate::fixtures;
use crate::support::{Lab, Ledger, Recording, run};

fn check(compiler: &str, source: &str, flags: &[&str], arguments: &[&str]) -> Recording {
    let lab = Lab::new();
    let recording =
        record(&lab, Command::new(lab.build_with(compiler, source, flags)).args(arguments));
    assert_true(&recording);
    recording.profile.assert_sites_are_leaves();
    recording
}

#[test]
fn the_c_library_is_counted_from_the_first_constructor_to_the_last_destructor() {
    for source in ["functions.c", "nested.c", "outside_main.c", "confined.c"] {
        let Recording { run, profile } = check("gcc", source, &[], &[]);
        assert_eq!(
            profile.alloc_count(),
            Ledger::printed_in(&run.stdout).alloc_count(),
            "{source}"
        );
        assert_eq!((profile.unknown_frees, profile.failed_allocations), (0, 0), "{source}");
    }
    let Recording { run, profile } = check("gcc", "failures.c", &[], &[]);
    assert_eq!(profile.failed_allocations, fixtures::figure::<u64>(&run.stdout, "failed").unwrap());
    check("musl-gcc", "family.c", &[], &[]);
}

#[test]
fn other_allocators_and_the_operators_are_counted_once() {
    check("g++", "operators.cc", &[], &[]);
    check("g++", "empty_new.cc", &[], &[]);
    check("gcc", "family.c", &["-DMALLOCX", "-ljemalloc"], &[]);
    check("g++", "operators.cc", &["-ljemalloc"], &[]);
    check("gcc", "family.c", &["-DPREFIX=tc_", "-ltcmalloc_minimal"], &[]);
    check("g++", "operators.cc", &["-ltcmalloc_minimal"], &[]);
    check("gcc", "family.c", &["-DPREFIX=mi_", "-lmimalloc"], &[]);
    check("g++", "operators.cc", &["-DNEW_CANNOT_THROW", "-lmimalloc"], &[]);
}

#[test]
fn the_programs_own_mappings_are_counted_and_the_allocators_are_not() {
    for flags in [&[][..], &["-ljemalloc"], &["-ltcmalloc_minimal"]] {
        let profile = check("gcc", "mappings.c", flags, &[]).profile;
        assert_eq!(profile.mapped_bytes, Some((3 + 500 + 82 + 5) * 4096), "{flags:?}");
    }
}

#[test]
fn calls_that_never_return_leave_the_later_ones_counted() {
    for way in ["longjmp", "cancel", "handler", "fibers"] {
        check("gcc", "escapes.c", &[], &[way]);
    }
}

#[test]
fn threads_that_trade_addresses_keep_their_order_through_a_small_ring() {
    let lab = Lab::new();
    let program = Command::new(lab.build("gcc", "threads.c"));
    assert_true(&lab.run_recording(&mut command(&lab, &["--ring-size", "64KiB"], &program)));
    let lab = Lab::new();
    let recording = record(&lab, &unruly(&lab, "crowd"));
    assert_true(&recording);
    assert_eq!(recording.profile.cut_stacks, 0);
}

#[test]
fn each_child_and_each_program_has_a_profile_of_its_own() {
    for (way, profiles) in [("fork", 2), ("spawn", 1), ("exec", 2)] {
        let lab = Lab::new();
        let mut program = Command::new(lab.build("gcc", "lives.c"));
        program.arg(way);
        let [in_process, probed] =
            [&["--in-process", "--shim-dir", lab.dir().to_str().unwrap()][..], &[]].map(
                |options| {
                    run(&mut lab.record_command(options, &program));
                    let all = lab.profiles_by_start();
                    all.iter().for_each(|it| it.assert_exact());
                    std::fs::remove_dir_all(lab.output_dir()).unwrap();
                    Vec::from_iter(
                        all.iter()
                            .map(|it| (it.exec_count, it.ending.clone(), Ledger::measured_in(it))),
                    )
                },
            );
        assert_eq!((in_process.len(), &in_process), (profiles, &probed), "{way}");
    }
}

#[test]
fn an_allocator_that_is_loaded_later_takes_exact_away() {
    for load in [
        r#"dlopen("libmimalloc.so.2", RTLD_NOW)"#,
        r#"dlmopen(LM_ID_NEWLM, "libm.so.6", RTLD_NOW)"#,
    ] {
        let lab = Lab::new();
        let program = lab.build_with("gcc", "loads.c", &[&format!("-DLOAD={load}")]);
        let profile = record(&lab, &Command::new(program)).profile;
        assert_eq!((profile.safeguards(), profile.exact), (vec!["bypasses_shim"], false), "{load}");
    }
}

#[test]
fn a_program_may_be_run_by_its_loader_or_within_small_limits() {
    let lab = Lab::new();
    let program = lab.build("gcc", "functions.c");
    assert_true(&record(&lab, Command::new("/lib64/ld-linux-x86-64.so.2").arg(&program)));
    let lab = Lab::new();
    let program = lab.build("gcc", "pairs.c");
    let mut limited = Command::new("prlimit");
    // The program needs 2.5 MB. Some tests of libstdc++ leave no more room than this does.
    run(&mut command(&lab, &[], limited.arg("--as=6200000").arg(&program).arg("100000")));
    let profile = lab.profiles().into_iter().find(|it| it.exe == program).unwrap();
    profile.assert_exact();
    assert!(profile.contexts.iter().any(|it| it.alloc_count == 100_000), "{profile:#?}");
}

#[test]
fn ticks_find_the_accesses_and_none_in_the_shim() {
    let lab = Lab::new();
    let mut program = Command::new(lab.build("gcc", "pairs.c"));
    let profile = record(&lab, program.arg("3000000")).profile;
    let pairs = profile.contexts.iter().find(|it| it.alloc_count == 3_000_000).unwrap();
    // Nearly all of its time is in the shim, whose registers hold the block's address.
    assert!(pairs.evidence.as_ref().unwrap().ticks < profile.ticks["seen"] / 3, "{profile:#?}");

    let lab = Lab::new();
    let profile = record(&lab, &fixtures::Workload::sqlite3().command()).profile;
    assert!(profile.contexts.iter().any(|it| it.accesses > Some(0)), "{:?}", profile.ticks);
}

#[test]
fn samples_come_through_the_ring_too() {
    let lab = Lab::new();
    let program = Command::new(lab.build("gcc", "early_heap.c"));
    let Recording { run, profile } =
        lab.run_recording(&mut command(&lab, &["--sample", "100KiB"], &program));
    assert_eq!(
        (&*profile.source, &*profile.basis, profile.sample_bytes),
        ("shim", "estimate", 128 << 10)
    );
    let (truth, measured) = (Ledger::printed_in(&run.stdout), Ledger::measured_in(&profile));
    for site in ["site_small", "site_large", "site_grown"] {
        let ratio = measured.of(site).live_bytes as f64 / truth.of(site).live_bytes as f64;
        assert!((ratio - 1.0).abs() < 0.25, "{site}: {ratio}");
    }
    assert_eq!(measured.of("site_passing").live_bytes, 0);
    profile.assert_sites_are_leaves();
}
