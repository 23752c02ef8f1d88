//! Processes that were running before memprofd came, and what must not harm them.

use nix::sys::signal::Signal;

use super::*;
use crate::support::{Daemon, Process};

fn start_waiting(python: Command) -> Process {
    let mut target = Process::start(running_frames(python).arg("wait"));
    target.await_stdout("ready");
    target
}

fn work(target: &mut Process) -> String {
    target.send("\n");
    target.await_stdout("done").to_owned()
}

#[test]
fn an_attach_has_frames_by_probes_and_by_an_inserted_sampler() {
    let inserting = ["--insert", "--sample", "2KiB", "--budget", "90%"];
    for (python, options) in [(conda_forge("3.14"), &["--exact"][..]), (DEBIAN.into(), &inserting)]
    {
        let (lab, mut target) = (Lab::new(), start_waiting(Command::new(python)));
        let mut attach = memprofd();
        attach.args(["attach", &target.pid().to_string(), "--runtime-dir"]).arg(lab.dir());
        let mut attach = Process::start(attach.arg("-o").arg(lab.output_dir()).args(options));
        attach.await_stderr("memprofd: attached");
        let printed = work(&mut target);
        attach.signal(Signal::SIGINT);
        attach.finish().succeeded();
        // A thread's first sample is drawn at a wider interval, which the small block may miss.
        let stacks = stacks_in(&printed)
            .filter(|it| options.len() == 1 || !it.starts_with("without_the_gil"));
        Profile::read(&lab.output_dir(), &[]).assert_has_stacks(stacks);
        target.finish().succeeded();
    }
}

#[test]
fn a_late_daemon_names_the_code_that_is_left_and_no_other() {
    let lab = Lab::new();
    run(Command::new("install").arg(DEBIAN).arg(lab.path("python3")));
    let mut python = Command::new(lab.path("python3"));
    python.env("LD_PRELOAD", lab.shim());
    let mut target = start_waiting(python);
    let (printed, pid) = (work(&mut target), target.pid());
    let daemon = Daemon::start(&lab, &[]);
    daemon.await_state(pid, "probed");
    let folder = run(daemon.client("snapshot").arg(pid.to_string())).stdout;
    let profile = Profile::read(folder.trim().as_ref(), &[]);
    let is_kept = |it: &&str| {
        !["<module>", "copy_", "without_the_gil"].iter().any(|name| it.starts_with(name))
    };
    profile.assert_has_stacks(stacks_in(&printed).filter(is_kept));

    let stacks = profile.contexts.iter().map(Context::python_stack);
    let generated = Vec::from_iter(stacks.filter(|it| it.contains("run_generated")));
    assert!(generated.iter().any(|it| it.starts_with("(unknown Python frames)")), "{generated:#?}");
    assert!(!generated.iter().any(|it| it.contains("generated-")), "{generated:#?}");
}

#[test]
fn a_stack_past_the_limit_keeps_its_innermost_frames_and_says_that_more_follow() {
    let source = "import sys; sys.setrecursionlimit(9000)\nf = lambda n: f(n - 1) if n else bytes(1 << 24)\nf(3000)";
    for mode in [&["--exact"][..], &["--in-process"], &["--in-process", "--sample", "64KiB"]] {
        let (profile, _) =
            record(&Lab::new(), mode, Command::new(conda_forge("3.13")).args(["-c", source]));
        let stack = profile.contexts[0].python_stack();
        let expected = "<lambda> <string>:2\t".repeat(2000) + "(unknown Python frames) :0";
        assert!(stack == expected, "{mode:?}: {stack}");
    }
}

/// Python frees the state of a daemon thread, while that may be allocating without the GIL.
#[test]
fn threads_that_allocate_while_python_shuts_down_are_unharmed() {
    let source = "
import os, threading
def work():
    while True:
        os.listdir('/')
for _ in range(8):
    threading.Thread(target=work, daemon=True).start()
";
    for python in [DEBIAN.into(), conda_forge("3.12"), conda_forge("3.14")] {
        let mut command = Command::new(python);
        command.args(["-c", source]).env("PYTHONMALLOC", "malloc").env("MALLOC_PERTURB_", "165");
        let (profile, _) = record(&Lab::new(), &["--in-process", "--sample", "2KiB"], &command);
        assert!(profile.contexts.iter().any(|it| it.python_stack().starts_with("work <string>:5")));
    }
}
