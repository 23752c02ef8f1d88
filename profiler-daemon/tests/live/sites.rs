//! A context's site is the program's own line, past wrappers and containers.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;
use profiler_profile::snapshot::Snapshot;

use crate::fixtures::{self, Workload};
use crate::support::{
    Context, Daemon, Frame, Lab, Process, Profile, Service, memprofd, run, until,
};

/// Builds `wrapped.c` and its library, and returns a command that runs them.
fn build_wrapped(lab: &Lab, compiler: &str, flags: &[&str]) -> Command {
    let library = lab.path("libwrapped.so");
    run(fixtures::compile(compiler, "wrapped_library.c", &library)
        .args(flags)
        .args(["-shared", "-fPIC"]));
    Command::new(lab.build_with(
        compiler,
        "wrapped.c",
        &[flags, &[library.to_str().unwrap()]].concat(),
    ))
}

/// The functions of the contexts' sites, after it has checked each against the fixture's truth.
#[track_caller]
fn true_sites(profile: &Profile) -> BTreeSet<&str> {
    let contexts = profile.contexts.iter().filter(|it| it.site().is_some());
    let is_wrong =
        |it: &&Context| it.site_index != it.frames.iter().position(|it| it.site().is_some());
    let wrong =
        Vec::from_iter(contexts.clone().filter(is_wrong).map(|it| (it.site_index, it.functions())));
    assert!(wrong.is_empty(), "{}", String::from_iter(wrong.iter().map(|it| format!("\n{it:?}"))));
    contexts.filter_map(Context::site).collect()
}

/// Strips the files, records them again, and checks that the stacks of these true sites have the
/// same call as their site. Returns how many it has checked.
#[track_caller]
fn check_stripped(
    lab: &Lab,
    files: &[&str],
    command: &Command,
    is_wanted: fn(&str) -> bool,
) -> usize {
    let calls = |frames: &[Frame]| Vec::from_iter(frames.iter().map(|it| it.offset));
    let (named, mut truth) = (lab.profile(), BTreeMap::new());
    for context in named.contexts.iter().filter(|it| it.site().is_some_and(is_wanted)) {
        let mut stack = calls(&context.frames);
        let site = stack[context.site_index.unwrap()];
        stack.dedup();
        truth.insert(stack, (site, context.functions()));
    }
    fs::remove_dir_all(lab.output_dir()).unwrap();
    run(Command::new("strip").args(files).current_dir(lab.dir()));
    let mut checked = 0;
    for context in &lab.record_with(&[], command).profile.contexts {
        let mut stack = calls(&context.frames);
        let site = context.site_index.map(|it| stack[it]);
        stack.dedup();
        if let Some((true_site, functions)) = truth.get(&stack) {
            assert_eq!(site, Some(*true_site), "{:?} in {functions:?}", context.site_index);
            checked += 1;
        }
    }
    checked
}

fn check_c(compiler: &str, flags: &[&str]) {
    let lab = Lab::new();
    let program = build_wrapped(&lab, compiler, flags);
    let profile = lab.record_with(&[], &program).profile;
    assert_eq!(true_sites(&profile).len(), 17);
    let is_mapped = |it: &&Context| it.kind == "mmap" && it.functions().contains(&"map_pages");
    assert_eq!(profile.contexts.iter().filter(is_mapped).count(), 3);
    assert!(check_stripped(&lab, &["wrapped", "libwrapped.so"], &program, |_| true) > 90);
}

#[test]
fn gcc_wrappers_are_skipped_and_constructors_are_not() {
    check_c("gcc", &[]);
}

#[test]
fn wrappers_are_found_without_optimization() {
    check_c("gcc", &["-O0"]);
}

#[test]
fn wrappers_are_found_with_hardening_and_without_a_plt() {
    check_c("gcc", &["-Os", "-fno-plt", "-fstack-protector-all", "-fcf-protection", "-Wl,-z,now"]);
}

#[test]
fn wrappers_are_found_with_clang() {
    check_c("clang-22", &[]);
}

#[test]
fn cpp_containers_and_their_allocators_are_skipped() {
    for flags in [&["-O0"][..], &[]] {
        let lab = Lab::new();
        let program = lab.build_with("g++", "wrapped_containers.cc", flags);
        assert_eq!(true_sites(&lab.record(&program).profile).len(), 5);
        if flags.is_empty() {
            let is_wanted =
                |site: &str| ["site_vector", "site_string", "site_grow"].contains(&site);
            assert!(
                check_stripped(&lab, &["wrapped_containers"], &Command::new(program), is_wanted)
                    >= 5
            );
        }
    }
}

