//! A live block, and what its life adds to its context.

use profiler_common::mib::{BlockLife, MemInfoBlock};

use super::shadow::Shadow;
use super::{ContextId, Moment};
use crate::snapshot::{ContextStats, Doubts, scale_mib};

const NS_PER_MS: u64 = 1_000_000;

pub(super) struct Block {
    pub size: u64,
    /// How many blocks it stands for.
    pub weight: u32,
    pub born_ns: u64,
    pub context: ContextId,
    pub cpu: u16,
    pub shadow: Option<Box<Shadow>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Freed,
    /// It counts as if freed now.
    Live,
    /// Its free may have been missed.
    Censored,
}

impl Block {
    /// The bytes that it stands for.
    pub fn bytes(&self) -> u64 {
        self.size.saturating_mul(self.weight.into())
    }

    pub fn lifetime_us(&self, end: Moment) -> u64 {
        end.ns.saturating_sub(self.born_ns) / 1000
    }

    pub fn add_life_to(&self, stats: &mut ContextStats, end: Moment, fate: Fate, tick_hz: u32) {
        let (weight, lifetime_us) = (u64::from(self.weight), self.lifetime_us(end));
        let mut mib = MemInfoBlock::of_block(BlockLife {
            size: self.size,
            accesses: self.shadow.as_ref().map_or(0, |shadow| shadow.accesses),
            alloc_ms: self.born_ns / NS_PER_MS,
            dealloc_ms: end.ns.max(self.born_ns) / NS_PER_MS,
            alloc_cpu: self.cpu.into(),
            // No CPU has freed it, so it has not migrated.
            dealloc_cpu: if fate == Fate::Freed { end.cpu } else { self.cpu }.into(),
        });
        if weight > 1 {
            scale_mib(&mut mib, |total| *total = total.saturating_mul(weight));
            let count_variance = (weight * (weight - 1)) as f64;
            let bytes_variance = count_variance * (self.size as f64).powi(2);
            let live_bytes_variance = if fate == Fate::Live { bytes_variance } else { 0.0 };
            let doubts =
                Doubts { count_variance, bytes_variance, live_bytes_variance, ..Doubts::default() };
            stats.doubts.get_or_insert_default().add(&doubts);
        }
        stats.mib.merge(&mib);
        stats.total_lifetime_us =
            stats.total_lifetime_us.saturating_add(lifetime_us.saturating_mul(weight));
        stats.sizes.record(self.size, weight);
        if fate == Fate::Censored {
            let doubts = Doubts {
                censored_count: weight,
                censored_bytes: self.bytes(),
                ..Doubts::default()
            };
            stats.doubts.get_or_insert_default().add(&doubts);
            stats.evidence.unwatched_blocks += 1;
        } else {
            stats.lifetimes.record(lifetime_us, weight);
        }
        let byte_seconds = stats.evidence.watch(self.size, lifetime_us, tick_hz);
        if let Some(shadow) = &self.shadow {
            shadow.add_to(stats, byte_seconds, weight);
        }
    }
}
