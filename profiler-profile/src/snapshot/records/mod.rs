//! The protobuf messages of a snapshot file's body.
//!
//! A tag is never reused. Records of each kind are numbered from 0, and a record refers only to
//! records before it.

mod decode;
mod encode;

use std::collections::BTreeMap;

pub use decode::{decode, decode_context};
pub use encode::encode;
use prost::{Message, Oneof};

use super::{
    CallFlow, Coverage, Evidence, Findings, Growth, LeakCandidate, MemoryHistory, PageEvidence,
    PageScans, Provenance, Segment, SizeLifetimeHistogram, Ticks, Timeline, Uncertainty,
};

#[derive(Message)]
pub struct Record {
    /// `None` for a kind that a later release added.
    #[prost(oneof = "Kind", tags = "1, 2, 3, 4, 5, 6, 7, 8, 20")]
    kind: Option<Kind>,
}

#[derive(Oneof)]
enum Kind {
    #[prost(message, tag = "1")]
    Process(Process),
    #[prost(message, tag = "2")]
    Capture(Capture),
    /// An encoded [`Losses`](super::Losses). Prost would drop the causes that it does not know.
    #[prost(bytes, tag = "3")]
    Losses(Vec<u8>),
    #[prost(message, tag = "4")]
    Module(Module),
    /// A function or file name, stored once.
    #[prost(string, tag = "5")]
    Name(String),
    #[prost(message, tag = "6")]
    Location(Location),
    #[prost(message, tag = "7")]
    Context(Context),
    #[prost(message, tag = "8")]
    Mapping(Context),
    /// Present only if the snapshot was merged or imported.
    #[prost(message, tag = "20")]
    Provenance(Provenance),
}

/// Whether an encoded record begins with the key of [`Kind::Context`].
pub fn is_context(record: &[u8]) -> bool {
    record.first() == Some(&(7 << 3 | prost::encoding::WireType::LengthDelimited as u8))
}

impl Record {
    /// Whether the record belongs to a table. Tables follow the records about the whole snapshot.
    pub fn is_in_table(&self) -> bool {
        use Kind::{Context, Location, Mapping, Module, Name};
        matches!(self.kind, Some(Module(_) | Name(_) | Location(_) | Context(_) | Mapping(_)))
    }
}

#[derive(Message)]
struct Process {
    #[prost(string, tag = "1")]
    boot_id: String,
    #[prost(uint32, tag = "2")]
    pid: u32,
    #[prost(uint64, tag = "3")]
    start_ticks: u64,
    #[prost(uint32, tag = "4")]
    exec_count: u32,
    #[prost(bytes = "vec", tag = "5")]
    exe: Vec<u8>,
    #[prost(string, tag = "6")]
    comm: String,
    #[prost(uint32, tag = "7")]
    uid: u32,
    #[prost(uint32, tag = "8")]
    inner_pid: u32,
    #[prost(string, tag = "9")]
    cgroup: String,
    #[prost(uint32, optional, tag = "10")]
    real_uid: Option<u32>,
    #[prost(btree_map = "string, string", tag = "11")]
    labels: crate::labels::Labels,
    #[prost(bool, tag = "12")]
    is_forked: bool,
}

#[derive(Message)]
struct Capture {
    #[prost(uint64, tag = "1")]
    started_unix_ns: u64,
    #[prost(uint64, tag = "2")]
    duration_ns: u64,
    #[prost(bool, tag = "3")]
    from_start: bool,
    #[prost(uint32, tag = "4")]
    ending: u32,
    #[prost(uint64, tag = "5")]
    unknown_frees: u64,
    #[prost(uint64, tag = "6")]
    failed_allocations: u64,
    #[prost(message, required, tag = "7")]
    ticks: Ticks,
    #[prost(uint64, tag = "8")]
    cold_lifetime_ms: u64,
    #[prost(double, tag = "9")]
    cold_density: f64,
    #[prost(message, required, tag = "10")]
    coverage: Coverage,
    #[prost(uint64, tag = "11")]
    resident_bytes: u64,
    #[prost(message, required, tag = "12")]
    timeline: Timeline,
    #[prost(message, required, tag = "13")]
    size_lifetimes: SizeLifetimeHistogram,
    #[prost(uint64, tag = "14")]
    history_step_ns: u64,
    /// The name of each safeguard.
    #[prost(string, repeated, tag = "15")]
    safeguards: Vec<String>,
    #[prost(message, optional, tag = "16")]
    pages: Option<PageScans>,
    #[prost(string, repeated, tag = "30")]
    added_wrappers: Vec<String>,
    #[prost(string, repeated, tag = "31")]
    exempt_wrappers: Vec<String>,
    #[prost(message, required, tag = "40")]
    memory: MemoryHistory,
    #[prost(message, optional, tag = "50")]
    python: Option<super::Python>,
    #[prost(sint64, tag = "60")]
    clock_step_ns: i64,
}