#[test]
fn rust_containers_and_a_global_allocator_are_skipped() {
    for flags in [
        &["--cfg", "feature=\"counting\"", "-Cdebuginfo=0", "-Csymbol-mangling-version=v0"][..],
        &[],
    ] {
        let lab = Lab::new();
        let program = lab.build_with("rustc", "wrapped_containers.rs", flags);
        assert_eq!(true_sites(&lab.record(&program).profile).len(), 3);
        if flags.is_empty() {
            let is_wanted = |site: &str| site != "site_others";
            assert!(
                check_stripped(&lab, &["wrapped_containers"], &Command::new(program), is_wanted)
                    >= 4
            );
        }
    }
}

/// The name of the site of each context whose leaf is `leaf`.
fn sites_above(path: &Path, options: &[&str], leaf: &str) -> BTreeSet<String> {
    let profile = Profile::reported(memprofd().arg("report").arg(path).args(options)).remove(0);
    let contexts = profile.contexts.iter().filter(|it| it.functions()[0] == leaf);
    contexts.map(|it| it.functions()[it.site_index.unwrap()].to_owned()).collect()
}

fn names<const N: usize>(names: [&str; N]) -> BTreeSet<String> {
    names.map(str::to_owned).into()
}

#[test]
fn a_snapshot_keeps_its_sites_and_its_settings_without_the_program() {
    let lab = Lab::new();
    let (program, output) = (build_wrapped(&lab, "gcc", &[]), lab.output_dir());
    let options = ["--wrapper", "site_has_two*", "--not-wrapper", "take_cleared"];
    let summary = lab.record_with(&options, &program).run.stderr;
    assert!(summary.contains("  site_first  ") && !summary.contains("take_from_pool"), "{summary}");
    ["wrapped", "libwrapped.so"].iter().for_each(|it| fs::remove_file(lab.path(it)).unwrap());
    run(memprofd().arg("symbolize").arg(&output));

    let callers = names(["site_first", "site_second", "site_third"]);
    assert_eq!(sites_above(&output, &[], "take_with_header"), callers);
    assert_eq!(sites_above(&output, &[], "site_has_two_callers"), names(["main", "site_fourth"]));
    assert_eq!(sites_above(&output, &[], "take_cleared"), names(["take_cleared"]));
    assert_eq!(sites_above(&output, &["--wrapper", "take_cleared"], "take_cleared"), callers);
    let middle = ["--not-wrapper", "take_by_chain"];
    assert_eq!(sites_above(&output, &middle, "helper_of_chain"), names(["take_by_chain"]));

    let text =
        run(memprofd().arg("report").arg(&output).args(["--focus", "take_with_header"])).stdout;
    assert!(
        text.contains("\n      take_with_header  ") && text.contains("\n    > site_first  "),
        "{text}"
    );
    let mut diff = memprofd();
    diff.args(["diff", "--format", "json", "--focus", "take_with_header"]);
    let mut empty = Snapshot::read(&lab.output_file(".snapshot")).unwrap();
    empty.contexts.clear();
    empty.write_to(fs::File::create(lab.path("empty.snapshot")).unwrap()).unwrap();
    let diff = run(diff.arg(lab.path("empty.snapshot")).arg(&output)).stdout;
    let diff: serde_json::Value = serde_json::from_str(&diff).unwrap();
    assert_eq!(
        Vec::from_iter(diff["contexts"].as_array().unwrap().iter().map(|it| &it["site"])),
        [1; 3]
    );

    for name in ["", "*", "a*b", "a,b"] {
        let refused =
            Process::start(memprofd().arg("report").arg(&output).args(["--wrapper", name]))
                .finish();
        assert!(!refused.status.success() && refused.stderr.contains("it must be"), "{refused}");
    }
}

#[test]
fn symbolize_adds_the_analysis_to_an_older_snapshot() {
    let lab = Lab::new();
    lab.record_with(&[], &build_wrapped(&lab, "gcc", &[]));
    let file = lab.output_file(".snapshot");
    let mut snapshot = Snapshot::read(&file).unwrap();
    snapshot.locations.iter_mut().for_each(|it| it.flow = None);
    snapshot.write_to(fs::File::create(&file).unwrap()).unwrap();
    assert_eq!(sites_above(&file, &[], "take_with_header"), names(["take_with_header"]));
    run(memprofd().arg("symbolize").arg(&file));
    assert_eq!(true_sites(&lab.profile()).len(), 17);
}

