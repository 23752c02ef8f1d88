//! What ticks have shown of one live block. Only a block that was hit has a shadow, and only the
//! granules that were hit have a counter.

use profiler_profile::snapshot::{ContextStats, Histograms};

/// One address of a tick.
#[derive(Clone, Copy, Debug)]
pub struct SampledAddress {
    pub address: u64,
    pub source: AddressSource,
    /// How many accesses it probably stands for.
    pub accesses: u64,
    /// For how long, at most, it stands for accesses at the full rate.
    pub busy_s: f64,
}

/// How a tick points to an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressSource {
    /// An instruction nearby accesses it.
    Operand,
    /// A register holds it. This counts only where nothing else of the tick is in the block.
    Held,
    /// A system call is working on it.
    Kernel,
}

#[derive(Default)]
pub(super) struct Shadow {
    pub accesses: u64,
    pub busy_s: f64,
    ticks: u64,
    operand_ticks: u64,
    kernel_ticks: u64,
    /// The number of the last tick that hit it.
    last_tick: u64,
    histograms: Histograms,
}

impl Shadow {
    /// Within a tick, [`AddressSource::Held`] comes last.
    pub fn add(&mut self, tick: u64, sampled: &SampledAddress, offset: u64, size: u64) {
        // A register says which block, but not where in it.
        let is_placed = sampled.accesses > 0 && sampled.source != AddressSource::Held;
        if self.last_tick != tick {
            self.last_tick = tick;
            self.ticks += 1;
            self.operand_ticks += u64::from(is_placed);
            self.kernel_ticks += u64::from(sampled.source == AddressSource::Kernel);
        } else if sampled.source == AddressSource::Held {
            return;
        }
        self.busy_s += sampled.busy_s;
        self.accesses = self.accesses.saturating_add(sampled.accesses);
        if is_placed {
            self.histograms.add(offset, size, sampled.accesses);
        }
    }

    pub fn add_to(&self, stats: &mut ContextStats, byte_seconds: f64, weight: u64) {
        let evidence = &mut stats.evidence;
        evidence.ticks += self.ticks;
        evidence.operand_ticks += self.operand_ticks;
        evidence.kernel_ticks += self.kernel_ticks;
        evidence.busy_s += self.busy_s;
        evidence.busy_per_byte_second += self.busy_s / byte_seconds;
        stats.histograms.add_times(&self.histograms, weight);
    }
}
