//! A live block, and what it adds to the statistics of its context.

use std::hint::cold_path;

use profiler_common::mib::{BlockLife, MemInfoBlock};

use super::shadow::Shadow;
use super::{ContextId, Moment};
use profiler_profile::snapshot::{ContextStats, Evidence, scale_mib};

const NS_PER_MS: u64 = 1_000_000;

pub(super) struct Block {
    pub size: u64,
    /// How many real blocks this sample represents. It is at least 0, and not always a whole
    /// number.
    pub weight: f32,
    /// Whether it may lie inside a block of another allocator.
    pub is_pooled: bool,
    pub born_ns: u64,
    /// For how long it had lived by then, if it is from before the recording.
    pub earlier_s: f32,
    pub context: ContextId,
    pub cpu: u16,
    pub shadow: Option<Box<Shadow>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Freed,
    /// The block is still live, and is counted as if it were freed now.
    Live,
    /// It was watched until now, and is not any longer.
    Censored,
    /// It may have been freed unseen, and is censored too.
    Lost,
}

impl Block {
    #[inline]
    pub fn new(size: u64, weight: f32, context: ContextId, at: Moment) -> Self {
        // The weight may come from the target. This keeps the variances finite, and turns NaN into 0.
        let weight = if weight > 0.0 { weight.min(u32::MAX as f32) } else { 0.0 };
        Self {
            size,
            weight,
            is_pooled: false,
            born_ns: at.ns,
            earlier_s: 0.0,
            context,
            cpu: at.cpu,
            shadow: None,
        }
    }

    pub fn aged(self, age_ns: u64, address: u64) -> Self {
        // Its count is rounded by the chance that this time gives, which must differ between blocks.
        let born_ns = self.born_ns.saturating_sub(address % 4093);
        Self { earlier_s: age_ns.max(1) as f32 * 1e-9, born_ns, ..self }
    }

    #[inline]
    pub fn is_adopted(&self) -> bool {
        self.earlier_s > 0.0
    }

    #[inline]
    fn earlier_us(&self) -> u64 {
        if !self.is_adopted() {
            return 0;
        }
        cold_path();
        (f64::from(self.earlier_s) * 1e6) as u64
    }

    /// The bytes that this sample represents.
    #[inline]
    pub fn bytes(&self) -> u64 {
        if self.weight == 1.0 {
            self.size
        } else {
            cold_path();
            (self.size as f64 * f64::from(self.weight)).round() as u64
        }
    }

    /// The weight as a whole number. It is rounded at random so that sums are unbiased, and the
    /// chance comes from the allocation time so that one block always gets the same count.
    #[inline]
    pub fn count(&self) -> u32 {
        if self.weight <= 1.0 {
            return 1;
        }
        cold_path();
        let chance = (self.born_ns.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48) as f64 / 65536.0;
        (f64::from(self.weight) + chance) as u32
    }

    #[inline]
    pub fn bytes_variance(&self) -> f64 {
        variance(self.weight.into()) * (self.size as f64).powi(2)
    }

    #[inline]
    pub fn lifetime_us(&self, end: Moment) -> u64 {
        end.ns.saturating_sub(self.born_ns) / 1000 + self.earlier_us()
    }

    #[inline(always)]
    fn mib(&self, end: Moment, fate: Fate) -> MemInfoBlock {
        MemInfoBlock::of_block(BlockLife {
            size: self.size,
            accesses: self.shadow.as_ref().map_or(0, |shadow| shadow.accesses),
            alloc_ms: self.born_ns / NS_PER_MS,
            dealloc_ms: end.ns.max(self.born_ns) / NS_PER_MS + self.earlier_us() / 1000,
            alloc_cpu: self.cpu.into(),
            // A block that was not freed must not count as having migrated between CPUs.
            dealloc_cpu: if fate == Fate::Freed { end.cpu } else { self.cpu }.into(),
        })
    }

    #[inline(always)]
    fn add_weighted_to(&self, stats: &mut ContextStats, end: Moment, fate: Fate) {
        let (mut mib, weight) = (self.mib(end, fate), u64::from(self.count()));
        scale_mib(&mut mib, |total| *total = total.saturating_mul(weight));
        mib.total_size = self.bytes();
        stats.mib.merge(&mib);
        let bytes_variance = self.bytes_variance();
        let uncertainty = stats.uncertainty.get_or_insert_default();
        uncertainty.count_variance += variance(weight as f64);
        uncertainty.bytes_variance += bytes_variance;
        uncertainty.live_bytes_variance += if fate == Fate::Live { bytes_variance } else { 0.0 };
    }

    #[inline(always)]
    pub fn add_life_to(&self, stats: &mut ContextStats, end: Moment, fate: Fate, tick_hz: u32) {
        let (weight, lifetime_us) = (u64::from(self.count()), self.lifetime_us(end));
        if self.weight == 1.0 {
            stats.mib.merge(&self.mib(end, fate));
        } else {
            cold_path();
            self.add_weighted_to(stats, end, fate);
        }
        stats.total_lifetime_us =
            stats.total_lifetime_us.saturating_add(lifetime_us.saturating_mul(weight));
        stats.sizes.record(self.size, weight);
        if matches!(fate, Fate::Censored | Fate::Lost) {
            let uncertainty = stats.uncertainty.get_or_insert_default();
            uncertainty.censored_count = uncertainty.censored_count.saturating_add(weight);
            uncertainty.censored_bytes = uncertainty.censored_bytes.saturating_add(self.bytes());
            stats.evidence.unwatched_blocks += u64::from(fate == Fate::Lost);
        } else {
            stats.lifetimes.record(lifetime_us, weight);
        }
        // No tick has seen the first part of an adopted block's life.
        let tick_hz = if self.is_adopted() { 0 } else { tick_hz };
        stats.evidence.watch(self.size, lifetime_us, tick_hz);
        if let Some(shadow) = &self.shadow {
            shadow.add_to(stats, Evidence::byte_seconds_of(self.size, lifetime_us), weight);
        }
    }
}

/// For any unbiased weight, this estimates its variance without bias.
fn variance(weight: f64) -> f64 {
    (weight * (weight - 1.0)).max(0.0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::heap::{AddressSource, Confidence, Gap, Heap, SampledAddress};

    #[test]
    fn no_size_weight_or_access_count_overflows_the_statistics() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut heap = Heap::new(1000);
        for step in 0..20_000 {
            let mut number = || random.u64(..) >> random.u32(..64);
            let (address, size, accesses) = (number() & !0xff, number(), number());
            let weights = [f32::from_bits(random.u32(..)), f32::INFINITY, f32::NAN, 1.0];
            let (weight, context) = (weights[random.usize(..4)], ContextId(random.u32(..3)));
            let at = Moment { ns: random.u64(..1 << 50), cpu: random.u16(..) };
            heap.advance(at.ns);
            heap.allocate(address, size.min(!address), weight, context, at);
            let source = AddressSource::Operand;
            heap.tick(&[SampledAddress { address, source, accesses, busy_s: 1.0 }]);
            match step % 1000 {
                0 => {
                    heap.end_window(at.ns, &Gap { fill: 1e9, ..Gap::default() }, Default::default())
                }
                1..500 => heap.free(address, at),
                _ => {}
            }
        }
        for it in heap
            .stats(1 << 50, Confidence::Whole, Default::default())
            .map(|stats| stats.uncertainty())
        {
            assert!((it.count_variance + it.bytes_variance + it.live_bytes_variance).is_finite());
        }
        assert_eq!(heap.totals().sizes.sum, u64::MAX);
    }
}
