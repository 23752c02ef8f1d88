//! What the governor is told of each process, and of the host.

use std::iter::Sum;

use profiler_profile::snapshot::Source;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// It has a plan, whether or not its probes are on yet.
    On,
    Closing,
    #[default]
    Off,
}

/// The time that a process has lost, by cause. Ticks are counted apart.
#[derive(Clone, Copy, Debug, Default)]
pub struct Overhead {
    /// To its own traps, and to the pages that are copied for its breakpoints.
    pub probes_ns: f64,
    /// The part of that for the pages.
    pub page_copies_ns: f64,
    /// In children that have inherited the breakpoints.
    pub children_ns: f64,
    /// To perf events, at context switches, new threads and mappings.
    pub perf_events_ns: f64,
    /// The same beside USDT probes, which can stay on without perf events.
    pub sheddable_ns: f64,
    /// To the reading of blocks that have outlived their windows, which can hold up its `mmap`.
    pub reading_ns: f64,
}

impl Overhead {
    pub fn since(self, earlier: Self) -> Self {
        self.plus(-1.0, earlier)
    }

    fn plus(self, factor: f64, other: Self) -> Self {
        Self {
            probes_ns: self.probes_ns + factor * other.probes_ns,
            page_copies_ns: self.page_copies_ns + factor * other.page_copies_ns,
            children_ns: self.children_ns + factor * other.children_ns,
            perf_events_ns: self.perf_events_ns + factor * other.perf_events_ns,
            sheddable_ns: self.sheddable_ns + factor * other.sheddable_ns,
            reading_ns: self.reading_ns + factor * other.reading_ns,
        }
    }

    /// What a wider interval between the shim's samples would lower.
    pub fn samples_ns(&self) -> f64 {
        self.probes_ns - self.page_copies_ns
    }

    /// What only a detach can stop.
    pub fn enforced_ns(&self) -> f64 {
        self.probes_ns + self.children_ns + self.perf_events_ns + self.reading_ns
    }

    pub fn total_ns(&self) -> f64 {
        self.enforced_ns() + self.sheddable_ns
    }
}

impl Sum for Overhead {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, it| sum.plus(1.0, it))
    }
}

/// What is known of one process at a step. The counts are totals.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub source: Source,
    /// Whether its shim is the one that gives blocks pages of their own.
    pub places_blocks: bool,
    pub phase: Phase,
    pub windows: u64,
    /// Whether its last window ended because memprofd could not run.
    pub was_interrupted: bool,
    pub overhead: Overhead,
    pub ticks: u64,
    /// The share of its recent time in which it has waited for a CPU, or was throttled.
    pub waiting_share: f64,
    /// The shares of its time that its forks, its new threads and its context switches lose for good,
    /// from its first window on.
    pub lasting_shares: [f64; 3],
    /// How many processors it has used recently.
    pub cpu_share: f64,
    pub anonymous_bytes: u64,
    /// Whether its memory grows, so that the blocks that outlive its windows are followed.
    pub is_growing: bool,
    pub live_blocks: usize,
    pub live_bytes: u64,
    pub contexts: usize,
    /// The allocations and their bytes in the last window that has closed, and its length.
    pub last_window: (u64, u64),
    pub last_window_ns: u64,
}

impl Usage {
    /// What it loses now by having been probed.
    pub fn lasting_share(&self) -> f64 {
        if self.windows > 0 { self.lasting_shares.iter().sum() } else { 0.0 }
    }
}

#[derive(Clone, Copy, Default)]
pub struct HostUsage {
    /// The processor time that admissions and changes of links have taken in all.
    pub linking_ns: f64,
    /// How many detaches are pending.
    pub closing: usize,
}
