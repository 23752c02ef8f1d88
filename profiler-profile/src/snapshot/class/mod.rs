//! Decides whether a context is cold. It is conservative, because a wrong cold hint does harm.

use profiler_memprof::class::{self as llvm, Thresholds};

use super::pages::{MAX_TOUCHED_SHARE, MIN_SAMPLES};
use super::{BlindSpot, Capture, ContextStats, Evidence, PageEvidence};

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

    /// A shorter look at a context says neither that it is cold nor that it is in use.
    pub(super) fn min_watch_s(self) -> f64 {
        self.lifetime_ms as f64 / 1e3 / 4.0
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
    Unknown,
}

/// Why a context has its class.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    Imported(Class),
    /// Its pages were touched in at most this share of the time.
    Untouched(f64),
    /// Ticks allow at most this density.
    FewAccesses(f64),
    ShortLived,
    /// Enough of its blocks are so brief that filling them makes it dense.
    PartlyBrief,
    ManyAccesses,
    /// Its pages are in use.
    Touched,
    /// That is so only in some of the merged profiles.
    TouchedOnce,
    NotMeasured,
    /// Some blocks lived while ticks were off, or their frees may have been missed.
    Unwatched,
    SystemCalls,
    /// It would be cold after `seconds` more without a sampled access, or already at a tick rate of
    /// `hz`.
    TooFewTicks {
        seconds: Option<f64>,
        hz: Option<u32>,
    },
    Blind(BlindSpot),
    TooFewSamples,
    /// It would be cold after `seconds` more without a touch.
    TooFewReadings {
        seconds: Option<f64>,
    },
}

