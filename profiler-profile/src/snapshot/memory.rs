//! What a process's resident memory is made of, over time.

/// The most readings that a history keeps.
const MAX_READINGS: usize = 100;

/// This is also the stored form, so a tag is never reused.
#[derive(Clone, PartialEq, prost::Message)]
pub struct MemoryHistory {
    /// Oldest first. Empty if the memory was never read, and in a merge of several processes.
    #[prost(message, repeated, tag = "1")]
    pub readings: Vec<MemoryParts>,
    /// Such as `glibc`. Empty if it is not known.
    #[prost(string, tag = "2")]
    pub allocator: String,
}

/// One reading, in bytes. A part that is `None` is not known, and lies in `unattributed`. This is
/// also the stored form, so a tag is never reused.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub struct MemoryParts {
    /// Since the start of the recording.
    #[prost(uint64, tag = "1")]
    pub time_ns: u64,
    #[prost(uint64, optional, tag = "2")]
    pub live_heap: Option<u64>,
    #[prost(uint64, optional, tag = "3")]
    pub allocator_held: Option<u64>,
    #[prost(uint64, optional, tag = "4")]
    pub own_mappings: Option<u64>,
    #[prost(uint64, tag = "5")]
    pub stacks: u64,
    #[prost(uint64, tag = "6")]
    pub static_data: u64,
    #[prost(uint64, tag = "7")]
    pub files: u64,
    #[prost(uint64, tag = "8")]
    pub shared: u64,
    #[prost(uint64, tag = "9")]
    pub profiler: u64,
    #[prost(uint64, tag = "10")]
    pub unattributed: u64,
    /// It is not resident, and so no part of the total.
    #[prost(uint64, tag = "11")]
    pub swap: u64,
    /// The 95% margin of the heap's two parts. `None` unless its blocks were sampled.
    #[prost(uint64, optional, tag = "12")]
    pub margin: Option<u64>,
    /// Of `allocator_held`, an estimate of the live blocks' headers and rounding.
    #[prost(uint64, tag = "13")]
    pub held_as_overhead: u64,
    /// Of `allocator_held`, what lies far from any live block.
    #[prost(uint64, tag = "14")]
    pub held_far_from_blocks: u64,
    /// Of `unattributed`, what lies in the allocator's memory.
    #[prost(uint64, tag = "15")]
    pub unattributed_in_heap: u64,
    /// Of `own_mappings`, the written pages of private mappings of files and of `/dev/zero`.
    #[prost(uint64, tag = "16")]
    pub copied_from_files: u64,
}

/// The parts that add up to the resident memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum MemoryPart {
    LiveHeap,
    AllocatorHeld,
    OwnMappings,
    Stacks,
    StaticData,
    Files,
    Shared,
    Profiler,
    Unattributed,
}

impl MemoryPart {
    pub const ALL: [Self; 9] = [
        Self::LiveHeap,
        Self::AllocatorHeld,
        Self::OwnMappings,
        Self::Stacks,
        Self::StaticData,
        Self::Files,
        Self::Shared,
        Self::Profiler,
        Self::Unattributed,
    ];

    /// The stable name in JSON and in metrics.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The name for people.
    pub fn label(self) -> &'static str {
        match self {
            Self::LiveHeap => "live heap",
            Self::AllocatorHeld => "held by the allocator",
            Self::OwnMappings => "own mappings",
            Self::Stacks => "stacks",
            Self::StaticData => "static data",
            Self::Files => "files",
            Self::Shared => "shared memory",
            Self::Profiler => "memprofd's own",
            Self::Unattributed => "unattributed",
        }
    }
}

impl MemoryParts {
    pub fn get(&self, part: MemoryPart) -> Option<u64> {
        match part {
            MemoryPart::LiveHeap => self.live_heap,
            MemoryPart::AllocatorHeld => self.allocator_held,
            MemoryPart::OwnMappings => self.own_mappings,
            MemoryPart::Stacks => Some(self.stacks),
            MemoryPart::StaticData => Some(self.static_data),
            MemoryPart::Files => Some(self.files),
            MemoryPart::Shared => Some(self.shared),
            MemoryPart::Profiler => Some(self.profiler),
            MemoryPart::Unattributed => Some(self.unattributed),
        }
    }

    pub fn resident(&self) -> u64 {
        MemoryPart::ALL.into_iter().filter_map(|part| self.get(part)).fold(0, u64::saturating_add)
    }
}

impl MemoryHistory {
    pub fn last(&self) -> Option<&MemoryParts> {
        self.readings.last()
    }

    /// The reading with the most resident memory.
    pub fn peak(&self) -> Option<&MemoryParts> {
        self.readings.iter().max_by_key(|it| it.resident())
    }

    /// When it is full, it drops the reading that leaves the shortest gap. The first, the last and
    /// the largest stay.
    pub fn push(&mut self, reading: MemoryParts) {
        if self.readings.len() >= MAX_READINGS {
            let (all, peak) = (&self.readings, self.peak().map(|it| it.time_ns));
            let gap = |&at: &usize| {
                let next = all.get(at + 1).unwrap_or(&reading);
                (Some(all[at].time_ns) == peak, next.time_ns.saturating_sub(all[at - 1].time_ns))
            };
            if let Some(dropped) = (1..all.len()).min_by_key(gap) {
                self.readings.remove(dropped);
            }
        }
        self.readings.push(reading);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_history_is_evenly_thinned_and_keeps_its_ends_and_its_peak() {
        let mut history = MemoryHistory::default();
        for time_ns in 0..=20_000 {
            let files = if time_ns == 777 { 9 } else { 1 };
            history.push(MemoryParts { time_ns, files, ..MemoryParts::default() });
        }
        let times = Vec::from_iter(history.readings.iter().map(|it| it.time_ns));
        assert_eq!((times.len(), times[0], times[MAX_READINGS - 1]), (MAX_READINGS, 0, 20_000));
        assert_eq!(history.peak().unwrap().time_ns, 777);
        assert!(times.windows(2).all(|it| it[1] - it[0] <= 3 * 20_000 / MAX_READINGS as u64));
    }
}
