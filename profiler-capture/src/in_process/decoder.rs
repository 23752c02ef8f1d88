//! Turns the words of a ring into events. It accepts any words.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use bytemuck::{Pod, Zeroable};
use profiler_common::event::{self as raw, Allocation, Header, Registers, free_flag};
use profiler_common::shim::ring::{MAX_VALUE, NO_SLOT, StackChange, Tag, kind};
use profiler_profile::snapshot::Source;

use super::clock::Clock;
use super::stacks::StackNumbers;
use crate::event::{Event, Hit, NUMBERED_STACK, PlainCall, stream_number};

/// Takes what a ring holds, in order.
pub trait Consumer {
    /// If it returns `false`, the call comes again as an event.
    fn plain_call(&mut self, time_ns: u64, cpu: u16, lost_frees: u32, call: PlainCall) -> bool;

    fn event(&mut self, time_ns: u64, event: &Event);
}

/// A record that asks for more than accounting. Its writer may be waiting.
#[derive(Debug, PartialEq, Eq)]
pub enum Request {
    ListMappings,
    CloseUnmapped,
    /// The path is empty for a fork. The thread is 0 if it is unknown.
    Starting {
        obstacle: u64,
        thread: u32,
        path: PathBuf,
    },
}

/// Why the decoder has paused.
#[derive(Debug, PartialEq, Eq)]
pub enum Pause {
    AtLimit,
    /// The next record is reserved, and not yet written.
    Unfinished,
    Request(Request),
}

pub struct Decoder {
    /// That of the next record.
    pub position: u64,
    pub records: u64,
    pub clock: Clock,
    pub stacks: StackNumbers,
    /// The hits carry it, and a change marks a gap.
    pub lost_frees: u32,
    /// The interval between samples, or 0.
    sample_bytes: u64,
}

/// A record's words.
#[derive(Clone, Copy)]
struct Record<'a> {
    ring: &'a [AtomicU64],
    start: u64,
    tag: Tag,
}

impl Record<'_> {
    #[inline(always)]
    fn word(&self, index: usize) -> u64 {
        self.ring[(self.start as usize + index) & (self.ring.len() - 1)].load(Relaxed) & MAX_VALUE
    }

    #[inline(always)]
    fn words_from(self, first: usize) -> impl ExactSizeIterator<Item = u64> {
        (first..self.tag.words.into()).map(move |index| self.word(index))
    }
}

pub fn source_of(sample_bytes: u64) -> Source {
    if sample_bytes == 0 { Source::InProcess } else { Source::Shim }
}

impl Decoder {
    pub fn new(clock: Clock, sample_bytes: u64) -> Self {
        Self {
            position: 0,
            records: 0,
            clock,
            stacks: StackNumbers::default(),
            lost_frees: 0,
            sample_bytes,
        }
    }

