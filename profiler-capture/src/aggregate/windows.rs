//! Tracks when a process was probed, how each window stands for the gap before it, and how far
//! the result can be trusted.

use std::collections::VecDeque;

use profiler_profile::snapshot::{Coverage, GapMargins};

use super::bursts::Arrivals;
use super::gaps::GapActivity;
use crate::event::Window;
use crate::heap::{Confidence, Estimate, Gap, GapTotals};

/// Past this share of a window, the time that the probes leave for the process's own work is too
/// uncertain to divide by.
const MAX_SLOWDOWN: f64 = 0.5;

/// If the gap after the last window is a larger share of the time, the totals are a lower bound.
const SMALL_GAP: f64 = 0.1;

/// A burst may be chance if it is below both this share of a window's allocations and this count.
const BURST_NOISE: f64 = 0.03;
const MAX_BURST_NOISE: f64 = 64.0;

/// A short window has a high rate, which a long one does not make up for. The rate over this many
/// windows together has almost none of that bias.
const POOLED_WINDOWS: usize = 4;

/// What a window cost and saw.
#[derive(Clone, Copy, Default)]
pub(super) struct WindowEnd {
    pub ns: u64,
    /// The process's CPU time so far, or 0 if that is unknown.
    pub cpu_ns: u64,
    pub overhead_ns: u64,
    pub count: u64,
    pub bytes: u64,
}

/// Times are since the first window began.
#[derive(Default)]
pub(super) struct Windows {
    coverage: Coverage,
    /// The time and the process's CPU time at the start of the open window.
    opened: Option<(u64, u64)>,
    arrivals: Arrivals,
    last: WindowEnd,
    /// Whether the last window closed in a burst of unknown size.
    last_ended_in_burst: bool,
    estimate: Estimate,
    gaps: GapTotals,
    activity: GapActivity,
    /// The allocations and the length of the latest windows.
    recent: VecDeque<(f64, f64)>,
    /// By how many allocations the gaps would hold less at the pooled rates.
    excess_calls: f64,
    /// The allocations that were missed of bursts of a usual size.
    cut_off_calls: f64,
}

impl Windows {
    pub fn have_begun(&self) -> bool {
        self.coverage.windows > 0
    }

    pub fn is_in_first(&self) -> bool {
        self.coverage.windows == 1
    }

    pub fn begin(&mut self, ns: u64, cpu_ns: u64) {
        let gap_ns = ns.saturating_sub(self.last.ns);
        if self.have_begun() {
            let used_ns = cpu_ns.checked_sub(self.last.cpu_ns).filter(|_| self.last.cpu_ns > 0);
            let (used_ns, in_burst) = (used_ns.unwrap_or(gap_ns) as f64, self.last_ended_in_burst);
            self.activity.add_gap(gap_ns as f64, used_ns, in_burst);
        }
        self.coverage.unprobed_ns += gap_ns;
        self.coverage.windows += 1;
        (self.opened, self.arrivals) = (Some((ns, cpu_ns)), Arrivals::since(ns));
    }

    pub fn note_sampling(&mut self, window: &Window) {
        self.coverage.sample_bytes = self.coverage.sample_bytes.max(window.sample_bytes);
        self.coverage.lacks_mappings |= !window.sees_mappings;
        self.coverage.set_source(window.source.max(self.coverage.source()));
    }

    #[inline]
    pub fn note_allocation(&mut self, ns: u64) {
        self.arrivals.note(ns);
    }

    pub fn last_length_ns(&self) -> u64 {
        self.recent.front().map_or(0, |it| it.1 as u64)
    }

    /// For how long the probes have been off.
    pub fn off_ns(&self, now_ns: u64) -> u64 {
        if self.opened.is_some() { 0 } else { now_ns.saturating_sub(self.last.ns) }
    }

