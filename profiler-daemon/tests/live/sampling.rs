//! The shim, and the USDT probes of other programs.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use crate::support::{
    Context, Daemon, Lab, Ledger, Process, Profile, Service, memprofd, run, until,
};

const ALLOCATORS: [&str; 3] = ["", "libjemalloc.so.2", "libtcmalloc_minimal.so.4"];

#[test]
fn a_programs_own_usdt_probes_are_preferred_unless_it_is_to_be_exact() {
    for (compiler, flags, options, source) in [
        ("gcc", &[][..], &[][..], "usdt"),
        ("gcc", &["-O0", "-no-pie"], &["--links", "perf"], "usdt"),
        ("clang-22", &["-fuse-ld=lld"], &[], "usdt"),
        ("clang-22", &["-static"], &["--links", "multi"], "usdt"),
        ("gcc", &[], &["--exact"], "allocator"),
        ("gcc", &["-DDATADOG"], &[], "usdt"),
        ("gcc", &["-DDATADOG", "-DNO_FREE"], &[], "allocator"),
    ] {
        let lab = Lab::new();
        let recording =
            lab.record_with(options, &Command::new(lab.build_with(compiler, "markers.c", flags)));
        let profile = recording.profile;
        assert_eq!(Ledger::measured_in(&profile), Ledger::printed_in(&recording.run.stdout));
        assert_eq!((&*profile.source, profile.exact), (source, source == "allocator"));
        profile.assert_sites_are_leaves();
    }
}

#[test]
fn usdt_probes_without_a_free_are_the_last_resort_and_show_no_live_block() {
    let lab = Lab::new();
    let flags = ["-DDATADOG", "-DNO_FREE", "-static", "-s"];
    let recording = lab.record(&lab.build_with("gcc", "markers.c", &flags));
    let (profile, truth) = (recording.profile, Ledger::printed_in(&recording.run.stdout));
    assert_eq!((&*profile.source, &*profile.basis, profile.live_bytes), ("usdt", "lower_bound", 0));
    assert_eq!(profile.alloc_count(), truth.alloc_count());
    assert!(profile.contexts.iter().all(|it| it.censored_count == it.alloc_count));
    assert_eq!(profile.losses["unreported_frees"], profile.lost_events);
}

#[test]
fn usdt_probes_at_long_nops_are_read_or_give_way_to_the_allocator() {
    for bytes in ["-DNOP_BYTES=5", "-DNOP_BYTES=10"] {
        let lab = Lab::new();
        let recording = lab.record(&lab.build_with("gcc", "markers.c", &[bytes]));
        let profile = recording.profile;
        assert_eq!(Ledger::measured_in(&profile), Ledger::printed_in(&recording.run.stdout));
        // The kernel decides which of the two sources is used.
        let expected: &[&str] = if profile.source == "usdt" { &[] } else { &["unsafe_markers"] };
        assert_eq!(profile.safeguards(), expected);
    }
}

#[test]
fn usdt_probes_whose_semaphores_an_exec_would_upset_give_way_to_the_allocator() {
    for (layout, source) in
        [("noseparate-code", "allocator"), ("separate-loadable-segments", "usdt")]
    {
        let lab = Lab::new();
        let flags =
            ["-fuse-ld=lld", "-Wl,--undefined=execv", &format!("-Wl,-z,{layout}"), "-static"];
        let recording = lab.record(&lab.build_with("clang-22", "markers.c", &flags));
        let profile = recording.profile;
        assert_eq!(Ledger::measured_in(&profile), Ledger::printed_in(&recording.run.stdout));
        assert_eq!((&*profile.source, profile.safeguards().is_empty()), (source, source == "usdt"));
    }
}

#[test]
fn the_shim_changes_nothing_that_a_program_can_see_and_keeps_its_preload() {
    for allocator in ALLOCATORS {
        let lab = Lab::new();
        let mut target = Command::new(lab.build("g++", "manners.cc"));
        let alone = run(target.env("LD_PRELOAD", allocator)).stdout;
        assert_eq!(run(&mut lab.sample_command("4KiB", &target)).stdout, alone);
        assert_eq!(
            run(target.env("LD_PRELOAD", format!("{} {allocator}", lab.shim()))).stdout,
            alone
        );

        let profile = lab.profiles().remove(0);
        assert_eq!(
            (&*profile.source, profile.sample_bytes, profile.lost_events),
            ("shim", 4096, 0)
        );
        assert_eq!(profile.context_of("site_after_throw").live_bytes, 50 << 20);
        profile.assert_sites_are_leaves();
    }
}

/// Returns, for each estimate of each site, whether it is within its stated error.
fn judge(profile: &Profile, truth: &Ledger) -> Vec<bool> {
    let sites = profile.contexts.iter().filter_map(|it| Some((it, truth.of(it.site()?))));
    let verdicts = sites.flat_map(|(context, truth)| {
        let error = context.error.as_ref().unwrap();
        [
            context.alloc_bytes.abs_diff(truth.alloc_bytes) <= error.alloc_bytes,
            context.live_bytes.abs_diff(truth.live_bytes) <= error.live_bytes.unwrap(),
            context.alloc_count.abs_diff(truth.alloc_count) <= error.alloc_count,
        ]
    });
    verdicts.collect()
}