#[derive(Message)]
struct Module {
    #[prost(bytes = "vec", tag = "1")]
    path: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    build_id: Vec<u8>,
    #[prost(bool, tag = "3")]
    is_main: bool,
    #[prost(message, repeated, tag = "4")]
    segments: Vec<Segment>,
}

#[derive(Message)]
struct Location {
    #[prost(uint32, optional, tag = "1")]
    module: Option<u32>,
    #[prost(uint64, tag = "2")]
    offset: u64,
    #[prost(message, repeated, tag = "3")]
    frames: Vec<Frame>,
    /// A later release may add kinds that give the other fields other meanings.
    #[prost(uint32, tag = "4")]
    kind: u32,
    #[prost(message, optional, boxed, tag = "30")]
    flow: Option<Box<CallFlow>>,
}

/// The values of [`Location::kind`].
const NATIVE: u32 = 0;
const PYTHON: u32 = 1;

#[derive(Message)]
struct Frame {
    #[prost(uint32, tag = "1")]
    function: u32,
    #[prost(message, optional, tag = "2")]
    source: Option<SourcePosition>,
}

#[derive(Message)]
struct SourcePosition {
    #[prost(uint32, tag = "1")]
    file: u32,
    #[prost(uint32, tag = "2")]
    line: u32,
    #[prost(uint32, tag = "3")]
    column: u32,
    #[prost(uint32, tag = "4")]
    decl_line: u32,
    #[prost(bool, tag = "5")]
    from_gcc: bool,
}

#[derive(Message)]
struct Context {
    #[prost(uint32, repeated, tag = "1")]
    stack: Vec<u32>,
    #[prost(uint32, optional, tag = "2")]
    truncation: Option<u32>,
    /// The MemInfoBlock's fields, in the order of LLVM's tags.
    #[prost(uint64, repeated, tag = "3")]
    mib: Vec<u64>,
    #[prost(uint64, tag = "4")]
    live_count: u64,
    #[prost(uint64, tag = "5")]
    live_bytes: u64,
    #[prost(uint64, tag = "6")]
    peak_bytes: u64,
    #[prost(uint64, tag = "7")]
    total_lifetime_us: u64,
    #[prost(message, repeated, tag = "8")]
    sizes: Vec<Bucket>,
    #[prost(message, repeated, tag = "9")]
    lifetimes: Vec<Bucket>,
    #[prost(message, required, tag = "10")]
    evidence: Evidence,
    #[prost(btree_map = "uint32, uint64", tag = "11")]
    fine_histogram: BTreeMap<u32, u64>,
    #[prost(btree_map = "uint32, uint64", tag = "12")]
    coarse_histogram: BTreeMap<u32, u64>,
    #[prost(message, optional, boxed, tag = "13")]
    uncertainty: Option<Box<Uncertainty>>,
    #[prost(uint64, repeated, tag = "14")]
    history: Vec<u64>,
    #[prost(message, optional, boxed, tag = "15")]
    earlier_growth: Option<Box<Growth>>,
    #[prost(message, optional, boxed, tag = "16")]
    pages: Option<Box<PageEvidence>>,
    #[prost(message, optional, boxed, tag = "17")]
    findings: Option<Box<Findings>>,
    #[prost(message, optional, boxed, tag = "18")]
    leak_candidate: Option<Box<LeakCandidate>>,
}

#[derive(Message)]
struct Bucket {
    #[prost(uint32, tag = "1")]
    bucket: u32,
    #[prost(uint64, tag = "2")]
    count: u64,
}
