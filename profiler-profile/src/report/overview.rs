//! The sentences about a profile that its reports share.

use std::collections::BTreeSet;
use std::time::{Duration, UNIX_EPOCH};

use super::totals::{self, Totals};
use super::{Filter, Margins, accesses, memory};
use crate::snapshot::{ContextStats, Ending, MergedContext, Snapshot, Truncation, View};
use crate::terminal::wording::{self, bytes, counted, duration, number, percent};

#[derive(Clone, serde::Serialize)]
pub struct Fact {
    pub text: String,
    /// Whether this is a warning about how to read the numbers.
    pub warns: bool,
}

impl Fact {
    pub fn plain(text: String) -> Self {
        Self { text, warns: false }
    }

    pub fn warning(text: String) -> Self {
        Self { text, warns: true }
    }
}

/// How the profile was taken, its totals, and what was lost.
pub fn facts(view: &View, filter: &Filter) -> Vec<Fact> {
    let (snapshot, capture) = (view.snapshot, &view.snapshot.capture);
    let totals = Totals::of(snapshot);
    let resident = (capture.resident_bytes > 0 && !snapshot.is_imported()).then(|| {
        let live = percent(totals.live_bytes, capture.resident_bytes);
        let resident = bytes(capture.resident_bytes);
        format!("{resident} resident; the live bytes that were seen are {live} of that")
    });
    let mapped = totals::mapped_bytes(snapshot);
    let mapped = (mapped > 0)
        .then(|| format!("{} mapped by the program itself, apart from the heap", bytes(mapped)));
    let heap = if snapshot.is_imported() { allocations(&totals) } else { heap(&totals) };
    let tally =
        |what, count| (count > 0).then(|| Fact::plain(format!("{what}: {}", number(count))));
    let facts = [
        Some(Fact::plain(how_taken(snapshot))),
        crate::labels::place_in_cluster(&snapshot.process.labels).map(Fact::plain),
        filter.note().map(Fact::warning),
        Some(Fact::plain(heap)),
        memory::brief(snapshot).or(resident).map(Fact::plain),
        memory::MemoryGrowth::of(snapshot).map(|it| Fact::plain(it.sentence)),
        mapped.map(Fact::plain),
        Some(Fact { text: exactness(snapshot), warns: !snapshot.is_exact() }),
        truncated_stacks(snapshot, &totals).map(Fact::warning),
        tally("frees of blocks that were not seen allocated", capture.unknown_frees),
        tally("failed allocations", capture.failed_allocations),
        Some(Fact::plain(accesses::overview(view))),
    ];
    facts.into_iter().flatten().chain(cautions(snapshot).map(Fact::warning)).collect()
}

/// The signs of calls that were not seen, what Python hides, and the safeguards.
pub fn cautions(snapshot: &Snapshot) -> impl Iterator<Item = String> {
    let safeguards =
        snapshot.capture.safeguards.iter().map(|it| format!("safeguard: {}", it.detail()));
    let python = snapshot.capture.python.into_iter().flat_map(super::python::cautions);
    super::advice::unseen_calls(snapshot).into_iter().chain(python).chain(safeguards)
}

/// The totals, and any warnings about them.
pub fn brief_facts(snapshot: &Snapshot) -> Vec<Fact> {
    let totals = Totals::of(snapshot);
    let inexact = (!snapshot.is_exact()).then(|| exactness(snapshot));
    let warnings = inexact.into_iter().chain(truncated_stacks(snapshot, &totals));
    let plain = [heap(&totals)].into_iter().chain(memory::brief(snapshot));
    plain.map(Fact::plain).chain(warnings.map(Fact::warning)).collect()
}

fn how_taken(Snapshot { capture, origin, .. }: &Snapshot) -> String {
    let parts = [
        (origin.recordings.len() as u64, "recording"),
        (origin.raw_files, "raw MemProf file"),
        (origin.indexed_files, "indexed MemProf file"),
    ];
    let parts = parts.into_iter().filter(|&(count, _)| count > 0);
    let parts = Vec::from_iter(parts.map(|(count, noun)| counted(count, noun)));
    if !parts.is_empty() {
        let peak = if origin.recordings.len() > 1 { "; the peak is the sum of theirs" } else { "" };
        return format!("made of {}{peak}", parts.join(" and "));
    }
    let start = if capture.from_start { "from its start" } else { "from an attach" };
    let end = match capture.ending {
        Ending::Running => "and still running",
        Ending::Detached => "until the detach",
        Ending::Exited => "until its exit",
        Ending::Execed => "until its exec",
        Ending::Unknown => "until an ending that this release does not know",
    };
    let started = UNIX_EPOCH + Duration::from_nanos(capture.started_unix_ns);
    let started = humantime::format_rfc3339_seconds(started);
    format!("traced for {} {start} at {started} {end}", duration(capture.duration_ns as f64 / 1e3))
}

