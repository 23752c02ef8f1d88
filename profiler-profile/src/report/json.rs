//! The JSON report, streamed a context at a time. Scripts depend on its names.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use regex_lite::Regex;
use serde::Serialize;

use super::json_stream::{close_list, object, open_list, separate};
use super::measure::short_lived_bytes;
use super::site_rule::SiteFinder;
use super::totals::{self, Totals};
use super::{Filter, Margins, Measure, candidates, reasons};
use crate::cgroup;
use crate::import::Skipped;
use crate::snapshot::{
    Capture, Distribution, MergedContext, Module, Place, Snapshot, Truncation, View,
};
use crate::symbolize::demangle;

const VERSION: u32 = 1;

/// The members of a process or a context that are null for a profile imported from LLVM's files.
const NOT_IMPORTED: [&str; 35] = [
    "pid",
    "uid",
    "inner_pid",
    "cgroup",
    "boot_id",
    "start_ticks",
    "exec_count",
    "started_unix_ms",
    "duration_ms",
    "taken_unix_ms",
    "from_start",
    "ending",
    "mode",
    "source",
    "mapped_bytes",
    "coverage",
    "windows",
    "sample_bytes",
    "lost_events",
    "losses",
    "unknown_frees",
    "failed_allocations",
    "ticks",
    "cut_stacks",
    "cuts",
    "live_count",
    "live_bytes",
    "peak_bytes",
    "censored_count",
    "censored_bytes",
    "earlier_count",
    "earlier_bytes",
    "short_lived_bytes",
    "sizes",
    "lifetimes_us",
];
const SIZE_RANGE: [&str; 2] = ["min_size", "max_size"];

fn unknown_members(snapshot: &Snapshot) -> Vec<&'static str> {
    let mut unknown = Vec::new();
    unknown.extend(NOT_IMPORTED.iter().filter(|_| snapshot.is_imported()));
    unknown.extend(SIZE_RANGE.iter().filter(|_| snapshot.origin.lacks_size_range));
    unknown
}

pub struct JsonWriter<W> {
    out: W,
    order: Measure,
    /// How many contexts of each kind a process lists.
    limit: usize,
    process_count: usize,
}

impl<W: Write> JsonWriter<W> {
    pub fn new(
        mut out: W,
        filter: &Filter,
        skipped: &[Skipped],
        order: Measure,
        limit: Option<usize>,
    ) -> io::Result<Self> {
        let [focus, ignore] =
            [&filter.focus, &filter.ignore].map(|it| it.as_ref().map(Regex::as_str));
        let head =
            object! { version: VERSION, focus: focus, ignore: ignore, skipped_files: skipped };
        open_list(&mut out, &head, &[], "processes")?;
        Ok(Self { out, order, limit: limit.unwrap_or(usize::MAX), process_count: 0 })
    }

    pub fn add(&mut self, heap: View) -> io::Result<()> {
        separate(&mut self.out, self.process_count, "\n")?;
        self.process_count += 1;
        let snapshot = heap.snapshot;
        let mappings = (!snapshot.mappings.is_empty()).then(|| View::of_mappings(snapshot));
        let views = [Some(&heap), mappings.as_ref()].into_iter().flatten();
        let omitted = views.map(|view| view.contexts.len().saturating_sub(self.limit)).sum();
        let unknown = unknown_members(snapshot);
        open_list(&mut self.out, &process(snapshot, omitted), &unknown, "contexts")?;
        let listed = heap.contexts.len().min(self.limit);
        self.add_contexts(heap, "heap", 0)?;
        if let Some(mappings) = mappings {
            self.add_contexts(mappings, "mmap", listed)?;
        }
        close_list(&mut self.out)
    }

