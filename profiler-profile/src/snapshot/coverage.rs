//! How much of a process a profile covers, and so whether its numbers are exact.

use strum::IntoStaticStr;

use super::Snapshot;

/// This is also the stored form, so a tag is never reused.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Coverage {
    /// How long the probes were off, after they were first attached.
    #[prost(uint64, tag = "1")]
    pub unprobed_ns: u64,
    /// How many times the probes were attached.
    #[prost(uint64, tag = "2")]
    pub windows: u64,
    /// The largest mean sample interval in bytes. 0 if every allocation was recorded.
    #[prost(uint64, tag = "3")]
    pub sample_bytes: u64,
    /// Whether the gaps may hold far more than the windows suggest. That happens if a window closed
    /// in a burst, if it slowed the process too much to measure its rate, or if no window followed a gap.
    #[prost(bool, tag = "4")]
    pub is_understated: bool,
    /// The highest-numbered [`Source`] that any window used.
    #[prost(enumeration = "Source", tag = "5")]
    pub source: i32,
    /// Whether any window did not see the program's own mappings.
    #[prost(bool, tag = "6")]
    pub lacks_mappings: bool,
    /// The margins that the gaps give to the heap's totals. `None` if there is no gap, or if they
    /// are unknown.
    #[prost(message, optional, tag = "7")]
    pub gap_margins: Option<GapMargins>,
}

/// 95% margins of error. This is also the stored form, so a tag is never reused.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct GapMargins {
    #[prost(uint64, tag = "1")]
    pub count: u64,
    #[prost(uint64, tag = "2")]
    pub bytes: u64,
}

impl GapMargins {
    pub(crate) fn plus(self, other: Self) -> Self {
        let count = self.count.saturating_add(other.count);
        Self { count, bytes: self.bytes.saturating_add(other.bytes) }
    }
}

/// Where the events come from. Files store the numbers, so a number is never reused.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    prost::Enumeration,
    IntoStaticStr,
    serde::Serialize,
    serde::Deserialize,
)]
#[strum(serialize_all = "snake_case")]
pub enum Source {
    /// The allocator's functions.
    Allocator = 0,
    /// The samples of memprofd's preload library.
    Shim = 1,
    /// The program's own `otel_memory` USDT probes.
    Usdt = 2,
    /// The preload library, which sends every call through shared memory.
    InProcess = 3,
}

impl Source {
    /// The stable name in reports.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

impl Coverage {
    /// The source's name in reports. Prost's `source()` would call an unknown one the allocator.
    pub(crate) fn source_name(&self) -> &'static str {
        Source::try_from(self.source).map_or("unknown", Source::name)
    }

    /// The gap margins of two profiles together.
    pub(super) fn gap_margins_with(&self, other: &Self) -> Option<GapMargins> {
        let with_gaps = Vec::from_iter([self, other].into_iter().filter(|it| it.unprobed_ns > 0));
        let margins: Option<Vec<_>> = with_gaps.iter().map(|it| it.gap_margins).collect();
        margins?.into_iter().reduce(GapMargins::plus)
    }

    pub fn is_whole(&self) -> bool {
        self.unprobed_ns == 0 && self.sample_bytes == 0
    }

    /// The stable name in reports.
    pub fn mode(&self) -> &'static str {
        match (self.unprobed_ns, self.sample_bytes) {
            (0, 0) => "continuous",
            (0, _) => "sampled",
            _ => "windows",
        }
    }

    /// The share of `duration_ns` that was probed.
    pub fn share_of(&self, duration_ns: u64) -> f64 {
        (1.0 - self.unprobed_ns as f64 / duration_ns.max(1) as f64).max(0.0)
    }
}

impl Snapshot {
    /// Whether the totals are exact, estimates, lower bounds or imported, by the stable name in
    /// reports.
    pub fn basis(&self) -> &'static str {
        if self.is_imported() {
            "imported"
        } else if self.capture.coverage.is_understated || self.losses.total() > 0 {
            "lower_bound"
        } else if self.is_exact() {
            "exact"
        } else {
            "estimate"
        }
    }
}
