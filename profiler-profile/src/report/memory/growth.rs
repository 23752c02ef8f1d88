//! Says in one sentence why a process's resident memory grew, and what usually helps.

use std::time::Duration;

use super::course::{before_cleanup, ends_emptied, in_use, later_half, rises_steadily};
use super::meaning::{SEE_POOLS, has_python_pools, meaning};
use crate::snapshot::{MemoryParts, Snapshot};
use crate::terminal::wording::{bytes, duration};

/// Less growth than this, or than a fiftieth of the memory, is not explained.
const LEAST_BYTES: u64 = 4 << 20;

/// This much is enough in the live heap if there is a leak suspect.
const LEAST_SUSPECT_BYTES: u64 = 1 << 20;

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
    /// The change of the resident and swapped memory from the reading at `from_ms` to the last, or
    /// to the peak before a cleanup at the exit.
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
        let readings = &snapshot.capture.memory.readings;
        let to_cleanup = before_cleanup(readings).filter(|_| snapshot.capture.ending.is_final());
        to_cleanup.and_then(|it| Self::until_cleanup(snapshot, it)).or_else(|| {
            Self::over(snapshot, readings, to_cleanup.is_some() || ends_emptied(readings))
        })
    }

    fn new(cause: Cause, change: Change, text: &str) -> Self {
        let (from_ms, sentence) = (change.from.time_ns as f64 / 1e6, format!("Memory {text}."));
        Self { cause, bytes: change.bytes(), from_ms, sentence }
    }

    /// `None` unless what the program freed at its exit was still growing by then.
    fn until_cleanup(snapshot: &Snapshot, readings: &[MemoryParts]) -> Option<Self> {
        let cause = Self::over(snapshot, readings, false)?.cause;
        let whole = Change::across(readings)?;
        // The peak may be followed by a long time without growth.
        let middle = later_half(&snapshot.capture.memory.readings).first()?;
        let later = Change { from: middle, ..whole };
        if later.length().is_zero() || later.of(in_use) <= whole.of(in_use) / 10 {
            return None;
        }
        let (place, hint) = match cause {
            Cause::Leak => ("live blocks", "`--sort peak` shows them"),
            Cause::Mappings if has_python_pools(snapshot) && !whole.is_in_copies() => {
                ("mappings that probably held Python's small objects", SEE_POOLS)
            }
            _ => return None,
        };
        let text = format!(
            "grew in {place} for {}, to {} in all, until the program freed them at its exit: that \
             would be a leak in a process that runs on, and {hint}",
            whole.time(),
            bytes(whole.to.resident())
        );
        Some(Self::new(cause, whole, &text))
    }

    /// A leak that adds little to the resident memory, since it refills free memory or is slow.
    fn of_steady_leak(snapshot: &Snapshot, readings: &[MemoryParts]) -> Option<Self> {
        let readings = later_half(readings);
        let later = Change::across(readings)?;
        // After an attach or a fork, new blocks also take the places of ones that were not seen.
        let live = later.of(|it| it.live_heap.unwrap_or(0))
            + later.of(|it| it.unattributed_in_heap).min(0);
        let live = u64::try_from(live).ok().filter(|&it| it as f64 > later.margin())?;
        let (cause, share) = later.cause();
        let has_suspect =
            || snapshot.contexts.iter().any(|it| it.stats.growth(&snapshot.capture).is_some());
        let is_leak = readings.iter().all(|it| it.live_heap.is_some())
            && (cause == Cause::Leak || live > share)
            && (live > LEAST_BYTES || (live > LEAST_SUSPECT_BYTES && has_suspect()))
            && rises_steadily(readings);
        is_leak.then(|| {
            let (grown, time, cure) = (bytes(live), later.time(), meaning(Cause::Leak, snapshot));
            let text = format!("in live blocks grew steadily, by {grown} in the last {time}{cure}");
            Self::new(Cause::Leak, later, &text)
        })
    }

    fn over(snapshot: &Snapshot, readings: &[MemoryParts], ends_in_cleanup: bool) -> Option<Self> {
        let whole @ Change { from: first, to: last } = Change::across(readings)?;
        let is_long = Duration::from_nanos(last.time_ns) >= LONG_RECORDING;
        let recent = Change::across(later_half(readings)).filter(|_| is_long).unwrap_or(whole);
        let to_peak = Change { from: first, to: readings.iter().max_by_key(|it| it.resident())? };
        let judged = if recent.is_large() { recent } else { whole };
        let (cause, share) = judged.cause();
        if !(cause == Cause::Leak && recent.is_large())
            && let Some(leak) = Self::of_steady_leak(snapshot, readings)
        {
            return Some(leak);
        }
        let (grown, time) = (bytes(judged.bytes().max(0) as u64), judged.time());
        let when = if judged.from.time_ns > first.time_ns { "the last " } else { "" };

        // A program that cleans up leaves its allocator with free memory, which does no harm.
        let has_cleaned_up = snapshot.capture.ending.is_final()
            && cause == Cause::Fragmentation
            && (ends_in_cleanup || last.held_far_from_blocks > share / 4 * 3);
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
            let meaning = match cause {
                Cause::Mappings if judged.is_in_copies() => {
                    ": those are written pages of private mappings of files or of /dev/zero, so \
                     unmap or reuse the ones that /proc/PID/smaps shows"
                        .to_owned()
                }
                _ => meaning(cause, snapshot),
            };
            let place = cause.place();
            let share = match share as i64 >= judged.bytes() / 20 * 19 {
                true => "nearly all".to_owned(),
                false => bytes(share),
            };
            (cause, format!("grew by {grown} in {when}{time}, {share} of it in {place}{meaning}"))
        };
        Some(Self::new(cause, judged, &text))
    }
}

/// Between windows the heap cannot be divided, but the blocks that outlive them are evidence.
fn candidates_explain(snapshot: &Snapshot, change: Change) -> bool {
    let candidates = snapshot.contexts.iter().filter_map(|it| it.stats.leak_candidate.as_ref());
    let rate: f64 = candidates.map(|it| it.bytes_per_second).sum();
    rate * change.length().as_secs_f64() >= change.bytes() as f64 / 2.0
}

impl<'a> Change<'a> {
    fn across(readings: &'a [MemoryParts]) -> Option<Self> {
        let [from, .., to] = readings else { return None };
        Some(Self { from, to })
    }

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

    /// Whether the own mappings grew mostly by copies of files' pages.
    fn is_in_copies(&self) -> bool {
        self.of(|it| it.copied_from_files) > self.of(|it| it.own_mappings.unwrap_or(0)) / 2
    }

    /// The 95% margin of the change of the live heap.
    fn margin(&self) -> f64 {
        let [before, after] = [self.from, self.to].map(|it| it.margin.unwrap_or(0) as f64);
        before.hypot(after)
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
        // Old memory that turns out to be the allocator's has not grown.
        let unsplit =
            self.of(|it| it.unattributed_in_heap).min(self.of(|it| it.unattributed).max(0));
        // An error of the samples moves bytes between the two, and so counts twice in their difference.
        let is_split =
            live.abs_diff(free) as f64 >= 2.0 * self.margin() && self.to.allocator_held.is_some();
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
