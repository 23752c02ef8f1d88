//! No process takes the host's budget from the others.

use super::*;

#[test]
fn a_quiet_process_keeps_its_window_through_an_attach_of_busy_ones() {
    let mut host = Host::new(1, Duration::ZERO);
    let [quiet, others @ ..] =
        [1e-4, 0.5, 0.5, 0.5, 0.5].map(|load| host.spawn(0, Source::Allocator, load, 1));
    let bystander = host.spawn(0, Source::Allocator, 0.5, 1);
    host.run_for(5);
    let attach = Policy { budget: Some(0.1), config: CaptureConfig::default() };
    others.into_iter().for_each(|pid| host.governor.set_secondary(pid, Some(attach)));
    for _ in 0..12 {
        assert!(host.measure(bystander, 10).0 > 0);
    }
    assert!(host.program(others[0]).overhead_ns > 0.05 * 120e9);
    assert!(host.program(quiet).windows == 1 && host.program(quiet).plan.is_some());
}

#[test]
fn a_host_over_its_budget_cuts_off_costly_processes_and_not_a_quiet_one() {
    let mut host = Host::new(2, Duration::ZERO);
    let quiet = host.spawn(0, Source::Allocator, 1e-4, 1);
    let costly = Vec::from_iter((1..=20).map(|file| host.spawn(file, Source::Allocator, 0.009, 1)));
    host.run_for(600);
    host.assert_within_limits();
    assert!(costly.into_iter().any(|pid| host.program(pid).windows > 1));
    assert!(host.program(quiet).windows == 1 && host.program(quiet).plan.is_some());
}

#[test]
fn a_small_busy_process_has_windows_all_along_among_400_quiet_ones() {
    let mut host = Host::new(3, Duration::ZERO);
    host.attach_ns = 60e6;
    let quiet = Vec::from_iter((0..400).map(|_| host.spawn(0, Source::Allocator, 1e-5, 1 << 20)));
    let busy = host.spawn(0, Source::Allocator, 0.5, 1);
    for span in 0..60 {
        assert!(host.measure(busy, 10).0 > 0, "span {span}");
        host.assert_within_limits();
    }
    assert!(quiet.into_iter().all(|pid| host.program(pid).windows > 0));
}

#[test]
fn a_round_that_would_take_hours_is_not_hurried() {
    let mut host = Host::new(4, Duration::ZERO);
    host.attach_ns = 200e6;
    (0..2000).for_each(|_| _ = host.spawn(0, Source::Allocator, 1e-5, 1 << 20));
    host.run_for(200);
    let before_ns = host.linking_ns;
    host.run_for(200);
    let share = (host.linking_ns - before_ns) / 200e9 / (LIMITS.budget * PROCESSORS as f64);
    assert!((0.1..0.4).contains(&share), "{share}");
}
