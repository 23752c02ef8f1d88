//! Extends a total from the windows over the gaps between them, and gives its margin of error.
//!
//! Each gap is filled at the rate of the window after it. The differences between the windows'
//! rates give the variance.

use profiler_profile::snapshot::margin;

/// How one window stands for the gap before it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Gap {
    pub length_ns: f64,
    /// The allocations that are assumed in the gap for each one in the window.
    pub fill: f64,
    /// The part of `fill` that makes up for the slowdown in the window.
    pub correction: f64,
    /// Whether the window closed in a burst.
    pub ends_in_burst: bool,
}

/// What is known of all the gaps of a process.
#[derive(Clone, Copy, Debug, Default)]
pub struct GapTotals {
    pub count: f64,
    pub length_ns: f64,
    pub squared_length_ns: f64,
    /// The length of the gaps over that of the windows.
    pub mean_fill: f64,
    /// The allocations of the largest burst that was seen whole.
    pub largest_burst: f64,
    /// The share of any total by which the timing of the windows may have skewed it.
    pub skew: f64,
    /// The allocations that may have been missed after windows that closed in a burst.
    pub burst_calls: f64,
}

/// The sums behind one total: a count or bytes, of a context or of a process.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extrapolation {
    pub seen: f64,
    pub filled: f64,
    correction: f64,
    squared_fills: f64,
    fills_by_length: f64,
}

/// The count and the bytes of a context or a process.
#[derive(Clone, Copy, Debug, Default)]
pub struct Estimate {
    pub count: Extrapolation,
    pub bytes: Extrapolation,
    was_in_burst: bool,
}

impl Extrapolation {
    fn add(&mut self, seen: u64, gap: &Gap) {
        let (seen, filled) = (seen as f64, seen as f64 * gap.fill);
        self.seen += seen;
        self.filled += filled;
        self.correction += seen * gap.correction;
        self.squared_fills += filled * filled;
        self.fills_by_length += filled * gap.length_ns;
    }

    pub fn total(&self) -> f64 {
        self.seen + self.filled
    }

    /// The margin from the chance of what the windows saw. `unit` is what one allocation adds.
    fn random_margin(&self, gaps: &GapTotals, unit: f64) -> f64 {
        let rate = self.filled / gaps.length_ns.max(1.0);
        let residuals = self.squared_fills - 2.0 * rate * self.fills_by_length
            + rate * rate * gaps.squared_length_ns;
        let (residuals, count) = (residuals.max(0.0), gaps.count.max(1.0));
        // A few windows can agree by chance, so the second term keeps the variance up.
        let variance =
            residuals * count / (count - 1.0).max(1.0) + self.squared_fills / (count * count);
        // One more burst in a window would have changed the total by this much.
        let burst = (1.0 + gaps.mean_fill) * (gaps.largest_burst.max(1.0) * unit).min(self.seen);
        margin(variance, (residuals / self.filled.max(1.0)).max(burst))
    }
}

impl Estimate {
    pub fn add(&mut self, count: u64, bytes: u64, gap: &Gap) {
        self.count.add(count, gap);
        self.bytes.add(bytes, gap);
        self.was_in_burst |= gap.ends_in_burst;
    }

    /// Each total with what one allocation adds to it.
    fn totals(&self) -> [(&Extrapolation, f64); 2] {
        [(&self.count, 1.0), (&self.bytes, self.bytes.seen / self.count.seen.max(1.0))]
    }

    /// The 95% margins of the count and the bytes.
    pub fn margins(&self, gaps: &GapTotals) -> [u64; 2] {
        let burst_calls = if self.was_in_burst { gaps.burst_calls } else { 0.0 };
        self.totals().map(|(it, unit)| {
            // The slowdown may be none, or half as much again as was charged.
            let systematic = 2.0 * it.correction + gaps.skew * it.total() + burst_calls * unit;
            (it.random_margin(gaps, unit) + systematic).ceil() as u64
        })
    }

    /// The share of what was filled in that is left at the low end of the margins. `excess` is the
    /// share that may come from windows that were short by chance.
    pub fn sure_share(&self, gaps: &GapTotals, excess: f64) -> f64 {
        let shares = self.totals().map(|(it, unit)| {
            1.0 - excess - (it.correction + it.random_margin(gaps, unit)) / it.filled.max(1.0)
        });
        shares[0].min(shares[1]).max(0.0)
    }

    /// The factor that leaves only `sure_share` of what was filled in.
    pub fn lowering(&self, sure_share: f64) -> f64 {
        (self.count.seen + sure_share * self.count.filled).max(1.0) / self.count.total().max(1.0)
    }
}
