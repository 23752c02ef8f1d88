//! Decides whether a context is cold. It is conservative, because a wrong cold hint does harm.

use profiler_memprof::class::{self as llvm, Thresholds};

use super::{Capture, ContextStats, Evidence};

/// The highest tick rate that a user may ask for.
pub const MAX_TICK_HZ: u32 = 20_000;

/// The estimated density is trusted only with this many ticks, and this factor above a threshold.
const ESTIMATE_TICKS: u64 = 5;
const ESTIMATE_MARGIN: f64 = 4.0;

/// LLVM's two conditions for cold.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct ColdRule {
    /// The mean lifetime is at least this.
    pub lifetime_ms: u64,
    /// The accesses per byte per second are below this.
    pub density: f64,
}

impl Default for ColdRule {
    fn default() -> Self {
        Self {
            lifetime_ms: u64::from(llvm::COLD_LIFETIME_SECS) * 1000,
            density: llvm::COLD_DENSITY,
        }
    }
}

impl ColdRule {
    /// Overrides the parts of the rule that are given.
    pub fn with(self, lifetime: Option<std::time::Duration>, density: Option<f64>) -> Self {
        Self {
            lifetime_ms: lifetime.map_or(self.lifetime_ms, |time| time.as_millis() as u64),
            density: density.unwrap_or(self.density),
        }
    }

