//! The limits hold, and every process gets its turn.

use super::*;

#[test]
fn thousands_of_processes_that_come_and_go_stay_within_every_limit_and_all_get_probed() {
    for seed in 0..3 {
        let mut host = Host::new(seed, Duration::ZERO);
        let services = Vec::from_iter((0..3000).map(|_| host.spawn_any(0..=3)));
        let mut brief = std::collections::VecDeque::new();
        while host.now - host.started < Duration::from_secs(300) {
            brief.extend((0..3).map(|_| host.spawn_any(0..=0)));
            for pid in brief.drain(..brief.len().saturating_sub(30)) {
                let program = host.programs.remove(&pid).unwrap();
                host.governor.remove(pid, &program.usage(host.now));
            }
            host.step();
            host.assert_within_limits();
        }
        let unseen = services.iter().filter(|pid| host.programs[pid].windows == 0).count();
        assert_eq!(unseen, 0, "seed {seed}");
    }
}

#[test]
fn busy_processes_that_together_exceed_the_hosts_budget_are_held_to_it() {
    let mut host = Host::new(1, Duration::ZERO);
    let pids = Vec::from_iter((0..2000).map(|file| host.spawn(file, Source::Allocator, 0.5, 1)));
    while host.now - host.started < Duration::from_secs(600) {
        host.step();
        host.assert_within_limits();
    }
    assert!(pids.iter().filter(|pid| host.programs[pid].windows > 0).count() > 500);
}

#[test]
fn the_same_seed_gives_the_same_actions() {
    let now = Duration::ZERO;
    let actions = |seed| {
        let mut host = Host::new(seed, now);
        (0..200).for_each(|_| _ = host.spawn_any(0..=1));
        Vec::from_iter((0..300).flat_map(|_| host.step()))
    };
    assert!(actions(7) == actions(7) && actions(7) != actions(8));
}

#[test]
fn a_quiet_process_keeps_one_window_and_a_busy_one_is_sampled_in_many() {
    let mut host = Host::new(2, Duration::ZERO);
    let [quiet, busy] = [0.002, 0.5].map(|load| host.spawn(0, Source::Allocator, load, 1));
    host.run_for(30);
    let (quiet, busy) = (&host.programs[&quiet], &host.programs[&busy]);
    assert_eq!((quiet.windows, quiet.plan.unwrap().config.sample_bytes), (1, 0));
    assert!(busy.windows > 20 && busy.overhead_ns > 0.8 * BUDGET * 30e9, "{}", busy.windows);
    host.assert_within_limits();
}

#[test]
fn the_shims_interval_widens_without_a_gap_and_narrows_again() {
    let mut host = Host::new(3, Duration::ZERO);
    let pid = host.spawn(0, Source::Shim, 0.05, 1);
    let interval = |host: &Host| host.programs[&pid].plan.unwrap().config.sample_bytes;
    host.run_for(30);
    assert!(interval(&host) >= 8 * DEFAULT_INTERVAL);
    host.programs.get_mut(&pid).unwrap().load = 1e-5;
    host.run_for(120);
    assert_eq!((interval(&host), host.programs[&pid].windows), (DEFAULT_INTERVAL, 1));
}

#[test]
fn a_watched_process_is_probed_at_the_next_step_ahead_of_a_crowd() {
    let mut host = Host::new(4, Duration::ZERO);
    (0..1000).for_each(|_| _ = host.spawn(0, Source::Allocator, 1e-5, 1 << 30));
    let pid = host.spawn(0, Source::Allocator, 1e-5, 1);
    host.run_for(5);
    assert_eq!(host.programs[&pid].windows, 0);
    host.governor.watch(pid, host.now);
    host.step();
    assert_eq!(host.programs[&pid].windows, 1);
    host.assert_within_limits();
}

#[test]
fn an_exact_attach_lifts_the_budget_only_while_it_lasts() {
    let mut host = Host::new(5, Duration::ZERO);
    let pid = host.spawn(0, Source::Allocator, 0.5, 1);
    host.run_for(10);
    host.governor
        .set_secondary(pid, Some(Policy { budget: None, config: CaptureConfig::default() }));
    // The attachment would hold a plan back until its links have closed.
    host.programs.get_mut(&pid).unwrap().closed_at = host.now;
    host.run_for(1);
    let windows = host.programs[&pid].windows;
    host.run_for(10);
    let program = &host.programs[&pid];
    assert_eq!(
        (program.windows, program.plan),
        (windows, Some(Plan::unlimited(CaptureConfig::default())))
    );

    host.governor.set_secondary(pid, None);
    host.step();
    let before_ns = host.programs[&pid].overhead_ns;
    host.run_for(10);
    assert!(host.programs[&pid].overhead_ns - before_ns < BUDGET * 11e9 + BURST_NS);
}
