//! The sampled accesses of one live block. This shadow data is sparse: a block has none until a
//! tick hits it, and only the granules that were hit have a counter.

use profiler_profile::snapshot::{ContextStats, Histograms};

/// An address that a thread was using at a tick.
#[derive(Clone, Copy, Debug)]
pub struct SampledAddress {
    pub address: u64,
    pub source: AddressSource,
    /// The estimated number of accesses that this sample represents.
    pub accesses: u64,
    /// An upper bound on those accesses, as seconds of accessing memory at the full rate.
    pub busy_s: f64,
}

/// How the address was derived from the tick.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressSource {
    /// An instruction nearby accesses it.
    Operand,
    /// An instruction has accessed a list's node and replaced the pointer to it with this one. The
    /// same field of the next node counts instead, if that node has such a field.
    NextNode(u64),
    /// A register holds it. This counts only if no other address of the tick is in the same block.
    Register,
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
    /// The addresses of a tick that come from [`AddressSource::Register`] must be added last.
    pub fn add(&mut self, tick: u64, sampled: &SampledAddress, offset: u64, size: u64) {
        // A register identifies the block, but not the offset that is accessed.
        let has_offset = sampled.accesses > 0 && sampled.source != AddressSource::Register;
        if self.last_tick != tick {
            self.last_tick = tick;
            self.ticks += 1;
            self.operand_ticks += u64::from(has_offset);
            self.kernel_ticks += u64::from(sampled.source == AddressSource::Kernel);
        } else if sampled.source == AddressSource::Register {
            return;
        }
        self.busy_s += sampled.busy_s;
        self.accesses = self.accesses.saturating_add(sampled.accesses);
        if has_offset {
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