    pub fn end(&mut self, end: WindowEnd) -> Gap {
        let Some((start_ns, start_cpu_ns)) = self.opened.take() else { return Gap::default() };
        let gap_ns = start_ns.saturating_sub(std::mem::replace(&mut self.last, end).ns) as f64;
        let length_ns = end.ns.saturating_sub(start_ns).max(1) as f64;
        self.activity.add_window(length_ns, end.cpu_ns.saturating_sub(start_cpu_ns) as f64);

        let slowdown = end.overhead_ns as f64 / length_ns;
        // A process that waits for its work keeps its rate under probes, and one that runs flat out
        // loses the whole slowdown. The correction lies halfway.
        let correction =
            gap_ns / length_ns * (1.0 / (1.0 - slowdown.min(MAX_SLOWDOWN)) - 1.0) / 2.0;
        let fill = gap_ns / length_ns + correction;
        let (is_cut_off, is_unusual) = self.judge_last_burst(end, fill);
        self.last_ended_in_burst = is_unusual || slowdown > MAX_SLOWDOWN;
        let gap = Gap {
            length_ns: gap_ns,
            fill,
            correction,
            ends_in_burst: is_cut_off || self.last_ended_in_burst,
        };
        self.estimate.add(end.count, end.bytes, &gap);

        self.recent.truncate(POOLED_WINDOWS - 1);
        self.recent.push_front((end.count as f64, length_ns));
        if gap_ns > 0.0 {
            let (calls, time_ns) =
                self.recent.iter().fold((0.0, 0.0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
            self.excess_calls += gap_ns * (end.count as f64 / length_ns - calls / time_ns);
            self.gaps.count += 1.0;
            self.gaps.length_ns += gap_ns;
            self.gaps.squared_length_ns += gap_ns * gap_ns;
        }
        gap
    }

    /// Tells whether the window closed in a burst, and whether that is larger than any that was
    /// seen whole. For a smaller one, it notes what may be missing.
    fn judge_last_burst(&mut self, end: WindowEnd, fill: f64) -> (bool, bool) {
        let bursts = std::mem::take(&mut self.arrivals).bursts(end.ns);
        let weight = end.count as f64 / bursts.all.max(1.0);
        let largest = self.gaps.largest_burst.max(weight * bursts.largest_whole);
        self.gaps.largest_burst = largest;
        let (unfinished, noise) = (
            weight * bursts.unfinished,
            weight * (bursts.searched * BURST_NOISE).min(MAX_BURST_NOISE),
        );
        if unfinished > noise {
            self.cut_off_calls += (largest - unfinished).max(0.0) * (1.0 + fill.min(1.0));
        }
        (unfinished > noise, unfinished > largest.max(weight * bursts.catching_up) + noise)
    }

    /// `open` is the count and the bytes of the window that is open. With `has_losses`, the totals
    /// are a lower bound whatever the gaps hold.
    pub fn coverage(
        &self,
        now_ns: u64,
        open: (u64, u64),
        has_losses: bool,
    ) -> (Coverage, Confidence) {
        let mut coverage = self.coverage;
        coverage.unprobed_ns += self.off_ns(now_ns);
        if coverage.unprobed_ns == 0 {
            return (coverage, Confidence::Whole);
        }
        let mut estimate = self.estimate;
        estimate.add(open.0, open.1, &Gap::default());
        let calls = estimate.count.total().max(1.0);

        // The latest gap is filled only when the window after it closes.
        let unfilled_ns = self.opened.map_or(now_ns, |it| it.0).saturating_sub(self.last.ns) as f64;
        let last_rate = self.recent.front().map_or(0.0, |it| it.0 / it.1);
        let mean_rate = calls / (now_ns as f64 - unfilled_ns).max(1.0);
        let unfilled_calls = 1.5 * unfilled_ns * last_rate.max(mean_rate);
        let doubtful_calls = self.excess_calls.abs() + self.activity.hidden_calls + unfilled_calls;
        let probed_ns = now_ns.saturating_sub(coverage.unprobed_ns).max(1) as f64;
        let mean_fill = coverage.unprobed_ns as f64 / probed_ns;
        let gaps = GapTotals {
            skew: doubtful_calls / calls,
            mean_fill,
            burst_calls: self.activity.cut_off_calls() + self.cut_off_calls,
            ..self.gaps
        };

        coverage.is_understated = unfilled_ns > SMALL_GAP * now_ns as f64
            || (self.last_ended_in_burst && self.opened.is_none())
            || self.activity.cut_off_calls() + self.activity.hidden_calls > calls;
        if coverage.is_understated || has_losses {
            let excess = self.excess_calls.max(0.0) / estimate.count.filled.max(1.0);
            return (coverage, Confidence::LowerBound(estimate.sure_share(&gaps, excess)));
        }
        let [count, bytes] = estimate.margins(&gaps);
        coverage.gap_margins = Some(GapMargins { count, bytes });
        (coverage, Confidence::Estimated(gaps))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn end(ns: u64, overhead_ns: u64) -> WindowEnd {
        WindowEnd { ns, cpu_ns: 1 + ns, overhead_ns, count: 10, bytes: 100 }
    }

    #[test]
    fn a_window_stands_for_the_gap_before_it_with_half_of_its_slowdown() {
        let mut windows = Windows::default();
        windows.begin(0, 1);
        assert!(windows.coverage(50, (0, 0), false).0.is_whole());
        assert_eq!(windows.end(end(100, 20)).fill, 0.0);
        windows.begin(900, 901);
        assert_eq!(windows.end(end(1000, 20)).fill, 9.0);
        let (coverage, _) = windows.coverage(1050, (0, 0), false);
        assert_eq!((coverage.unprobed_ns, coverage.is_understated), (850, false));
        assert!(windows.coverage(2000, (0, 0), false).0.is_understated);
    }

    #[test]
    fn a_window_that_is_mostly_overhead_gives_a_lower_bound() {
        let mut windows = Windows::default();
        windows.begin(0, 1);
        windows.end(end(100_000, 99_000));
        windows.begin(900_000, 900_001);
        assert_eq!(windows.end(end(1_000_000, 20_000)).fill, 9.0);
        assert!(windows.coverage(1_000_000, (0, 0), false).0.is_understated);
    }
}
