//! The statistics of one context, and how they add up.

use std::mem::take;

use profiler_common::mib::MemInfoBlock;

use super::{
    Distribution, Evidence, Findings, GapMargins, Growth, Histograms, LeakCandidate, PageEvidence,
};

/// What was measured of a context's blocks, scaled up where they were sampled. Live blocks count
/// as if freed at the snapshot, and censored ones as if freed when they were last seen.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ContextStats {
    /// Access and density fields are estimates, and 0 where accesses were not sampled.
    pub mib: MemInfoBlock,
    pub live_count: u64,
    pub live_bytes: u64,
    /// Live bytes at the moment when the whole process held the most.
    pub peak_bytes: u64,
    /// The sum of the lifetimes, finer than the MemInfoBlock's milliseconds.
    pub total_lifetime_us: u64,
    /// Blocks by size in bytes.
    pub sizes: Distribution,
    /// Blocks by lifetime in microseconds, without the censored ones.
    pub lifetimes: Distribution,
    pub evidence: Evidence,
    /// `None` unless some of its blocks were placed.
    pub pages: Option<Box<PageEvidence>>,
    /// `None` unless it is a sum, and one of the parts has shown something.
    pub findings: Option<Box<Findings>>,
    pub histograms: Histograms,
    /// The live bytes at regular intervals up to the snapshot. Empty if they were always 0.
    pub history: Vec<u64>,
    /// The growth that `history` does not show: that from before a gap or a merge, or that under a
    /// garbage collector's swings.
    pub earlier_growth: Option<Box<Growth>>,
    /// `None` unless its blocks outlive the windows of a process that grows.
    pub leak_candidate: Option<Box<LeakCandidate>>,
    /// Boxed to save memory, because the contexts of an exact profile have none.
    pub uncertainty: Option<Box<Uncertainty>>,
}

/// The uncertainty from sampling and gaps. This is also the stored form, so a tag is never reused.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Uncertainty {
    /// Blocks whose free may have been missed. They are neither live nor known to be freed.
    #[prost(uint64, tag = "1")]
    pub censored_count: u64,
    #[prost(uint64, tag = "2")]
    pub censored_bytes: u64,
    /// The variances that sampling by bytes gives to the totals.
    #[prost(double, tag = "3")]
    pub count_variance: f64,
    #[prost(double, tag = "4")]
    pub bytes_variance: f64,
    #[prost(double, tag = "5")]
    pub live_bytes_variance: f64,
    /// The 95% margins that the gaps between windows give to the totals.
    #[prost(uint64, tag = "6")]
    pub gap_count_margin: u64,
    #[prost(uint64, tag = "7")]
    pub gap_bytes_margin: u64,
    /// Blocks that were allocated before the recording began, and were found in the shim's table.
    #[prost(uint64, tag = "8")]
    pub earlier_count: u64,
    #[prost(uint64, tag = "9")]
    pub earlier_bytes: u64,
    /// Blocks that come from LLVM's files.
    #[prost(uint64, tag = "20")]
    pub imported_count: u64,
    /// Imported blocks whose file has no access count.
    #[prost(uint64, tag = "21")]
    pub uncounted_count: u64,
}

impl Uncertainty {
    pub(crate) fn gap_margins(&self) -> GapMargins {
        GapMargins { count: self.gap_count_margin, bytes: self.gap_bytes_margin }
    }

    pub fn add(&mut self, other: &Self) {
        self.censored_count = self.censored_count.saturating_add(other.censored_count);
        self.censored_bytes = self.censored_bytes.saturating_add(other.censored_bytes);
        self.count_variance += other.count_variance;
        self.bytes_variance += other.bytes_variance;
        self.live_bytes_variance += other.live_bytes_variance;
        self.gap_count_margin = self.gap_count_margin.saturating_add(other.gap_count_margin);
        self.gap_bytes_margin = self.gap_bytes_margin.saturating_add(other.gap_bytes_margin);
        self.earlier_count = self.earlier_count.saturating_add(other.earlier_count);
        self.earlier_bytes = self.earlier_bytes.saturating_add(other.earlier_bytes);
        self.imported_count = self.imported_count.saturating_add(other.imported_count);
        self.uncounted_count = self.uncounted_count.saturating_add(other.uncounted_count);
    }
}

