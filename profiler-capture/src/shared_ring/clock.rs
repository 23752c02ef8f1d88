//! Turns the times in a ring into those of `CLOCK_MONOTONIC`.
//!
//! The processor's counter takes less than half as long to read as that clock.

use profiler_common::shim::ring::IN_NANOSECONDS;
use profiler_profile::os::monotonic_ns;

use crate::arch;

const CLOCK_SOURCE: &str = "/sys/devices/system/clocksource/clocksource0/current_clocksource";

/// Whether the kernel has found the counter to be steady, and the same on all CPUs.
pub fn trusts_counter() -> bool {
    std::fs::read_to_string(CLOCK_SOURCE).is_ok_and(|name| name.trim() == arch::COUNTER_NAME)
}

/// Both clocks at one moment.
#[derive(Clone, Copy, Default)]
pub struct Reading {
    pub ns: u64,
    pub counter: u64,
}

impl Reading {
    /// The quickest of a few, since a thread may be preempted between the two.
    pub fn now() -> Self {
        let attempt = |_| {
            let (before, ns, after) = (arch::counter(), monotonic_ns(), arch::counter());
            (after.wrapping_sub(before), Self { ns, counter: after % IN_NANOSECONDS })
        };
        (0..3).map(attempt).min_by_key(|it| it.0).unwrap_or_default().1
    }
}

pub struct Clock {
    first: Reading,
    latest: Reading,
    /// The nanoseconds in 2^32 counts.
    rate: u64,
    last_ns: u64,
}

impl Clock {
    /// `first` is from well before any record, and no record is from before `start_ns`.
    pub fn new(first: Reading, start_ns: u64) -> Self {
        Self { first, latest: first, rate: 0, last_ns: start_ns }
    }

    /// Call this with a reading that is later than the records that follow.
    pub fn set(&mut self, latest: Reading) {
        let counts = latest.counter.saturating_sub(self.first.counter).max(1);
        let ns = latest.ns.saturating_sub(self.first.ns);
        (self.latest, self.rate) = (latest, ((u128::from(ns) << 32) / u128::from(counts)) as u64);
    }

    pub fn last_ns(&self) -> u64 {
        self.last_ns
    }

    /// Whatever the process has written, times neither go back nor lie in the future.
    #[inline(always)]
    pub fn ns_of(&mut self, time: u64) -> u64 {
        let ns = match time & IN_NANOSECONDS {
            0 => {
                let counts_ago = self.latest.counter.saturating_sub(time);
                let ns_ago = (u128::from(counts_ago) * u128::from(self.rate)) >> 32;
                self.latest.ns.saturating_sub(ns_ago as u64)
            }
            _ => (time % IN_NANOSECONDS).min(self.latest.ns),
        };
        self.last_ns = self.last_ns.max(ns);
        self.last_ns
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_are_interpolated_and_wild_times_stay_in_order() {
        let mut clock = Clock::new(Reading { ns: 1000, counter: 500 }, 1100);
        clock.set(Reading { ns: 2000, counter: 4500 });
        let times = [0, 2500, 100, 1600 | IN_NANOSECONDS, 1 << 60, u64::MAX];
        assert_eq!(times.map(|it| clock.ns_of(it)), [1100, 1500, 1500, 1600, 2000, 2000]);
    }
}
