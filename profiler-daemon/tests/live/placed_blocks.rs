//! A block with pages of its own behaves as any other, and is placed only where that is safe.

use std::process::Command;

use crate::fixtures::{self, current_allocators, figure};
use crate::support::{Daemon, Lab, Process, memprofd, run, until};

/// Gives the command that runs `placed.cc`. The plugin has a C++ runtime of its own.
fn placed(lab: &Lab) -> Command {
    let (plugin, flags) =
        (lab.path("plugin.so"), ["-DPLUGIN", "-shared", "-fPIC", "-static-libstdc++"]);
    run(fixtures::compile("g++", "placed.cc", &plugin).args(flags).arg("-Wl,--exclude-libs,ALL"));
    let mut command = Command::new(lab.build("g++", "placed.cc"));
    command.arg(plugin);
    command
}

#[test]
fn it_can_be_freed_resized_and_measured_with_every_allocator() {
    let lab = Lab::new();
    let (mut command, shim) = (placed(&lab), lab.shim_with_pages());
    let debians = ["libjemalloc.so.2", "libtcmalloc_minimal.so.4", "libmimalloc.so.2"];
    // The current mimalloc is built without `malloc`.
    let current = ["libjemalloc.so", "libtcmalloc_minimal.so"];
    let current = current.map(|it| current_allocators(&format!("lib/{it}")));
    for allocator in debians.map(String::from).into_iter().chain(current) {
        let output = run(command.env("LD_PRELOAD", format!("{shim}:{allocator}"))).stdout;
        assert!(figure::<u64>(&output, "placed").unwrap() >= 30, "{allocator}: {output}");
    }
    let output = run(command.env("LD_PRELOAD", &shim).env("DEEPBIND", "1")).stdout;
    let [placed, passing, mappings] =
        ["placed", "passing", "mappings"].map(|it| figure::<u64>(&output, it).unwrap());
    // Some 14,000 of the passing blocks are sampled, and 6,000 of the last ones.
    assert!(placed >= 30 && passing < 50 && (200..1000).contains(&mappings), "{output}");
}

#[test]
fn an_allocator_that_checks_its_heap_gets_no_placed_block() {
    let lab = Lab::new();
    let preloads = format!("{}:libtcmalloc_minimal_debug.so.4", lab.shim_with_pages());
    let mut target =
        Process::start(Command::new(lab.build("gcc", "pages.c")).env("LD_PRELOAD", preloads));
    target.await_stdout("ready");
    let daemon = Daemon::start(&lab, &[]);
    daemon.await_state(target.pid(), "probed");
    let profile = until(|| Some(daemon.snapshot(target.pid())).filter(|it| it.pages.is_some()));
    assert_eq!(
        (profile.safeguards(), profile.pages.as_ref().unwrap()["blocks"]),
        (vec!["pages_allocator"], 0)
    );
}

#[test]
fn an_inherited_filter_stops_it_unless_it_is_said_to_allow_madvise() {
    let lab = Lab::new();
    let (launcher, program, shim) =
        (lab.build("gcc", "filtered_exec.c"), placed(&lab), lab.shim_with_pages());
    let placed_under = |command: Command| {
        figure::<u64>(&run(&mut fixtures::wrap(command, &program)).stdout, "placed").unwrap()
    };
    let preloading = |settings: &[&str]| {
        let mut command = Command::new(&launcher);
        command.arg("env").arg(format!("LD_PRELOAD={shim}")).args(settings);
        command
    };
    assert_eq!(placed_under(preloading(&[])), 0);
    let mut allowed = preloading(&["MEMPROFD_ALLOWS_MADVISE=1"]);
    allowed.env("ALLOW", "1");
    assert!(placed_under(allowed) > 0);
    // The permission is not for a filter that comes later.
    let mut later = Command::new(&launcher);
    later.env("LD_PRELOAD", &shim).env("MEMPROFD_ALLOWS_MADVISE", "1");
    assert_eq!(placed_under(later), 0);
}

#[test]
fn record_refuses_without_samples_or_privilege() {
    let lab = Lab::new();
    let refusal = |mut command: Command, options: &[&str]| {
        let run =
            Process::start(command.args(["record", "--watch-pages"]).args(options).arg("true"))
                .finish();
        assert!(!run.status.success());
        run.stderr
    };
    assert!(refusal(memprofd(), &[]).contains("--sample"));
    assert!(refusal(lab.memprofd_as_nobody(), &["--sample", "64KiB"]).contains("CAP_SYS_NICE"));
}
