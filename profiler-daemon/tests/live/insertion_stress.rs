//! A few rounds of `cargo xtask insertions`. Every third target is enough for each allocator.

use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::support::{Lab, Process, Profile, maps, memprofd, poll_every};
use crate::watchful;

fn insert(lab: &Lab, target: &Process, output: &str) -> Process {
    let mut attach = memprofd();
    attach.args(["attach", &target.pid().to_string(), "--insert", "--sample", "8KiB"]);
    // The default would widen the interval for a target that forks and switches this often.
    attach.args(["--budget", "100%", "-o"]);
    Process::start(attach.arg(lab.path(output)))
}

fn has_sampler(target: &Process) -> bool {
    let maps = maps(target.pid());
    assert!(!maps.is_empty(), "the target has ended");
    maps.contains("memprofd-sampler")
}

#[test]
fn no_target_notices_an_insertion_that_is_killed_or_the_one_after_it() {
    let lab = Lab::new();
    for (index, variant) in watchful::variants(lab.dir()).unwrap().iter().step_by(3).enumerate() {
        let mut target = Process::start(&mut variant.command());
        target.await_stdout("ready");
        if index % 2 == 0 {
            let killed = insert(&lab, &target, "killed");
            poll_every(Duration::from_micros(200), || has_sampler(&target).then_some(()));
            drop(killed);
            target.obey(watchful::PLAIN_PLUGIN);
        }

        let mut attach = insert(&lab, &target, &format!("{variant}.out"));
        attach.await_stderr(&format!("memprofd: process {} has the sampler", target.pid()));
        target.send(watchful::SLOW_DOWN);
        attach.await_stderr("memprofd: attached");
        target.obey(watchful::COMPARING_PLUGIN);
        target.send(watchful::SLOW_DOWN);
        attach.signal(Signal::SIGTERM);
        attach.finish().succeeded();
        let profiles = Profile::all_under(&lab.path(&format!("{variant}.out")));
        let profile = profiles.iter().find(|it| it.pid == target.pid()).unwrap();
        assert_eq!(profile.source, "shim", "{variant}");
        assert!(!profile.contexts.is_empty(), "{variant} has no samples");

        let finished = target.finish().succeeded();
        assert!(
            finished.stdout.ends_with("unharmed\n") && finished.stderr.is_empty(),
            "{finished}"
        );
    }
}

#[test]
fn the_target_notices_a_stop_and_a_careless_wrapper() {
    let lab = Lab::new();
    let plugin = lab.build_with("gcc", "watchful_plugin.c", &["-shared", "-fPIC"]);
    let mut watchful = Command::new(lab.build("gcc", "watchful.c"));
    watchful.arg(plugin);

    let mut target = Process::start(&mut watchful);
    target.await_stdout("ready");
    target.stop();
    target.signal(Signal::SIGCONT);
    assert!(target.await_stderr("harmed: wait_for_").contains("errno 4"));

    for (harm, words) in [("ERRNO", "set errno"), ("MASK", "signal mask"), ("REGISTER", "register")]
    {
        let flags = ["-shared", "-fPIC", &format!("-D{harm}")];
        let wrapper = lab.build_with("gcc", "careless_malloc.c", &flags);
        let mut target = Process::start(watchful.env("LD_PRELOAD", wrapper));
        let printed = target.await_stderr("harmed: ");
        assert!(printed.contains(words), "{harm}: {printed}");
    }
}
