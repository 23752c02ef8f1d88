//! The calls that pass the shim's exports by, and what the shim cannot see at all.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::Signal;
use profiler_capture::allocators::AllocatorRegistry;
use profiler_capture::process::MappedFile;

use crate::fixtures;
use crate::support::{Daemon, Lab, Ledger, Process, Profile, memprofd, run};

const JEMALLOC: [&str; 2] = ["-DJEMALLOC", "-l:libjemalloc.so.2"];
const TCMALLOC: [&str; 2] = ["-DTCMALLOC", "-l:libtcmalloc_minimal.so.4"];
const MIMALLOC: [&str; 2] = ["-DMIMALLOC", "-l:libmimalloc.so.2"];

fn direct_calls(lab: &Lab, flags: &[&str]) -> Command {
    let plugin = lab.path("plugin.so");
    run(fixtures::compile("g++", "direct_calls.cc", &plugin).args(["-shared", "-fPIC", "-DPLUGIN"]));
    let flags = [&["-O0", "-fno-builtin"], flags].concat();
    let mut program = Command::new(lab.build_with("g++", "direct_calls.cc", &flags));
    program.arg(plugin);
    program
}

/// The program on glibc, and on a library with a hinted `operator new`.
fn direct_calls_on_glibc(lab: &Lab, library_flags: &[&str], flags: &[&str]) -> Command {
    let library_flags = [&["-shared", "-fPIC"], library_flags].concat();
    let library = lab.build_with("g++", "forwarding.cc", &library_flags);
    direct_calls(lab, &[&["-DGLIBC", library.to_str().unwrap()], flags].concat())
}

#[track_caller]
fn assert_true_to(profile: &Profile, stdout: &str) {
    assert_eq!((&*profile.source, &*profile.basis), ("shim", "estimate"), "{:?}", profile.losses);
    let (measured, truth) = (Ledger::measured_in(profile), Ledger::printed_in(stdout));
    assert!(measured == truth, "measured: {measured:#?}\ntruth: {truth:#?}");
}

#[track_caller]
fn assert_recorded_truly(lab: &Lab, program: &mut Command) {
    let recording = lab.run_recording(&mut lab.sample_command("64", program));
    assert_true_to(&recording.profile, &recording.run.stdout);
    // The output lists the allocators that the program believes it has.
    assert_eq!(recording.run.stdout, run(program).stdout);
}

#[test]
fn blocks_are_counted_whichever_way_they_reach_glibc() {
    // The second has its symbols in the pages of its code, and a `malloc` that calls glibc's.
    for (library_flags, flags) in [
        (&[][..], &["-Wl,-z,now"][..]),
        (&["-DOWN_MALLOC", "-Wl,-z,noseparate-code,--hash-style=sysv"], &["-no-pie", "-fno-plt"]),
    ] {
        let lab = Lab::new();
        assert_recorded_truly(&lab, &mut direct_calls_on_glibc(&lab, library_flags, flags));
    }
}

#[test]
fn a_replaced_delete_or_free_is_still_called_by_the_other_forms_of_delete() {
    for flags in [&["-Wno-sized-deallocation"][..], &["-DOWN_FREE"]] {
        let lab = Lab::new();
        let mut program = Command::new(lab.build_with("g++", "own_release.cc", flags));
        assert!(program.env("LD_PRELOAD", lab.shim()).status().unwrap().success(), "{flags:?}");
    }
}

#[test]
fn direct_calls_of_an_allocators_own_functions_are_counted() {
    for (allocator, binding) in [(JEMALLOC, "lazy"), (TCMALLOC, "now"), (MIMALLOC, "lazy")] {
        let lab = Lab::new();
        let flags = [allocator[0], allocator[1], &format!("-Wl,-z,{binding}")];
        assert_recorded_truly(&lab, &mut direct_calls(&lab, &flags));
    }
}

/// The shim has a table of its own, which must not fall behind that of the probes.
#[test]
fn the_shim_wraps_every_allocator_function_that_would_be_probed() {
    const PRINT_UNWRAPPED: &str = "import ctypes, sys
library = ctypes.CDLL(sys.argv[1])
maps = (line.split()[0] for line in open('/proc/self/maps') if 'libmemprofd_shim' in line)
shim = [range(*(int(end, 16) for end in it.split('-'))) for it in maps]
for name in sys.argv[2:]:
    address = ctypes.cast(library[name], ctypes.c_void_p).value
    if not any(address in it for it in shim): print(name)";
    const OTHERS: &str = "exit mmap mremap munmap dlopen dlmopen dlclose ptrace mallctlbymib";
    let lab = Lab::new();
    let shim = lab.shim();
    for name in ["libc.so.6", "libjemalloc.so.2", "libtcmalloc_minimal.so.4", "libmimalloc.so.2"] {
        let path = format!("/usr/lib/x86_64-linux-gnu/{name}");
        let file = MappedFile::read(File::open(&path).unwrap()).unwrap();
        let mut sites = AllocatorRegistry::default().search(&file).sites;
        sites.retain(|site| !OTHERS.split(' ').any(|it| it == site.function));
        assert!(sites.len() > 5, "{name}: {sites:?}");
        let mut python = Command::new("/usr/bin/python3");
        python.args(["-c", PRINT_UNWRAPPED, &path]).args(sites.iter().map(|it| &it.function));
        assert_eq!(run(python.env("LD_PRELOAD", format!("{shim} {path}"))).stdout, "", "{name}");
    }
}