impl ContextStats {
    pub fn uncertainty(&self) -> Uncertainty {
        self.uncertainty.as_deref().copied().unwrap_or_default()
    }

    pub fn merge(&mut self, other: &Self) {
        self.mib.merge(&other.mib);
        self.live_count = self.live_count.saturating_add(other.live_count);
        self.live_bytes = self.live_bytes.saturating_add(other.live_bytes);
        self.peak_bytes = self.peak_bytes.saturating_add(other.peak_bytes);
        self.total_lifetime_us = self.total_lifetime_us.saturating_add(other.total_lifetime_us);
        self.sizes.merge(&other.sizes);
        self.lifetimes.merge(&other.lifetimes);
        self.evidence.add(&other.evidence);
        other.pages.iter().for_each(|it| self.pages.get_or_insert_default().add(it));
        other.findings.iter().for_each(|it| self.findings.get_or_insert_default().add(it));
        self.histograms.add_times(&other.histograms, 1);
        self.history.resize(self.history.len().max(other.history.len()), 0);
        for (own, other) in self.history.iter_mut().zip(&other.history) {
            *own = own.saturating_add(*other);
        }
        if let Some(&growth) = other.earlier_growth.as_deref() {
            let sum = self.earlier_growth.as_ref().map_or(growth, |own| own.plus(growth));
            self.earlier_growth = Some(sum.into());
        }
        other
            .leak_candidate
            .iter()
            .for_each(|it| self.leak_candidate.get_or_insert_default().add(it));
        if let Some(uncertainty) = &other.uncertainty {
            self.uncertainty.get_or_insert_default().add(uncertainty);
        }
    }

    /// As [`Self::merge`], for the same context in another recording.
    pub(super) fn merge_recording(&mut self, other: &Self) {
        let pages = self.pages.as_ref().zip(other.pages.as_ref()).map(|(a, b)| a.with_recording(b));
        self.merge(other);
        self.pages = pages.map(Box::new).or(self.pages.take());
    }

    /// For a recording that a later one of the same process follows, and whose heap must therefore
    /// not add to that one's.
    pub fn censor_live(&mut self) {
        let (count, bytes) = (take(&mut self.live_count), take(&mut self.live_bytes));
        let censored =
            Uncertainty { censored_count: count, censored_bytes: bytes, ..Uncertainty::default() };
        let uncertainty = self.uncertainty.get_or_insert_default();
        uncertainty.add(&censored);
        uncertainty.live_bytes_variance = 0.0;
        (self.peak_bytes, self.history, self.earlier_growth, self.leak_candidate) =
            Default::default();
    }

    /// Multiplies the totals by `factor`. The live totals and the evidence are not scaled.
    pub fn scale(&mut self, factor: f64) {
        let scale = |total: &mut u64| *total = (*total as f64 * factor).round() as u64;
        scale_mib(&mut self.mib, scale);
        scale(&mut self.total_lifetime_us);
        self.sizes.counts_mut().chain(self.lifetimes.counts_mut()).for_each(scale);
        let Histograms { fine, coarse } = &mut self.histograms;
        fine.values_mut().chain(coarse.values_mut()).for_each(scale);
        if let Some(uncertainty) = &mut self.uncertainty {
            scale(&mut uncertainty.censored_count);
            scale(&mut uncertainty.censored_bytes);
            uncertainty.count_variance *= factor * factor;
            uncertainty.bytes_variance *= factor * factor;
        }
    }
}

/// The 95% margin of a sum of samples that each add about `step`. The variance is itself an
/// estimate, and is too low exactly when the sum is, so this is the wider side of the score interval.
pub fn margin(variance: f64, step: f64) -> f64 {
    const Z: f64 = 2.0;
    let half = Z * Z * step / 2.0;
    half + (half * half + Z * Z * variance).sqrt()
}

/// Applies `scale` to each field that is a sum over the blocks.
pub fn scale_mib(mib: &mut MemInfoBlock, scale: impl Fn(&mut u64)) {
    [
        &mut mib.alloc_count,
        &mut mib.total_access_count,
        &mut mib.total_size,
        &mut mib.total_lifetime,
        &mut mib.total_access_density,
        &mut mib.total_lifetime_access_density,
    ]
    .into_iter()
    .for_each(scale);
}
