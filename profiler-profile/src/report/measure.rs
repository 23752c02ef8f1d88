//! What contexts are ranked, drawn and compared by.

use std::ops::Index;

use strum::IntoStaticStr;

use crate::snapshot::{ContextStats, MergedContext, Snapshot};
use crate::terminal::wording::{bytes, counted, number};

/// The last lifetime bucket that counts as short-lived. It ends at 1,023 µs.
const SHORT_LIFE_BUCKET: u8 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Measure {
    /// Bytes that are not freed yet
    Live,
    /// Bytes that were live when the process held the most
    Peak,
    /// Bytes of all blocks, freed or not
    Allocated,
    /// Calls of the allocator
    Count,
    /// Bytes that were freed within a millisecond
    ShortLived,
    /// Bytes that live long and are hardly accessed
    Cold,
    /// Bytes that the program has mapped itself and not unmapped, apart from the heap
    Mapped,
}

impl Measure {
    pub const ALL: [Self; 7] = [
        Self::Live,
        Self::Peak,
        Self::Allocated,
        Self::Count,
        Self::ShortLived,
        Self::Cold,
        Self::Mapped,
    ];

    /// The name on the command line.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The heading of a table column.
    pub fn heading(self) -> &'static str {
        match self {
            Self::Peak => "at peak",
            Self::Count => "calls",
            _ => self.name(),
        }
    }

    /// The name to use in a sentence.
    pub fn noun(self) -> &'static str {
        match self {
            Self::Live => "bytes still live",
            Self::Peak => "bytes at the peak",
            Self::Allocated => "bytes allocated",
            Self::Count => "calls",
            Self::ShortLived => "short-lived bytes (estimated)",
            Self::Cold => "cold bytes",
            Self::Mapped => "bytes still mapped",
        }
    }

    pub fn amount(self, value: u64) -> String {
        if self == Self::Count { counted(value, "call") } else { bytes(value) }
    }

    /// Formats a value for a table, where the heading already gives the unit of a count.
    pub fn cell(self, value: u64) -> String {
        if self == Self::Count { number(value) } else { bytes(value) }
    }

    pub fn column_width(self) -> usize {
        if matches!(self, Self::Count | Self::ShortLived) { 12 } else { 10 }
    }

    /// Why the profile does not have this measure, or `None` if it does.
    pub(crate) fn why_unavailable(self, snapshot: &Snapshot) -> Option<&'static str> {
        match self {
            Self::Live | Self::Peak | Self::ShortLived | Self::Mapped if snapshot.is_imported() => {
                Some("LLVM's files do not hold them")
            }
            Self::Cold if !snapshot.capture.has_accesses() && !snapshot.is_imported() => {
                Some("accesses were not sampled")
            }
            Self::Mapped if snapshot.capture.coverage.lacks_mappings => {
                Some("its calls of mmap were not probed")
            }
            _ => None,
        }
    }

    pub(crate) fn is_in(self, snapshot: &Snapshot) -> bool {
        self.why_unavailable(snapshot).is_none()
    }

    /// For a context of the heap. The value is meaningless if [`Self::why_unavailable`] gives a reason.
    pub fn of(self, stats: &ContextStats, snapshot: &Snapshot) -> u64 {
        match self {
            Self::Live => stats.live_bytes,
            Self::Peak => stats.peak_bytes,
            Self::Allocated => stats.mib.total_size,
            Self::Count => stats.mib.alloc_count,
            Self::ShortLived => short_lived_bytes(stats),
            Self::Cold if stats.is_cold(&snapshot.capture) => stats.mib.total_size,
            Self::Cold | Self::Mapped => 0,
        }
    }

    /// A mapping counts only as [`Self::Mapped`], and a block as all but that.
    pub fn of_context(self, context: &MergedContext, snapshot: &Snapshot) -> u64 {
        match (self, context.is_mapping) {
            (Self::Mapped, true) => context.stats().live_bytes,
            (_, true) => 0,
            (_, false) => self.of(context.stats(), snapshot),
        }
    }

    pub fn total(self, snapshot: &Snapshot) -> u64 {
        if self == Self::Mapped {
            return super::totals::mapped_bytes(snapshot);
        }
        super::totals::sum(snapshot.contexts.iter().map(|it| self.of(&it.stats, snapshot)))
    }
}

/// A value for each measure.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amounts([u64; Measure::ALL.len()]);

impl Amounts {
    pub fn of(context: &MergedContext, snapshot: &Snapshot) -> Self {
        Self(Measure::ALL.map(|measure| measure.of_context(context, snapshot)))
    }

    pub fn plus(self, other: Self) -> Self {
        Self(Measure::ALL.map(|measure| self[measure].saturating_add(other[measure])))
    }
}

impl Index<Measure> for Amounts {
    type Output = u64;

    fn index(&self, measure: Measure) -> &u64 {
        &self.0[measure as usize]
    }
}

/// An estimate. A context has separate size and lifetime histograms, so this assumes that the
/// short-lived blocks have the mean size of all freed blocks.
pub fn short_lived_bytes(stats: &ContextStats) -> u64 {
    let uncertainty = stats.uncertainty();
    let freed = |all: u64, live, censored| all.saturating_sub(live).saturating_sub(censored);
    let count = freed(stats.mib.alloc_count, stats.live_count, uncertainty.censored_count);
    let bytes = freed(stats.mib.total_size, stats.live_bytes, uncertainty.censored_bytes);
    // The lifetime histogram also counts live blocks, which may be young.
    let short = stats.lifetimes.buckets().filter(|&(bucket, _)| bucket <= SHORT_LIFE_BUCKET);
    let short = super::totals::sum(short.map(|(_, count)| count)).min(count);
    (u128::from(bytes) * u128::from(short) / u128::from(count.max(1))) as u64
}
