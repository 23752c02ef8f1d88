//! What the accessed bits of placed blocks have shown of a context. A *reading* tells whether one
//! block was touched since the reading before.

use strum::IntoStaticStr;

use super::proportion;

/// A cold context's blocks are touched in less than this share of their time.
pub const MAX_TOUCHED_SHARE: f64 = 0.1;

/// A block that is always touched may have any number of accesses, so a few outweigh the rest.
const MAX_BUSY_SHARE: f64 = 0.01;

/// Fewer samples say too little of the blocks that were not sampled.
pub const MIN_SAMPLES: f64 = 8.0;

/// How the pages of a process were watched. This is also the stored form, so a tag is never reused.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message, serde::Serialize)]
pub struct PageScans {
    #[prost(uint64, tag = "1")]
    pub scans: u64,
    /// The placed blocks that were seen.
    #[prost(uint64, tag = "2")]
    pub blocks: u64,
}

/// Why a reading could have missed an access. Files store the numbers, so a number is never reused.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    prost::Enumeration,
    IntoStaticStr,
    serde::Serialize,
    serde::Deserialize,
)]
#[strum(serialize_all = "snake_case")]
pub enum BlindSpot {
    /// The reader could not clear the bits, or could not tell the block's from its neighbour's.
    NotCleared = 0,
    /// A page that was never written is the zero page, which has no bit.
    Unwritten = 1,
    ClearedByOther = 2,
    Swapped = 3,
    Forked = 4,
    Locked = 5,
    /// Some blocks could not be placed, so no reading stands for them.
    NotPlaced = 6,
}

/// The seconds count each block as often as it stands for. This is also the stored form, so a tag
/// is never reused.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct PageEvidence {
    #[prost(uint64, tag = "1")]
    pub blocks: u64,
    /// A block counts once for each sampling interval that it fills.
    #[prost(double, tag = "2")]
    pub samples: f64,
    #[prost(uint64, tag = "3")]
    pub readings: u64,
    /// For how long a block was watched on average, added up over the recordings.
    #[prost(double, tag = "4")]
    pub watched_s: f64,
    #[prost(double, tag = "5")]
    pub seconds: f64,
    #[prost(double, tag = "6")]
    pub touched_seconds: f64,
    /// The seconds of the blocks that were touched at nearly every reading, or at many in a row.
    #[prost(double, tag = "7")]
    pub busy_seconds: f64,
    /// These count as touched.
    #[prost(double, tag = "8")]
    pub blind_seconds: f64,
    /// The latest cause of those.
    #[prost(enumeration = "BlindSpot", optional, tag = "9")]
    pub blind_spot: Option<i32>,
    /// The longest `watched_s` of a recording in which it was in use.
    #[prost(double, tag = "10")]
    pub hot_watched_s: f64,
    /// The least mean density that its briefest blocks give it, times `seconds`.
    #[prost(double, tag = "11")]
    pub brief_density_seconds: f64,
    /// The blocks that were freed before the recording or in its gaps, and the sum of their lives.
    #[prost(double, tag = "12")]
    pub unseen_blocks: f64,
    #[prost(double, tag = "13")]
    pub unseen_life_ms: f64,
    /// The part of `blocks` and `samples` that no earlier recording has watched.
    #[prost(uint64, tag = "14")]
    pub new_blocks: u64,
    #[prost(double, tag = "15")]
    pub new_samples: f64,
}

impl PageEvidence {
    /// For blocks that were watched at the same time.
    pub fn add(&mut self, other: &Self) {
        self.blocks = self.blocks.saturating_add(other.blocks);
        self.samples += other.samples;
        self.readings = self.readings.saturating_add(other.readings);
        self.watched_s = self.watched_s.max(other.watched_s);
        self.seconds += other.seconds;
        self.touched_seconds += other.touched_seconds;
        self.busy_seconds += other.busy_seconds;
        self.blind_seconds += other.blind_seconds;
        self.blind_spot = self.blind_spot.max(other.blind_spot);
        self.hot_watched_s = self.hot_watched_s.max(other.hot_watched_s);
        self.brief_density_seconds += other.brief_density_seconds;
        self.unseen_blocks += other.unseen_blocks;
        self.unseen_life_ms += other.unseen_life_ms;
        self.new_blocks = self.new_blocks.saturating_add(other.new_blocks);
        self.new_samples += other.new_samples;
    }

    /// The sum with another recording's, which may have watched the same blocks.
    pub(super) fn with_recording(&self, other: &Self) -> Self {
        let mut sum = *self;
        sum.add(other);
        sum.watched_s = self.watched_s + other.watched_s;
        sum.blocks = sum.new_blocks.max(self.blocks).max(other.blocks);
        sum.samples = sum.new_samples.max(self.samples).max(other.samples);
        sum
    }

    /// Makes one recording's sums fit to be added to others. A recording that was often blind knows
    /// nothing, unless it saw the context in use.
    pub fn concluded(mut self, brief_density: f64, unplaced_share: f64) -> Self {
        let (is_hot, has_unplaced) = (self.is_in_use(), unplaced_share >= MAX_BUSY_SHARE);
        has_unplaced.then(|| self.set_blind_spot(BlindSpot::NotPlaced));
        if !is_hot && (has_unplaced || self.blind_seconds >= MAX_TOUCHED_SHARE * self.seconds) {
            let Self { blind_spot, unseen_blocks, unseen_life_ms, .. } = self;
            return Self { blind_spot, unseen_blocks, unseen_life_ms, ..Self::default() };
        }
        let hot_watched_s = if is_hot { self.watched_s } else { 0.0 };
        Self { hot_watched_s, brief_density_seconds: brief_density * self.seconds, ..self }
    }

    fn share(&self, seconds: f64) -> f64 {
        if self.seconds > 0.0 { (seconds / self.seconds).clamp(0.0, 1.0) } else { 0.0 }
    }

    pub fn touched_share(&self) -> f64 {
        self.share(self.touched_seconds)
    }

    pub fn busy_share(&self) -> f64 {
        self.share(self.busy_seconds)
    }

    pub fn blind_share(&self) -> f64 {
        self.share(self.blind_seconds)
    }

    pub(super) fn brief_density(&self) -> f64 {
        self.brief_density_seconds / self.seconds.max(f64::MIN_POSITIVE)
    }

    /// The most of their time in which the blocks can have been touched, with 95% confidence.
    pub fn touched_bound(&self) -> f64 {
        let share = self.share(self.touched_seconds + self.blind_seconds);
        proportion::upper_limit(share, self.readings as f64)
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.busy_share() >= MAX_BUSY_SHARE
            || proportion::lower_limit(self.touched_share(), self.readings as f64)
                >= MAX_TOUCHED_SHARE
    }

    /// What it would be if its blocks stayed untouched for this much longer.
    pub(super) fn after(self, seconds: f64) -> Self {
        let growth = 1.0 + seconds / self.watched_s.max(1.0);
        let (readings, watched_s) =
            ((self.readings as f64 * growth) as u64, self.watched_s + seconds);
        Self { readings, watched_s, seconds: self.seconds * growth, ..self }
    }
}
