//! What a snapshot holds.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use strum::{FromRepr, IntoStaticStr};

use super::{
    CallFlow, ColdRule, ContextStats, Coverage, MemoryHistory, PageScans, Provenance, Safeguard,
    SizeLifetimeHistogram, Timeline, WrapperNames,
};
use crate::history::Time;
use crate::labels::Labels;

/// Everything known of one process's heap, cumulative since the attach.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Snapshot {
    pub process: ProcessInfo,
    pub capture: Capture,
    pub losses: Losses,
    pub origin: Provenance,
    pub modules: Vec<Module>,
    pub locations: Vec<Location>,
    pub contexts: Vec<Context>,
    /// The anonymous memory that the program mapped itself. It is not part of the heap.
    pub mappings: Vec<Context>,
}

/// One program image in one process. `boot_id`, `pid`, `start_ticks` and `exec_count` identify it.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct ProcessInfo {
    pub boot_id: String,
    /// As seen from memprofd's PID namespace.
    pub pid: u32,
    /// Clock ticks from boot to the process's start.
    pub start_ticks: u64,
    /// How many images of this process were profiled before this one.
    pub exec_count: u32,
    pub exe: PathBuf,
    pub comm: String,
    /// The effective user.
    pub uid: u32,
    /// The real user, where it was seen to differ.
    pub real_uid: Option<u32>,
    /// As seen from the process's own PID namespace.
    pub inner_pid: u32,
    pub cgroup: String,
    pub labels: Labels,
    /// Whether it has not called exec since its fork.
    pub is_forked: bool,
}

/// How and when the profile was taken.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Capture {
    /// When the attach began, since the Unix epoch.
    pub started_unix_ns: u64,
    /// From the attach to this snapshot.
    pub duration_ns: u64,
    /// How far the wall clock was set forward in that time, as by NTP or after a suspend.
    pub clock_step_ns: i64,
    /// Whether the probes were in place before the image's first instruction.
    pub from_start: bool,
    pub ending: Ending,
    /// Frees of unknown blocks: from before the attach, inherited through `fork`, or internal to
    /// the allocator.
    pub unknown_frees: u64,
    /// Allocator calls that returned no block.
    pub failed_allocations: u64,
    pub coverage: Coverage,
    /// The process's resident memory, when it was last seen running. 0 if it never was, and in
    /// a merge of several processes.
    pub resident_bytes: u64,
    pub memory: MemoryHistory,
    pub timeline: Timeline,
    pub size_lifetimes: SizeLifetimeHistogram,
    /// The time between two readings of a [`ContextStats::history`]. 0 in a merge of several
    /// processes.
    pub history_step_ns: u64,
    pub ticks: Ticks,
    /// `None` without page evidence.
    pub pages: Option<PageScans>,
    pub cold_rule: ColdRule,
    pub safeguards: BTreeSet<Safeguard>,
    pub wrappers: WrapperNames,
    /// `None` unless the process has a CPython interpreter.
    pub python: Option<super::Python>,
}

/// How accesses were sampled. This is also the stored form, so a tag is never reused.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message, serde::Serialize)]
pub struct Ticks {
    /// Ticks per second of a thread's CPU time. 0 if ticks were off.
    #[prost(uint32, tag = "1")]
    pub hz: u32,
    #[prost(uint64, tag = "2")]
    pub seen: u64,
    /// Ticks that were dropped because the ring was full.
    #[prost(uint64, tag = "3")]
    pub lost: u64,
    /// Threads that ran too briefly for their ticks to be representative.
    #[prost(uint64, tag = "4")]
    pub brief_threads: u64,
    /// Ticks that the threads' CPU time called for, but that never fired.
    #[prost(uint64, tag = "5")]
    pub missed: u64,
}

/// Why a snapshot was taken. Files store the numbers, so a number is never reused.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    FromRepr,
    IntoStaticStr,
    serde::Serialize,
    serde::Deserialize,
)]
#[strum(serialize_all = "snake_case")]
#[repr(u32)]
pub enum Ending {
    /// The process is still being profiled.
    #[default]
    Running = 0,
    Detached = 1,
    Exited = 2,
    /// The process replaced its image.
    Execed = 3,
    /// An ending that a later release added.
    Unknown = u32::MAX,
}

