//! Profiles the contents of a ring without a process, for the fuzzer.

use std::sync::atomic::AtomicU64;

use profiler_profile::snapshot::{Ending, Snapshot, Source};

use super::clock::{Clock, Reading};
use super::decoder::{Consumer, Decoder};
use crate::aggregate::Aggregator;
use crate::event::{Event, PlainCall, Role, Start, Window};
use crate::process::Mapping;

const END_NS: u64 = 1 << 40;

impl Consumer for Aggregator {
    fn plain_call(&mut self, time_ns: u64, cpu: u16, lost_frees: u32, call: PlainCall) -> bool {
        Aggregator::plain_call(self, time_ns, cpu, lost_frees, call)
    }

    fn event(&mut self, time_ns: u64, event: &Event) -> bool {
        self.apply(time_ns, event, true);
        true
    }
}

/// Addresses below 2^16 count as code.
pub fn snapshot_of_ring(words: &[u64], sample_bytes: u64) -> Snapshot {
    let mut ring = Vec::from_iter(words.iter().copied().map(AtomicU64::new));
    ring.resize_with(words.len().next_power_of_two(), AtomicU64::default);
    let (role, mut aggregator) =
        (Role::Primary, Aggregator::new(Start { from_start: true, ..Start::default() }));
    let source = if sample_bytes == 0 { Source::InProcess } else { Source::Shim };
    let mapping = Mapping { start: 0, end: 1 << 16, file_offset: 0, inode: 0, path: "".into() };
    let window = Window { source, sample_bytes, sees_mappings: true, ..Window::default() };
    aggregator.event(0, &Event::Mapped { mapping, about: None, file: None });
    aggregator.event(0, &Event::RecordingStarted { role, tick_hz: 0, unix_ns: 0 });
    aggregator.event(0, &Event::WindowOpened { role, window });

    let mut decoder = Decoder::new(Clock::new(Reading::default(), 0), source);
    decoder.clock.set(Reading { ns: END_NS, counter: END_NS });
    let limit = words.len() as u64;
    while decoder.position < limit {
        decoder.read(&ring, limit, &mut aggregator);
        decoder.skip_unfinished(&ring, limit);
    }
    aggregator.snapshot(role, END_NS, Ending::Exited, drop).expect("the recording has started")
}

#[cfg(test)]
mod tests {
    use profiler_common::shim::ring::{StackChange, Tag, kind};

    use super::*;

    fn record(kind: u8, values: &[u64]) -> Vec<u64> {
        [&[Tag { kind, cpu: 0, words: 2 + values.len() as u16 }.pack(0), 1000], values].concat()
    }

    fn allocation(address: u64, size: u64, kept: u16, frames: &[u64]) -> Vec<u64> {
        let change = StackChange { kept, ..StackChange::default() }.pack();
        record(kind::ALLOCATION, &[&[address, size, 0, change], frames].concat())
    }

    #[test]
    fn stacks_are_rebuilt_and_the_records_after_an_unfinished_one_count() {
        let mut unfinished = allocation(0x900, 1000, 0, &[9, 9]);
        unfinished[0] = 0;
        let words = [
            allocation(0x100, 1, 0, &[1, 2, 3]),
            unfinished,
            allocation(0x200, 20, 1, &[4]),
            allocation(0x300, 300, 1, &[2, 3]),
            record(kind::FREE, &[0x100, 0]),
        ];
        let snapshot = snapshot_of_ring(&words.concat(), 0);
        let contexts = snapshot.contexts.iter().map(|it| {
            let stack = it.stack.iter().map(|&at| snapshot.locations[at as usize].offset);
            (Vec::from_iter(stack), it.stats.mib.total_size, it.stats.live_bytes)
        });
        assert_eq!(Vec::from_iter(contexts), [(vec![3, 2, 1], 301, 300), (vec![4, 1], 20, 20)]);
        assert!(snapshot.is_exact());
    }

    #[test]
    fn a_record_that_makes_no_sense_is_a_loss() {
        for bad in [allocation(0x100, 1, 5, &[1]), record(99, &[]), record(kind::FREE, &[1])] {
            assert_eq!(snapshot_of_ring(&bad, 0).losses.unpaired_calls, 1);
        }
    }

    #[test]
    fn any_words_give_a_snapshot() {
        let (mut random, mut contexts) = (fastrand::Rng::with_seed(16), 0);
        for round in 0..200 {
            let mut words = Vec::new();
            for _ in 0..300 {
                let (kind, count) = (random.u8(..19), random.usize(..8));
                let values = Vec::from_iter((0..count).map(|_| random.u64(..) >> random.u32(..64)));
                words.extend(record(kind, &values));
                let frames = [random.u64(..1 << 17), random.u64(..9)];
                words.extend(allocation(
                    random.u64(..9) << 12,
                    random.u64(..) >> random.u32(..64),
                    random.u16(..3),
                    &frames,
                ));
                let damaged = random.usize(..words.len());
                words[damaged] ^= 1 << random.u32(..64);
            }
            contexts += snapshot_of_ring(&words, [0, 64, 1 << 30][round % 3]).contexts.len();
        }
        assert!(contexts > 1000, "{contexts}");
    }
}