#[test]
fn estimates_are_within_their_errors_on_every_allocator() {
    let mut verdicts = Vec::new();
    for (seed, allocator) in ALLOCATORS.into_iter().chain(["libmimalloc.so.2"]).enumerate() {
        let lab = Lab::new();
        let mut target = Command::new(lab.build("g++", "mixed.cc"));
        target.arg(seed.to_string()).env("LD_PRELOAD", allocator);
        let recording = lab.run_recording(&mut lab.sample_command("16KiB", &target));
        let (profile, truth) = (recording.profile, Ledger::printed_in(&recording.run.stdout));
        assert_eq!((&*profile.basis, &*profile.mode), ("estimate", "sampled"));
        profile.assert_sites_are_leaves();
        // The tolerance is six standard deviations. Counting calls twice would be far outside it.
        for site in ["site_tiny", "site_array", "site_zeroed", "site_grown", "site_huge"] {
            let ratio =
                profile.context_of(site).alloc_bytes as f64 / truth.of(site).alloc_bytes as f64;
            assert!((ratio - 1.0).abs() < 0.12, "{site} on {allocator:?}: {ratio}");
        }
        assert_eq!(profile.context_of("site_array").live_bytes, 0, "a free was missed");
        verdicts.extend(judge(&profile, &truth));
    }
    assert!(verdicts.iter().filter(|&&is_within| !is_within).count() < verdicts.len() / 5);
}

#[test]
fn the_shim_serves_musl_and_cxx_that_a_c_program_loads() {
    let lab = Lab::new();
    let recording = lab.run_recording(
        &mut lab.sample_command("64", &Command::new(lab.build("musl-gcc", "family.c"))),
    );
    assert_eq!((&*recording.profile.source, &*recording.profile.basis), ("shim", "estimate"));
    assert!(recording.profile.context_of("site_aligned").alloc_bytes > 27_000_000);
    // The program has neither frame pointers nor an index of its `.eh_frame`.
    for site in ["site_malloc", "site_calloc", "site_aligned"] {
        let is_of_site = |it: &&Context| it.frames[0].function.as_deref() == Some(site);
        let contexts = recording.profile.contexts.iter().filter(is_of_site);
        let callers = contexts.map(|it| it.frames.get(1).and_then(|it| it.function.as_deref()));
        assert_eq!(BTreeSet::from_iter(callers), [Some("main")].into(), "{site}");
    }

    let lab = Lab::new();
    let library = lab.build_with("g++", "operators.cc", &["-shared", "-fPIC"]);
    let mut python = Command::new("/usr/bin/python3");
    python.args(["-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1]).main()"]).arg(library);
    let profile = lab.run_recording(&mut lab.sample_command("64", &python)).profile;
    assert!(profile.context_of("site_new_array_aligned").alloc_bytes > 400_000);
    assert_eq!(profile.basis, "estimate");
}

#[test]
fn what_the_shim_cannot_serve_is_sampled_in_bpf_and_says_so() {
    for flags in [&["-static"][..], &["-l:libjemalloc_pic.a", "-lm"]] {
        let lab = Lab::new();
        let program = Command::new(lab.build_with("gcc", "family.c", flags));
        let recording = lab.run_recording(&mut lab.sample_command("1KiB", &program));
        assert!(recording.run.stderr.contains("sampled in BPF"), "{}", recording.run);
        assert_eq!(
            (&*recording.profile.source, &*recording.profile.mode),
            ("allocator", "sampled")
        );
        assert!(recording.profile.context_of("site_aligned").alloc_bytes > 27_000_000);
    }
}

#[test]
fn the_governor_widens_the_interval_and_an_exact_attach_bypasses_the_shim() {
    let lab = Lab::new();
    let daemon = Daemon::start(&lab, &["--sample", "1KiB"]);
    let program = lab.build("gcc", "service.c");
    let mut service = Service::start_with(Command::new(program).env("LD_PRELOAD", lab.shim()));
    assert_eq!(daemon.await_state(service.pid(), "probed")["source"], "shim");
    service.0.send("h");
    until(|| (daemon.snapshot(service.pid()).sample_bytes > 1 << 20).then_some(()));
    service.obey('\n');

    let attach = lab.attach(&service.0, &["--runtime-dir", daemon.runtime_dir.to_str().unwrap()]);
    service.keep_blocks();
    attach.signal(nix::sys::signal::Signal::SIGINT);
    attach.finish().succeeded();
    let profile = lab.profile();
    profile.assert_exact();
    assert_eq!(profile.context_of("site_kept").live_count, 100);
}

#[test]
fn a_drop_in_is_printed_for_a_service_and_for_nothing_else() {
    let lab = Lab::new();
    let printed = run(memprofd().args(["shim", "shop", "--shim-dir"]).arg(lab.dir())).stdout;
    assert!(printed.contains("/etc/systemd/system/shop.service.d/"), "{printed}");
    assert_eq!(fs::read_dir(lab.dir()).unwrap().count(), 0);
    assert!(printed.ends_with(&format!("[Service]\nEnvironment=\"LD_PRELOAD={}\"\n", lab.shim())));
    let refused = Process::start(memprofd().args(["shim", "../shop"])).finish();
    assert!(!refused.status.success(), "{refused}");
}
