//! It needs no root. What the shim cannot reach gets probes, or else a clear word.

use std::process::Command;

use super::{assert_true, command};
use crate::fixtures;
use crate::support::{Lab, Ledger, Process, Recording, run};

fn as_nobody(lab: &Lab, target: &Command) -> Command {
    let mut record = lab.memprofd_as_nobody();
    record.env("TMPDIR", lab.dir()).args(["record", "-o"]).arg(lab.output_dir()).arg("--");
    record.arg(target.get_program()).args(target.get_args());
    record
}

#[test]
fn plain_record_is_exact_without_root_and_has_no_accesses() {
    let lab = Lab::new();
    let recording =
        lab.run_recording(&mut as_nobody(&lab, &Command::new(lab.build("gcc", "functions.c"))));
    recording.assert_true_to_ledger();
    assert_eq!(recording.profile.source, "in_process");
    assert!(recording.profile.contexts.iter().all(|it| it.accesses.is_none()));
    [".memprofraw", ".profdata", ".pb.gz"].into_iter().for_each(|it| _ = lab.output_file(it));
}

#[test]
fn it_works_as_the_root_of_a_container_that_has_no_privilege() {
    let lab = Lab::new();
    let record = as_nobody(&lab, &Command::new(lab.build("gcc", "functions.c")));
    let mut contained = Command::new("setpriv");
    contained.args([
        "--reuid=65534",
        "--regid=65534",
        "--clear-groups",
        "--no-new-privs",
        "unshare",
    ]);
    contained
        .args(["--map-root-user", "--pid", "--fork", "--mount-proc", "--net"])
        .current_dir(lab.dir());
    lab.run_recording(&mut fixtures::wrap(contained, &record)).assert_true_to_ledger();
}

#[test]
fn without_root_a_program_out_of_reach_is_refused_and_such_a_child_is_named() {
    for (flags, cause) in [
        (&["-static"][..], "static"),
        (&["-l:libjemalloc_pic.a", "-lm"], "allocator"),
        (&["-fsanitize=address"], "sanitizer"),
    ] {
        let lab = Lab::new();
        let program = lab.build_with("gcc", "family.c", flags);
        let refused = Process::start(&mut as_nobody(&lab, &Command::new(&program))).finish();
        assert!(!refused.status.success() && refused.stdout.is_empty(), "{refused}");
        assert!(refused.stderr.contains(cause) && refused.stderr.contains("sudo"), "{refused}");

        let mut shell = Command::new("sh");
        shell.args(["-c", "ASAN_OPTIONS=detect_leaks=0 ./family; env -i true"]);
        let finished = run(&mut as_nobody(&lab, &shell));
        let warnings =
            Vec::from_iter(finished.stderr.lines().filter(|it| it.contains("is not profiled")));
        assert!(finished.stdout.contains("site ") && warnings.len() == 2, "{finished}");
        assert!(warnings[0].contains(cause) && warnings[1].contains("LD_PRELOAD"), "{finished}");
    }
}

#[test]
fn with_root_only_the_programs_out_of_reach_get_probes() {
    let lab = Lab::new();
    let program = lab.build_with("gcc", "family.c", &["-static"]);
    let recording = lab.run_recording(&mut command(&lab, &[], &Command::new(&program)));
    assert_true(&recording);
    assert_eq!(recording.profile.source, "allocator");

    let lab = Lab::new();
    let (shared, mut shell) = (lab.build("gcc", "functions.c"), Command::new("sh"));
    shell
        .args(["-c", r#""$1" >/dev/null; "$0"; "$1" >/dev/null; env -i "$1" >/dev/null"#])
        .args([&program, &shared]);
    let run = run(&mut command(&lab, &[], &shell));
    let mut profiles = lab.profiles_by_start();
    profiles.retain(|it| [&program, &shared].contains(&&it.exe));
    let sources = Vec::from_iter(profiles.iter().map(|it| (&*it.source, it.exact)));
    assert_eq!(
        sources,
        ["in_process", "allocator", "in_process", "allocator"].map(|it| (it, true)),
        "{run}"
    );
    assert_eq!(Ledger::measured_in(&profiles[0]), Ledger::measured_in(&profiles[3]));
    assert_true(&Recording { run, profile: profiles.remove(1) });
}

#[test]
fn a_program_out_of_reach_gets_probes_however_it_is_started() {
    for start in [
        "subprocess.run([program])",
        "os.system(program)",
        "del os.environ['LD_PRELOAD']; os.system(program)",
        "os.environ['PATH'] = os.path.dirname(program); os.waitpid(os.posix_spawnp('family', [program], os.environ), 0)",
        "os.waitpid(os.posix_spawn(program, [program], os.environ), 0)",
        "threading.Thread(target=os.execv, args=(program, [program])).start()",
    ] {
        let lab = Lab::new();
        let program = lab.build_with("gcc", "family.c", &["-static"]);
        let script =
            format!("import os, subprocess, sys, threading; program = sys.argv[1]; {start}");
        let run = run(&mut command(
            &lab,
            &[],
            Command::new("/usr/bin/python3").args(["-c", &script]).arg(&program),
        ));
        let (mut probed, others): (Vec<_>, Vec<_>) =
            lab.profiles().into_iter().partition(|it| it.exe == program);
        // A probed shell may allocate in its child by `vfork`, where the kernel hides the hits.
        let mut by_shim = others.iter().filter(|it| it.source == "in_process");
        assert!(probed.len() == 1 && by_shim.all(|it| it.exact), "{run}");
        assert_true(&Recording { run, profile: probed.remove(0) });
    }
}

#[test]
fn a_debugger_can_trace_its_children() {
    let lab = Lab::new();
    let debugger = Command::new(lab.build("gcc", "debugger.c"));
    run(&mut as_nobody(&lab, &debugger));
    run(&mut command(&lab, &[], &debugger));
}