impl Class {
    /// The stable name in reports.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

impl Reason {
    pub fn class(self) -> Class {
        use Reason::*;
        match self {
            Imported(class) => class,
            Untouched(_) | FewAccesses(_) => Class::Cold,
            ShortLived | PartlyBrief | ManyAccesses | Touched | TouchedOnce => Class::NotCold,
            NotMeasured | Unwatched | SystemCalls | Blind(_) | TooFewSamples => Class::Unknown,
            TooFewTicks { .. } | TooFewReadings { .. } => Class::Unknown,
        }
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

    /// The estimated density if the blocks lived long enough to be cold, without another access.
    fn spread_density(&self, rule: ColdRule) -> f64 {
        let seconds = self.mean_life_ms().max(rule.lifetime_ms as f64).max(1.0) / 1e3;
        self.mib.total_access_count as f64 / self.mib.total_size.max(1) as f64 / seconds
    }

    /// The same, or 0 if it rests on too few ticks.
    pub(super) fn lasting_density(&self, rule: ColdRule) -> f64 {
        if self.evidence.operand_ticks >= ESTIMATE_TICKS { self.spread_density(rule) } else { 0.0 }
    }

    /// As [`Self::class`], and quicker for a short-lived context.
    pub(crate) fn is_cold(&self, capture: &Capture) -> bool {
        let may_be = self.mib.total_lifetime >= capture.cold_rule.lifetime_ms
            || self.findings.is_some()
            || self.is_imported();
        may_be && self.class(capture) == Class::Cold
    }

    pub fn class(&self, capture: &Capture) -> Class {
        self.reason(capture).class()
    }

    pub fn reason(&self, capture: &Capture) -> Reason {
        let rule = capture.cold_rule;
        if self.is_imported() {
            let is_cold = rule.thresholds().classify(&self.mib) == llvm::Class::Cold;
            return Reason::Imported(if is_cold { Class::Cold } else { Class::NotCold });
        }
        let live_count = if capture.ending.is_final() { 0 } else { self.live_count };
        let may_live_on = self.uncertainty().censored_count.saturating_add(live_count);
        let life_ms = self.sure_life_ms();
        if life_ms.max(self.mean_life_ms()) < rule.lifetime_ms as f64
            && 2.0 * (may_live_on as f64) < self.all_blocks()
        {
            return Reason::ShortLived;
        }
        let if_old = || self.by_pages(rule).or_else(|| self.by_ticks(rule));
        (self.in_use(rule))
            .or_else(|| (life_ms >= rule.lifetime_ms as f64).then(if_old)?)
            .or_else(|| self.is_denser_than(rule.density).then_some(Reason::ManyAccesses))
            .unwrap_or_else(|| match self.pages.as_deref() {
                Some(pages) => self.lack_of_readings(pages, rule, live_count),
                None => self.lack_of_ticks(rule),
            })
    }

    /// What rules out cold, whatever else is known.
    fn in_use(&self, rule: ColdRule) -> Option<Reason> {
        let is_dense = match &self.findings {
            Some(it) => {
                it.hot_density.max(self.lasting_density(rule)) >= ESTIMATE_MARGIN * rule.density
            }
            None => self.is_denser_than(rule.density),
        };
        if is_dense {
            return Some(Reason::ManyAccesses);
        }
        let pages = self.pages.as_deref().filter(|it| it.watched_s >= rule.min_watch_s())?;
        match () {
            () if pages.is_in_use() => Some(Reason::Touched),
            () if pages.hot_watched_s > rule.min_watch_s() => Some(Reason::TouchedOnce),
            () => (pages.brief_density() >= rule.density).then_some(Reason::PartlyBrief),
        }
    }

    fn by_pages(&self, rule: ColdRule) -> Option<Reason> {
        let pages = self.pages.as_deref().filter(|it| is_untouched(it, rule))?;
        Some(Reason::Untouched(pages.touched_bound()))
    }

    fn by_ticks(&self, rule: ColdRule) -> Option<Reason> {
        let whole = self.evidence.density_bound().filter(|_| self.evidence.unwatched_blocks == 0);
        let findings = self.findings.as_ref().filter(|_| self.spread_density(rule) < rule.density);
        let of_parts =
            findings.into_iter().flat_map(|it| [it.density_bound, it.evidence.density_bound()]);
        let bound = of_parts.chain([whole]).flatten().reduce(f64::min)?;
        (bound < rule.density && !self.evidence.is_used_by_kernel())
            .then_some(Reason::FewAccesses(bound))
    }

    fn lack_of_readings(&self, pages: &PageEvidence, rule: ColdRule, live_count: u64) -> Reason {
        if pages.readings == 0 && pages.blind_spot.is_some() {
            return Reason::Blind(pages.blind_spot());
        }
        if pages.samples < MIN_SAMPLES && pages.readings > 0 {
            return Reason::TooFewSamples;
        }
        let live_share = live_count as f64 / self.all_blocks();
        let is_enough = |seconds: f64| {
            let (ms, later) = (seconds * 1e3, pages.after(seconds));
            let life_ms = self.life_bound_ms(live_share * ms, self.mib.max_lifetime as f64 + ms);
            life_ms.max(self.sure_life_ms()) >= rule.lifetime_ms as f64
                && (is_untouched(&later, rule)
                    || (pages.readings == 0 && seconds > rule.min_watch_s()))
        };
        // The steps are a twentieth apart, and end after about a month.
        let mut steps = (0..300).map(|step| 1.05f64.powi(step));
        Reason::TooFewReadings {
            seconds: (live_count > 0).then(|| steps.find(|&it| is_enough(it))).flatten(),
        }
    }

    fn lack_of_ticks(&self, rule: ColdRule) -> Reason {
        let evidence = &self.evidence;
        let Some(bound) = evidence.density_bound() else {
            return Reason::NotMeasured;
        };
        if evidence.unwatched_blocks > 0
            || (self.live_count == 0 && self.uncertainty().censored_count > 0)
        {
            return Reason::Unwatched;
        }
        if evidence.is_used_by_kernel() {
            return Reason::SystemCalls;
        }
        let missing_ms = (rule.lifetime_ms as f64 - self.sure_life_ms()).max(0.0);
        let to_age_s = missing_ms * self.mib.alloc_count as f64 / 1e3 / self.live_count as f64;
        let to_bound_s =
            (bound / rule.density - 1.0) * evidence.byte_seconds / self.live_bytes as f64;
        let is_enough = |&tick_hz: &u32| {
            let bound = Evidence { tick_hz, ..*evidence }.density_bound();
            missing_ms == 0.0 && bound.is_some_and(|bound| bound < rule.density)
        };
        Reason::TooFewTicks {
            seconds: (self.live_bytes > 0).then(|| to_age_s.max(to_bound_s)),
            hz: [200, 500, 1000, 2000, 5000, 10_000, MAX_TICK_HZ].into_iter().find(is_enough),
        }
    }
}

fn is_untouched(pages: &PageEvidence, rule: ColdRule) -> bool {
    pages.samples >= MIN_SAMPLES
        && pages.watched_s >= rule.min_watch_s()
        && pages.touched_bound() < MAX_TOUCHED_SHARE
}

#[cfg(test)]
mod tests;
