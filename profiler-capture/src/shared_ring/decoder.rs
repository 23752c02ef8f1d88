//! Turns the words of a ring into events. It accepts any words.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use bytemuck::{Pod, Zeroable};
use profiler_common::event::{self as raw, Allocation, Header, Registers, free_flag};
use profiler_common::shim::MAX_STACK_WORDS;
use profiler_common::shim::ring::{BYTES_PER_WORD, MAX_VALUE, NO_SLOT, StackChange, Tag, kind};
use profiler_profile::snapshot::Source;

use super::clock::Clock;
use super::stacks::StackNumbers;
use crate::arch;
use crate::event::{
    Event, Hit, NUMBERED_STACK, PlainCall, UNWOUND_STACK, python_code_record, stream_number,
};

const PREFETCH_WORDS: u64 = 256;

/// Takes what a ring holds, in order.
pub trait Consumer {
    /// If it returns `false`, the call comes again as an event.
    fn plain_call(&mut self, time_ns: u64, cpu: u16, lost_frees: u32, call: PlainCall) -> bool;

    /// If it returns `false`, the decoder pauses before the record.
    fn event(&mut self, time_ns: u64, event: &Event) -> bool;
}

/// A record that asks for more than accounting. Its writer may be waiting.
#[derive(Debug, PartialEq, Eq)]
pub enum Request {
    ListMappings,
    CloseUnmapped,
    Exiting,
    /// The name is empty for a fork. The thread is 0 if it is unknown.
    Starting {
        obstacle: u64,
        thread: u32,
        name: PathBuf,
        search_path: OsString,
    },
    Forked(u32),
    NewNamespace,
}

