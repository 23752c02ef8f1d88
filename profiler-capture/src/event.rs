//! The events of one process image. Its snapshot is a function of these and their times.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use profiler_common::event::{
    self as raw, Allocation, Header, MAX_STACK_BYTES, PythonCode, PythonStack, Tick, kind,
};
use profiler_common::python::Code;
use profiler_common::shim::pages::Totals;
use profiler_profile::file::FileId;
use profiler_profile::snapshot::{BlindSpot, ColdRule, Losses, ProcessInfo, Python, Source};
use serde::{Deserialize, Serialize};

use crate::process::{BlockState, Footprint, MappedFile, Mapping, MemoryReading, ResidentReading};

/// The sources that a process can be followed by, in the order of their numbers.
pub const SOURCES: [Source; 4] = [Source::Allocator, Source::Shim, Source::Usdt, Source::InProcess];

/// As [`Allocation::stack_len`], it means that `stack_base` is the number of a [`NumberedStack`].
pub const NUMBERED_STACK: u64 = u64::MAX;

/// As [`Allocation::stack_base`] with one of [`profiler_common::shim::end`] added, it means that the
/// stack holds only the addresses of its frames, from the innermost.
pub const UNWOUND_STACK: u64 = 1 << 63;

const MAX_TICK_PERIOD_NS: u64 = 1_000_000_000;

/// A copy may start and end at page boundaries.
const MAX_COPIED_BYTES: u64 = 2 * MAX_STACK_BYTES;

/// How one process is profiled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CaptureConfig {
    /// 0 for no ticks.
    pub tick_hz: u32,
    pub cold_rule: ColdRule,
    /// The mean bytes between samples. 0 takes every allocation, or leaves the shim its default.
    pub sample_bytes: u64,
    /// Whether the allocator's functions are probed even if the process has USDT probes.
    pub ignores_usdt: bool,
}

/// Which of a process's two recordings is meant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// That of the command that watches the process.
    #[default]
    Primary,
    /// That of an `attach` that goes through the daemon.
    Secondary,
}

/// What is known of a process image before its first event.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Start {
    pub info: ProcessInfo,
    pub exe: FileId,
    pub main_stack_top: u64,
    /// Whether it was stopped before its first instruction.
    pub from_start: bool,
    /// Whether it then had its parent's blocks.
    pub is_forked: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Event<'a> {
    #[serde(skip)]
    Hit(&'a Hit<'a>),
    Mapped {
        mapping: Mapping,
        /// `None` for code that no readable file backs.
        about: Option<AboutFile>,
        #[serde(skip)]
        file: Option<Arc<MappedFile>>,
    },
    /// All of its code mappings follow. `is_complete` tells whether every later one will come too.
    MappingsListed {
        is_complete: bool,
    },
    Unloaded(FileId),
    ThreadStarted,
    Execed,
    /// It replaces any recording with the same role.
    RecordingStarted {
        role: Role,
        tick_hz: u32,
        unix_ns: u64,
    },
    /// From now on a recording takes the hits of one source. If it does already, only the
    /// sampling has changed.
    WindowOpened {
        role: Role,
        window: Window,
    },
    /// The probes of a source went off. `overhead_ns` is what they cost during the window.
    WindowClosed {
        source: Source,
        epoch: u8,
        overhead_ns: u64,
        /// As in [`Window::cpu_ns`].
        cpu_ns: u64,
    },
    /// What a source has lost since it was first attached.
    Lost(Source, Lost),
    /// An allocator could be called while it had no probes.
    LateProbe,
    /// The process runs on after `record` has ended.
    OutlivedRecord,
    /// The number of ticks that were due and never fired has changed by this much.
    TicksMissed(Source, i64),
    /// One comes when a recording's first window has opened, and more as the memory grows.
    MemoryRead(MemoryReading),
    ResidentRead(Box<ResidentReading>),
    Annotated(Annotations),
    Stack(NumberedStack),
    /// A thread with this stack has made its first call.
    ThreadStack(Range<u64>),
    /// They go to each recording that reads the shim and is in its first window.
    EarlierSamples(EarlierSamples),
    PagesScanned(PageScan),
    /// One comes about each second in which the memory of a process in windows has changed.
    FootprintRead(Footprint),
    /// What was found at the addresses of the blocks that have outlived their windows.
    BlocksRead(Vec<(u64, BlockState)>),
}

