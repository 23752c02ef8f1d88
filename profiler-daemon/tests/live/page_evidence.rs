//! The accessed bits of placed blocks tell cold contexts from the others, and never call a used one cold.

use std::path::Path;
use std::process::Command;

use nix::sys::signal::{Signal, kill};

use crate::stopped::holder_of;
use crate::support::{Context, Daemon, Lab, Process, Profile, memprofd, run, until};

const RULE: [&str; 2] = ["--cold-lifetime", "4s"];
const COLD: [&str; 2] = ["site_archive", "site_large"];
/// A late reader sees only the one table that was not freed at once.
const USED: [&str; 5] =
    ["site_warm", "site_partly_busy", "site_sent", "site_table", "site_passing"];

fn start(lab: &Lab, program: &Path, arguments: &[&str]) -> Process {
    let mut command = Command::new(program);
    let mut target =
        Process::start(command.args(arguments).env("LD_PRELOAD", lab.shim_with_pages()));
    target.await_stdout("ready");
    target
}

fn has_class(profile: &Profile, sites: &[&str], class: &str) -> bool {
    let is_there = |site| profile.contexts.iter().any(|it| it.site() == Some(site));
    sites.iter().all(|&site| is_there(site) && profile.context_of(site).class == class)
}

/// No snapshot on the way may call a used context cold.
fn await_profile(
    daemon: &Daemon,
    target: &Process,
    is_wanted: impl Fn(&Profile) -> bool,
) -> Profile {
    daemon.await_entry(target.pid(), |it| it["state"] == "probed" || it["state"] == "resting");
    until(|| {
        let profile = daemon.snapshot(target.pid());
        assert!(!USED.iter().any(|&it| has_class(&profile, &[it], "cold")), "{profile:#?}");
        Some(profile).filter(&is_wanted)
    })
}

fn is_settled(profile: &Profile) -> bool {
    has_class(profile, &COLD, "cold") && has_class(profile, &USED[..4], "not_cold")
}

fn merged(lab: &Lab, inputs: &[&Path]) -> Profile {
    let output = lab.path("merged.snapshot");
    run(memprofd().arg("merge").args(inputs).arg("-o").arg(&output));
    Profile::all_under(&output).remove(0)
}

#[test]
fn a_late_daemon_finds_the_cold_contexts_and_says_why() {
    let lab = Lab::new();
    let target = start(&lab, &lab.build("gcc", "pages.c"), &[]);
    let daemon = Daemon::start(&lab, &RULE);
    let profile = await_profile(&daemon, &target, is_settled);
    assert_eq!((profile.sample_bytes, profile.safeguards()), (64 << 10, vec![]));
    let reason = |site| &profile.context_of(site).class_reason;
    assert!(reason("site_archive").contains("touched in at most"), "{profile:#?}");
    assert!(reason("site_warm").contains("pages were touched"), "{profile:#?}");
}

#[test]
fn record_finds_them_with_probes_and_without() {
    for mode in [&[][..], &["--in-process"]] {
        let lab = Lab::new();
        let (shim_dir, program) = (lab.dir().to_str().unwrap(), lab.build("gcc", "pages.c"));
        let options =
            [&["--sample", "64KiB", "--watch-pages", "--shim-dir", shim_dir], &RULE[..], mode];
        let mut record =
            Process::start(&mut lab.record_command(&options.concat(), &Command::new(&program)));
        record.await_stdout("ready");
        // A daemon that comes later must leave the bits alone. Its scans also tell the time.
        let daemon = Daemon::start(&lab, &RULE);
        let pid =
            until(|| daemon.processes().iter().find(|it| it["state"] == "probed")?["pid"].as_u64());
        let scans = |it: &Profile| it.pages.as_ref().map_or(0, |it| it["scans"]);
        let other = until(|| Some(daemon.snapshot(pid as u32)).filter(|it| scans(it) > 12));
        assert_eq!(other.safeguards(), ["pages_other_reader"]);
        record.finish().succeeded();
        assert!(is_settled(&lab.profile()), "{:#?}", lab.profile());
        let stored = daemon.state_dir.join("profiles");
        daemon.stop();
        assert!(is_settled(&merged(&lab, &[&lab.output_dir(), &stored])));
    }
}

