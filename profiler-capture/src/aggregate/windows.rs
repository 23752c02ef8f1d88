//! Tracks when a process was probed, and by how much to scale each window to cover the gaps.

use profiler_profile::snapshot::Coverage;

use crate::event::Window;

/// A window is corrected for the slowdown in it up to this share. Past it, the time that is left
/// for the process's own work is too uncertain to divide by.
const MAX_CORRECTION: f64 = 0.5;

/// If the gap after the last window is a larger share of the time, the totals are a lower bound.
const SMALL_GAP: f64 = 0.1;

/// Times are since the first window began.
#[derive(Default)]
pub(super) struct Windows {
    coverage: Coverage,
    open_since_ns: Option<u64>,
    last_end_ns: u64,
}

impl Windows {
    pub fn have_begun(&self) -> bool {
        self.coverage.windows > 0
    }

    pub fn begin(&mut self, ns: u64) {
        self.coverage.unprobed_ns += ns.saturating_sub(self.last_end_ns);
        self.coverage.windows += 1;
        self.open_since_ns = Some(ns);
    }

    pub fn note_sampling(&mut self, window: &Window) {
        self.coverage.sample_bytes = self.coverage.sample_bytes.max(window.sample_bytes);
        self.coverage.lacks_mappings |= !window.sees_mappings;
        self.coverage.set_source(window.source.max(self.coverage.source()));
    }

    /// Gives the factor by which the window stands for itself and the gap before it.
    pub fn end(&mut self, ns: u64, overhead_ns: f64) -> f64 {
        let Some(start_ns) = self.open_since_ns.take() else { return 1.0 };
        let gap_ns = start_ns.saturating_sub(self.last_end_ns) as f64;
        self.last_end_ns = ns;
        let length_ns = ns.saturating_sub(start_ns).max(1) as f64;
        let slowed = overhead_ns / length_ns;
        self.coverage.is_understated |= gap_ns > 0.0 && slowed > MAX_CORRECTION;
        1.0 + gap_ns / (length_ns * (1.0 - slowed.min(MAX_CORRECTION)))
    }

    pub fn coverage(&self, now_ns: u64) -> Coverage {
        let mut coverage = self.coverage;
        let unscaled_ns = self.open_since_ns.unwrap_or(now_ns).saturating_sub(self.last_end_ns);
        coverage.is_understated |= unscaled_ns as f64 > SMALL_GAP * now_ns as f64;
        if self.open_since_ns.is_none() {
            coverage.unprobed_ns += unscaled_ns;
        }
        coverage
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_stands_for_the_gap_before_it_at_the_unslowed_rate() {
        let mut windows = Windows::default();
        windows.begin(0);
        assert!(windows.coverage(50).is_whole());
        assert_eq!(windows.end(100, 99.0), 1.0);
        windows.begin(900);
        assert_eq!(windows.end(1000, 20.0), 11.0);
        let coverage = windows.coverage(1050);
        assert_eq!((coverage.unprobed_ns, coverage.is_understated), (850, false));
        assert!(windows.coverage(2000).is_understated);
    }

    #[test]
    fn a_window_that_is_mostly_overhead_gives_a_lower_bound() {
        let mut windows = Windows::default();
        windows.begin(0);
        windows.end(100, 0.0);
        windows.begin(900);
        assert_eq!(windows.end(1000, 99.0), 17.0);
        assert!(windows.coverage(1000).is_understated);
    }
}
