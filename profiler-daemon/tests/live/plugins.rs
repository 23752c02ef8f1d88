//! Libraries that are loaded and unloaded. They must bind and unload as they do without memprofd,
//! and their disk space must be freed when they are deleted.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::fixtures;
use crate::support::{Daemon, HeldThread, Lab, Process, Profile, run, until};

/// The first two have an `operator new` of their own, and the third uses the C++ library's.
fn plugins(lab: &Lab) -> [PathBuf; 3] {
    [1, 2, 3].map(|version| {
        let plugin = lab.path(&format!("plugin{version}.so"));
        let mut build = fixtures::compile("g++", "plugin.cc", &plugin);
        build.args(["-shared", "-fPIC", &format!("-DVERSION={version}")]);
        run(build.args((version < 3).then_some("-DOWN_NEW")));
        plugin
    })
}

fn host(lab: &Lab, compiler: &str) -> Command {
    fs::create_dir(lab.path("disk")).unwrap();
    let mut host = Command::new(lab.build(compiler, "plugin_host.c"));
    host.arg(lab.path("disk")).args(plugins(lab));
    host
}

/// Runs the host with a file system of its own for the plugins.
fn host_with_disk(lab: &Lab) -> Command {
    let mut unshare = Command::new("unshare");
    unshare.args([
        "--mount",
        "sh",
        "-c",
        r#"mount -t tmpfs -o size=8m none "$1" && exec "$0" "$@""#,
    ]);
    fixtures::wrap(unshare, &host(lab, "gcc"))
}

fn output_of(command: &mut Command, letters: &str) -> String {
    let mut host = Process::start(command);
    host.send(letters);
    host.finish().succeeded().stdout
}

fn calls_of_plugins(profile: &Profile) -> u64 {
    let named = profile.contexts.iter().filter(|it| it.site() == Some("site_plugin"));
    named.map(|it| it.alloc_count).sum()
}

#[test]
fn under_the_shim_plugins_bind_and_unload_as_they_do_alone() {
    const LETTERS: &str = "n01u1u02un";
    let lab = Lab::new();
    let mut host = host(&lab, "gcc");
    let alone = output_of(&mut host, LETTERS);
    let answers = Vec::from_iter(alone.lines().filter_map(|line| line.strip_prefix("answer ")));
    assert_eq!(answers, ["101", "201", "201", "101", "300"]);
    assert_eq!(output_of(&mut lab.sample_command("64", &host), LETTERS), alone);
    let profile = lab.profile();
    assert_eq!((&*profile.source, &*profile.basis), ("shim", "lower_bound"));
    assert_eq!(profile.safeguards(), ["bypasses_shim"]);
}

#[test]
fn the_shim_adds_no_name_to_musl() {
    let lab = Lab::new();
    let mut host = host(&lab, "musl-gcc");
    let alone = output_of(&mut host, "n");
    assert!(alone.contains("pvalloc 0"), "{alone}");
    assert_eq!(output_of(host.env("LD_PRELOAD", lab.shim()), "n"), alone);
}

#[test]
fn the_shim_passes_calls_to_glibcs_debugging_allocator() {
    let lab = Lab::new();
    let mut host = host(&lab, "gcc");
    host.env("LD_PRELOAD", "libc_malloc_debug.so.0").env("MALLOC_CHECK_", "3");
    let alone = output_of(&mut host, "s2u");
    // Only that allocator remembers the size that was asked for.
    assert!(alone.contains("usable 100\n"), "{alone}");
    assert_eq!(output_of(&mut lab.sample_command("64", &host), "s2u"), alone);
}

#[test]
fn the_daemon_closes_deleted_plugins_and_keeps_their_symbols() {
    let lab = Lab::new();
    let daemon = Daemon::start(&lab, &["--budget", "100%"]);
    let mut host = Process::start(&mut host_with_disk(&lab));
    host.await_stdout("ready");
    let pid = host.pid();
    daemon.await_state(pid, "probed");
    let calls = || calls_of_plugins(&daemon.snapshot(pid));
    for _ in 0..3 {
        let before = calls();
        host.obey("02");
        let loaded = until(|| Some(calls()).filter(|&now| now > before));
        host.obey("ue");
        assert_eq!(calls(), loaded);
    }
    // The first plugin's own allocator was not probed.
    let profile = daemon.snapshot(pid);
    assert_eq!(
        (calls(), &*profile.basis, profile.safeguards()),
        (3, "lower_bound", vec!["plugin"])
    );
}