#[test]
fn each_blind_spot_counts_against_cold() {
    let lab = Lab::new();
    let program = lab.build("gcc", "pages.c");
    let spots = [
        ("unwritten", "unwritten"),
        ("clear_refs", "cleared_by_other"),
        ("madvise", "cleared_by_other"),
        ("release", "cleared_by_other"),
        ("unplaced", "not_placed"),
        ("fork", "forked"),
        ("child", "forked"),
        ("locked", "locked"),
    ];
    let targets = spots.map(|(how, _)| start(&lab, &program, &[how]));
    let daemon = Daemon::start(&lab, &RULE);
    for (target, (how, spot)) in targets.iter().zip(spots) {
        let has_scans = |it: &Profile| it.pages.as_ref().is_some_and(|it| it["scans"] > 10);
        let profile = await_profile(&daemon, target, has_scans);
        let Context { class, pages, .. } = profile.context_of("site_hidden");
        let found = pages.as_ref().and_then(|it| it.blind_spot.as_deref());
        assert!(
            class != "cold" && found == Some(spot),
            "{how}: {:#?}",
            profile.context_of("site_hidden")
        );
    }
}

#[test]
fn cold_outlasts_a_gap_a_restart_and_an_ignorant_profile_but_not_a_hot_one() {
    let lab = Lab::new();
    let program = lab.build("gcc", "pages.c");
    let target = start(&lab, &program, &[]);
    let daemon = Daemon::start(&lab, &RULE);
    let is_cold = |it: &Profile| has_class(it, &["site_hidden"], "cold");
    let watched_s = |it: &Profile| it.context_of("site_hidden").pages.as_ref().unwrap().watched_s;
    let before = watched_s(&await_profile(&daemon, &target, is_cold));
    // This ends the window, and so censors every block.
    kill(holder_of(&daemon.process), Signal::SIGKILL).unwrap();
    let has_gap = |it: &Profile| it.context_of("site_hidden").censored_count > 0;
    assert!(is_cold(
        &await_profile(&daemon, &target, |it| has_gap(it) && watched_s(it) > before + 3.0)
    ));
    daemon.stop();

    let daemon = Daemon::start(&lab, &RULE);
    await_profile(&daemon, &target, |_| true);
    run(&mut lab.record_command(&["--access-hz", "0", RULE[0], RULE[1]], &Command::new(&program)));
    let stored = daemon.state_dir.join("profiles");
    assert!(is_cold(&merged(&lab, &[&stored, &lab.output_dir()])));
    let [own, sum] = ["own.profdata", "sum.profdata"].map(|it| lab.path(it));
    run(memprofd().arg("merge").arg(&stored).arg("-o").arg(&own));
    run(memprofd()
        .arg("merge")
        .args([&own, &lab.output_file(".profdata")])
        .args(RULE)
        .arg("-o")
        .arg(&sum));
    let cold_contexts = |file: &Path| {
        let json =
            run(memprofd().arg("report").arg(file).args(RULE).args(["--format", "json"])).stdout;
        json.matches(r#""class":"cold""#).count()
    };
    assert!(cold_contexts(&own) > 0 && cold_contexts(&sum) == cold_contexts(&own));

    let hot = start(&lab, &program, &["read"]);
    await_profile(&daemon, &hot, |it| has_class(it, &["site_hidden"], "not_cold"));
    let sum = merged(&lab, &[&stored]);
    assert!(
        has_class(&sum, &["site_hidden"], "not_cold") && has_class(&sum, &COLD[..1], "cold"),
        "{sum:#?}"
    );
}

#[test]
fn a_daemon_that_may_not_clear_bits_says_so_and_finds_nothing_cold() {
    let lab = Lab::new();
    let target = start(&lab, &lab.build("gcc", "pages.c"), &[]);
    let mut confined = Command::new("setpriv");
    confined.arg("--bounding-set=-sys_nice");
    let mut command = crate::fixtures::wrap(confined, &Daemon::command(&lab));
    let daemon = Daemon::start_with(&lab, command.arg("--exe").arg(lab.path("*")).args(RULE));
    let has_scans = |it: &Profile| it.pages.as_ref().is_some_and(|it| it["scans"] > 6);
    let profile = await_profile(&daemon, &target, has_scans);
    assert_eq!(profile.safeguards(), ["pages_privilege"]);
    assert!(
        profile.context_of("site_archive").class_reason.contains("pages_privilege"),
        "{profile:#?}"
    );
}