#[test]
fn attach_and_the_daemon_count_direct_calls_of_an_allocator_before_the_shim() {
    let lab = Lab::new();
    let mut program = direct_calls(&lab, &JEMALLOC);
    program.arg("wait").env("LD_PRELOAD", format!("libjemalloc.so.2 {}", lab.shim()));
    let finish = |target: &mut Process| {
        target.send("\n");
        target.await_stdout("done").to_owned()
    };

    let mut target = Process::start(&mut program);
    target.await_stdout("ready");
    let mut attach = memprofd();
    attach.args(["attach", &target.pid().to_string(), "--sample", "64", "--budget", "100%", "-o"]);
    let mut attach = Process::start(attach.arg(lab.output_dir()));
    attach.await_stderr("memprofd: attached");
    let stdout = finish(&mut target);
    attach.signal(Signal::SIGINT);
    attach.finish().succeeded();
    assert_true_to(&lab.profile(), &stdout);
    drop(target);

    let daemon = Daemon::start(&lab, &["--sample", "64", "--budget", "100%"]);
    let mut target = Process::start(program.env("LD_PRELOAD", lab.shim()));
    daemon.await_state(target.pid(), "probed");
    let stdout = finish(&mut target);
    assert_true_to(&daemon.snapshot(target.pid()), &stdout);
}

#[track_caller]
fn assert_censored(profile: &Profile) {
    assert_eq!((&*profile.source, &*profile.basis), ("shim", "lower_bound"));
    assert!(profile.losses["unreported_frees"] > 0 && profile.live_bytes == 0, "{profile:#?}");
    assert_eq!(profile.context_of("site_kept_by_failure").censored_count, 1);
}

#[test]
fn the_blocks_of_a_destroyed_heap_do_not_stay_live() {
    for allocator in [JEMALLOC, MIMALLOC] {
        let lab = Lab::new();
        let mut record = lab.sample_command("64", direct_calls(&lab, &allocator).arg("destroy"));
        assert_censored(&lab.run_recording(&mut record).profile);
    }
}

#[test]
fn no_block_is_live_where_the_shim_cannot_write_an_allocators_symbols() {
    let lab = Lab::new();
    let mut program = direct_calls_on_glibc(&lab, &["-Wl,-z,noseparate-code"], &[]);
    program.arg("wait").env("LD_PRELOAD", lab.shim());
    let forbid_writable_code = || {
        // SAFETY: the call takes no pointer.
        let result = unsafe { libc::prctl(libc::PR_SET_MDWE, 1u64, 0u64, 0u64, 0u64) };
        nix::errno::Errno::result(result).map(drop).map_err(Into::into)
    };
    // SAFETY: it makes one system call.
    let mut target = Process::start(unsafe { program.pre_exec(forbid_writable_code) });
    let daemon = Daemon::start(&lab, &["--sample", "64", "--budget", "100%"]);
    daemon.await_state(target.pid(), "probed");
    target.send("\n");
    target.await_stdout("done");
    assert_censored(&daemon.snapshot(target.pid()));
}

#[test]
fn the_shim_gives_way_to_probes_when_a_second_c_library_is_loaded() {
    let lab = Lab::new();
    let mut record = lab.sample_command("64", direct_calls(&lab, &[]).arg("namespace"));
    let profile = lab.run_recording(&mut record).profile;
    assert_eq!((&*profile.basis, profile.losses["late_probes"]), ("lower_bound", 1));
    let given = profile.context_of("site_given_away");
    assert!(given.live_count == 0 && given.censored_count > 0, "{given:?}");
    assert_eq!(profile.context_of("site_in_namespace").live_bytes, 10_000);
}

#[test]
fn programs_that_load_modules_of_the_c_library_stay_estimates() {
    let lab = Lab::new();
    let script = "iconv -f UTF-16 -t KOI8-R /dev/null; getent -s compat passwd root; true";
    run(&mut lab.sample_command("64", Command::new("sh").args(["-ec", script])));
    let profiles = lab.profiles();
    assert!(profiles.iter().any(|it| it.exe.ends_with("iconv")), "{profiles:?}");
    assert!(profiles.iter().all(|it| (&*it.source, &*it.basis) == ("shim", "estimate")));
}

#[test]
fn empty_blocks_are_sampled() {
    let lab = Lab::new();
    let mut program = Command::new(lab.build("gcc", "draws.c"));
    let profile = lab.run_recording(&mut lab.sample_command("64", program.arg("empty"))).profile;
    let empty = profile.context_of("site_empty");
    // The tolerance is six standard deviations.
    assert!(empty.live_count.abs_diff(64_000) < 12_200 && empty.alloc_bytes == 0, "{empty:?}");
}

#[test]
fn forked_children_sample_independently() {
    let lab = Lab::new();
    let mut program = Command::new(lab.build("gcc", "draws.c"));
    run(&mut lab.sample_command("1KiB", program.arg("forks")));
    // Children with one random state would sample the same blocks, and so have the same estimate.
    let profiles = lab.profiles();
    let contexts = profiles.iter().flat_map(|it| &it.contexts);
    let of_children = contexts.filter(|it| it.site() == Some("site_child"));
    let estimates = BTreeSet::from_iter(of_children.map(|it| it.alloc_bytes));
    assert!(estimates.len() > 19, "{estimates:?}");
}