/// Events that are missing from the profile in whole or in part, by cause.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message, serde::Serialize, serde::Deserialize)]
pub struct Losses {
    /// Allocations that were dropped because the ring was full.
    #[prost(uint64, tag = "1")]
    pub ring_full_allocations: u64,
    /// Frees that were dropped because the ring was full.
    #[prost(uint64, tag = "2")]
    pub ring_full_frees: u64,
    /// Allocations that were sent without their stack, because the ring was nearly full.
    #[prost(uint64, tag = "3")]
    pub ring_full_stacks: u64,
    /// Allocator calls whose entry and return could not be paired.
    #[prost(uint64, tag = "4")]
    pub unpaired_calls: u64,
    /// Allocators that could be called while they had no probes.
    #[prost(uint64, tag = "5")]
    pub late_probes: u64,
    /// Blocks that were not followed, because too many were live.
    #[prost(uint64, tag = "6")]
    pub too_many_blocks: u64,
    /// Allocator calls that were forgotten while they were blocked, to make room for other threads.
    #[prost(uint64, tag = "7")]
    pub evicted_calls: u64,
    /// Processes that were still running when `record` ended.
    #[prost(uint64, tag = "8")]
    pub outlived_record: u64,
    /// Blocks that were freed, but that no probed function had allocated.
    #[prost(uint64, tag = "9")]
    pub unseen_allocations: u64,
    /// Processes whose memory grew far past all that was counted.
    #[prost(uint64, tag = "10")]
    pub uncounted_growth: u64,
    /// Calls that freed many blocks without naming them, such as `mi_heap_destroy`.
    #[prost(uint64, tag = "11")]
    pub bulk_releases: u64,
    /// The times when a sampler in the process could not tell which blocks were freed.
    #[prost(uint64, tag = "12")]
    pub unreported_frees: u64,
    /// The inputs that `merge` left out, because they could not be read.
    #[prost(uint64, tag = "13")]
    pub skipped_files: u64,
    /// The sum of the causes that a later release added. The causes above have consecutive tags in
    /// the order of [`Self::by_cause`], and a reader counts every higher tag here.
    #[prost(uint64, tag = "1000")]
    pub unknown: u64,
}

impl Losses {
    /// The count of each cause that this release knows, with its stable name.
    pub fn by_cause(&self) -> [(&'static str, u64); 13] {
        [
            ("ring_full_allocations", self.ring_full_allocations),
            ("ring_full_frees", self.ring_full_frees),
            ("ring_full_stacks", self.ring_full_stacks),
            ("unpaired_calls", self.unpaired_calls),
            ("late_probes", self.late_probes),
            ("too_many_blocks", self.too_many_blocks),
            ("evicted_calls", self.evicted_calls),
            ("outlived_record", self.outlived_record),
            ("unseen_allocations", self.unseen_allocations),
            ("uncounted_growth", self.uncounted_growth),
            ("bulk_releases", self.bulk_releases),
            ("unreported_frees", self.unreported_frees),
            ("skipped_files", self.skipped_files),
        ]
    }

    /// Combines each count with the other's.
    pub fn combined(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        Self {
            ring_full_allocations: with(self.ring_full_allocations, other.ring_full_allocations),
            ring_full_frees: with(self.ring_full_frees, other.ring_full_frees),
            ring_full_stacks: with(self.ring_full_stacks, other.ring_full_stacks),
            unpaired_calls: with(self.unpaired_calls, other.unpaired_calls),
            late_probes: with(self.late_probes, other.late_probes),
            too_many_blocks: with(self.too_many_blocks, other.too_many_blocks),
            evicted_calls: with(self.evicted_calls, other.evicted_calls),
            outlived_record: with(self.outlived_record, other.outlived_record),
            unseen_allocations: with(self.unseen_allocations, other.unseen_allocations),
            uncounted_growth: with(self.uncounted_growth, other.uncounted_growth),
            bulk_releases: with(self.bulk_releases, other.bulk_releases),
            unreported_frees: with(self.unreported_frees, other.unreported_frees),
            skipped_files: with(self.skipped_files, other.skipped_files),
            unknown: with(self.unknown, other.unknown),
        }
    }

    /// [`Self::by_cause`], followed by the unknown causes if there are any.
    pub(crate) fn reported(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.by_cause().into_iter().chain((self.unknown > 0).then_some(("unknown", self.unknown)))
    }

    pub fn total(&self) -> u64 {
        self.reported().fold(0, |sum, (_, count)| sum.saturating_add(count))
    }
}

/// An ELF file that the process mapped.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Module {
    /// As the process saw it.
    pub path: PathBuf,
    /// Empty when the file has none.
    pub build_id: Vec<u8>,
    /// Whether this is the process's executable.
    pub is_main: bool,
    /// The executable `PT_LOAD` segments.
    pub segments: Vec<Segment>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, prost::Message)]
