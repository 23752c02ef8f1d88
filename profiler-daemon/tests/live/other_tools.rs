//! Programs under another tool: a sanitizer, a heap checker or a debugger.

use std::process::Command;

use crate::support::{Lab, Ledger, Process, Service, memprofd, run};

/// GCC links the runtime as a library, and clang into the executable.
const SANITIZERS: [(&str, &str); 3] =
    [("gcc", "-fsanitize=address"), ("clang-22", "-fsanitize=address"), ("gcc", "-fsanitize=leak")];

#[test]
fn a_sanitizer_runs_and_suppresses_its_leaks_under_record_and_the_shim() {
    for (compiler, sanitizer) in SANITIZERS {
        let (lab, sampled) = (Lab::new(), Lab::new());
        let mut program = Command::new(lab.build_with(compiler, "sanitized.c", &[sanitizer]));
        let alone = run(&mut program).stdout;
        let recording = lab.record_with(&[], &program);
        assert_eq!(recording.run.stdout, alone);
        recording.profile.assert_true_to(&Ledger::printed_in(&alone));
        assert_eq!(recording.profile.safeguards(), ["sanitizer", "leak_checker"]);

        let recording = sampled.run_recording(&mut sampled.sample_command("1KiB", &program));
        assert_eq!(recording.run.stdout, alone);
        assert!(recording.profile.context_of("site_copy").alloc_bytes > 1_000_000);
    }
}

#[test]
fn a_sanitizer_suppresses_its_leaks_under_attach() {
    let lab = Lab::new();
    let program = lab.build_with("gcc", "sanitized.c", &["-fsanitize=address"]);
    let mut target = Process::start(Command::new(program).arg("wait"));
    target.await_stdout("ready");
    let attach = lab.attach(&target, &[]);
    target.send("\n");
    let truth = Ledger::printed_in(&target.finish().succeeded().stdout);
    attach.finish().succeeded();
    lab.profile().assert_true_to(&truth);
}

#[test]
fn a_sanitized_child_is_profiled_to_its_exit() {
    let lab = Lab::new();
    let program = lab.build_with("gcc", "sanitized.c", &["-fsanitize=address"]);
    let mut script = Command::new("sh");
    script.args(["-c", r#""$0" && "$0" && echo end"#]).arg(&program);
    let truth = Ledger::printed_in(&run(&mut lab.record_command(&[], &script)).stdout);
    let profiles = Vec::from_iter(lab.profiles().into_iter().filter(|it| it.exe == program));
    assert_eq!(Vec::from_iter(profiles.iter().map(|it| &*it.ending)), ["exited"; 2]);
    profiles.iter().for_each(|profile| profile.assert_true_to(&truth));
}

#[test]
fn a_preloaded_wrapper_sees_its_callers() {
    let lab = Lab::new();
    let wrapper = lab.build_with("gcc", "caller_check.c", &["-shared", "-fPIC"]);
    let mut env = Command::new("env");
    env.arg(format!("LD_PRELOAD={}", wrapper.display())).arg(lab.build("gcc", "nested.c"));
    let truth = Ledger::printed_in(&run(&mut lab.record_command(&[], &env)).stdout);
    let profile = lab.profiles().into_iter().find(|it| it.exe == lab.path("nested")).unwrap();
    profile.assert_true_to(&truth);
    assert_eq!(profile.safeguards(), ["records_stacks"]);
}

#[test]
fn the_shim_calls_nothing_that_another_tool_could_intercept() {
    let lab = Lab::new();
    let imports = run(Command::new("nm").args(["-Duj", &lab.shim()])).stdout;
    assert_eq!(imports, "__environ\n__libc_single_threaded\n_dl_debug_addr\n_r_debug\n");
}

#[test]
fn a_command_can_trace_its_children() {
    for links in ["session", "perf"] {
        let lab = Lab::new();
        let debugger = Command::new(lab.build("gcc", "debugger.c"));
        let recording = lab.record_with(&["--links", links], &debugger);
        recording.assert_true_to_ledger();
        assert_eq!(run(&mut lab.sample_command("64", &debugger)).stdout, recording.run.stdout);
    }
}

#[test]
fn a_stripped_sanitizer_checks_its_leaks_under_record() {
    let lab = Lab::new();
    let flags = ["-fsanitize=address", "-static-libasan", "-s"];
    let program = lab.build_with("gcc", "pairs.c", &flags);
    let recording = lab.record_with(&[], Command::new(program).arg("10"));
    assert_eq!(recording.profile.safeguards(), ["sanitizer", "leak_checker"]);
}

#[test]
fn a_program_under_valgrind_is_left_alone() {
    let lab = Lab::new();
    let mut valgrind = Command::new("valgrind");
    valgrind.args(["--quiet", "--tool=none"]).arg(lab.build("gcc", "service.c"));
    let mut recorded = Service::start_with(&mut lab.record_command(&[], &valgrind));
    recorded.keep_blocks();
    let told = recorded.0.finish().succeeded().stderr;
    assert!(told.contains("runs under Valgrind"), "{told}");

    let mut running = Service::start_with(&mut valgrind);
    let mut attach = memprofd();
    attach.args(["attach", &running.pid().to_string(), "-o"]).arg(lab.output_dir());
    let refused = Process::start(&mut attach).finish();
    assert!(
        !refused.status.success() && refused.stderr.contains("runs under Valgrind"),
        "{refused}"
    );
    running.keep_blocks();
}
