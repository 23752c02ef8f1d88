//! What one process may spend, and when it spends less.

use super::*;

fn one(source: Source, load: f64) -> (Host, u32) {
    let mut host = Host::new(1, Duration::ZERO);
    let pid = host.spawn(0, source, load, 100 << 20);
    (host, pid)
}

#[test]
fn a_settled_process_is_rarely_probed_until_something_changes() {
    let changes: [fn(&mut Program); 4] = [
        |it| it.anonymous_bytes += 10 << 20,
        |it| it.usage.cpu_share *= 3.0,
        |it| it.usage.contexts += 100,
        |it| it.load /= 10.0,
    ];
    for (index, change) in changes.into_iter().enumerate() {
        let (mut host, pid) = one(Source::Allocator, 0.3);
        host.run_for(120);
        let (windows, lost, probed) = host.measure(pid, 60);
        assert!(
            (6..=20).contains(&windows) && lost < 0.15 * BUDGET && probed < 0.004,
            "{windows} {lost} {probed}"
        );
        assert!(host.governor.overhead(pid) < 0.15 * BUDGET);
        change(host.program(pid));
        let lost = Vec::from_iter((0..10).map(|_| host.measure(pid, 10).1));
        assert!(lost.iter().any(|&it| it > 0.7 * BUDGET), "change {index}: {lost:?}");
    }
}

#[test]
fn a_process_that_keeps_growing_never_settles() {
    let (mut host, pid) = one(Source::Allocator, 0.3);
    for _ in 0..20 {
        host.program(pid).anonymous_bytes += 5 << 20;
        assert!(host.measure(pid, 10).1 > 0.7 * BUDGET);
    }
}

#[test]
fn a_slow_leak_keeps_its_windows_and_pays_for_the_reading_of_its_blocks() {
    let (mut host, pid) = one(Source::Allocator, 0.3);
    host.program(pid).usage.is_growing = true;
    host.run_for(120);
    assert!(host.measure(pid, 60).1 > 0.7 * BUDGET);
    let lost = (0..60).map(|_| {
        host.program(pid).usage.overhead.reading_ns += BUDGET / 2.0 * 1e9;
        host.measure(pid, 1).1 / 60.0
    });
    assert!((0.3..0.6).contains(&(lost.sum::<f64>() / BUDGET)));
    assert!((0.8..1.2).contains(&(host.governor.overhead(pid) / BUDGET)));
}

#[test]
fn time_that_a_process_waits_for_a_cpu_earns_nothing() {
    let (mut host, pid) = one(Source::Allocator, 0.015);
    host.program(pid).usage.waiting_share = 0.985;
    let (windows, lost, _) = host.measure(pid, 60);
    assert!(windows > 0 && lost / 0.015 < 1.25 * BUDGET, "{lost}");
    assert!((0.5..1.25).contains(&(host.governor.overhead(pid) / BUDGET)));
}

#[test]
fn a_process_that_could_not_pay_for_a_window_gets_none_until_it_can() {
    let cases = [
        (
            Usage { waiting_share: 0.999, ..Usage::default() },
            RestCause::ShortOfCpu { is_unaffordable: true },
        ),
        (Usage { lasting_shares: [0.02, 0.0, 0.001], ..Usage::default() }, RestCause::Forks),
        (Usage { lasting_shares: [0.0, 0.01, 0.0], ..Usage::default() }, RestCause::Threads),
        (Usage { lasting_shares: [0.003, 0.003, 0.004], ..Usage::default() }, RestCause::Switches),
    ];
    for (usage, cause) in cases {
        let (mut host, pid) = one(Source::Allocator, 0.001);
        host.program(pid).usage = usage;
        assert_eq!((host.measure(pid, 60).0, host.governor.rest_cause(pid)), (0, Some(cause)));
        host.program(pid).usage = Usage::default();
        assert_eq!(host.measure(pid, 10).0, 1);
    }
}

#[test]
fn the_costs_that_outlast_the_probes_are_reported_and_leave_less_for_windows() {
    let (mut host, pid) = one(Source::Allocator, 0.3);
    host.run_for(2);
    host.program(pid).usage.lasting_shares = [0.008, 0.0, 0.0];
    assert!(host.measure(pid, 25).1 < 0.25 * BUDGET);
    assert!((0.8..1.3).contains(&(host.governor.overhead(pid) / BUDGET)));
}

#[test]
fn children_get_a_quarter_of_the_budget() {
    let (mut host, pid) = one(Source::Allocator, 0.9);
    host.program(pid).forks = true;
    host.run_for(10);
    let (windows, lost, _) = host.measure(pid, 600);
    assert!(windows > 50 && lost < 0.3 * BUDGET, "{lost}");
}

#[test]
fn the_shim_sheds_costly_perf_events_and_keeps_its_one_window() {
    let (mut host, pid) = one(Source::Shim, 0.001);
    host.program(pid).sheddable_load = 0.1;
    let (windows, lost, probed) = host.measure(pid, 60);
    assert!(windows == 1 && probed > 0.99 && lost < BUDGET, "{lost}");
    assert_eq!(host.program(pid).plan.unwrap().config.sample_bytes, DEFAULT_INTERVAL);
    host.program(pid).sheddable_load = 0.0;
    host.run_for(10);
    assert!(!host.program(pid).plan.unwrap().sheds_perf_events);
}

#[test]
fn a_stop_of_memprofd_leaves_the_sampling_as_it_was() {
    for (source, sample_bytes) in [(Source::Shim, DEFAULT_INTERVAL), (Source::Allocator, 0)] {
        let (mut host, pid) = one(source, 0.001);
        for _ in 0..5 {
            host.run_for(5);
            let now = host.now;
            host.program(pid).usage.was_interrupted = true;
            host.program(pid).detach(now);
            host.run_for(1);
            assert_eq!(host.program(pid).plan.unwrap().config.sample_bytes, sample_bytes);
        }
    }
}