/// Why the decoder has paused.
#[derive(Debug, PartialEq, Eq)]
pub enum Pause {
    AtLimit,
    /// The next record is reserved, and not yet written.
    Unfinished,
    Refused,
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
    pub epoch: u8,
    source: Source,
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

impl Decoder {
    pub fn new(clock: Clock, source: Source) -> Self {
        Self {
            position: 0,
            records: 0,
            clock,
            stacks: StackNumbers::default(),
            lost_frees: 0,
            epoch: 0,
            source,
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
            // Another CPU has written them. Lines past the limit are left to it.
            let ahead = (limit - 1).min(self.position + PREFETCH_WORDS);
            arch::prefetch(&ring[ahead as usize & (ring.len() - 1)]);
            let Some(record) = self.record_at(ring) else { return Pause::Unfinished };
            let pause = self.decode(record, consumer);
            if !matches!(pause, Some(Pause::Refused)) {
                self.position += u64::from(record.tag.words);
                self.records += 1;
            }
            if let Some(pause) = pause {
                return pause;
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
    fn decode(&mut self, record: Record, consumer: &mut impl Consumer) -> Option<Pause> {
        let (time_ns, address) = (self.clock.ns_of(record.word(1)), record.word(2));
        let (call, stack) = match (record.tag.kind, record.tag.words) {
            _ if self.source != Source::InProcess => (None, None),
            (kind::FREE, 4) => (Some(PlainCall::Free(address)), None),
            (kind::ALLOCATION | kind::MAP | kind::REMAPPED, 6..) => {
                let describe = |stack| _ = consumer.event(time_ns, &Event::Stack(stack));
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
    ) -> Option<Pause> {
        let (process, lost_frees) = (stream_number(0, self.source), self.lost_frees);
        let header = Header {
            cpu: record.tag.cpu,
            epoch: self.epoch,
            process,
            time_ns,
            lost_frees,
            ..Header::zeroed()
        };
        let (address, second) = (record.word(2), record.word(3));
        let release = |kind, thread, caller, flags| raw::Release {
            header: Header { kind, thread, ..header },
            address,
            caller,
            flags,
        };
        let range = |kind, thread| raw::Range {
            header: Header { kind, thread, ..header },
            address,
            size: second,
        };
        let request = |request| Some(Pause::Request(request));
        let is_taken = match (record.tag.kind, record.tag.words) {
            (kind::ALLOCATION | kind::MAP | kind::REMAPPED, 6..)
                if let Some(result) = result(record, header, stack) =>
            {
                send(consumer, time_ns, &[result])
            }
            (kind::SAMPLE, 6..) if self.source == Source::Shim => {
                send(consumer, time_ns, &sample(record, header))
            }
            (kind::PYTHON_CODE, 7..) => send(consumer, time_ns, &python_code(record, header)),
            (kind::CODE_MAPPED, 2) => return request(Request::ListMappings),
            (kind::CODE_UNMAPPED, 2) => return request(Request::CloseUnmapped),
            (kind::EXITING, 2) => return request(Request::Exiting),
            (kind::STARTING, 4..) => {
                let text = Vec::from_iter(record.words_from(4).map(|it| it as u8));
                let mut parts =
                    text.split(|&byte| byte == 0).map(|it| OsString::from_vec(it.to_vec()));
                let (name, search_path) =
                    (parts.next().unwrap_or_default().into(), parts.next().unwrap_or_default());
                return request(Request::Starting {
                    obstacle: address,
                    thread: second as u32,
                    name,
                    search_path,
                });
            }
            (kind::FORKED, 3) => return request(Request::Forked(address as u32)),
            (kind::NEW_NAMESPACE, 2) => return request(Request::NewNamespace),
            (kind::THREAD_STACK, 4) => {
                consumer.event(time_ns, &Event::ThreadStack(address..address + second))
            }
            (kind::FREE, 4) => send(consumer, time_ns, &[release(raw::kind::FREE, 0, second, 0)]),
            (kind::NESTED_FREE, 4) => {
                send(consumer, time_ns, &[release(raw::kind::FREE, 0, second, free_flag::NESTED)])
            }
            (kind::RESIZE, 4) => {
                send(consumer, time_ns, &[release(raw::kind::RESIZE, second as u32, 0, 0)])
            }
            (kind::FREE_ALL, 2) => {
                send(consumer, time_ns, &[release(raw::kind::FREE_ALL, 0, 0, 0)])
            }
            (kind::UNREPORTED_FREES, 2) => {
                send(consumer, time_ns, &[release(raw::kind::UNREPORTED_FREES, 0, 0, 0)])
            }
            (kind::UNMAP, 4) => send(consumer, time_ns, &[range(raw::kind::UNMAP, 0)]),
            (kind::REMAP, 5) => {
                send(consumer, time_ns, &[range(raw::kind::REMAP, record.word(4) as u32)])
            }
            // A header without a kind counts as a loss.
            _ => send(consumer, time_ns, &[header]),
        };
        (!is_taken).then_some(Pause::Refused)
    }
}

fn result(record: Record, header: Header, stack: Option<(u32, u64)>) -> Option<Allocation> {
    let change = StackChange::unpack(record.word(5));
    let kind = match record.tag.kind {
        kind::MAP => raw::kind::MAP,
        kind::REMAPPED => raw::kind::REMAPPED,
        _ => raw::kind::ALLOCATION,
    };
    let (header, [address, size, resized]) =
        (Header { kind, thread: change.thread, ..header }, [2, 3, 4].map(|it| record.word(it)));
    let result = Allocation { header, address, size, resized, ..Allocation::zeroed() };
    let Some((number, innermost)) = stack else {
        return (change.slot == NO_SLOT).then_some(result);
    };
    let caller = Registers { ip: innermost + 1, ..result.caller };
    Some(Allocation {
        weight: 1,
        caller,
        stack_base: number.into(),
        stack_len: NUMBERED_STACK,
        ..result
    })
}

fn sample(record: Record, header: Header) -> Vec<u64> {
    let ([address, size, weight, end], frames) =
        ([2, 3, 4, 5].map(|it| record.word(it)), record.words_from(6).take(MAX_STACK_WORDS));
    let sample = Allocation {
        header: Header { kind: raw::kind::SAMPLE, ..header },
        address,
        size,
        weight: weight.max(1),
        stack_base: UNWOUND_STACK | end & 0xff,
        stack_len: 8 * frames.len() as u64,
        ..Allocation::zeroed()
    };
    bytemuck::cast_slice(&[sample]).iter().copied().chain(frames).collect()
}

fn python_code(record: Record, header: Header) -> Vec<u64> {
    let code = bytemuck::cast([2, 3, 4, 5, 6].map(|it| record.word(it)));
    let bytes =
        record.words_from(7).flat_map(|it| it.to_le_bytes().into_iter().take(BYTES_PER_WORD));
    python_code_record(header, code, &Vec::from_iter(bytes))
}

fn send(consumer: &mut impl Consumer, time_ns: u64, record: &[impl Pod]) -> bool {
    Hit::check(bytemuck::cast_slice(record))
        .is_none_or(|hit| consumer.event(time_ns, &Event::Hit(&hit)))
}
