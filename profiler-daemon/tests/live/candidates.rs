//! Leak candidates in processes that are probed in windows.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal;
use profiler_profile::snapshot::Snapshot;

use crate::support::{Daemon, Lab, Process, Profile, memprofd, poll_every, run, until};

const METRIC: &str = "memprofd_leak_candidate_bytes_per_second";

fn start_leak(program: &Path, preload: &str) -> Process {
    Process::start(Command::new(program).arg("leak").env("LD_PRELOAD", preload))
}

/// Each candidate's site, rank and survivors.
fn candidates(profile: &Profile) -> Vec<(&str, u64, u64)> {
    let all = profile.contexts.iter().filter_map(|context| {
        let it = context.leak_candidate.as_ref()?;
        Some((context.site().unwrap_or("?"), it["rank"].as_u64()?, it["survivors"].as_u64()?))
    });
    all.collect()
}

#[test]
fn only_the_leak_is_a_candidate_under_each_allocator_and_none_without_it() {
    let lab = Lab::new();
    let (program, with_musl) = (lab.build("gcc", "busy_leak.c"), lab.path("musl"));
    run(&mut crate::fixtures::compile("musl-gcc", "busy_leak.c", &with_musl));
    let preloads = ["", "libjemalloc.so.2", "libtcmalloc_minimal.so.4", "libmimalloc.so.2"];
    let mut leaks = Vec::from(preloads.map(|it| start_leak(&program, it)));
    leaks.push(start_leak(&with_musl, ""));
    let level = Process::start(&mut Command::new(&program));
    // Six busy processes would wait for the default budget of a small host.
    let daemon = Daemon::start(&lab, &["--host-budget", "20%"]);

    for leak in &leaks {
        daemon.await_entry(leak.pid(), |it| it["windows"].as_u64() > Some(1));
        let profile = poll_every(Duration::from_secs(1), || {
            Some(daemon.snapshot(leak.pid())).filter(|it| !candidates(it).is_empty())
        });
        assert!(matches!(candidates(&profile)[..], [("site_item", 1, 5..)]), "{profile:#?}");
        assert_eq!(profile.mode, "windows");
        assert!(profile.contexts.iter().all(|it| it.growth.is_none()));
    }
    assert!(daemon.metric(&[METRIC, "site=\"site_item"]) > Some(0.0));

    let profile = daemon.snapshot(level.pid());
    assert!(profile.mode == "windows" && profile.context_of("site_cache").censored_count > 0);
    assert_eq!(candidates(&profile), []);
}

#[test]
fn a_candidate_replays_from_the_saved_events_and_placed_blocks_are_never_read() {
    let lab = Lab::new();
    let (program, with_allocator) = (lab.build("gcc", "busy_leak.c"), lab.path("own-allocator"));
    // An allocator in the executable is probed in windows, although the shim is there.
    let mut compile = crate::fixtures::compile("gcc", "busy_leak.c", &with_allocator);
    run(compile.args(["-l:libjemalloc_pic.a", "-lm"]));
    let (leak, watched) =
        (start_leak(&program, ""), start_leak(&with_allocator, &lab.shim_with_pages()));
    let folder = lab.path("events");
    fs::create_dir(&folder).unwrap();
    let mut attach = memprofd();
    attach.args(["attach", "--budget", "1%", "-o"]).arg(lab.output_dir());
    attach.args([&leak, &watched].map(|it| it.pid().to_string()));
    let mut attach = Process::start(attach.env("MEMPROFD_SAVE_EVENTS", &folder));
    attach.await_stderr("memprofd: attached");
    // No profile is written before the end, so the leak's own size tells when it is old enough.
    let pages = || {
        let statm = fs::read_to_string(format!("/proc/{}/statm", leak.pid())).unwrap();
        statm.split(' ').nth(1).unwrap().parse::<u64>().unwrap()
    };
    let before = pages();
    until(|| (pages() > before + (14 << 20) / 4096).then_some(()));
    attach.signal(Signal::SIGINT);
    let summary = attach.finish().succeeded().stderr;
    let next_step = format!("memprofd attach {} --insert", leak.pid());
    assert!(summary.contains("leak candidate, ") && summary.contains(&next_step), "{summary}");

    let events = |it: &Process| fs::read(folder.join(format!("{}-0.events", it.pid()))).unwrap();
    let has_readings = |it| events(it).windows(13).any(|it| it == b"{\"BlocksRead\"");
    assert_eq!([&leak, &watched].map(has_readings), [true, false]);
    assert!(lab.profiles().iter().all(|it| it.source == "allocator" && it.windows > 2));

    let folders = fs::read_dir(lab.output_dir()).unwrap().flatten();
    let mut all = folders.map(|it| Snapshot::read(&it.path().join("heap.snapshot")).unwrap());
    let mut written = all.find(|it| it.process.pid == leak.pid()).unwrap();
    written.locations.iter_mut().for_each(|it| (it.frames, it.flow) = Default::default());
    assert_eq!(profiler_capture::replay(&events(&leak)[..]).unwrap(), [written]);
}