    fn add_contexts(&mut self, mut view: View, kind: &str, before: usize) -> io::Result<()> {
        let snapshot = view.snapshot;
        view.contexts.sort_by_cached_key(|it| match self.order {
            Measure::Mapped => Reverse(self.order.of_context(it, snapshot)),
            order => Reverse(order.of(it.stats(), snapshot)),
        });
        let (out, view) = (&mut self.out, &view);
        // A place occurs in many stacks, and is demangled and escaped once.
        let places = view.places.iter().map(|place| frames_json(view, place));
        let places = places.collect::<io::Result<Vec<_>>>()?;
        let unknown = unknown_members(view.snapshot);
        let ranks = BTreeMap::from_iter(candidates(view).iter().map(|it| it.context).zip(1..));
        let mut finder = SiteFinder::new(view);
        for (index, context) in view.contexts.iter().enumerate().take(self.limit) {
            separate(out, before + index, "\n")?;
            let object =
                context_object(kind, context, ranks.get(&index).copied(), &view.snapshot.capture);
            let object = object! {
                #[serde(flatten)]
                members: object,
                site: finder.site(context).map(|site| site.depth),
            };
            open_list(out, &object, &unknown, "frames")?;
            for (depth, place) in view.stack(context).enumerate() {
                separate(out, depth, "")?;
                out.write_all(places[place].as_bytes())?;
            }
            close_list(out)?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        close_list(&mut self.out)?;
        writeln!(self.out)
    }
}

fn process(snapshot: &Snapshot, omitted_contexts: usize) -> impl Serialize {
    let Snapshot { process, capture, losses, .. } = snapshot;
    let truncations = totals::truncated_stacks(snapshot);
    object! {
        pid: process.pid,
        exe: process.exe.to_string_lossy(),
        comm: &process.comm,
        uid: process.uid,
        inner_pid: process.inner_pid,
        cgroup: &process.cgroup,
        unit: cgroup::unit(&process.cgroup),
        container_id: cgroup::container_id(&process.cgroup),
        labels: &process.labels,
        resident_bytes: (capture.resident_bytes > 0).then_some(capture.resident_bytes),
        memory: super::memory::json(snapshot),
        boot_id: &process.boot_id,
        start_ticks: process.start_ticks,
        exec_count: process.exec_count,
        started_unix_ms: capture.started_unix_ns / 1_000_000,
        duration_ms: capture.duration_ns as f64 / 1e6,
        taken_unix_ms: snapshot.origin.recordings.is_empty().then(|| capture.time()),
        from_start: capture.from_start,
        python: capture.python.map(|it| object! {
            version: it.version(),
            has_frames: it.has_frames,
            uses_malloc: it.uses_malloc,
        }),
        ending: capture.ending.name(),
        exact: snapshot.is_exact(),
        basis: snapshot.basis(),
        error: Margins::of_totals(snapshot),
        mode: capture.coverage.mode(),
        source: capture.coverage.source_name(),
        mapped_bytes: (!capture.coverage.lacks_mappings).then(|| totals::mapped_bytes(snapshot)),
        coverage: capture.coverage.share_of(capture.duration_ns),
        windows: capture.coverage.windows,
        sample_bytes: capture.coverage.sample_bytes,
        lost_events: losses.total(),
        losses: BTreeMap::from_iter(losses.reported()),
        safeguards: &capture.safeguards,
        unknown_frees: capture.unknown_frees,
        failed_allocations: capture.failed_allocations,
        ticks: capture.ticks,
        pages: capture.pages,
        cold_lifetime_ms: capture.cold_rule.lifetime_ms,
        cold_density: capture.cold_rule.density,
        cut_stacks: totals::sum(truncations.values().copied()),
        cuts: BTreeMap::from_iter(truncations.iter().map(|(cause, &n)| (cause.name(), n))),
        #[serde(flatten)]
        totals: Totals::of(snapshot),
        modules: Vec::from_iter(snapshot.modules.iter().map(module)),
        omitted_contexts: omitted_contexts,
    }
}

fn module(module: &Module) -> impl Serialize {
    let build_id = (!module.build_id.is_empty()).then(|| hex::encode(&module.build_id));
    object! { path: module.path.to_string_lossy(), build_id: build_id }
}

fn context_object(
    kind: &str,
    context: &MergedContext,
    candidate_rank: Option<usize>,
    capture: &Capture,
) -> impl Serialize {
    let (stats, reason) = (context.stats(), context.stats().reason(capture));
    object! {
        kind: kind,
        #[serde(flatten)]
        totals: Totals::default().plus(stats),
        error: Margins::of(stats, capture),
        growth: stats.growth(capture),
        leak_candidate: stats.leak_candidate.as_deref().map(|it| object! {
            rank: candidate_rank,
            #[serde(flatten)]
            evidence: *it,
        }),
        short_lived_bytes: short_lived_bytes(stats),
        min_size: stats.mib.min_size,
        max_size: stats.mib.max_size,
        mean_lifetime_ms: totals::mean_lifetime_us(stats) / 1e3,
        sizes: buckets(&stats.sizes),
        lifetimes_us: buckets(&stats.lifetimes),
        accesses: stats.accesses(),
        histogram: stats.histogram(),
        coarse_histogram: stats.coarse_histogram(),
        class: reason.class().name(),
        class_reason: reasons::explain(reason, stats, capture),
        pages: stats.pages.as_deref().map(|it| object! {
            blocks: it.blocks,
            readings: it.readings,
            watched_s: it.watched_s,
            touched_share: it.touched_share(),
            touched_share_upper_bound: it.touched_bound(),
            busy_share: it.busy_share(),
            blind_share: it.blind_share(),
            blind_spot: it.blind_spot.map(|_| <&str>::from(it.blind_spot())),
        }),
        evidence: stats.evidence.density_bound().map(|bound| object! {
            density: stats.density(),
            density_upper_bound: bound,
            #[serde(flatten)]
            sums: stats.evidence,
        }),
        cut: context.truncation().map(Truncation::name),
    }
}

fn buckets(distribution: &Distribution) -> impl Serialize {
    Vec::from_iter(distribution.buckets().map(|(bucket, count)| {
        let (min, max) = Distribution::bounds(bucket);
        object! { min: min, max: max, count: count }
    }))
}

/// A place's frames, separated by commas.
fn frames_json(view: &View, place: &Place) -> io::Result<String> {
    let frames = place.frame_indices().map(|index| {
        let frame = place.frames.get(index);
        let source = frame.and_then(|frame| frame.source.as_ref());
        serde_json::to_string(&object! {
            function: frame.map(|frame| demangle(&frame.function)),
            file: source.map(|source| source.file.as_str()).filter(|file| !file.is_empty()),
            line: source.map(|source| source.line).filter(|&line| line != 0),
            column: source.map(|source| source.column).filter(|&column| column != 0),
            inline: place.is_inline(index),
            language: if place.is_python() { "python" } else { "native" },
            module: view.module(place).map(|module| module.path.to_string_lossy()),
            offset: place.offset,
        })
    });
    Ok(frames.collect::<Result<Vec<_>, _>>()?.join(","))
}
