use profiler_common::mib::{BlockLife, MemInfoBlock};

use super::*;
use crate::snapshot::{Context, Ending, Merger, Snapshot, Uncertainty, scale_mib};

fn live_block(size: u64, seconds: u64, accesses: u64, hz: u32) -> ContextStats {
    let life = BlockLife { size, accesses, dealloc_ms: seconds * 1000, ..BlockLife::default() };
    let mib = MemInfoBlock::of_block(life);
    let mut stats = ContextStats { mib, live_count: 1, live_bytes: size, ..Default::default() };
    stats.evidence.watch(size, seconds * 1_000_000, hz);
    stats
}

fn class(stats: &ContextStats) -> Class {
    stats.class(&Capture::default())
}

fn reason(stats: &ContextStats) -> Reason {
    stats.reason(&Capture::default())
}

#[test]
fn no_ticks_is_cold_only_where_the_bound_says_so() {
    assert_eq!(class(&live_block(4_000_000, 200, 0, 1000)), Class::Cold);
    assert_eq!(reason(&live_block(4_000_000, 200, 0, 0)), Reason::NotMeasured);
    assert_eq!(class(&live_block(2_000_000, 200, 0, 1000)).name(), "unknown");
}

#[test]
fn what_it_says_would_settle_it_does() {
    let Reason::TooFewTicks { seconds: Some(more), hz: Some(hz) } =
        reason(&live_block(1_000_000, 200, 0, 1000))
    else {
        panic!("nothing would settle it");
    };
    assert_eq!(class(&live_block(1_000_000, 201 + more as u64, 0, 1000)), Class::Cold);
    assert_ne!(class(&live_block(1_000_000, 199 + more as u64, 0, 1000)), Class::Cold);
    assert_eq!(class(&live_block(1_000_000, 200, 0, hz)), Class::Cold);
}

#[test]
fn a_short_life_is_not_cold_once_it_is_over() {
    let stats = live_block(1 << 30, 10, 0, 1000);
    assert_eq!(reason(&stats), Reason::TooFewTicks { seconds: Some(190.0), hz: None });
    assert_eq!(
        stats.class(&Capture { ending: Ending::Exited, ..Capture::default() }),
        Class::NotCold
    );
}

#[test]
fn system_calls_unwatched_blocks_and_unseen_time_each_rule_out_cold() {
    let spoilers: [fn(&mut Evidence); 3] =
        [|it| it.kernel_ticks = 3, |it| it.unwatched_blocks = 1, |it| it.unseen_s = 1.0];
    for spoil in spoilers {
        let mut stats = live_block(100_000_000, 200, 0, 1000);
        spoil(&mut stats.evidence);
        assert_eq!(class(&stats).name(), "unknown");
    }
}

#[test]
fn two_stray_ticks_in_the_kernel_are_no_veto() {
    let mut stats = live_block(100_000_000, 200, 0, 1000);
    stats.evidence.kernel_ticks = 2;
    assert_eq!(class(&stats), Class::Cold);
}

/// Live blocks of 256 bytes, sampled at 64 KiB, whose pages were touched for a share of the time.
fn placed(samples: u64, seconds: u64, touched_share: f64) -> ContextStats {
    let mut stats = live_block(256, seconds, 0, 0);
    let count = 256 * samples;
    scale_mib(&mut stats.mib, |total| *total *= count);
    (stats.live_count, stats.live_bytes) = (count, 256 * count);
    let count_variance = (255 * count) as f64;
    let bytes_variance = 65_536.0 * count_variance;
    stats.uncertainty =
        Some(Uncertainty { count_variance, bytes_variance, ..Default::default() }.into());
    let pages = PageEvidence {
        blocks: samples,
        samples: samples as f64,
        new_samples: samples as f64,
        readings: samples * seconds,
        watched_s: seconds as f64,
        seconds: (count * seconds) as f64,
        touched_seconds: touched_share * (count * seconds) as f64,
        ..PageEvidence::default()
    };
    stats.pages = Some(pages.concluded(0.0, 0.0).into());
    stats
}

fn with_pages(mut stats: ContextStats, change: impl Fn(&mut PageEvidence)) -> ContextStats {
    let pages = stats.pages.as_deref_mut().unwrap();
    change(pages);
    *pages = pages.concluded(0.0, 0.0);
    stats
}

