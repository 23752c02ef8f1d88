//! What each recording or window has shown of a context by itself.
//!
//! In a sum, the short and censored lives of a burst or of a young process would hide a long life
//! that was seen, and a profile without ticks would hide a bound. So each part is judged before it
//! is added.

use super::{ColdRule, ContextStats, Evidence, PageEvidence, proportion};
use crate::export::is_unknown;

/// A lone survivor may have had predecessors that were too small to be sampled, as a growing table
/// has. So a sampled context is taken to have been sampled at least this coarsely.
const MIN_INTERVAL: f64 = 65_536.0;

/// This is also the stored form, so a tag is never reused.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Findings {
    /// The highest lower bound on the mean life.
    #[prost(double, tag = "1")]
    pub life_ms: f64,
    /// The lowest upper bound on the density.
    #[prost(double, optional, tag = "2")]
    pub density_bound: Option<f64>,
    /// The highest density that rests on enough ticks.
    #[prost(double, tag = "3")]
    pub hot_density: f64,
    /// That of the parts in which ticks watched every block, and for long.
    #[prost(message, required, tag = "4")]
    pub evidence: Evidence,
}

impl Findings {
    pub(super) fn add(&mut self, other: &Self) {
        self.life_ms = self.life_ms.max(other.life_ms);
        self.density_bound =
            self.density_bound.into_iter().chain(other.density_bound).reduce(f64::min);
        self.hot_density = self.hot_density.max(other.hot_density);
        self.evidence.add(&other.evidence);
    }
}

impl ContextStats {
    /// Call this before it is added to other recordings or windows.
    pub fn note_findings(&mut self, rule: ColdRule) {
        if self.findings.is_some() {
            return;
        }
        let hot_density = match self.is_imported() {
            true if is_unknown(&self.mib) => 0.0,
            true => self.density(),
            false => self.lasting_density(rule),
        };
        let mut findings = Findings { hot_density, ..Findings::default() };
        if self.mean_life_ms() >= rule.min_watch_s() * 1e3 && !self.is_imported() {
            findings.life_ms = self.life_bound_ms(0.0, 0.0);
            if self.evidence.unwatched_blocks == 0 {
                (findings.evidence, findings.density_bound) =
                    (self.evidence, self.evidence.density_bound());
            }
        }
        self.findings = (findings != Findings::default()).then(|| findings.into());
    }

    /// The findings of its windows did not know of the blocks that went unseen.
    pub fn set_pages(&mut self, pages: PageEvidence) {
        let count = self.mib.alloc_count.max(1) as f64;
        if let Some(findings) = &mut self.findings {
            findings.life_ms = findings.life_ms.min(
                (findings.life_ms * count + pages.unseen_life_ms) / (count + pages.unseen_blocks),
            );
        }
        self.pages = Some(pages.into());
    }

    /// Censored blocks were seen to live on, by `more_ms` in all and up to an age of `oldest_ms`.
    pub fn note_longer_lives(&mut self, more_ms: f64, oldest_ms: f64) {
        let more_ms = more_ms / self.all_blocks();
        let life_ms = self.life_bound_ms(more_ms, oldest_ms);
        self.findings.get_or_insert_default().add(&Findings { life_ms, ..Findings::default() });
    }

    /// With those that only the shim has seen.
    pub(super) fn all_blocks(&self) -> f64 {
        self.mib.alloc_count.max(1) as f64 + self.pages.as_ref().map_or(0.0, |it| it.unseen_blocks)
    }

    pub(super) fn mean_life_ms(&self) -> f64 {
        let unseen_ms = self.pages.as_ref().map_or(0.0, |it| it.unseen_life_ms);
        (self.mib.total_lifetime as f64 + unseen_ms) / self.all_blocks()
    }

    /// The least mean life with 95% confidence, if it were `more_ms` longer and the longest life at
    /// least `oldest_ms`. Sampling may have missed short lives, and it assumes that those are 0.
    pub(super) fn life_bound_ms(&self, more_ms: f64, oldest_ms: f64) -> f64 {
        let (uncertainty, bytes) = (self.uncertainty(), self.mib.total_size as f64);
        let longest_ms = (self.mib.max_lifetime as f64).max(oldest_ms).max(1.0);
        let mean_ms = (self.mean_life_ms() + more_ms).min(longest_ms);
        if uncertainty.bytes_variance <= 0.0 {
            return mean_ms;
        }
        let by_bytes = bytes / (uncertainty.bytes_variance / bytes).max(MIN_INTERVAL);
        let by_count = (self.mib.alloc_count as f64).powi(2) / uncertainty.count_variance;
        longest_ms * proportion::lower_limit(mean_ms / longest_ms, by_bytes.min(by_count))
    }

    /// The mean life that can be relied on.
    pub(crate) fn sure_life_ms(&self) -> f64 {
        let found_ms = self.findings.as_ref().map_or(0.0, |it| it.life_ms);
        // A block whose end was not seen may live that long too, but a freed one has not.
        let open = self.uncertainty().censored_count.saturating_add(self.live_count) as f64;
        let credit_ms = found_ms * open / self.all_blocks();
        self.life_bound_ms(0.0, 0.0).max(found_ms.min(self.mean_life_ms() + credit_ms))
    }
}