    /// The compiler's options for this rule. The lifetime is rounded down to whole seconds.
    pub fn thresholds(self) -> Thresholds {
        Thresholds {
            cold_density: self.density as f32,
            cold_lifetime_secs: (self.lifetime_ms / 1000).try_into().unwrap_or(u32::MAX),
            ..Thresholds::default()
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Class {
    Cold,
    NotCold,
    Unknown(UnknownReason),
}

/// Why a context has no class yet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum UnknownReason {
    NoTicks,
    /// Some blocks lived while ticks were off, or their frees may have been missed.
    Unwatched,
    SystemCalls,
    /// It would be cold after `seconds` more without a sampled access, or already at a tick rate of
    /// `hz`.
    TooLittleEvidence {
        seconds: Option<f64>,
        hz: Option<u32>,
    },
}

impl Class {
    /// The stable name in reports.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

impl ContextStats {
    /// The estimated accesses per byte per second, averaged over the blocks as LLVM does.
    pub(crate) fn density(&self) -> f64 {
        self.mib.total_lifetime_access_density as f64 / self.mib.alloc_count.max(1) as f64 / 100.0
    }

    /// Whether the estimate is firmly above `density`.
    pub(crate) fn is_denser_than(&self, density: f64) -> bool {
        self.evidence.operand_ticks >= ESTIMATE_TICKS && self.density() >= ESTIMATE_MARGIN * density
    }

    /// As [`Self::class`], without working out what another class would need.
    pub(crate) fn is_cold(&self, capture: &Capture) -> bool {
        let may_be = self.mib.total_lifetime >= capture.cold_rule.lifetime_ms || self.is_imported();
        may_be && self.class(capture) == Class::Cold
    }

    pub fn class(&self, capture: &Capture) -> Class {
        let (rule, evidence, count) = (capture.cold_rule, &self.evidence, self.mib.alloc_count);
        if self.is_imported() {
            let is_cold = rule.thresholds().classify(&self.mib) == llvm::Class::Cold;
            return if is_cold { Class::Cold } else { Class::NotCold };
        }
        let missing_ms = (u128::from(rule.lifetime_ms) * u128::from(count))
            .saturating_sub(self.mib.total_lifetime.into());
        let live_count = if capture.ending.is_final() { 0 } else { self.live_count };
        let may_live_on = self.uncertainty().censored_count.saturating_add(live_count);
        let is_short_lived = missing_ms > 0 && may_live_on.saturating_mul(2) < count;
        if is_short_lived || self.is_denser_than(rule.density) {
            return Class::NotCold;
        }
        let Some(bound) = evidence.density_bound() else {
            return Class::Unknown(UnknownReason::NoTicks);
        };
        if evidence.unwatched_blocks > 0 {
            return Class::Unknown(UnknownReason::Unwatched);
        }
        if evidence.kernel_ticks > 0 {
            return Class::Unknown(UnknownReason::SystemCalls);
        }
        if missing_ms == 0 && bound < rule.density {
            return Class::Cold;
        }

        let to_age_s = missing_ms as f64 / 1e3 / self.live_count as f64;
        let to_bound_s =
            (bound / rule.density - 1.0) * evidence.byte_seconds / self.live_bytes as f64;
        let is_enough = |&tick_hz: &u32| {
            let bound = Evidence { tick_hz, ..*evidence }.density_bound();
            missing_ms == 0 && bound.is_some_and(|bound| bound < rule.density)
        };
        Class::Unknown(UnknownReason::TooLittleEvidence {
            seconds: (self.live_bytes > 0).then(|| to_age_s.max(to_bound_s)),
            hz: [200, 500, 1000, 2000, 5000, 10_000, MAX_TICK_HZ].into_iter().find(is_enough),
        })
    }
}

#[cfg(test)]
mod tests {
    use profiler_common::mib::{BlockLife, MemInfoBlock};

    use super::*;
    use crate::snapshot::Ending;

    fn live_block(size: u64, seconds: u64, accesses: u64, hz: u32) -> ContextStats {
        let life = BlockLife { size, accesses, dealloc_ms: seconds * 1000, ..BlockLife::default() };
        let mib = MemInfoBlock::of_block(life);
        let mut stats = ContextStats { mib, live_count: 1, live_bytes: size, ..Default::default() };
        stats.evidence.watch(size, seconds * 1_000_000, hz);
        stats
    }

    fn class(stats: &ContextStats) -> Class {
        stats.class(&Capture::default())
    }

    #[test]
    fn no_ticks_is_cold_only_where_the_bound_says_so() {
        assert_eq!(class(&live_block(4_000_000, 200, 0, 1000)), Class::Cold);
        assert_eq!(
            class(&live_block(4_000_000, 200, 0, 0)),
            Class::Unknown(UnknownReason::NoTicks)
        );
        assert_eq!(class(&live_block(2_000_000, 200, 0, 1000)).name(), "unknown");
    }

    #[test]
    fn what_it_says_would_settle_it_does() {
        let Class::Unknown(UnknownReason::TooLittleEvidence { seconds: Some(more), hz: Some(hz) }) =
            class(&live_block(1_000_000, 200, 0, 1000))
        else {
            panic!("nothing would settle it");
        };
        assert_eq!(class(&live_block(1_000_000, 201 + more as u64, 0, 1000)), Class::Cold);
        assert_ne!(class(&live_block(1_000_000, 199 + more as u64, 0, 1000)), Class::Cold);
        assert_eq!(class(&live_block(1_000_000, 200, 0, hz)), Class::Cold);
    }

    #[test]
    fn a_short_life_is_not_cold_once_it_is_over() {
        let stats = live_block(1 << 30, 10, 0, 1000);
        let reason = UnknownReason::TooLittleEvidence { seconds: Some(190.0), hz: None };
        assert_eq!(class(&stats), Class::Unknown(reason));
        assert_eq!(
            stats.class(&Capture { ending: Ending::Exited, ..Capture::default() }),
            Class::NotCold
        );
    }

    #[test]
    fn system_calls_unwatched_blocks_and_unseen_time_each_rule_out_cold() {
        let spoilers: [fn(&mut Evidence); 3] =
            [|it| it.kernel_ticks = 1, |it| it.unwatched_blocks = 1, |it| it.unseen_s = 1.0];
        for spoil in spoilers {
            let mut stats = live_block(100_000_000, 200, 0, 1000);
            spoil(&mut stats.evidence);
            assert_eq!(class(&stats).name(), "unknown");
        }
    }
}