    #[inline(always)]
    fn record_at<'a>(&self, ring: &'a [AtomicU64]) -> Option<Record<'a>> {
        let word = ring[self.position as usize & (ring.len() - 1)].load(Acquire);
        let tag = Tag::unpack(word, self.position >> ring.len().trailing_zeros())?;
        (tag.words >= 2 && usize::from(tag.words) <= ring.len()).then_some(Record {
            ring,
            start: self.position,
            tag,
        })
    }

    /// Decodes the records that start before `limit`. The length of `ring` is a power of two.
    pub fn read(&mut self, ring: &[AtomicU64], limit: u64, consumer: &mut impl Consumer) -> Pause {
        while self.position < limit {
            let Some(record) = self.record_at(ring) else { return Pause::Unfinished };
            self.position += u64::from(record.tag.words);
            self.records += 1;
            if let Some(request) = self.decode(record, consumer) {
                return Pause::Request(request);
            }
        }
        Pause::AtLimit
    }

    /// Moves on to the next finished record before `limit`.
    pub fn skip_unfinished(&mut self, ring: &[AtomicU64], limit: u64) {
        while self.position < limit && self.record_at(ring).is_none() {
            self.position += 1;
        }
    }

    #[inline(always)]
    fn decode(&mut self, record: Record, consumer: &mut impl Consumer) -> Option<Request> {
        let (time_ns, address) = (self.clock.ns_of(record.word(1)), record.word(2));
        let (call, stack) = match (record.tag.kind, record.tag.words) {
            (kind::FREE, 4) => (Some(PlainCall::Free(address)), None),
            (kind::ALLOCATION | kind::MAP | kind::REMAPPED, 6..) => {
                let describe = |stack| consumer.event(time_ns, &Event::Stack(stack));
                let stack = self.stacks.apply(
                    StackChange::unpack(record.word(5)),
                    record.words_from(6),
                    describe,
                );
                let is_plain =
                    record.tag.kind == kind::ALLOCATION && address != 0 && record.word(4) == 0;
                (
                    stack.filter(|_| is_plain).map(|(stack, _)| PlainCall::Allocate {
                        address,
                        size: record.word(3),
                        stack,
                    }),
                    stack,
                )
            }
            _ => (None, None),
        };
        if let Some(call) = call
            && self.sample_bytes == 0
            && consumer.plain_call(time_ns, record.tag.cpu, self.lost_frees, call)
        {
            return None;
        }
        self.decode_any(record, time_ns, stack, consumer)
    }

    /// `stack` is the number and the innermost address of the record's stack.
    #[inline(never)]
    fn decode_any(
        &self,
        record: Record,
        time_ns: u64,
        stack: Option<(u32, u64)>,
        consumer: &mut impl Consumer,
    ) -> Option<Request> {
        let process = stream_number(0, source_of(self.sample_bytes));
        let header = Header {
            cpu: record.tag.cpu,
            process,
            time_ns,
            lost_frees: self.lost_frees,
            ..Header::zeroed()
        };
        let address = record.word(2);
        let release = |kind, thread, caller, flags| raw::Release {
            header: Header { kind, thread, ..header },
            address,
            caller,
            flags,
        };
        let range = |kind, thread| raw::Range {
            header: Header { kind, thread, ..header },
            address,
            size: record.word(3),
        };
        match (record.tag.kind, record.tag.words) {
            (kind::ALLOCATION | kind::MAP | kind::REMAPPED, 6..) => {
                match self.result(record, header, stack) {
                    Some(result) => send(consumer, time_ns, &result),
                    None => send(consumer, time_ns, &header),
                }
            }
            (kind::FREE, 4) => {
                send(consumer, time_ns, &release(raw::kind::FREE, 0, record.word(3), 0))
            }
            (kind::CODE_MAPPED, 2) => return Some(Request::ListMappings),
            (kind::CODE_UNMAPPED, 2) => return Some(Request::CloseUnmapped),
            (kind::STARTING, 4..) => {
                let path = OsString::from_vec(record.words_from(4).map(|it| it as u8).collect());
                return Some(Request::Starting {
                    obstacle: address,
                    thread: record.word(3) as u32,
                    path: path.into(),
                });
            }
            (kind::THREAD_STACK, 4) => {
                consumer.event(time_ns, &Event::ThreadStack(address..address + record.word(3)))
            }
            (kind::NESTED_FREE, 4) => send(
                consumer,
                time_ns,
                &release(raw::kind::FREE, 0, record.word(3), free_flag::NESTED),
            ),
            (kind::RESIZE, 4) => {
                send(consumer, time_ns, &release(raw::kind::RESIZE, record.word(3) as u32, 0, 0))
            }
            (kind::FREE_ALL, 2) => send(consumer, time_ns, &release(raw::kind::FREE_ALL, 0, 0, 0)),
            (kind::UNREPORTED_FREES, 2) => {
                send(consumer, time_ns, &release(raw::kind::UNREPORTED_FREES, 0, 0, 0))
            }
            (kind::UNMAP, 4) => send(consumer, time_ns, &range(raw::kind::UNMAP, 0)),
            (kind::REMAP, 5) => {
                send(consumer, time_ns, &range(raw::kind::REMAP, record.word(4) as u32))
            }
            // A header without a kind counts as a loss.
            _ => send(consumer, time_ns, &header),
        }
        None
    }

    fn result(
        &self,
        record: Record,
        header: Header,
        stack: Option<(u32, u64)>,
    ) -> Option<Allocation> {
        let (size, change) = (record.word(3), StackChange::unpack(record.word(5)));
        let kind = match record.tag.kind {
            kind::MAP => raw::kind::MAP,
            kind::REMAPPED => raw::kind::REMAPPED,
            _ if self.sample_bytes != 0 => raw::kind::SAMPLE,
            _ => raw::kind::ALLOCATION,
        };
        let header = Header { kind, thread: change.thread, ..header };
        let result = Allocation {
            header,
            address: record.word(2),
            size,
            resized: record.word(4),
            ..Allocation::zeroed()
        };
        let Some((number, innermost)) = stack else {
            return (change.slot == NO_SLOT).then_some(result);
        };
        Some(Allocation {
            weight: if self.sample_bytes == 0 { 1 } else { weight(size, self.sample_bytes) },
            caller: Registers { ip: innermost + 1, ..result.caller },
            stack_base: number.into(),
            stack_len: NUMBERED_STACK,
            ..result
        })
    }
}

/// The bytes that a sample stands for. The shim samples an empty block as if it had one byte.
fn weight(size: u64, interval: u64) -> u64 {
    let size = size.max(1) as f64;
    (size / -(-size / interval as f64).exp_m1()).round() as u64
}

fn send(consumer: &mut impl Consumer, time_ns: u64, record: &impl Pod) {
    if let Some(hit) = Hit::check(bytemuck::bytes_of(record)) {
        consumer.event(time_ns, &Event::Hit(&hit));
    }
}