#[test]
fn record_follows_a_plugin_that_is_rewritten_in_place() {
    let lab = Lab::new();
    let (mut host, letters) = (host(&lab, "gcc"), "0r2r1r".repeat(5));
    let alone = output_of(&mut host, &letters);
    assert_eq!(output_of(&mut lab.record_command(&[], &host), &letters), alone);
    lab.profile().assert_exact();
    assert_eq!(calls_of_plugins(&lab.profile()), 15);
}

#[test]
fn the_shim_leaves_a_malloc_of_another_version_to_its_own_library() {
    let lab = Lab::new();
    fs::write(lab.path("versions"), "PRIVATE { global: *; };").unwrap();
    let script = format!("-Wl,--version-script={}", lab.path("versions").display());
    let library = lab.build_with("gcc", "private_malloc.c", &["-shared", "-fPIC", &script]);
    let mut host = host(&lab, "gcc");
    host.arg(&library);
    for preload in [String::new(), library.display().to_string()] {
        let alone = output_of(host.env("LD_PRELOAD", &preload), "3su");
        assert!(
            alone.contains(if preload.is_empty() { "answer 1" } else { "answer 0" }),
            "{alone}"
        );
        let both = format!("{} {preload}", lab.shim());
        assert_eq!(output_of(host.env("LD_PRELOAD", both), "3su"), alone);
    }
}

#[test]
fn record_counts_more_unloaded_allocators_than_it_can_probe_at_once() {
    let lab = Lab::new();
    let mut host = Process::start(&mut lab.record_command(&[], &host_with_disk(&lab)));
    host.await_stdout("ready");
    host.obey(&"012ue".repeat(5));
    host.finish().succeeded();
    let profile = lab.profiles().into_iter().find(|it| it.exe == lab.path("plugin_host")).unwrap();
    profile.assert_exact();
    assert_eq!(calls_of_plugins(&profile), 15);
}

/// Gives the host and an `attach` to it.
fn attach_to_nameless_plugins(lab: &Lab, plugin_flags: &[&str]) -> (Process, Process) {
    let plugin = lab.path("plugin.so");
    let mut build = fixtures::compile("gcc", "nameless_plugin.c", &plugin);
    run(build.args(["-shared", "-fPIC", "-DPLUGIN"]).args(plugin_flags));
    let mut host = Process::start(Command::new(lab.build("gcc", "nameless_plugin.c")).arg(plugin));
    host.await_stdout("ready");
    let attach = lab.attach(&host, &[]);
    (host, attach)
}

/// How many blocks have a whole stack with the plugin's function in it.
fn named_blocks(lab: &Lab) -> u64 {
    let mut contexts = lab.profile().contexts;
    contexts.retain(|it| it.cut.is_none() && it.functions().starts_with(&["site_plugin", "main"]));
    contexts.iter().map(|it| it.alloc_count).sum()
}

fn load_while_no_record_is_read(plugin_flags: &[&str], letters: &str) {
    let lab = Lab::new();
    let (mut host, attach) = attach_to_nameless_plugins(&lab, plugin_flags);
    let readers = ["events", "mappings"].map(|name| HeldThread::new(&attach, name));
    host.obey(letters);
    drop(readers);
    attach.signal(Signal::SIGINT);
    attach.finish().succeeded();
    assert_eq!(named_blocks(&lab), 100);
}

#[test]
fn a_plugin_is_found_although_its_record_was_lost_and_no_other_follows() {
    load_while_no_record_is_read(&[], "olc");
}

#[test]
fn a_nameless_plugin_is_found_although_its_data_is_mapped_over_its_code() {
    load_while_no_record_is_read(&["-Wl,-z,noseparate-code"], "lc");
}

#[test]
fn a_nameless_plugin_is_found_although_it_is_unloaded_before_its_events_are_read() {
    let lab = Lab::new();
    let (mut host, attach) = attach_to_nameless_plugins(&lab, &[]);
    let reader = HeldThread::new(&attach, "events");
    host.obey("l");
    let entries = || fs::read_dir(format!("/proc/{}/fd", attach.pid())).unwrap();
    let files = || entries().flatten().filter_map(|it| fs::read_link(it.path()).ok());
    until(|| files().find(|it| it.to_string_lossy().contains("memfd:plugin")));
    host.obey("cu");
    host.finish().succeeded();
    drop(reader);
    attach.finish().succeeded();
    assert_eq!(named_blocks(&lab), 100);
}