/// One look at the accessed bits of all placed blocks.
#[derive(Default, Serialize, Deserialize)]
pub struct PageScan {
    /// Since the scan before.
    pub seconds: f64,
    pub readings: Vec<PageReading>,
    /// The widest interval at which the shim has sampled.
    pub sample_bytes: u64,
    /// By name.
    pub safeguard: Option<String>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct PageReading {
    pub block: PlacedBlock,
    /// `None` for a block that is too new.
    pub touch: Option<Touch>,
    pub totals: Totals,
    /// Whether it was new to this reader, and an earlier one had cleared its bits.
    pub was_watched: bool,
}

/// A sampled block that has pages of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PlacedBlock {
    pub address: u64,
    pub size: u64,
    pub born_ns: u64,
    /// How many samples it stands for.
    pub samples: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Touch {
    Untouched,
    Touched,
    Blind(BlindSpot),
}

/// A stack that the shim has unwound, as a change to the last one in its slot.
#[derive(Serialize, Deserialize)]
pub struct NumberedStack {
    pub number: u32,
    pub slot: u8,
    /// How many of the outermost frames stay.
    pub kept: usize,
    /// The addresses or [words](profiler_common::python::FRAME) of the others, from the outermost.
    pub frames: Vec<u64>,
    /// One of [`profiler_common::shim::end`].
    pub end: u8,
}

/// The live samples that the shim has taken before a recording.
#[derive(Default, Serialize, Deserialize)]
pub struct EarlierSamples {
    pub samples: Vec<EarlierSample>,
    /// How many the shim has ever had no room for.
    pub lost: u64,
    /// Whether some are left out because they may have been freed.
    pub has_doubtful: bool,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct EarlierSample {
    pub address: u64,
    pub size: u64,
    /// In bytes.
    pub weight: u64,
    pub age_ns: u64,
    /// From the innermost.
    pub frames: Vec<u64>,
    pub end: u8,
}

/// What tells an allocator's own frames from the program's.
#[derive(Clone, Serialize, Deserialize)]
pub struct AboutFile {
    pub id: FileId,
    /// The name of its allocator, if it has one.
    pub allocator: Option<String>,
    pub is_shim: bool,
    /// Whether it is the shim's build that is inserted into a running process.
    pub is_inserted: bool,
    /// The file offsets of its allocator functions.
    pub allocator_code: Vec<Range<u64>>,
    /// The file offsets of its `malloc` and `free`.
    pub busiest_functions: Vec<u64>,
    /// The file offsets at which the C library maps and frees for itself.
    pub c_library_code: Vec<Range<u64>>,
    pub python: Option<Python>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Window {
    pub source: Source,
    /// Hits with another epoch belong to an earlier window.
    pub epoch: u8,
    /// The mean bytes between samples, or 0.
    pub sample_bytes: u64,
    pub sees_mappings: bool,
    pub lost_before: Lost,
    pub unix_ns: u64,
    /// The CPU time of all the process's threads so far, or 0 if that is unknown.
    pub cpu_ns: u64,
}

/// What a source could not send.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Lost {
    pub events: Losses,
    pub ticks: u64,
}

/// The parts of a snapshot that come from no probe.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Annotations {
    /// By name.
    pub safeguards: Vec<String>,
    pub resident_bytes: u64,
    /// By role.
    pub cold_rules: [ColdRule; 2],
}

/// Nearly every call in a ring is one of these. They can be applied without being made into hits.
#[derive(Clone, Copy)]
pub enum PlainCall {
    /// The sum of the address and the size does not overflow.
    Allocate {
        address: u64,
        size: u64,
        stack: u32,
    },
    Free(u64),
}

/// A record of a probe or a tick, after it has been checked.
#[derive(Clone, Copy)]
pub struct Hit<'a> {
    pub header: &'a Header,
    pub source: Source,
    pub body: Body<'a>,
    /// The part of the record that is in use.
    pub bytes: &'a [u8],
}

