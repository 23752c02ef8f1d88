//! Says in one sentence why a process's resident memory grew, and what usually helps.

use std::time::Duration;

use crate::snapshot::{MemoryParts, Snapshot};
use crate::terminal::wording::{bytes, duration};

/// Less growth than this, or than a fiftieth of the memory, is not explained.
const LEAST_BYTES: u64 = 4 << 20;

/// A longer recording is judged by its later half, so that its start-up does not hide what goes on.
const LONG_RECORDING: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    None,
    Leak,
    Fragmentation,
    Mappings,
    Stacks,
    StaticData,
    Files,
    Shared,
    Profiler,
    Swap,
    /// In the allocator's memory, but not known to be live or free.
    Heap,
    Unattributed,
}

#[derive(Debug, serde::Serialize)]
pub struct MemoryGrowth {
    pub cause: Cause,
    /// The change of the resident and swapped memory from the reading at `from_ms` to the last.
    pub bytes: i64,
    pub from_ms: f64,
    pub sentence: String,
}

/// The change between two readings.
#[derive(Clone, Copy)]
struct Change<'a> {
    from: &'a MemoryParts,
    to: &'a MemoryParts,
}

impl MemoryGrowth {
    /// `None` without two readings.
    pub fn of(snapshot: &Snapshot) -> Option<Self> {
        let memory = &snapshot.capture.memory;
        let [first, .., last] = &memory.readings[..] else { return None };
        let whole = Change { from: first, to: last };
        let middle = memory.readings.iter().rfind(|it| it.time_ns <= last.time_ns / 2);
        let is_long = Duration::from_nanos(last.time_ns) >= LONG_RECORDING;
        let recent = middle.filter(|_| is_long).map_or(whole, |from| Change { from, to: last });
        let to_peak = Change { from: first, to: memory.peak()? };
        let judged = if recent.is_large() { recent } else { whole };
        let (cause, share) = judged.cause();
        let (grown, time) = (bytes(judged.bytes().max(0) as u64), judged.time());
        let when = if judged.from.time_ns > first.time_ns { "the last " } else { "" };

        // A program that cleans up leaves its allocator with free memory, which does no harm.
        let has_cleaned_up = snapshot.capture.ending.is_final()
            && cause == Cause::Fragmentation
            && last.held_far_from_blocks > share / 4 * 3;
        // What is left may be only the libraries that it loaded.
        let has_shrunk = whole.bytes() < to_peak.bytes() / 2
            && (!judged.is_large() || matches!(cause, Cause::Files | Cause::StaticData));
        let (cause, text) = if to_peak.is_large() && (has_shrunk || has_cleaned_up) {
            let place = match to_peak.cause().0 {
                Cause::Fragmentation => Cause::Heap.place(),
                other => other.place(),
            };
            let (peak, freed) =
                (bytes(to_peak.to.resident()), "and the program has freed most of that");
            (Cause::None, format!("peaked at {peak}, with most of the growth in {place}, {freed}"))
        } else if !judged.is_large() {
            (Cause::None, format!("did not grow by more than {} in {time}", bytes(judged.least())))
        } else if cause == Cause::Leak && !recent.is_large() {
            let level = recent.time();
            let text =
                format!("grew by {grown}, mostly in live blocks, but not in the last {level}");
            (Cause::None, text)
        } else if matches!(cause, Cause::Heap | Cause::Unattributed)
            && candidates_explain(snapshot, judged)
        {
            let text = format!(
                "grew by {grown} in {when}{time}, and the leak candidates can account for most of it: that is \
                 probably a leak, which `attach --insert` can measure"
            );
            (Cause::Leak, text)
        } else {
            let (place, meaning) = (cause.place(), meaning(cause, snapshot));
            let share = match share as i64 >= judged.bytes() / 20 * 19 {
                true => "nearly all".to_owned(),
                false => bytes(share),
            };
            (cause, format!("grew by {grown} in {when}{time}, {share} of it in {place}{meaning}"))
        };
        let (from_ms, sentence) = (judged.from.time_ns as f64 / 1e6, format!("Memory {text}."));
        Some(Self { cause, bytes: judged.bytes(), from_ms, sentence })
    }
}

/// Between windows the heap cannot be divided, but the blocks that outlive them are evidence.
fn candidates_explain(snapshot: &Snapshot, change: Change) -> bool {
    let candidates = snapshot.contexts.iter().filter_map(|it| it.stats.leak_candidate.as_ref());
    let rate: f64 = candidates.map(|it| it.bytes_per_second).sum();
    rate * change.length().as_secs_f64() >= change.bytes() as f64 / 2.0
}

