//! Tells from a context's live bytes over time whether it is a leak suspect.

use super::{Capture, ContextStats};

/// Growth cannot be judged from fewer readings.
const MIN_READINGS: usize = 8;

/// Growth has stopped if the time since the last rise is this many times the mean time between
/// rises.
const STALL_GAPS: f64 = 4.0;

/// Live bytes that have risen steadily. This is also the stored form, so a tag is never reused.
#[derive(Clone, Copy, PartialEq, prost::Message, serde::Serialize)]
pub struct Growth {
    #[prost(double, tag = "1")]
    pub bytes_per_second: f64,
    /// For how long it was seen growing, as far back as the readings go.
    #[prost(double, tag = "2")]
    pub age_seconds: f64,
    /// How long ago a gap ended the readings that showed it. 0 if the latest readings show it.
    #[prost(double, tag = "3")]
    pub unconfirmed_seconds: f64,
}

impl Growth {
    /// `history` is the live bytes at intervals of `step_ns`, up to now. `variance` is that of
    /// `live_bytes`.
    pub fn of(history: &[u64], live_bytes: u64, variance: f64, step_ns: u64) -> Option<Self> {
        if history.len() + 1 < MIN_READINGS {
            return None;
        }
        let readings = Vec::from_iter(history.iter().chain([&live_bytes]).map(|&it| it as f64));
        let (first, last) = (readings[0], readings[readings.len() - 1]);
        let (mut highest, mut deepest_fall) = (first, 0.0);
        let rises: Vec<usize> = (1..readings.len())
            .filter(|&at| {
                let is_rise = readings[at] > highest;
                highest = highest.max(readings[at]);
                deepest_fall = f64::max(deepest_fall, highest - readings[at]);
                is_rise
            })
            .collect();
        let &[began, _, .., latest] = &rises[..] else { return None };

        let floor = |third: usize| {
            let part = &readings[third * readings.len() / 3..(third + 1) * readings.len() / 3];
            part.iter().copied().fold(f64::INFINITY, f64::min)
        };
        // The readings miss the bottom of a swing by chance, which must not pass for a rise.
        let floor_rises =
            floor(0) <= floor(1) && floor(1) <= floor(2) && floor(2) - floor(0) > deepest_fall;
        let usual_gap = (latest + 1 - began) as f64 / rises.len() as f64;
        let goes_on =
            (readings.len() - 1 - latest) as f64 <= STALL_GAPS * usual_gap && last >= 0.8 * highest;
        let middle = readings[readings.len() / 2];
        let keeps_its_rate = 5.0 * (last - middle) >= middle - first;
        let is_above_noise = last - first > 2.0 * (variance * (1.0 + first / last)).sqrt();

        // The last reading comes less than a full step after the one before it.
        let age_seconds = ((readings.len() - began) as f64 - 0.5) * step_ns as f64 * 1e-9;
        (floor_rises && goes_on && keeps_its_rate && is_above_noise && age_seconds > 0.0).then(
            || {
                let bytes_per_second = (last - first) / age_seconds;
                Self { bytes_per_second, age_seconds, unconfirmed_seconds: 0.0 }
            },
        )
    }

    /// The growth of one context before a gap and after it.
    pub fn followed_by(self, later: Self) -> Self {
        let bytes = |it: Self| it.bytes_per_second * it.age_seconds;
        let age_seconds = self.age_seconds + later.age_seconds;
        Self { bytes_per_second: (bytes(self) + bytes(later)) / age_seconds, age_seconds, ..later }
    }

    /// The growth of two contexts together.
    pub(super) fn plus(self, other: Self) -> Self {
        Self {
            bytes_per_second: self.bytes_per_second + other.bytes_per_second,
            age_seconds: self.age_seconds.max(other.age_seconds),
            unconfirmed_seconds: self.unconfirmed_seconds.min(other.unconfirmed_seconds),
        }
    }
}

impl ContextStats {
    pub fn growth(&self, capture: &Capture) -> Option<Growth> {
        self.growth_at_step(capture.history_step_ns)
    }

    fn growth_at_step(&self, step_ns: u64) -> Option<Growth> {
        let variance = self.uncertainty().live_bytes_variance;
        let latest = Growth::of(&self.history, self.live_bytes, variance, step_ns);
        self.earlier_growth
            .as_deref()
            .copied()
            .into_iter()
            .chain(latest)
            .reduce(Growth::followed_by)
    }

    /// Replaces the history with what it shows. The readings of different processes are taken at
    /// different times, so they cannot be added up.
    pub(super) fn judge_history(&mut self, step_ns: u64) {
        if !self.history.is_empty() {
            self.earlier_growth = self.growth_at_step(step_ns).map(Box::new);
            self.history = Vec::new();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn growth(live_bytes: impl Fn(u64) -> u64) -> Option<Growth> {
        let history = (0..30).map(&live_bytes).collect();
        let stats = ContextStats { history, live_bytes: live_bytes(30), ..ContextStats::default() };
        stats.growth(&Capture { history_step_ns: 1_000_000_000, ..Capture::default() })
    }

    #[test]
    fn a_leak_is_found_with_its_rate_and_age_also_in_steps_or_under_churn() {
        let steady = growth(|second| 1000 * second).unwrap();
        assert_eq!(
            (steady.age_seconds.ceil(), (steady.bytes_per_second / 100.0).round()),
            (30.0, 10.0)
        );
        assert_eq!(
            growth(|second| 1000 * second.saturating_sub(15)).unwrap().age_seconds.ceil(),
            15.0
        );
        assert!(growth(|second| second / 7 * 500_000).is_some());
        assert!(growth(|second| 1000 * second + second % 3 * 2000).is_some());
    }

    #[test]
    fn what_levels_off_or_comes_and_goes_is_no_leak() {
        assert_eq!(growth(|second| 1000 * second.min(20)), None);
        assert_eq!(growth(|second| (1e6 * (1.0 - (-(second as f64) / 4.0).exp())) as u64), None);
        assert_eq!(growth(|second| second % 8 * 1000), None);
        assert_eq!(growth(|second| if second < 30 { 1000 * second } else { 0 }), None);
        assert_eq!(growth(|_| 5000), None);
    }
}