/// In all of these, an address plus its size does not overflow.
#[derive(Clone, Copy)]
pub enum Body<'a> {
    /// An allocator call, `mmap` or `mremap` has returned. The bytes are the caller's stack.
    Returned(Call, &'a Allocation, &'a [u8]),
    /// The thread's next record is of a call in a signal handler, and this is the stack under it.
    InterruptedStack(&'a Allocation, &'a [u8]),
    /// The id and the words of [the Python frames](kind::PYTHON_STACK) of the next calls.
    PythonStack(u64, &'a [u64]),
    /// One piece of a description.
    PythonCode(&'a Code, &'a [u8]),
    UnreadPythonCode(&'a Code),
    Free(u64),
    /// Any of the live blocks may have been freed.
    FreeAll,
    /// `realloc` was entered with this address.
    Resize(u64),
    Unmap {
        address: u64,
        size: u64,
    },
    /// `mremap` was entered with this range.
    Remap {
        address: u64,
        size: u64,
    },
    Tick(&'a Tick),
    /// Any live block may have been freed without a record.
    UnreportedFrees,
    /// It may have been any of the others.
    Malformed,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Call {
    Allocate,
    /// Its block may lie inside a block of another allocator.
    AllocatePooled,
    /// A USDT probe has reported a sample, whose weight is in bytes.
    Sample,
    Map,
    Remap,
}

/// The number that a source's records carry for the process image with this number.
pub fn stream_number(image: u32, source: Source) -> u32 {
    image << 2 | source as u32
}

impl<'a> Hit<'a> {
    /// Accepts any bytes, and gives `None` if they do not even name a source, or are not aligned
    /// to 8 bytes as every record is.
    #[inline(always)]
    pub fn check(record: &'a [u8]) -> Option<Self> {
        let (header, header_len) = read::<Header>(record)?;
        let source = *SOURCES.get(header.process as usize & 3)?;
        let (body, len) = check_body(header.kind, record).unwrap_or((Body::Malformed, header_len));
        Some(Self { header, source, body, bytes: &record[..len] })
    }

    /// All of the record of a [`Body::Free`].
    pub fn release(&self) -> Option<&'a raw::Release> {
        read(self.bytes).filter(|_| matches!(self.body, Body::Free(_))).map(|it| it.0)
    }

    /// The number of its process image.
    pub fn image(&self) -> u32 {
        self.header.process >> 2
    }
}

/// The record of one piece of a description that did not come from the kernel programs.
pub fn python_code_record(header: Header, code: Code, piece: &[u8]) -> Vec<u64> {
    let head = PythonCode { header: Header { kind: kind::PYTHON_CODE, ..header }, code };
    bytemuck::pod_collect_to_vec(&[bytemuck::bytes_of(&head), piece].concat())
}

/// Gives the body and its length.
#[inline(always)]
fn check_body(kind: u8, record: &[u8]) -> Option<(Body<'_>, usize)> {
    let call = match kind {
        kind::FREE | kind::RESIZE => {
            let (&raw::Release { address, .. }, len) = read(record)?;
            let body = if kind == kind::FREE { Body::Free(address) } else { Body::Resize(address) };
            return Some((body, len));
        }
        kind::FREE_ALL => return Some((Body::FreeAll, read::<raw::Release>(record)?.1)),
        kind::UNMAP | kind::REMAP => {
            let (&raw::Range { address, size, .. }, len) = read(record)?;
            // A program may pass such a range, and the kernel then leaves its memory as it is.
            let size = if address.checked_add(size).is_some() { size } else { 0 };
            return Some(match kind {
                kind::UNMAP => (Body::Unmap { address, size }, len),
                _ => (Body::Remap { address, size }, len),
            });
        }
        kind::UNREPORTED_FREES => return Some((Body::UnreportedFrees, size_of::<Header>())),
        kind::PYTHON_STACK => {
            let (&PythonStack { id, words, .. }, len) = read(record)?;
            let words: &[u64] =
                bytemuck::try_cast_slice(&record[len..]).ok()?.get(..words as usize)?;
            return Some((Body::PythonStack(id, words), len + size_of_val(words)));
        }
        kind::PYTHON_CODE => {
            let (PythonCode { code, .. }, len) = read(record)?;
            let piece = record[len..].get(..code.piece_bytes.into())?;
            return Some((Body::PythonCode(code, piece), len + piece.len()));
        }
        kind::UNREAD_PYTHON_CODE => {
            let (PythonCode { code, .. }, len) = read(record)?;
            return Some((Body::UnreadPythonCode(code), len));
        }
        kind::TICK => {
            let (tick, len) = read::<Tick>(record)?;
            return (tick.period_ns <= MAX_TICK_PERIOD_NS).then_some((Body::Tick(tick), len));
        }
        kind::ALLOCATION | kind::INTERRUPTED_STACK => Call::Allocate,
        kind::POOLED => Call::AllocatePooled,
        kind::SAMPLE => Call::Sample,
        kind::MAP => Call::Map,
        kind::REMAPPED => Call::Remap,
        _ => return None,
    };
    let (event, len) = read::<Allocation>(record)?;
    event.address.checked_add(event.size)?;
    let stack_len = (record.len() - len).min(event.stack_len.min(MAX_COPIED_BYTES) as usize);
    let stack = &record[len..][..stack_len];
    let body = match kind {
        kind::INTERRUPTED_STACK => Body::InterruptedStack(event, stack),
        _ => Body::Returned(call, event, stack),
    };
    Some((body, len + stack_len))
}

/// Gives the value at the start of a record, and its length.
#[inline]
fn read<T: Pod>(record: &[u8]) -> Option<(&T, usize)> {
    Some((bytemuck::try_from_bytes(record.get(..size_of::<T>())?).ok()?, size_of::<T>()))
}