impl Change<'_> {
    fn of(&self, amount: impl Fn(&MemoryParts) -> u64) -> i64 {
        let [from, to] = [self.from, self.to].map(|it| amount(it).min(1 << 60) as i64);
        to - from
    }

    fn bytes(&self) -> i64 {
        self.of(|it| it.resident().saturating_add(it.swap))
    }

    fn least(&self) -> u64 {
        LEAST_BYTES.max(self.to.resident() / 50)
    }

    fn is_large(&self) -> bool {
        self.bytes() > self.least() as i64
    }

    fn length(&self) -> Duration {
        Duration::from_nanos(self.to.time_ns.saturating_sub(self.from.time_ns))
    }

    fn time(&self) -> String {
        duration(self.length().as_micros() as f64)
    }

    /// The part that grew most, and by how much.
    fn cause(&self) -> (Cause, u64) {
        // A leak of tiny blocks costs more in headers than in the blocks themselves.
        let overhead = self.of(|it| it.held_as_overhead);
        let live = self.of(|it| it.live_heap.unwrap_or(0)) + overhead;
        let free = self.of(|it| it.allocator_held.unwrap_or(0)) - overhead;
        let unsplit = self.of(|it| it.unattributed_in_heap);
        let [before, after] = [self.from, self.to].map(|it| it.margin.unwrap_or(0) as f64);
        // An error of the samples moves bytes between the two, and so counts twice in their difference.
        let is_split = live.abs_diff(free) as f64 >= 2.0 * before.hypot(after)
            && self.to.allocator_held.is_some();
        // Without the allocator's part, the live blocks that were seen can still be most of it.
        let in_heap = match (live, free, unsplit) {
            _ if (is_split || self.to.margin.is_none()) && live >= free.max(unsplit) => Cause::Leak,
            _ if is_split && free >= unsplit => Cause::Fragmentation,
            _ => Cause::Heap,
        };
        let heap = live + free + unsplit;
        // After a gap, mappings that were known are unattributed, which is no growth.
        let own = self.of(|it| it.own_mappings.unwrap_or(0));
        let unknown = self.of(|it| it.unattributed) - unsplit;
        let others = [
            (Cause::Mappings, own.min(own + unknown)),
            (Cause::Stacks, self.of(|it| it.stacks)),
            (Cause::StaticData, self.of(|it| it.static_data)),
            (Cause::Files, self.of(|it| it.files)),
            (Cause::Shared, self.of(|it| it.shared)),
            (Cause::Profiler, self.of(|it| it.profiler)),
            (Cause::Swap, self.of(|it| it.swap)),
            (Cause::Unattributed, unknown.min(own + unknown)),
        ];
        let of_heap = match in_heap {
            Cause::Leak => live.min(heap),
            Cause::Fragmentation => free.min(heap),
            _ => heap,
        };
        let larger = |best: (Cause, i64), it: (Cause, i64)| if it.1 > best.1 { it } else { best };
        let (cause, amount) = others.into_iter().fold((in_heap, of_heap), larger);
        (cause, amount.max(0) as u64)
    }
}

impl Cause {
    fn place(self) -> &'static str {
        match self {
            Self::Leak => "live blocks and their headers",
            Self::Fragmentation => "free memory that the allocator holds",
            Self::Mappings => "the program's own mappings",
            Self::Stacks => "stacks",
            Self::StaticData => "static data",
            Self::Files => "pages of mapped files",
            Self::Shared => "shared memory",
            Self::Profiler => "memprofd's own buffers",
            Self::Swap => "swap",
            Self::Heap => "the heap",
            Self::None | Self::Unattributed => "memory that cannot be attributed",
        }
    }
}

/// The rest of the sentence.
fn meaning(cause: Cause, snapshot: &Snapshot) -> String {
    let text = match cause {
        Cause::Leak => {
            ": that is a leak unless the program needs them, so free or limit the blocks that \
             `--sort live` shows"
        }
        Cause::Fragmentation => {
            let cure = release_cure(&snapshot.capture.memory.allocator);
            return format!(
                ": that is fragmentation, so {cure}allocate long-lived blocks apart from \
                 short-lived ones"
            );
        }
        Cause::Mappings if snapshot.capture.coverage.lacks_mappings => {
            ", as far as samples tell: unmap or reuse them, and `record` or `attach --exact` shows \
             their stacks"
        }
        Cause::Mappings => ": unmap or reuse those that `--sort mapped` shows",
        Cause::Stacks => ": run fewer threads, and join or detach those that end",
        Cause::StaticData => ", which stops once the program has touched all its global arrays",
        Cause::Files => ", which the kernel takes back when it needs them",
        Cause::Shared => ": unmap or shrink the segments that /proc/PID/smaps shows",
        Cause::Profiler | Cause::None => ", which have a fixed size",
        Cause::Swap => ", where pages cannot be told apart: `--sort live` shows the live blocks",
        Cause::Heap => {
            ", but too few of its blocks were seen to tell live memory from free: `record` can, \
             and so can `attach --insert` or the shim with enough samples"
        }
        Cause::Unattributed => {
            ", since neither a block nor a call of mmap was seen there: `record` sees all that \
             goes through the C library, and `attach --insert` samples a running process"
        }
    };
    text.to_owned()
}

/// How to make an allocator return its free pages.
fn release_cure(allocator: &str) -> &'static str {
    match allocator {
        "glibc" => "call malloc_trim(0), set MALLOC_ARENA_MAX=2, or ",
        "jemalloc" => "set MALLOC_CONF=background_thread:true,dirty_decay_ms:1000, or ",
        "mimalloc" => "call mi_collect(true), set MIMALLOC_PURGE_DELAY=0, or ",
        "tcmalloc" => "set TCMALLOC_RELEASE_RATE=10, or ",
        _ => "",
    }
}