fn merged(parts: &[&ContextStats]) -> ContextStats {
    let mut merger = Merger::default();
    for &stats in parts {
        let contexts = vec![Context { stats: stats.clone(), ..Context::default() }];
        merger.add(Snapshot { contexts, ..Snapshot::default() });
    }
    merger.sum().unwrap().contexts[0].stats.clone()
}

#[test]
fn pages_make_cold_what_is_old_untouched_and_often_sampled() {
    assert!(matches!(reason(&placed(100, 240, 0.01)), Reason::Untouched(_)));
    assert_eq!(reason(&placed(100, 240, 0.2)), Reason::Touched);
    assert_eq!(reason(&placed(3, 10_000, 0.0)), Reason::TooFewSamples);
    let partly_busy = with_pages(placed(100, 240, 0.03), |it| it.busy_seconds = it.touched_seconds);
    assert_eq!(reason(&partly_busy), Reason::Touched);
    let mut vetoed = placed(100, 240, 0.01);
    vetoed.evidence.operand_ticks = 5;
    vetoed.mib.total_lifetime_access_density = 100 * vetoed.mib.alloc_count;
    assert_eq!(reason(&vetoed), Reason::ManyAccesses);
}

#[test]
fn few_survivors_need_a_longer_life_and_it_says_how_much() {
    for (samples, seconds) in [(8, 220), (100, 20)] {
        let Reason::TooFewReadings { seconds: Some(more) } = reason(&placed(samples, seconds, 0.0))
        else {
            panic!("nothing would settle it");
        };
        assert_eq!(class(&placed(samples, seconds + more.ceil() as u64, 0.0)), Class::Cold);
        assert_eq!(class(&placed(samples, seconds + (0.9 * more) as u64, 0.0)), Class::Unknown);
    }
}

#[test]
fn blind_readings_count_against_cold() {
    let blind = |share: f64| {
        with_pages(placed(100, 240, 0.05), |it| {
            it.set_blind_spot(BlindSpot::Forked);
            it.blind_seconds = share * it.seconds;
        })
    };
    assert_eq!(class(&blind(0.01)), Class::Cold);
    assert_eq!(class(&blind(0.06)), Class::Unknown);
    assert_eq!(reason(&blind(0.5)), Reason::Blind(BlindSpot::Forked));
}

#[test]
fn evidence_adds_up_beside_a_profile_that_knows_nothing() {
    let ignorant = live_block(1_000_000, 300, 0, 0);
    for half in [placed(5, 1000, 0.0), live_block(2_000_000, 200, 0, 1000)] {
        assert_eq!(class(&half), Class::Unknown);
        assert_eq!(class(&merged(&[&half, &ignorant, &half])), Class::Cold);
    }
}

#[test]
fn only_a_profile_that_saw_it_hot_or_short_lived_erases_cold() {
    let mut burst = placed(100_000, 0, 0.0);
    burst.censor_live();
    let blind = with_pages(placed(1000, 240, 0.0), |it| it.blind_seconds = it.seconds);
    let harmless = [burst, blind, placed(1000, 2, 0.0), live_block(1 << 30, 1, 0, 0)];
    let mut dense = live_block(1000, 10, 1 << 30, 1000);
    dense.evidence.operand_ticks = 100;
    let freed = ContextStats { live_count: 0, live_bytes: 0, ..placed(10_000, 1, 0.0) };
    let harmful = [placed(1, 60, 1.0), dense, freed];
    for cold in [placed(100, 240, 0.0), live_block(4_000_000, 200, 0, 1000)] {
        for (others, expected) in [(&harmless[..], Class::Cold), (&harmful, Class::NotCold)] {
            for (index, other) in others.iter().enumerate() {
                let twice = merged(&[&merged(&[other, &cold]), other]);
                let sums = [merged(&[&cold, other]), twice];
                assert_eq!(sums.each_ref().map(class), [expected; 2], "{index}: {sums:#?}");
            }
        }
    }
}

#[test]
fn a_restart_does_not_count_the_same_samples_again() {
    let again = with_pages(placed(5, 2000, 0.0), |it| it.new_samples = 0.0);
    assert_eq!(reason(&merged(&[&placed(5, 1000, 0.0), &again])), Reason::TooFewSamples);
}
