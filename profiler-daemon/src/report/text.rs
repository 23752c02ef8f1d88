//! The report for reading: how a profile was taken, its totals, and the contexts that matter.

use std::cmp::Reverse;
use std::io::{self, Write};
use std::time::{Duration, UNIX_EPOCH};

use rustc_hash::FxHashSet;

use super::totals::{self, Margins, Totals};
use super::wording::{self, bytes, counted, duration, number, percent};
use super::{accesses, overview, sites};
use crate::snapshot::{Capture, ContextStats, Ending, MergedContext, Snapshot, View};

const TOP_SITES: usize = 10;
const TOP_CONTEXTS: usize = 5;
const MAX_FRAMES: usize = 24;

/// One order in which contexts are listed.
struct Ranking {
    title: &'static str,
    measure: fn(&ContextStats, &Capture) -> u64,
    unit: fn(u64) -> String,
}

const RANKINGS: [Ranking; 6] = [
    Ranking { title: "Most bytes allocated", measure: |it, _| it.mib.total_size, unit: bytes },
    Ranking { title: "Most bytes at the peak", measure: |it, _| it.peak_bytes, unit: bytes },
    Ranking { title: "Most bytes still live", measure: |it, _| it.live_bytes, unit: bytes },
    Ranking {
        title: "Most calls",
        measure: |it, _| it.mib.alloc_count,
        unit: |n| counted(n, "call"),
    },
    Ranking {
        title: "Most cold bytes",
        measure: |it, capture| accesses::bytes_in_class(it, capture, "cold"),
        unit: bytes,
    },
    Ranking {
        title: "Most bytes that may yet prove cold",
        measure: |it, capture| match it.evidence.is_measured() {
            true => accesses::bytes_in_class(it, capture, "unknown"),
            false => 0,
        },
        unit: bytes,
    },
];

pub fn write(view: &View, out: &mut impl Write) -> io::Result<()> {
    write_overview(view.snapshot, out)?;
    writeln!(out, "  {}", accesses::overview(view))?;
    if !view.contexts.is_empty() {
        writeln!(out, "\nTop sites, of {}", counted(view.contexts.len() as u64, "context"))?;
        sites::table(view, TOP_SITES).iter().try_for_each(|line| writeln!(out, "  {line}"))?;
    }
    super::suspects::write(view, out)?;
    let mut shown = FxHashSet::default();
    RANKINGS.iter().try_for_each(|ranking| write_ranking(view, ranking, &mut shown, out))?;
    writeln!(out)
}

fn write_overview(snapshot: &Snapshot, out: &mut impl Write) -> io::Result<()> {
    let Snapshot { process, capture, .. } = snapshot;
    let totals = Totals::of(snapshot);
    writeln!(out, "== {}: {}", overview::process(process), wording::path(&process.exe))?;
    writeln!(out, "  {}", how_taken(capture))?;
    writeln!(out, "  {}", overview::heap(&totals))?;
    if capture.resident_bytes > 0 {
        let live = percent(totals.live_bytes, capture.resident_bytes);
        writeln!(
            out,
            "  {} resident; the live bytes that were seen are {live} of that",
            bytes(capture.resident_bytes)
        )?;
    }
    writeln!(out, "  {}", overview::exactness(snapshot))?;
    if let Some(cuts) = overview::cut_stacks(&totals::cut_stacks(snapshot), totals.alloc_count) {
        writeln!(out, "  {cuts}")?;
    }
    if capture.unknown_frees > 0 {
        writeln!(
            out,
            "  frees of blocks that were not seen allocated: {}",
            number(capture.unknown_frees)
        )?;
    }
    if capture.failed_allocations > 0 {
        writeln!(out, "  failed allocations: {}", number(capture.failed_allocations))?;
    }
    Ok(())
}

fn how_taken(capture: &Capture) -> String {
    let start = if capture.from_start { "from its start" } else { "from an attach" };
    let end = match capture.ending {
        Ending::Running => "and still running",
        Ending::Detached => "until the detach",
        Ending::Exited => "until its exit",
        Ending::Execed => "until its exec",
    };
    let started = UNIX_EPOCH + Duration::from_nanos(capture.started_unix_ns);
    let started = humantime::format_rfc3339_seconds(started);
    format!("traced for {} {start} at {started} {end}", duration(capture.duration_ns as f64 / 1e3))
}

/// A context keeps its number in every ranking, and its stack is written the first time only.
fn write_ranking(
    view: &View,
    ranking: &Ranking,
    shown: &mut FxHashSet<usize>,
    out: &mut impl Write,
) -> io::Result<()> {
    let capture = &view.snapshot.capture;
    let values = view.contexts.iter().map(|context| (ranking.measure)(context.stats(), capture));
    let whole = totals::sum(values.clone());
    let mut ranked: Vec<_> = values.enumerate().filter(|&(_, value)| value > 0).collect();
    ranked.sort_by_key(|&(_, value)| Reverse(value));
    if !ranked.is_empty() {
        writeln!(out, "\n{}", ranking.title)?;
    }
    for &(index, value) in ranked.iter().take(TOP_CONTEXTS) {
        let context = &view.contexts[index];
        write!(
            out,
            "  {} ({})  context #{}",
            (ranking.unit)(value),
            percent(value, whole),
            index + 1
        )?;
        if shown.insert(index) {
            writeln!(out, ": {}", blocks(context.stats(), capture))?;
            for line in accesses::lines(context.stats(), capture) {
                writeln!(out, "    {line}")?;
            }
            write_stack(view, context, out)?;
        } else {
            let site = sites::name(view, context);
            writeln!(out, ", shown above: {site}")?;
        }
    }
    Ok(())
}

fn blocks(stats: &ContextStats, capture: &Capture) -> String {
    let sizes = match (stats.mib.min_size, stats.mib.max_size) {
        (min, max) if min == max => bytes(min),
        (min, max) => format!("{} to {}", bytes(min), bytes(max)),
    };
    let margins = Margins::of(stats, capture).map_or(String::new(), |it| {
        format!(" (± {} allocated, ± {} live)", bytes(it.alloc_bytes), bytes(it.live_bytes))
    });
    format!(
        "{} of {sizes}, mean life {}, {} live{margins}",
        counted(stats.mib.alloc_count, "block"),
        duration(totals::mean_lifetime_us(stats)),
        bytes(stats.live_bytes),
    )
}

fn write_stack(view: &View, context: &MergedContext, out: &mut impl Write) -> io::Result<()> {
    let mut frames = view.stack(context).flat_map(|place| {
        let place = &view.places[place];
        (0..place.frames.len().max(1)).map(move |index| (place, index))
    });
    for (place, index) in frames.by_ref().take(MAX_FRAMES) {
        let inlined = if place.is_inline(index) { " (inlined)" } else { "" };
        writeln!(out, "      {}{inlined}", wording::frame(view, place, index))?;
    }
    if let more @ 1.. = frames.count() {
        writeln!(out, "      … {}", counted(more as u64, "more frame"))?;
    }
    if let Some(cut) = context.cut() {
        writeln!(out, "      … the stack is cut: {}", cut.name())?;
    }
    Ok(())
}
