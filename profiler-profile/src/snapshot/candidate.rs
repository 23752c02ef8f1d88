//! The evidence that a context leaks, in a process that is probed in windows.

/// This is also the stored form, so a tag is never reused.
#[derive(Clone, Copy, PartialEq, prost::Message, serde::Serialize)]
pub struct LeakCandidate {
    /// The blocks that were followed past their windows, and were neither freed nor written since.
    #[prost(uint64, tag = "1")]
    pub survivors: u64,
    /// An estimate from those few blocks, which has no margin of error.
    #[prost(double, tag = "2")]
    pub bytes_per_second: f64,
    /// The age of the oldest of them.
    #[prost(double, tag = "3")]
    pub age_seconds: f64,
}

impl LeakCandidate {
    /// The evidence of two contexts together.
    pub(crate) fn add(&mut self, other: &Self) {
        self.survivors = self.survivors.saturating_add(other.survivors);
        self.bytes_per_second += other.bytes_per_second;
        self.age_seconds = self.age_seconds.max(other.age_seconds);
    }
}
