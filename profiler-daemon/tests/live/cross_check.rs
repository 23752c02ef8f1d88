//! An allocator without probes takes "exact" away, and ordinary programs keep it.

use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::support::{Daemon, Lab, Process, Profile, Recording, run};

const ADVICE: &str = "name its functions with --allocator";

#[track_caller]
fn assert_grew_uncounted(profile: &Profile) {
    assert_eq!(
        (&*profile.basis, profile.losses["uncounted_growth"], profile.lost_events),
        ("lower_bound", 1, 1)
    );
}

fn waiting(program: &Path, way: &str) -> Process {
    let mut target = Process::start(Command::new(program).args([way, "wait"]));
    target.await_stdout("ready");
    target
}

fn grow(target: &mut Process) {
    target.send("\n");
    target.await_stdout("done");
}

#[test]
fn frees_of_blocks_that_nothing_allocated_are_a_loss_until_the_function_is_named() {
    let lab = Lab::new();
    let target = Command::new(lab.build("gcc", "unlisted_function.c"));
    let Recording { run, profile } = lab.record_with(&[], &target);
    assert_eq!((profile.exact, profile.losses["unseen_allocations"]), (false, 50));
    assert!(run.stderr.contains(ADVICE), "{run}");
    Lab::new().record_with(&["--allocator", "quick_alloc:size=0"], &target).assert_true_to_ledger();
}

#[test]
fn record_sees_a_short_run_grow_by_brk_or_by_raw_mappings() {
    let built = Lab::new();
    let program = built.build("gcc", "growth.c");
    for way in ["by_brk", "by_system_call"] {
        let Recording { run, profile } =
            Lab::new().record_with(&[], Command::new(&program).arg(way));
        assert_grew_uncounted(&profile);
        assert!(run.stderr.contains(ADVICE), "{run}");
    }
}

#[test]
fn growth_by_mmap_is_counted_and_the_report_says_that_the_heap_leaves_it_out() {
    let lab = Lab::new();
    let Recording { run, profile } =
        lab.record_with(&[], Command::new(lab.build("gcc", "growth.c")).arg("by_mmap"));
    profile.assert_exact();
    assert_eq!(profile.mapped_bytes, Some(64 << 20));
    assert!(
        run.stderr.contains("the heap leaves out 64.0 MiB") && run.stderr.contains(ADVICE),
        "{run}"
    );
}

#[test]
fn attach_tells_new_memory_from_earlier_memory_that_is_touched() {
    let built = Lab::new();
    let program = built.build("gcc", "growth.c");
    for way in ["by_system_call", "in_early_block"] {
        let (lab, mut target) = (Lab::new(), waiting(&program, way));
        let attach = lab.attach(&target, &[]);
        grow(&mut target);
        attach.signal(Signal::SIGINT);
        attach.finish().succeeded();
        if way == "by_system_call" {
            assert_grew_uncounted(&lab.profile())
        } else {
            lab.profile().assert_exact()
        }
    }
}

#[test]
fn the_daemon_counts_a_growing_process_once() {
    let lab = Lab::new();
    let mut target = waiting(&lab.build("gcc", "growth.c"), "by_brk");
    let daemon = Daemon::start(&lab, &[]);
    daemon.await_state(target.pid(), "probed");
    daemon.snapshot(target.pid()).assert_exact();
    grow(&mut target);
    assert_grew_uncounted(&daemon.snapshot(target.pid()));
    let counted =
        || daemon.metric(&["lost_events_total", "uncounted_growth"]).filter(|&it| it > 0.0);
    assert_eq!(crate::support::until(counted), 1.0);
    daemon.stop();
}

#[test]
fn ordinary_growth_raises_no_alarm() {
    let everything = ["in_private_file", "in_stacks", "in_fragments", "in_parent"];
    let of_the_allocator = ["in_stacks", "in_fragments"];
    for (compiler, flag, ways) in [
        ("gcc", "-lc", &everything[..]),
        ("gcc", "-DBSS_BYTES=TOTAL", &["in_bss"]),
        ("gcc", "-static", &["in_stacks"]),
        ("musl-gcc", "-lc", &["in_stacks"]),
        ("gcc", "-ljemalloc", &of_the_allocator),
        ("gcc", "-lmimalloc", &of_the_allocator),
        ("gcc", "-ltcmalloc_minimal", &of_the_allocator),
    ] {
        let built = Lab::new();
        let program = built.build_with(compiler, "growth.c", &[flag]);
        for way in ways {
            let lab = Lab::new();
            run(&mut lab.record_command(&[], Command::new(&program).arg(way)));
            println!("{compiler} {flag}: {way}");
            lab.profiles().iter().for_each(Profile::assert_exact);
        }
    }
}
