//! A token bucket of time.

use std::time::Duration;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Bucket {
    /// Nanoseconds earned in a nanosecond.
    pub rate: f64,
    pub capacity_ns: f64,
    /// Below 0 after an overshoot, which is then paid off.
    tokens_ns: f64,
    spent_ns: f64,
    updated: Duration,
}

impl Bucket {
    pub fn full(rate: f64, capacity_ns: f64, now: Duration) -> Self {
        Self { rate, capacity_ns, tokens_ns: capacity_ns, spent_ns: 0.0, updated: now }
    }

    /// The same bucket, for a total that stands at `spent_ns` now.
    pub fn counted_from(self, spent_ns: f64) -> Self {
        Self { spent_ns, ..self }
    }

    /// The same bucket, with no more than this left.
    pub fn drained_to(self, tokens_ns: f64) -> Self {
        Self { tokens_ns: self.tokens_ns.min(tokens_ns), ..self }
    }

    /// As of the last update.
    pub fn left_ns(&self) -> f64 {
        self.tokens_ns
    }

    pub fn share_left(&self) -> f64 {
        self.tokens_ns / self.capacity_ns
    }

    /// `spent_ns` is the total so far. Gives what is left.
    pub fn update(&mut self, spent_ns: f64, now: Duration) -> f64 {
        let earned_ns = now.saturating_sub(self.updated).as_nanos() as f64 * self.rate;
        self.tokens_ns =
            (self.tokens_ns + earned_ns).min(self.capacity_ns) - (spent_ns - self.spent_ns);
        (self.spent_ns, self.updated) = (spent_ns, now.max(self.updated));
        self.tokens_ns
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_time_earns_no_more_than_the_burst_and_a_debt_is_paid_off() {
        let start = Duration::ZERO;
        let after = |seconds| start + Duration::from_secs(seconds);
        let mut bucket = Bucket::full(0.01, 50e6, start);
        assert_eq!(bucket.update(0.0, after(1000)), 50e6);
        assert_eq!(bucket.update(80e6, after(1000)), -30e6);
        assert_eq!(bucket.update(80e6, after(1004)), 10e6);
    }
}
