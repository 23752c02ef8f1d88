//! Compares the ticks that have fired with the CPU time of their threads.
//!
//! A tick does not fire while the kernel throttles its timer, or in a thread that ends within one
//! period. Memory that is used only then would look cold.

use std::time::Duration;

/// A timer stands still for a part of each context switch, which can be much of a thread's time.
/// Up to this share, ticks are taken to be missed evenly, which only lowers their rate.
const USUAL_SHARE_MISSED: f64 = 0.5;

/// The upper bound for a block without a tick is this many periods, which a lower rate stretches.
const PERIODS_IN_BOUND: f64 = 3.0;

/// Totals of one process.
#[derive(Clone, Copy, Default)]
pub struct Reading {
    pub fired: u64,
    /// For how long the timers have run. This includes time that a hypervisor has taken.
    pub timers: Duration,
    /// The CPU time, which leaves that out. `None` once the process has gone.
    pub cpu: Option<Duration>,
    /// The CPU time of the threads that have exited, where some are not reported.
    pub exited: Option<Duration>,
}

pub struct MissedTicks {
    hz: f64,
    first: Reading,
    stolen: Duration,
    /// CPU time in which the timers stood still.
    untimed: Duration,
    exited: Duration,
    missed: i64,
}

impl MissedTicks {
    pub fn new(hz: u32, first: Reading) -> Self {
        let [stolen, untimed, exited] = [Duration::ZERO; 3];
        Self { hz: hz.into(), first, stolen, untimed, exited, missed: 0 }
    }

    /// Tells by how much the count has changed.
    pub fn update(&mut self, now: Reading) -> i64 {
        let timers = now.timers.saturating_sub(self.first.timers);
        if let Some((now, first)) = now.cpu.zip(self.first.cpu) {
            let cpu = now.saturating_sub(first);
            (self.stolen, self.untimed) = (timers.saturating_sub(cpu), cpu.saturating_sub(timers));
        }
        if let Some(exited) = now.exited {
            self.exited = exited.saturating_sub(self.first.exited.unwrap_or_default());
        }
        let due = timers.saturating_sub(self.stolen).as_secs_f64() * self.hz;
        let fired = now.fired.saturating_sub(self.first.fired) as f64;
        let shortfall = (due - fired).max(0.0);
        log::debug!("{shortfall:.0} of {due:.0} ticks have not fired");
        // However small their share, unreported threads may be the only users of a block. Other
        // threads' ticks can follow either clock, so by the slower one they could hide that share.
        let most_due = (timers + self.untimed).as_secs_f64() * self.hz;
        let of_brief_threads = (most_due - fired).min(self.exited.as_secs_f64() * self.hz);
        let of_gaps = match shortfall > USUAL_SHARE_MISSED * due {
            true => shortfall,
            false => shortfall.min(PERIODS_IN_BOUND * shortfall / fired.max(1.0)),
        };
        let missed = of_gaps.max(of_brief_threads) as i64;
        missed - std::mem::replace(&mut self.missed, missed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading(fired: u64, timers_s: u64, cpu_s: Option<u64>) -> Reading {
        let (timers, cpu) = (Duration::from_secs(timers_s), cpu_s.map(Duration::from_secs));
        Reading { fired, timers, cpu, exited: None }
    }

    fn started() -> MissedTicks {
        MissedTicks::new(100, reading(7, 0, Some(50)))
    }

    #[test]
    fn a_throttled_timer_misses_ticks_and_a_paused_machine_does_not() {
        assert_eq!(started().update(reading(7 + 250, 10, Some(60))), 750);
        assert_eq!(started().update(reading(7 + 600, 10, Some(60))), 2);
        assert_eq!(started().update(reading(7 + 950, 10, Some(60))), 0);
        let mut paused = started();
        assert_eq!(paused.update(reading(7 + 400, 10, Some(54))), 0);
        assert_eq!(paused.update(reading(7 + 500, 11, None)), 0);
    }

    #[test]
    fn an_early_shortfall_is_taken_back_once_it_is_a_usual_share() {
        let mut ticks = started();
        assert_eq!(ticks.update(reading(7 + 40, 1, Some(51))), 60);
        assert_eq!(ticks.update(reading(7 + 950, 10, Some(60))), -60);
    }

    #[test]
    fn every_tick_that_unreported_threads_may_have_missed_counts() {
        let exited = Some(Duration::from_millis(250));
        assert_eq!(started().update(Reading { exited, ..reading(7 + 950, 10, Some(60)) }), 25);
        assert_eq!(started().update(Reading { exited, ..reading(7 + 1000, 10, Some(60)) }), 0);
        for (fired, timers_s, cpu_s) in [(900, 9, 60), (900, 10, 59)] {
            let reading = Reading { exited, ..reading(7 + fired, timers_s, Some(cpu_s)) };
            assert_eq!(started().update(reading), 25);
        }
    }
}
