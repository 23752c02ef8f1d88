//! Processes with more threads than memprofd keeps track of. What it misses is counted, and nothing
//! is then cold.

use std::process::Command;

use nix::sys::signal::Signal;

use crate::support::{Lab, Process, Profile};

fn attach(idle_threads: &str, letters: &str) -> Profile {
    let lab = Lab::new();
    let mut target = Process::start(Command::new(lab.build("gcc", "crowd.c")).arg(idle_threads));
    target.await_stdout("ready");
    let attach = lab.attach(&target, &[]);
    target.obey(letters);
    attach.signal(Signal::SIGINT);
    attach.finish().succeeded();
    lab.profile()
}

#[test]
fn a_call_that_other_threads_evict_while_it_is_blocked_is_counted() {
    let profile = attach("0", "kb");
    assert!(profile.contexts.iter().all(|it| it.site() != Some("site_blocked")));
    assert_eq!((profile.losses["evicted_calls"], &*profile.basis), (1, "lower_bound"));
    assert_eq!(profile.context_of("site_large").evidence.as_ref().unwrap().unwatched_blocks, 1);
}

#[test]
fn brief_threads_that_the_kernel_does_not_report_count_against_cold() {
    let profile = attach("300", "kt");
    let (ticks, large) = (&profile.ticks, profile.context_of("site_large"));
    assert!(ticks["brief_threads"] == 0 && ticks["missed"] > 3, "{ticks:?}");
    assert_eq!(large.evidence.as_ref().unwrap().unseen_s, ticks["missed"] as f64 / 1000.0);
}
