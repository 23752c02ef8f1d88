//! The inputs of a snapshot that was merged or imported.

use super::{ContextStats, Snapshot};

/// Empty for a single recording. This is also the stored form, so a tag is never reused.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Provenance {
    /// How many of LLVM's raw files were imported.
    #[prost(uint64, tag = "1")]
    pub raw_files: u64,
    #[prost(uint64, tag = "2")]
    pub indexed_files: u64,
    /// Whether some file lacked the minimum and maximum block size.
    #[prost(bool, tag = "3")]
    pub lacks_size_range: bool,
    /// The recordings that `merge` added up.
    #[prost(message, repeated, tag = "4")]
    pub recordings: Vec<RecordingId>,
}

/// Identifies a recording by its process image and the time of its snapshot.
#[derive(Clone, PartialEq, prost::Message)]
pub struct RecordingId {
    #[prost(message, required, tag = "1")]
    pub image: ImageId,
    #[prost(uint64, tag = "2")]
    pub taken_unix_ns: u64,
}

/// The identity of one program image in one process.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, prost::Message)]
pub struct ImageId {
    #[prost(uint32, tag = "1")]
    pub pid: u32,
    #[prost(uint64, tag = "2")]
    pub start_ticks: u64,
    #[prost(uint32, tag = "3")]
    pub exec_count: u32,
    #[prost(string, tag = "4")]
    pub boot_id: String,
}

impl Provenance {
    pub(crate) fn add(&mut self, other: Self) {
        self.raw_files = self.raw_files.saturating_add(other.raw_files);
        self.indexed_files = self.indexed_files.saturating_add(other.indexed_files);
        self.lacks_size_range |= other.lacks_size_range;
        self.recordings.extend(other.recordings);
    }
}

impl Snapshot {
    /// Whether any part comes from LLVM's files, which hold only counts, sizes, lifetimes and
    /// accesses.
    ///
    /// The other fields are then zero because they were not measured, and must not be shown: live
    /// and peak bytes, distributions, history, losses, the process's identity and the time of the
    /// capture.
    pub fn is_imported(&self) -> bool {
        self.origin.raw_files > 0 || self.origin.indexed_files > 0
    }

    /// The recordings that were merged into this snapshot, or the snapshot itself if it is not a
    /// merge.
    pub fn recordings(&self) -> Vec<RecordingId> {
        if self.origin != Provenance::default() {
            return self.origin.recordings.clone();
        }
        let process = &self.process;
        let image = ImageId {
            pid: process.pid,
            start_ticks: process.start_ticks,
            exec_count: process.exec_count,
            boot_id: process.boot_id.clone(),
        };
        vec![RecordingId { image, taken_unix_ns: self.capture.taken_unix_ns() }]
    }
}

impl ContextStats {
    /// Whether all its blocks come from LLVM's files, which give a density but no evidence for it.
    pub fn is_imported(&self) -> bool {
        self.uncertainty.as_ref().is_some_and(|it| it.imported_count >= self.mib.alloc_count.max(1))
    }

    /// The accesses, estimated from ticks or given by an imported file. `None` if they were not
    /// measured.
    pub fn accesses(&self) -> Option<u64> {
        let is_given = self.is_imported() && self.uncertainty().uncounted_count == 0;
        (is_given || self.evidence.is_measured()).then_some(self.mib.total_access_count)
    }
}