/// Describes the count, size and lifetime of one context's blocks.
pub fn blocks(stats: &ContextStats, snapshot: &Snapshot) -> String {
    let (mib, capture) = (&stats.mib, &snapshot.capture);
    let sizes = match (mib.min_size, mib.max_size) {
        _ if snapshot.origin.lacks_size_range => {
            format!("{} on average", bytes(mib.total_size / mib.alloc_count.max(1)))
        }
        (min, max) if min == max => bytes(min),
        (min, max) => format!("{} to {}", bytes(min), bytes(max)),
    };
    let margins = Margins::of(stats, capture).map_or(String::new(), |it| {
        let live = it.live_bytes.map_or(String::new(), |it| format!(", ± {} live", bytes(it)));
        format!(" (± {} allocated{live})", bytes(it.alloc_bytes))
    });
    let (blocks, lifetime) = (counted(mib.alloc_count, "block"), totals::mean_lifetime_us(stats));
    match snapshot.is_imported() {
        // LLVM's files count whole milliseconds.
        true if lifetime < 1000.0 => format!("{blocks} of {sizes}, mean life under 1 ms"),
        true => format!("{blocks} of {sizes}, mean life {}", duration(lifetime)),
        false => {
            let (lifetime, live) = (duration(lifetime), bytes(stats.live_bytes));
            format!("{blocks} of {sizes}, mean life {lifetime}, {live} live{margins}")
        }
    }
}

/// As [`blocks`], for a context of the heap or of the mappings.
pub fn contents(context: &MergedContext, snapshot: &Snapshot) -> String {
    let ContextStats { live_bytes, mib, .. } = context.stats();
    if !context.is_mapping {
        return blocks(context.stats(), snapshot);
    }
    let (live, calls) = (bytes(*live_bytes), counted(mib.alloc_count, "call"));
    format!("{live} still mapped, of {} in {calls}", bytes(mib.total_size))
}

pub fn title(snapshot: &Snapshot) -> String {
    format!("{}: {}", process(snapshot), wording::path(&snapshot.process.exe))
}

pub fn process(snapshot: &Snapshot) -> String {
    let name = wording::escaped(&snapshot.process.comm);
    let images = snapshot.recordings().into_iter().map(|it| it.image);
    let processes = BTreeSet::from_iter(images.map(|it| (it.pid, it.start_ticks, it.boot_id)));
    match (processes.first(), processes.len()) {
        _ if snapshot.is_imported() => name,
        (Some((pid, ..)), 1) => format!("{name} (pid {pid})"),
        (_, count) => format!("{name} ({count} processes)"),
    }
}

fn allocations(totals: &Totals) -> String {
    format!("{} in {}", bytes(totals.alloc_bytes), counted(totals.alloc_count, "allocation"))
}

pub fn heap(totals: &Totals) -> String {
    let [peak, live] = [totals.peak_bytes, totals.live_bytes].map(bytes);
    let blocks = counted(totals.live_count, "block");
    format!("{}; peak {peak}; {live} live in {blocks}", allocations(totals))
}

pub fn exactness(snapshot: &Snapshot) -> String {
    if snapshot.is_exact() {
        return "exact: no event was lost".to_owned();
    }
    if snapshot.is_imported() {
        return "LLVM's files do not tell what is live, the peak, or what was lost".to_owned();
    }
    let Snapshot { losses, capture, .. } = snapshot;
    let (coverage, mut parts) = (capture.coverage, Vec::new());
    if losses.total() > 0 {
        let events = counted(losses.total(), "event");
        parts.push(format!("{events} lost ({})", causes(losses.reported())));
    }
    if coverage.unprobed_ns > 0 {
        let probed =
            percent(capture.duration_ns.saturating_sub(coverage.unprobed_ns), capture.duration_ns);
        let windows = counted(coverage.windows, "window");
        parts.push(format!("probed for {probed} of the time, in {windows}"));
    }
    if coverage.sample_bytes > 0 {
        parts.push(format!("sampled about once in {}", bytes(coverage.sample_bytes)));
    }
    if let censored @ 1.. = Totals::of(snapshot).censored_bytes {
        parts.push(format!("{} censored, neither live nor known to be freed", bytes(censored)));
    }
    if let Some(margins) = Margins::of_totals(snapshot).filter(|_| snapshot.basis() == "estimate") {
        let (size, count) =
            (bytes(margins.alloc_bytes), counted(margins.alloc_count, "allocation"));
        parts.push(format!("± {size} in ± {count}"));
    }
    let basis = if snapshot.basis() == "estimate" { "estimates" } else { "lower bounds" };
    format!("NOT EXACT, totals are {basis}: {}", parts.join("; "))
}

/// `None` when every stack reaches its root.
pub fn truncated_stacks(snapshot: &Snapshot, totals: &Totals) -> Option<String> {
    let counts = totals::truncated_stacks(snapshot);
    let truncated = totals::sum(counts.values().copied());
    let causes = causes(counts.into_iter().map(|(cause, count)| (cause.name(), count)));
    let (count, share) = (number(truncated), percent(truncated, totals.alloc_count));
    (truncated > 0).then(|| format!("cut stacks: {count} of the allocations, {share} ({causes})"))
}

/// Shown below a truncated stack.
pub fn truncation_note(cause: Truncation) -> String {
    format!("the stack is cut: {}", cause.name())
}

fn causes(counts: impl Iterator<Item = (&'static str, u64)>) -> String {
    let present = counts.filter(|&(_, count)| count > 0);
    Vec::from_iter(present.map(|(cause, count)| format!("{cause} {}", number(count)))).join(", ")
}