pub struct Segment {
    #[prost(uint64, tag = "1")]
    pub file_offset: u64,
    #[prost(uint64, tag = "2")]
    pub vaddr: u64,
    #[prost(uint64, tag = "3")]
    pub size: u64,
}

impl Segment {
    /// The address that the ELF file gives to the byte at `file_offset`, if a segment holds it.
    pub fn vaddr_of(segments: &[Self], file_offset: u64) -> Option<u64> {
        segments.iter().find_map(|segment| {
            let inside = file_offset.checked_sub(segment.file_offset)?;
            (inside < segment.size).then(|| segment.vaddr.wrapping_add(inside))
        })
    }
}

/// The address of a call, which is its return address minus one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Location {
    /// An index into [`Snapshot::modules`]. `None` for code that no file backs.
    pub module: Option<u32>,
    /// The offset in the module's file, or the address where there is no module.
    pub offset: u64,
    /// Inlined callees first, the real function last. Empty until symbolized, or when unknown.
    pub frames: Vec<Frame>,
    /// `None` if the machine code was not analyzed.
    pub flow: Option<Box<CallFlow>>,
}

/// A function at a [`Location`], inlined or real.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Frame {
    /// The linkage name, or the plain name where there is none.
    pub function: String,
    /// `None` when the name came from a symbol table alone.
    pub source: Option<SourcePosition>,
}

/// A frame's position according to DWARF. A number that DWARF does not give is 0.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct SourcePosition {
    pub file: String,
    pub line: u32,
    pub column: u32,
    /// The line on which the frame's function is declared.
    pub decl_line: u32,
    /// Whether GCC compiled it. GCC's column numbers differ from clang's.
    pub from_gcc: bool,
    /// Whether the position is from CPython instead.
    pub is_python: bool,
}

/// One call stack that allocated.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Context {
    /// Indices into [`Snapshot::locations`], from the caller of the probed function to the root.
    pub stack: Arc<[u32]>,
    /// Why the stack is truncated, or `None` if it reaches its root.
    pub truncation: Option<Truncation>,
    pub stats: ContextStats,
}

/// Why a stack is truncated. Files store the numbers, so a number is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, FromRepr, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[repr(u32)]
pub enum Truncation {
    /// The stack is larger than the part that is copied.
    StackTooLarge = 0,
    TooManyFrames = 1,
    /// A frame has no usable unwind information.
    NoUnwindInfo = 2,
    /// A return address lies in no executable mapping.
    UnknownCode = 3,
    /// The ring was nearly full, so only the leaf was sent.
    RingFull = 4,
    /// The process has reached the limit on distinct stacks.
    TooManyContexts = 5,
    /// A cause that a later release added.
    Unknown = u32::MAX,
}

impl Truncation {
    /// The stable name in reports.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

impl Snapshot {
    /// A snapshot of nothing but these file offsets in one module, ready to be symbolized.
    pub fn of_offsets(module: Module, offsets: impl IntoIterator<Item = u64>) -> Self {
        let location = |offset| Location { module: Some(0), offset, ..Location::default() };
        let locations = offsets.into_iter().map(location).collect();
        Self { modules: vec![module], locations, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.contexts.is_empty() && self.mappings.is_empty()
    }

    /// Whether every allocator call since the attach is in the profile.
    pub fn is_exact(&self) -> bool {
        self.losses.total() == 0 && self.capture.coverage.is_whole() && !self.is_imported()
    }
}

impl Capture {
    pub(crate) fn has_accesses(&self) -> bool {
        self.ticks.hz > 0 || self.pages.is_some()
    }

    /// When the snapshot was taken, since the Unix epoch.
    pub(crate) fn taken_unix_ns(&self) -> u64 {
        self.started_unix_ns.saturating_add(self.duration_ns)
    }

    /// What the wall clock showed when the snapshot was taken.
    pub fn time(&self) -> Time {
        Time::of_unix_ns(self.taken_unix_ns().saturating_add_signed(self.clock_step_ns))
    }

    pub fn set_time(&mut self, time: Time) {
        let unix_ns = time.0.saturating_mul(1_000_000);
        self.clock_step_ns = unix_ns.wrapping_sub(self.taken_unix_ns()) as i64;
    }
}

impl Ending {
    /// The stable name in reports.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Whether the program image is known to be gone, so that its live blocks cannot age further.
    pub(crate) fn is_final(self) -> bool {
        matches!(self, Self::Exited | Self::Execed)
    }
}