#[test]
fn a_debug_file_alone_shows_an_inlined_wrapper_and_keeps_the_others() {
    let (lab, debug) = (Lab::new(), Lab::new());
    let program = build_wrapped(&lab, "gcc", &[]);
    run(Command::new("objcopy")
        .arg("--only-keep-debug")
        .args([lab.path("wrapped"), debug.path("any")]));
    run(Command::new("strip").arg(lab.path("wrapped")));
    lab.record_with(&[], &program);
    fs::remove_file(lab.path("wrapped")).unwrap();
    run(memprofd().arg("symbolize").arg(lab.output_dir()).arg("--debug-dir").arg(debug.dir()));
    let callers = names(["site_first", "site_second", "site_third"]);
    assert_eq!(sites_above(&lab.output_dir(), &[], "take_with_header"), callers);
    let with_constructor = &callers | &names(["site_inlined_fixed_size"]);
    assert_eq!(sites_above(&lab.output_dir(), &[], "take_inlined"), with_constructor);
}

#[test]
fn the_daemons_setting_reaches_its_metrics_and_snapshots_and_is_reloaded() {
    let lab = Lab::new();
    let file = lab.path("memprofd.toml");
    fs::write(&file, "wrapper = 'site_kept'\nbudget = '50%'\n").unwrap();
    let mut daemon = Daemon::start(&lab, &["--config", file.to_str().unwrap()]);
    let mut service = Service::start(&lab.build("gcc", "service.c"));
    daemon.await_state(service.pid(), "probed");
    service.keep_blocks();
    let check = |daemon: &Daemon, index: usize| {
        let profile = daemon.snapshot(service.pid());
        let context = profile.context_of("site_kept");
        assert_eq!(context.site_index, Some(index));
        let label = format!("site=\"{} ", context.functions()[index]);
        until(|| daemon.metric(&["site_alloc", &label]).filter(|&bytes| bytes == 100_000.0));
    };
    check(&daemon, 1);
    fs::write(&file, "budget = '50%'\n").unwrap();
    daemon.process.signal(Signal::SIGHUP);
    daemon.process.await_stderr("memprofd: reloaded");
    check(&daemon, 0);
}

/// Debian's library is stripped, and reaches `malloc` through three wrappers and a pointer.
#[test]
fn sqlites_sites_are_past_its_wrappers_without_their_names() {
    let lab = Lab::new();
    let mut sqlite = Command::new(Workload::sqlite3().command().get_program());
    sqlite.args([
        "-init",
        "/dev/null",
        ":memory:",
        "create table t(a); insert into t select upper('a')",
    ]);
    lab.record_with(&[], &sqlite);
    let file = lab.output_file(".snapshot");
    let named = lab.profile();
    // It exports these functions, so their names tell the truth. The analysis must do without them.
    let mut snapshot = Snapshot::read(&file).unwrap();
    snapshot.locations.iter_mut().for_each(|it| it.frames.truncate(0));
    snapshot.write_to(fs::File::create(&file).unwrap()).unwrap();
    let frames =
        named.contexts.iter().flat_map(|it| &it.frames).filter(|it| it.is_in("libsqlite3"));
    let functions =
        BTreeMap::from_iter(frames.filter_map(|it| Some((it.offset, it.function.as_deref()?))));

    let (mut sites, mut skipped) = (BTreeSet::new(), BTreeSet::new());
    for context in &lab.profile().contexts {
        let name =
            |it: &Frame| functions.get(&it.offset).copied().filter(|_| it.is_in("libsqlite3"));
        let (below, rest) = context.frames.split_at(context.site_index.unwrap());
        skipped.extend(below.iter().filter_map(name));
        sites.extend(name(&rest[0]));
    }
    for wrapper in ["sqlite3Malloc", "sqlite3MallocZero", "sqlite3DbMallocZero", "sqlite3DbStrDup"]
    {
        assert!(
            skipped.contains(wrapper) && !sites.contains(wrapper),
            "{wrapper}: {sites:?} {skipped:?}"
        );
    }
    for own in ["sqlite3BtreeOpen", "sqlite3HashInsert", "sqlite3SchemaGet", "sqlite3PagerOpen"] {
        assert!(sites.contains(own) && !skipped.contains(own), "{own}: {sites:?} {skipped:?}");
    }
}
