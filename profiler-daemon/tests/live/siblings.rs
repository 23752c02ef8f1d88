//! Several processes that are probed on the same files. The kernel shares a probe between them.

use std::fs;
use std::process::Command;

use crate::fixtures;
use crate::support::{Lab, Process, Service, run};

#[test]
fn two_probed_processes_throw_use_their_runpath_and_keep_their_locals() {
    for (flags, source) in [(&[][..], "allocator"), (&["-DMARKERS"], "usdt")] {
        let lab = Lab::new();
        let (opener, hidden) = (lab.path("libopener.so"), lab.path("hidden"));
        let mut build = fixtures::compile("g++", "siblings.cc", &opener);
        run(build.args(["-DOPENER", "-shared", "-fPIC", "-Wl,-rpath,$ORIGIN/hidden"]));
        fs::create_dir(&hidden).unwrap();
        fs::copy(&opener, hidden.join("libby_runpath.so")).unwrap();
        let flags = [flags, &["-Wl,--no-as-needed", opener.to_str().unwrap()]].concat();
        let program = Command::new(lab.build_with("g++", "siblings.cc", &flags));

        let links = ["session", "multi", "perf"].map(|kind| vec!["--links", kind]);
        for options in links.into_iter().chain([vec!["--no-return-probes"]]) {
            let printed = run(&mut lab.record_command(&options, &program)).stdout;
            assert_eq!(printed, "unharmed, with a library\n");
            let profiles = lab.profiles();
            assert_eq!(Vec::from_iter(profiles.iter().map(|it| &*it.source)), [source; 2]);
            assert!(profiles.iter().all(|it| it.lost_events == 0 && it.alloc_count() > 0));
            fs::remove_dir_all(lab.output_dir()).unwrap();
        }
    }
}

/// Returns how many frames each stack has in jemalloc's own profile.
fn stack_depths(lab: &Lab, prefix: &str, command: &mut Command) -> Vec<usize> {
    let mut process = Process::start(command);
    process.send("k");
    process.finish().succeeded();
    let pattern = lab.path(&format!("{prefix}.*.heap"));
    let dump = glob::glob(pattern.to_str().unwrap()).unwrap().next().unwrap().unwrap();
    let dump = fs::read_to_string(dump).unwrap();
    let stacks = dump.lines().filter(|line| line.starts_with("@ "));
    let mut depths = Vec::from_iter(stacks.map(|line| line.split(' ').count() - 1));
    depths.sort_unstable();
    depths
}

#[test]
fn a_heap_profiler_keeps_its_stacks_while_another_process_has_return_probes() {
    let (lab, other_lab) = (Lab::new(), Lab::new());
    let program = lab.build_with("gcc", "service.c", &["-ljemalloc"]);
    let other = Service::start(&program);
    let _attach = other_lab.attach(&other.0, &[]);
    let profiled = |prefix| {
        let settings = "prof:true,lg_prof_sample:0,prof_final:true,prof_prefix";
        let mut env = Command::new("env");
        env.arg(format!("MALLOC_CONF={settings}:{}", lab.path(prefix).display())).arg(&program);
        env
    };

    let alone = stack_depths(&lab, "alone", &mut profiled("alone"));
    assert!(alone.iter().any(|&depth| depth > 4), "{alone:?}");
    let mut record = lab.record_command(&[], &profiled("probed"));
    assert_eq!(stack_depths(&lab, "probed", &mut record), alone);
    let profile = lab.profiles().into_iter().find(|it| it.exe == program).unwrap();
    profile.assert_exact();
    assert_eq!(profile.context_of("site_kept").live_bytes, 100_000);
    assert_eq!(profile.safeguards(), ["records_stacks"]);
}
